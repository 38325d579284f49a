"""Each proposer through llama.cpp's real graphs."""

import numpy as np
import pytest

from tests.support.clockwork_models import eagle3_pair, mtp_model, orbit
from tests.support.driver import real_engine
from tests.support.peers import Peers, planned
from tests.support.tiny_models import write_gguf
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.errors import Eagle3SessionError, MtpSessionError, Unknown
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.hidden import HiddenStates

GREEDY = {"temperature": 0, "max_new_tokens": 41}
LOOPING = {"logit_bias": {"65": 6, "66": 6}}  # so that the text repeats itself
REQUESTS = [
    GREEDY,
    {**GREEDY, **LOOPING, "frequency_penalty": 0.1, "repetition_penalty": 1.05},
    {"temperature": 0.8, "top_k": 30, "seed": 1, "max_new_tokens": 30, **LOOPING},
    {"top_p": 0.9, "seed": 2, "max_new_tokens": 30, "fields": {"top_logprobs_num": 2}},
    {"regex": "([AB]{3}-fixed-){4}", "seed": 3, "max_new_tokens": 60},
    {"regex": "([AB]{3}-fixed-){4}", "seed": 3, "max_new_tokens": 60, "logprobs": 0},
    {**GREEDY, "stop_token_ids": [orbit(60)[-1]]},
]


def nudge(tensors):
    tensors["blk.1.ffn_down.weight"] *= 0.9


def build(name, folder):
    """A target and the settings of its proposer."""
    match name:
        case "ngram":
            return write_gguf(folder / "target.gguf", "llama"), {}
        case "ngram on a sliding window":
            return write_gguf(folder / "target.gguf", "gemma3"), {}
        case "ngram on a hybrid":
            return write_gguf(folder / "target.gguf", "lfm2"), {"speculate": "ngram"}
        case "draft":
            draft = write_gguf(folder / "draft.gguf", "llama", edit=nudge)
            return write_gguf(folder / "target.gguf", "llama"), {"draft": str(draft)}
        case "random mtp":
            return write_gguf(folder / "target.gguf", "mellum"), {"speculate": "mtp"}
        case "mtp":
            return mtp_model(folder / "target.gguf"), {"speculate": "mtp"}
        case "random eagle3":
            target, head = (write_gguf(folder / f"{a}.gguf", a) for a in ("llama", "eagle3"))
        case "eagle3":
            target, head = eagle3_pair(folder)
    return target, {"speculate": "eagle3", "draft": str(head)}


def acceptance(driver):
    counters = driver.engine.counters()
    return counters["accepted_tokens"] / counters["drafted_tokens"]


@pytest.mark.parametrize("kv_tokens", [1024, 160], ids=["roomy", "preempted"])
@pytest.mark.parametrize(
    "name",
    [
        *("ngram", "ngram on a sliding window", "ngram on a hybrid", "draft"),
        *("mtp", "random mtp", "eagle3", "random eagle3"),
    ],
)
def test_no_proposer_changes_an_answer(tmp_path, name, kv_tokens, caplog):
    target, settings = build(name, tmp_path)
    plain = real_engine(target, speculate="off", prefix_cache=False)
    drafting = real_engine(target, draft_tokens=3, kv_tokens=kv_tokens, **settings)
    for driver in (plain, drafting):
        for n, options in enumerate(REQUESTS * 2):
            driver.add(str(n), [*orbit(20), *orbit(20, start=n % 7 + 20)], **options)
        driver.run()
    for rid in plain.rows:
        assert (drafting.tokens(rid), drafting.finish(rid)) == (
            plain.tokens(rid),
            plain.finish(rid),
        )
        np.testing.assert_allclose(drafting.logprobs(rid), plain.logprobs(rid), atol=1e-3)
    counters = drafting.engine.counters()
    assert counters["spec_verify_ct"] > 20 and counters["cached_tokens"]
    assert bool(counters["preemptions"]) == (kv_tokens == 160)
    assert "random" in name or 0 < acceptance(drafting) < 1
    assert "going on without" not in caplog.text


@pytest.mark.parametrize("name", ["mtp", "eagle3"])
def test_a_heads_cells_are_fetched_with_the_targets(tmp_path, name):
    (target, settings), peers = build(name, tmp_path), Peers()
    for each in "ab":
        driver = peers.join(each, real_engine(target, draft_tokens=4, **settings))
        rid = peers.answer(each, orbit(100), **GREEDY, **planned("a", 99 * (each == "b")))
    assert driver.cached(rid) == 99 and driver.tokens(rid) == orbit(41, start=100)
    assert acceptance(driver) == 1


