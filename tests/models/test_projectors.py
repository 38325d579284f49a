import pytest

from tokenloom.models.projectors import choose_projector, projector_beside


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("a-Q8_0", "mmproj-a-Q8_0 mmproj-a-f16 a-f16", "mmproj-a-f16"),
        ("a-4b-Q4_K_M", "a-4b-UD-Q2_K_XL mmproj-F32 mmproj-BF16", "mmproj-BF16"),
        ("ggml-model-Q4_0", "mmproj-model-f16", "mmproj-model-f16"),
        ("a-Q8_0", "A.MMPROJ-Q8_0", "A.MMPROJ-Q8_0"),
        ("a-2b-Q8_0", "a-7b-Q8_0 mmproj-a-7b-f16 mmproj-a-2b-Q8_0", "mmproj-a-2b-Q8_0"),
        ("a-Q8_0", "b-Q8_0 mmproj-b-f16", None),
        ("a-Q8_0", "b-Q8_0 mmproj-f16", None),
        ("a-Q8_0", "mmproj-b-f16 mmproj-c-f16", None),
        ("a-Q8_0", "", None),
    ],
)
def test_a_projector_is_taken_only_where_it_is_plainly_the_models(model, others, expected):
    files = [f"{name}.gguf" for name in (model, *others.split())]
    assert choose_projector(files[0], [*files, "README.md"]) == (expected and f"{expected}.gguf")


def test_a_split_models_projector_may_be_above_its_folder(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    part, projector = tmp_path / "Q8_0/a-Q8_0-00001-of-00002.gguf", tmp_path / "mmproj-F16.gguf"
    projector.touch()
    assert projector_beside(part) == projector
    assert projector_beside(tmp_path / "Q8_0/a-Q8_0.gguf") is None
