"""The worker's engine with its layers on RPC devices, held to the CPU's answers."""

import random

import numpy as np
import pytest

from tests.support.driver import real_engine
from tests.support.rpc import on
from tests.support.tiny_models import write_gguf
from tokenloom.worker.llama import device_sampling
from tokenloom.worker.llama.memory import LlamaMemory
from tokenloom.worker.startup import caches

SCORED = {"seed": 1, "max_new_tokens": 12, "fields": {"return_logprob": True}}


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def converse(driver):
    """Three requests at once, and then each one's next turn."""
    chats = [text(0, 60) + text(n, 20 * n) for n in (1, 2, 3)]
    for turn in "ab":
        for n, chat in enumerate(chats):
            driver.add(f"{turn}{n}", chat, **SCORED)
        driver.run()
        chats = [[*chat, *driver.tokens(f"{turn}{n}"), 7] for n, chat in enumerate(chats)]
    return chats, [value for rid in sorted(driver.rows) for value in driver.logprobs(rid)]


@pytest.mark.parametrize(
    ("architecture", "cards", "settings", "description"),
    [
        *[(name, 1, {}, "all") for name in ("llama", "gemma3", "lfm2", "mamba", "deepseek2")],
        ("gemma3", 2, {"tensor_split": "2,1"}, "all 7 layers on the GPU ({0}, {1})"),
        ("llama", 2, {"tensor_split": "0,1"}, "all 3 layers on the GPU ({1})"),
        ("llama", 2, {"split_mode": "none", "main_gpu": 1}, "all 3 layers on the GPU ({1})"),
        ("llama", 2, {"split_mode": "tensor"}, "all 3 layers on the GPU ({0}, {1})"),
        ("gemma3", 1, {"gpu_layers": 4}, "4 of 7 layers on the GPU ({0}), the rest on the CPU"),
        ("mellum", 1, {"gpu_layers": 2}, "1 of 2 layers on the GPU ({0}), the rest on the CPU"),
        ("mellum", 1, {"cpu_moe": True}, "all 2 layers on the GPU ({0}), the experts of"),
    ],
)
def test_every_placement_gives_the_cpus_answers(
    tmp_path, rpc_devices, architecture, cards, settings, description
):
    path = write_gguf(tmp_path / "model.gguf", architecture)
    # So few cells that state is saved from the device and loaded again.
    layout = "pooled" if architecture in ("gemma3", "lfm2") else "compact"
    driver = real_engine(
        path, kv_tokens=256, kv_layout=layout, **on(*rpc_devices[:cards]), **settings
    )
    chats, logprobs = converse(driver)
    expected = converse(real_engine(path, gpu_layers=0, prefix_cache=False))
    assert driver.context.model.describe_placement().startswith(description.format(*rpc_devices))
    assert chats == expected[0] and driver.engine.counters()["cached_tokens"]["host"]
    np.testing.assert_allclose(logprobs, expected[1], atol=0.02)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_by_default_a_chat_is_cached_with_no_cell_crossing_the_network(
    tmp_path, monkeypatch, rpc_devices, architecture
):
    path, saved, save = write_gguf(tmp_path / "model.gguf", architecture), [], LlamaMemory.save

    def noting(memory, owner, partial=False):
        saved.append(partial)
        return save(memory, owner, partial)

    monkeypatch.setattr(LlamaMemory, "save", noting)
    driver = real_engine(path, kv_tokens=256, **on(rpc_devices[0]))
    prompts = [text(0, 200), text(1, 100), [*text(1, 100)[:-3], 7, 7]]
    cached = [driver.cached(driver.answer(prompt)) for prompt in prompts]
    assert cached == [0, 0, 92 if architecture == "lfm2" else 97]
    assert set(saved) == ({True} if architecture == "lfm2" else set())


def test_a_remote_device_is_asked_for_no_attention_that_it_may_lack(
    tiny_model, rpc_devices, caplog
):
    caplog.set_level("DEBUG", "llama.cpp")
    for where, is_disabled in ((on(rpc_devices[0]), True), ({"gpu_layers": 0}, False)):
        caplog.clear()
        real_engine(tiny_model, kv_type="f16", **where)
        assert ("disabling kv_rows" in caplog.text) == is_disabled


def test_sampling_on_the_device_gives_the_hosts_tokens(tiny_model, rpc_devices):
    requests = [{"temperature": 0}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.9}]
    requests += [{"top_k": 5, "presence_penalty": 2}, {"top_k": 64}, {"top_k": 65}]
    answers = []
    for is_on in (False, True):
        settings = {"device_sampling": is_on, "speculate": "off", "max_seqs": 2}
        driver = real_engine(tiny_model, **on(rpc_devices[0]), **settings)
        for n, options in enumerate(requests * 2):
            driver.add(str(n), text(n, 5), max_new_tokens=10 + n, **options)
        driver.run()
        answers.append([driver.tokens(str(n)) for n in range(12)])
    assert answers[0] == answers[1] and len(answers[0][11]) == 21


def test_idle_slots_samplers_leave_the_device(tiny_model, rpc_devices):
    sampler = device_sampling.TopTokensOnDevice(
        real_engine(tiny_model, **on(rpc_devices[0])).context
    )
    assert set(sampler.use_for(dict.fromkeys(range(4), True))) == {0, 1, 2, 3}
    attached = [set(sampler.use_for({2: True})) for _ in range(40)]
    assert attached[0] == {0, 1, 2, 3} and attached[-1] == {2}


@pytest.mark.parametrize(
    ("architecture", "on_gpu", "settings", "length", "cached"),
    [
        ("llama", True, {"max_seqs": 255}, 100, 0),
        ("llama", True, {"max_seqs": 254}, 100, 0),
        ("llama", True, {"max_seqs": 254}, 300, 299),
        ("llama", True, {"kv_tokens": 128}, 100, 99),
        ("llama", False, {"max_seqs": 254}, 100, 99),
        ("lfm2", True, {}, 100, 0),
        ("lfm2", True, {}, 300, 292),
    ],
    ids=["no id", "one id", "long", "short of cells", "on a CPU", "hybrid", "long hybrid"],
)
def test_a_gpu_saves_short_entries_only_when_short_of_cells(
    tmp_path, monkeypatch, rpc_devices, architecture, on_gpu, settings, length, cached
):
    monkeypatch.setattr(caches, "_SLIGHT_BYTES", 0)  # as if the model were large
    path = write_gguf(tmp_path / "model.gguf", architecture)
    where = on(rpc_devices[0]) if on_gpu else {"gpu_layers": 0}
    driver = real_engine(path, kv_layout="pooled", **where, **settings)
    answers = [driver.answer([token] * length) for token in (1, 2, 1)]
    assert driver.cached(answers[-1]) == cached