@pytest.mark.parametrize("layout", ["pooled", "compact"])
@pytest.mark.parametrize("name", ["mtp", "eagle3"])
def test_an_aligned_head_is_always_right(tmp_path, name, layout):
    """In chunked prompts, side by side, after a cached prefix, and after preemption."""
    target, settings = build(name, tmp_path)
    small = {"kv_tokens": 256, "batch_tokens": 32, "kv_layout": layout}
    driver = real_engine(target, draft_tokens=4, **small, **settings)
    for n in range(12):
        driver.add(str(n), orbit(50 + n % 2, start=n % 4), **GREEDY)
    driver.run()
    assert all(driver.tokens(str(n)) == orbit(41, start=50 + n % 2 + n % 4) for n in range(12))
    assert acceptance(driver) == 1 and driver.engine.counters()["preemptions"]
    last = driver.rows[driver.answer(orbit(50), **GREEDY)][-1]
    assert (last.cached_tokens, last.spec_verify_ct, last.accept_draft_tokens) == (49, 8, 4)


@pytest.mark.parametrize("fault", ["states one row late", "layers swapped", "cells not cached"])
def test_a_misaligned_head_is_noticed(tmp_path, monkeypatch, fault):
    target, head = eagle3_pair(tmp_path, (1, 0, 0) if fault == "layers swapped" else (0, 1, 0))
    if fault == "states one row late":
        encode = HiddenStates.encode
        monkeypatch.setattr(HiddenStates, "encode", lambda *a: np.roll(encode(*a), 1, axis=0))
    if fault == "cells not cached":
        monkeypatch.setattr("tokenloom.worker.startup.caches.MirroredMemory", lambda ours, _: ours)
    driver = real_engine(target, draft_tokens=4, speculate="eagle3", draft=str(head))
    driver.answer(orbit(50), max_new_tokens=1)
    driver.answer(orbit(9, start=3), max_new_tokens=1)
    assert driver.tokens(driver.answer(orbit(50), **GREEDY)) == orbit(41, start=50)
    assert acceptance(driver) < 1


def test_a_draft_that_is_the_target_is_always_right_even_when_sampling(tiny_model):
    driver = real_engine(tiny_model, draft=str(tiny_model), draft_tokens=5, batch_tokens=64)
    for n in range(8):
        driver.add(str(n), orbit(150, start=n), top_p=0.9, seed=n, max_new_tokens=30)
    assert acceptance(driver.run()) == 1


@pytest.mark.parametrize(
    ("name", "error"),
    [("mtp", MtpSessionError), ("eagle3", Eagle3SessionError), ("draft", Unknown)],
)
@pytest.mark.parametrize("failing_call", [1, 2, 9])
def test_a_proposer_that_fails_is_switched_off(
    tmp_path, monkeypatch, caplog, name, error, failing_call
):
    target, settings = build(name, tmp_path)
    plain = real_engine(target, speculate="off")
    expected = plain.tokens(plain.answer(orbit(20), **GREEDY))
    driver = real_engine(target, draft_tokens=3, **settings)
    decode, calls, cause = Context.decode, [], Unknown(-3)

    def failing(context, batch, *meanwhile):
        if context is not driver.context:
            calls.append(batch)
            if len(calls) == failing_call:
                raise cause
        return decode(context, batch, *meanwhile)

    monkeypatch.setattr(Context, "decode", failing)
    assert driver.tokens(driver.answer(orbit(20), **GREEDY)) == expected
    (logged,) = [r.args[1] for r in caplog.records if "going on without" in r.msg]
    assert type(logged) is error and cause in (logged, logged.__cause__)
    assert len(calls) == failing_call


@pytest.mark.parametrize(
    ("target", "draft", "speculate", "cause"),
    [
        ("llama", None, "mtp", "no MTP layers"),
        ("mamba", None, "ngram", "cannot take back"),
        ("llama", "mamba", "draft", "recurrent model cannot be a draft"),
        ("llama", "eagle3", "draft", "add --speculate eagle3"),
        ("llama", "llama", "eagle3", "not an EAGLE-3 head"),
        ("gemma3", "eagle3", "eagle3", "does not expose"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, target, draft, speculate, cause):
    draft = draft and str(write_gguf(tmp_path / "draft.gguf", draft))
    with pytest.raises(StartupError, match=cause):
        real_engine(write_gguf(tmp_path / "target.gguf", target), draft=draft, speculate=speculate)


def test_a_draft_with_another_vocabulary_is_refused(tiny_model, f32_model):
    with pytest.raises(StartupError, match="vocabulary of --draft"):
        real_engine(tiny_model, draft=str(f32_model))


def test_a_head_for_another_model_is_refused(tmp_path):
    target, head = eagle3_pair(tmp_path, target_layers=(0, 1, 9))
    with pytest.raises(StartupError, match="another shape"):
        real_engine(target, draft=str(head), speculate="eagle3")
