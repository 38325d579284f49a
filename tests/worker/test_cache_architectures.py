"""Every kind of state that llama.cpp keeps, cached and held to a run without the cache."""

import random

import numpy as np
import pytest

from tests.support.driver import real_engine
from tests.support.tiny_models import write_gguf

SCORED = {"temperature": 0, "max_new_tokens": 12, "fields": {"return_logprob": True}}
CASES = {
    "pooled": ("llama", {"kv_layout": "pooled"}),
    "compact": ("llama", {"kv_layout": "compact"}),
    "per-slot": ("llama", {"kv_layout": "per-slot"}),
    "sliding window": ("gemma3", {}),
    "sliding window, compact": ("gemma3", {"kv_layout": "compact"}),
    "latent": ("deepseek2", {"kv_layout": "pooled"}),
    "recurrent": ("mamba", {}),
    "hybrid": ("lfm2", {}),
}


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    architecture, settings = CASES[request.param]
    path = write_gguf(tmp_path / "model.gguf", architecture)
    cold = real_engine(path, prefix_cache=False, speculate="off")

    def check(driver, rid, prompt, **options):
        expected = cold.answer(prompt, **SCORED | options)
        assert driver.tokens(rid) == cold.tokens(expected) and not cold.cached(expected)
        np.testing.assert_allclose(driver.logprobs(rid), cold.logprobs(expected), atol=1e-3)
        return driver.cached(rid)

    def start(**more):
        return real_engine(path, **settings | more)

    return start, check, request.param in ("pooled", "compact", "latent")


def test_a_repeat_a_next_turn_and_edits(case, request):
    start, check, can_cut = case
    can_cut |= request.node.name.endswith("[sliding window]")  # until its old cells are reused
    driver, prompt = start(), text(0, 150)
    answer = driver.tokens(driver.answer(prompt, **SCORED))
    turns = [prompt, [*prompt, *answer, 7], *(prompt[:100] + text(n, 50) for n in (1, 2))]
    cached = [check(driver, driver.answer(turn, **SCORED), turn) for turn in turns]
    assert cached == ([149, 161, 100, 100] if can_cut else [142, 161, 0, 100])


def test_many_conversations_through_two_slots_and_a_small_cache(case):
    start, check, _ = case
    driver = start(max_seqs=2, kv_tokens=512)
    chats = [text(0, 60) + text(n, 60) for n in range(1, 9)]
    for turn in range(3):
        for n, chat in enumerate(chats):
            driver.add(f"{turn}-{n}", chat, **SCORED)
        driver.run()
        for n, chat in enumerate(chats):
            assert check(driver, f"{turn}-{n}", chat) >= (len(chat) - 11 if turn else 60 * bool(n))
            chat += driver.tokens(f"{turn}-{n}") + text(n, 10)


def test_preempted_requests_resume_from_the_host(case, request):
    start, check, _ = case
    if "per-slot" in request.node.name:
        pytest.skip("with a fixed share each, no request is ever preempted")
    driver, long = start(kv_tokens=256), {"max_new_tokens": 80}
    for n in range(4):
        driver.add(str(n), text(n, 50), **SCORED | long)
    counters = driver.run().engine.counters()
    assert counters["preemptions"] and counters["prefilled_tokens"] == 200
    for n in range(4):
        check(driver, str(n), text(n, 50), **long)


def test_the_disk_tier_survives_a_restart(case, tmp_path):
    start, check, _ = case
    first, prompt = start(kv_disk=tmp_path / "kv"), text(0, 100)
    first.answer(prompt, **SCORED)
    first.engine.close()
    second = start(kv_disk=tmp_path / "kv")
    assert check(second, second.answer(prompt, **SCORED), prompt) >= 92
    second.engine.close()
    other_type = start(kv_disk=tmp_path / "kv", kv_type="f16")
    assert not other_type.cached(other_type.answer(prompt, **SCORED))


def test_saved_state_is_not_used_for_a_model_that_differs_in_one_weight(tmp_path):
    def nudge(tensors):
        tensors["blk.1.attn_k.weight"][3, 3] += 1

    for edit, cached in ((None, 0), (nudge, 0), (None, 99)):
        path = write_gguf(tmp_path / "model.gguf", "llama", edit=edit)
        driver = real_engine(path, kv_disk=tmp_path / "kv")
        assert driver.cached(driver.answer(text(0, 100))) == cached
        driver.engine.close()


def test_device_sampling_gives_the_tokens_that_host_sampling_does(tiny_model):
    requests = [{"temperature": 0}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.9}]
    requests += [{"top_k": 5, "presence_penalty": 2}, {"top_k": 64}, {"top_k": 65}]
    answers = []
    for on_device in (False, True):
        driver = real_engine(tiny_model, device_sampling=on_device, speculate="off", max_seqs=2)
        for n, options in enumerate(requests * 2):
            driver.add(str(n), text(n, 5), max_new_tokens=10 + n, **options)
        driver.run()
        answers.append([driver.tokens(str(n)) for n in range(12)])
    assert answers[0] == answers[1] and len(answers[0][11]) == 21
