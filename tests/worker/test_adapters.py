"""LoRA adapters in a real engine, held to models into whose weights they are merged."""

import logging
import random

import numpy as np
import pytest

from benchmarks.adapters import ALL_MATRICES, write_adapter
from tests.support.driver import real_engine
from tests.support.tiny_models import to_halves, write_gguf
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.adapter_flags import read_adapter_flags
from tokenloom.worker.backend import Batch

SCORED = {"temperature": 0, "max_new_tokens": 10}
CHOICES = [{}, {"a": 1.0}, {"b": 1.0}, {"a": 0.5}, {"a": 1.0, "b": -0.5}]
CASES = {
    "in our kernels": ("llama", {}, "share steps"),
    "with a sliding window": ("gemma3", {}, "share steps"),
    "in llama.cpp": ("llama", {"kernels": "stock"}, "take turns"),
    "with a cache per slot": ("llama", {"kv_layout": "per-slot"}, "take turns"),
    "in a hybrid": ("lfm2", {}, "take turns"),
}


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def add(driver, rid, prompt, lora, **options):
    chosen = {"custom_params": {"lora": lora}} if lora is not None else {}
    return driver.add(rid, prompt, {"return_logprob": True}, **SCORED | chosen | options)


class Case:
    def __init__(self, folder, architecture, settings, how):
        self.folder, self.how = folder, how
        self._architecture, self._settings = architecture, settings | {"kv_type": "f32"}
        self.model = write_gguf(folder / "model.gguf", architecture, edit=to_halves)
        some = r"blk\.\d+\.(attn_v|ffn_up)\.weight|output\.weight"
        self._deltas = {
            "a": write_adapter(folder / "a.gguf", self.model, 0, 8, 0.1, ALL_MATRICES),
            "b": write_adapter(folder / "b.gguf", self.model, 1, 20, 0.1, some, np.float32),
        }

    def start(self, lora=None, **settings):
        lora = lora or tuple(f"{name}={self.folder / name}.gguf" for name in self._deltas)
        return real_engine(self.model, lora=lora, **self._settings | settings)

    def check(self, driver, rid, prompt, scales):
        def merge(tensors):
            to_halves(tensors)
            for name, values in tensors.items():
                changes = (scale * self._deltas[key].get(name, 0) for key, scale in scales.items())
                tensors[name] = values.astype(np.float32) + sum(changes)

        path = write_gguf(self.folder / "merged.gguf", self._architecture, edit=merge)
        merged, answer = real_engine(path, kernels="stock").context, driver.tokens(rid)
        batch = Batch()
        batch.add(0, 0, prompt + answer[:-1], outputs=len(answer))
        logits = np.array(merged.decode(batch))
        expected = logits[range(10), answer] - np.logaddexp.reduce(logits, axis=1)
        np.testing.assert_allclose(driver.logprobs(rid), expected, atol=0.02)
        path.unlink()  # and not overwritten, since it is mapped


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("adapters"), *CASES[request.param])


def test_requests_side_by_side_each_get_their_merged_models_logits(case, caplog):
    with caplog.at_level(logging.INFO):
        driver = case.start(max_seqs=8, kv_tokens=2048, batch_tokens=32)
    assert f"adapters: a, b, which {case.how}" in caplog.text
    prompt = text(0, 50)
    for number, scales in enumerate(CHOICES):
        add(driver, str(number), prompt, scales)
    driver.run()
    for number, scales in enumerate(CHOICES):
        case.check(driver, str(number), prompt, scales)
    assert len({tuple(driver.logprobs(str(n))) for n in range(len(CHOICES))}) == len(CHOICES)


def test_the_cache_is_shared_only_under_the_same_adapters(case, tmp_path):
    prompt = text(0, 100)
    for is_restarted in (False, True):
        driver = case.start(kv_disk=tmp_path, max_seqs=2)
        for number, scales in enumerate(CHOICES * 2):
            rid = str(number)
            is_cached = add(driver, rid, prompt, scales).run().cached(rid) > 0
            assert is_cached == (is_restarted or number >= len(CHOICES))
            if is_restarted and number < len(CHOICES):
                case.check(driver, rid, prompt, scales)
        driver.engine.close()


def test_one_request_does_not_wait_for_a_busier_adapter_to_end(case):
    driver = case.start(max_pause_ms=1, speculate="off")
    for number in range(3):
        add(driver, f"busy{number}", text(number, 5), {"a": 1.0}, max_new_tokens=240)
    driver.step()
    add(driver, "lone", text(9, 5), {"b": 1.0})
    while len(driver.tokens("lone")) < 10:
        assert driver.engine.has_work
        driver.step()
    assert len(driver.tokens("busy0")) < 240


def test_a_bare_file_applies_unless_a_request_chooses_otherwise(case):
    driver, prompt = case.start((f"{case.folder}/a.gguf:0.5",)), text(0, 20)
    add(add(driver, "default", prompt, None), "none", prompt, {}).run()
    case.check(driver, "default", prompt, {"a": 0.5})
    case.check(driver, "none", prompt, {})
    assert "has no LoRA adapter 'b'; it has 'a'" in (
        add(driver, "r", prompt, {"b": 1.0}).run().finish("r").message
    )


def test_a_file_that_is_not_this_models_adapter_is_refused_by_name(tiny_model, tmp_path):
    other = write_gguf(tmp_path / "other.gguf", "gemma3")
    write_adapter(tmp_path / "foreign.gguf", other, 0, 4)
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "foreign.gguf").read_bytes()[:-100])
    for name, problem in {
        "foreign.gguf": "trained on",
        "other.gguf": "cannot load the adapter",
        "cut.gguf": "cut.gguf",
        "absent.gguf": "absent.gguf",
        "adapter_model.safetensors": "convert_lora_to_gguf.py",
    }.items():
        with pytest.raises(StartupError, match=problem):
            real_engine(tiny_model, lora=(f"x={tmp_path / name}",))


def test_the_flag_is_read_in_our_spelling_and_llama_servers():
    flags = read_adapter_flags(["sql=a.gguf, poems.gguf", "dir/c.gguf:0.25"])
    assert [(name, str(path), scale) for name, path, scale in flags] == [
        ("sql", "a.gguf", 0),
        ("poems", "poems.gguf", 1),
        ("c", "dir/c.gguf", 0.25),
    ]
    for values in (["x=a.gguf", "x=b.gguf"], ["0=a.gguf"], ["=a.gguf"], ["a.gguf:1000"]):
        with pytest.raises(StartupError, match="--lora"):
            read_adapter_flags(values)
