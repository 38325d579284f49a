"""Sliding-window and hybrid models: what is copied to reuse a prefix, and that it is right."""

import random

import numpy as np
import pytest

from tests.support.driver import real_engine
from tests.support.tiny_models import write_gguf
from tokenloom.worker.llama.memory import LlamaMemory

SCORED = {"seed": 1, "fields": {"return_logprob": True}}


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


@pytest.fixture(scope="module", params=["gemma3", "lfm2"])
def path(request, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("partial") / "model.gguf", request.param)


@pytest.fixture
def copied(monkeypatch):
    """The sizes of all the states that go to the host or come back."""
    sizes, save, load = [], LlamaMemory.save, LlamaMemory.load

    def noting_save(*arguments, **options):
        sizes.append(len(state := save(*arguments, **options)))
        return state

    def noting_load(memory, owner, state, *arguments, **options):
        sizes.append(len(state))
        return load(memory, owner, state, *arguments, **options)

    monkeypatch.setattr(LlamaMemory, "save", noting_save)
    monkeypatch.setattr(LlamaMemory, "load", noting_load)
    return sizes


@pytest.mark.parametrize("keeps_answer", [True, False], ids=["carrying on", "going back"])
def test_what_a_turn_copies_does_not_grow_with_the_chat(path, copied, keeps_answer):
    driver, chat = real_engine(path, kv_tokens=4096, batch_tokens=64, speculate="off"), []
    for turn in range(5):
        known = len(chat)
        chat = chat + text(turn, 300)
        rid = driver.answer(chat, max_new_tokens=290)
        assert driver.cached(rid) >= known - 8
        chat = chat + driver.tokens(rid) if keeps_answer else chat[:-3]
    assert len(set(copied)) == 1 and len(copied) <= (5 if keeps_answer else 10)


def test_requests_that_arrive_together_share_the_cells_of_their_prefix(path, copied):
    driver = real_engine(path, kv_tokens=4096, speculate="off")
    for n in range(4):
        driver.add(str(n), text(0, 500) + text(n + 1, 20))
    assert driver.run().engine.counters()["prefilled_tokens"] == 500 + 4 * 20
    assert len(set(copied)) == 1


def test_without_host_memory_a_chat_still_carries_on_in_its_slot(path, copied):
    driver, prompt = real_engine(path, kv_host_mb=0), text(0, 100)
    answer = driver.tokens(driver.answer(prompt))
    assert driver.cached(driver.answer([*prompt, *answer, 1])) == 107 and not copied


def test_whole_snapshots_on_disk_serve_either_layout(path, tmp_path):
    """`compact` keeps only whole snapshots, as every worker of format 1 has."""
    prompt, cached = text(0, 100), []
    for layout in ("compact", "auto", "compact"):
        driver = real_engine(path, kv_disk=tmp_path, kv_layout=layout)
        cached.append(driver.cached(rid := driver.answer(prompt, seed=1)))
        assert driver.tokens(rid) == (cold := real_engine(path)).tokens(cold.answer(prompt, seed=1))
        driver.engine.close()
    assert cached == [0, 92, 92]


@pytest.mark.parametrize("seed", range(12))
def test_no_mix_of_turns_edits_evictions_and_aborts_changes_an_answer(path, seed):
    rng = random.Random(seed)
    settings = {
        "kv_tokens": rng.choice([256, 1024]),
        "max_seqs": rng.choice([1, 2, 5]),
        "kv_host_mb": rng.choice([0, 1, 64]),
        "batch_tokens": rng.choice([16, 64]),
    }
    drafts = rng.choice([{"speculate": "off"}, {"speculate": "ngram", "draft_tokens": 3}])
    driver = real_engine(path, **settings, **drafts)
    driver.engine.stepper.while_computing = rng.choice([None, lambda: None])
    driver.engine.stepper.scheduler.make_room = None  # never needed, if cells are counted right
    cold, texts, asked = real_engine(path, prefix_cache=False, speculate="off"), [[]], {}
    for n in range(25):
        base = rng.choice(texts)
        kept = rng.choice([len(base), len(base), max(0, len(base) - 33), rng.randint(0, 150)])
        prompt = (base[:kept] + text(n, rng.choice([1, 45])))[:200]
        options = {"max_new_tokens": rng.choice([1, 30]), "logit_bias": {"65": 5, "66": 5}}
        asked[str(n)] = cold.answer(prompt, **SCORED, **options)
        texts.append(prompt + cold.tokens(asked[str(n)]))
        driver.add(str(n), prompt, **SCORED, **options)
        for _ in range(rng.choice([0, 0, 3, 40])):
            driver.step()
        if rng.random() < 0.1:
            driver.abort(rng.choice(list(asked)))
    driver.run().step()
    for rid, expected in asked.items():
        count = len(driver.tokens(rid)) if driver.finish(rid).type == "abort" else None
        assert driver.tokens(rid) == cold.tokens(expected)[:count]
        np.testing.assert_allclose(driver.logprobs(rid), cold.logprobs(expected)[:count], atol=2e-3)
    assert sum(driver.engine.counters()["cached_tokens"].values())
    driver.engine.flush_caches()
    assert not any(map(driver.context.memory.length, range(settings["max_seqs"])))


def test_a_heads_cells_go_back_and_are_shared_with_a_hybrid_targets(tmp_path, caplog):
    target, head = (write_gguf(tmp_path / f"{name}.gguf", name) for name in ("lfm2", "eagle3"))
    driver = real_engine(target, speculate="eagle3", draft=str(head), draft_tokens=3)
    cold, prompt = real_engine(target, prefix_cache=False), text(0, 100)
    for turn, cached in ((prompt, 0), (prompt[:-2] + text(1, 200), 92), (prompt[:-1], 92)):
        rid = driver.answer(turn, seed=1)
        assert driver.tokens(rid) == cold.tokens(cold.answer(turn, seed=1))
        assert driver.cached(rid) == cached and driver.rows[rid][-1].spec_verify_ct
    assert "going on without" not in caplog.text
