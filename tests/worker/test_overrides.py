"""llama.cpp's RoPE, YaRN and metadata overrides, held to files that have those values."""

import pytest

from tests.support.driver import real_engine
from tests.support.tiny_models import write_gguf
from tokenloom.models.llama.header import without_tensors
from tokenloom.models.llama.vocabulary import LlamaTokenizer
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.overrides import metadata_overrides, tensor_overrides
from tokenloom.worker.startup.loaded_model import LoadedModel

PROMPT = list(range(100))


def logprobs(path, **settings):
    driver = real_engine(path, **settings)
    return driver.logprobs(driver.answer(PROMPT, temperature=0, fields={"return_logprob": True}))


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"rope_freq_base": 500}, {"rope.freq_base": 500.0}),
        ({"rope_scaling": "linear", "rope_scale": 4}, {"rope.scaling.factor": 4.0}),
        ({"rope_freq_scale": 0.25}, {"rope.scaling.factor": 4.0}),
        ({"override_kv": ("llama.rope.freq_base=float:500",)}, {"rope.freq_base": 500.0}),
    ],
    ids=str,
)
def test_an_override_equals_a_file_with_that_value(tiny_model, tmp_path, settings, keys):
    overridden = logprobs(tiny_model, **settings)
    assert overridden == logprobs(write_gguf(tmp_path / "model.gguf", "llama", keys))
    assert overridden != pytest.approx(logprobs(tiny_model), abs=1e-3)


def test_yarn_lengthens_the_context_and_each_of_its_settings_counts(tiny_model):
    yarn = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 2048}
    loaded = LoadedModel(tiny_model, WorkerConfig(kv_tokens=16_384, **yarn), 0)
    assert loaded.ready_response().max_model_len == 8192
    changes = {"ext_factor": 0.5, "beta_fast": 2, "beta_slow": 20}
    answers = [logprobs(tiny_model, **yarn, **{f"yarn_{k}": v}) for k, v in changes.items()]
    assert logprobs(tiny_model, **yarn) not in answers
    assert logprobs(tiny_model, yarn_attn_factor=2) != logprobs(tiny_model)  # YaRN sets its own


def test_state_on_disk_is_not_used_under_other_overrides(tiny_model, tmp_path):
    others = [{"rope_scale": 2}, {"override_kv": ("llama.rope.freq_base=float:9",)}]
    cached = []
    for settings in ({}, *others, {}):
        driver = real_engine(tiny_model, kv_disk=tmp_path, **settings)
        cached.append(driver.cached(driver.answer(PROMPT)))
        driver.engine.close()
    assert cached == [0, 0, 0, 99]


def test_the_routers_tokenizer_gets_the_overrides_too(tiny_model):
    flag = "tokenizer.ggml.add_bos_token=bool:True, tokenizer.ggml.bos_token_id=int:258"
    tokenizer = LlamaTokenizer.from_gguf(without_tensors(tiny_model, metadata_overrides([flag])))
    assert tokenizer.adds_bos and tokenizer.bos_id == 258


def test_commas_separate_overrides_but_not_their_parts():
    assert metadata_overrides(["a=str:x,y=z,b.c=INT:-1"]) == {"a": "x,y=z", "b.c": -1}
    assert tensor_overrides([r"\d{1,2}=CPU, exps=CUDA0"]) == [
        (r"\d{1,2}", "CPU"),
        ("exps", "CUDA0"),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *[({"override_kv": (bad,)}, "KEY=TYPE:VALUE") for bad in ("a", "a=1", "a=int:x", "=int:1")],
        ({"override_kv": ("a=bool:2",)}, "KEY=TYPE:VALUE"),
        ({"override_kv": ("a=str:" + "é" * 64,)}, "127 bytes"),
        ({"override_kv": ("llama.context_length=float:9",)}, "wrong type; use int:"),
        ({"override_kv": ("tokenizer.ggml.tokens=str:a",)}, "lists cannot"),
        ({"override_tensor": ("exps",)}, "REGEX=DEVICE"),
        ({"override_tensor": ("(=CPU",)}, "no regex"),
        ({"rope_scale": 2, "rope_freq_scale": 2}, "or --rope-freq-scale"),
        ({"rope_scale": float("nan")}, "--rope-scale must be"),
        ({"rpc": "somewhere"}, "HOST:PORT"),
        ({"device": "CUDA77"}, "choose from"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_override_is_explained(tiny_model, settings, message):
    with pytest.raises(StartupError, match=message):
        real_engine(tiny_model, **settings)
