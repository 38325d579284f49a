"""Every kind of state that llama.cpp keeps, fetched from a peer and held to a run without any."""

import numpy as np
import pytest

from tests.support.driver import real_engine
from tests.support.peers import Peers, planned
from tests.support.tiny_models import write_gguf
from tests.worker.test_cache_architectures import CASES, SCORED, text
from tokenloom.protocol.engine.adapter import PROMPT_LENGTH
from tokenloom.protocol.engine.reports import NAMESPACE_BYTES
from tokenloom.protocol.engine.transfers import Prefix, WarmUp
from tokenloom.runtime.prefix_tree import pack


class Pair(Peers):
    def __init__(self, path, settings):
        super().__init__()
        self.a, self.b = (self.join(name, real_engine(path, **settings)) for name in "ab")
        self.cold = real_engine(path, prefix_cache=False, speculate="off")

    def check(self, rid, prompt):
        """Returns how many tokens b had cached for a request whose answer is the right one."""
        expected = self.cold.answer(prompt, **SCORED)
        assert self.b.tokens(rid) == self.cold.tokens(expected)
        np.testing.assert_allclose(self.b.logprobs(rid), self.cold.logprobs(expected), atol=1e-3)
        return self.b.cached(rid)

    def fetch(self, prompt, tokens):
        return self.check(self.answer("b", prompt, **SCORED, **planned("a", tokens)), prompt)


@pytest.fixture(params=CASES)
def pair(request, tmp_path):
    architecture, settings = CASES[request.param]
    sizes = {"batch_tokens": 64, "kv_tokens": 2048}
    pair = Pair(write_gguf(tmp_path / "model.gguf", architecture), settings | sizes)
    pair.can_cut = request.param in ("pooled", "compact", "latent")
    return pair


def test_a_repeat_and_a_next_turn_are_fetched(pair):
    first, second = text(0, 150), text(1, 150)
    pair.answer("a", first, **SCORED)
    chat = [*second, *pair.a.tokens(pair.answer("a", second, **SCORED)), 7]
    assert pair.fetch(first, 149) == (149 if pair.can_cut else 142)
    assert pair.fetch(chat, 161) == 161
    counters = pair.b.engine.counters()
    assert counters["fetches"] == {"done": 2}
    assert counters["fetched_bytes"] == pair.a.engine.counters()["supplied_bytes"] > 0
    assert counters["cached_tokens"].keys() == {"peer"}
    assert pair.check(pair.answer("b", first, **SCORED), first) >= 142, "what it fetched was lost"


def test_state_is_fetched_from_the_host_tier_and_only_the_part_that_is_shared_is_used(pair):
    prompt = text(0, 150)
    pair.answer("a", prompt, **SCORED)
    pair.a.engine.stepper.scheduler.cache.evict_idle()
    assert pair.fetch(prompt[:145] + text(1, 20), 145) == (145 if pair.can_cut else 142)


def test_a_prefix_that_a_peer_is_still_computing_is_computed_once(pair):
    prompt = text(0, 300) + text(2, 20)
    pair.a.add("leader", text(0, 300) + text(1, 20), **SCORED)
    pair.b.add("follower", prompt, **SCORED, **planned("a", 300, is_computing=True))
    pair.run()
    assert pair.check("follower", prompt) == 300
    assert pair.b.engine.counters()["prefilled_tokens"] == 20


@pytest.mark.parametrize("tokens_before", [1, 5], ids=["after its prompt", "while it leaves"])
def test_an_answer_that_is_handed_over_goes_on_with_nothing_computed_again(pair, tokens_before):
    prompt, a = text(0, 150), pair.a
    a.add("first", prompt, **SCORED, **planned(hands_over=tokens_before == 1))
    pair.run(until=lambda: len(a.tokens("first")) >= tokens_before)
    a.engine.step()  # whose token has not been sent when the router asks
    a.engine.hand_over(a.gateway, ["first"])
    a.step()
    begun = a.tokens("first")
    assert a.report().handed_over == ["first"] and not a.engine.counters()["num_running"]
    assert not any(row.finish_reason for row in a.rows["first"])
    options = planned("a", len(prompt + begun) - 1, cached_tokens=0)
    options["custom_params"][PROMPT_LENGTH] = len(prompt)
    rid = pair.answer("b", prompt + begun, **SCORED, **options)
    assert begun + pair.b.tokens(rid) == pair.cold.tokens(pair.cold.answer(prompt, **SCORED))
    assert pair.b.engine.counters()["prefilled_tokens"] == pair.b.cached(rid) == 0


def test_a_warm_up_serves_later_requests_after_its_source_has_gone(pair):
    prompt = text(0, 150)
    chat = [*prompt, *pair.a.tokens(pair.answer("a", prompt, **SCORED)), 7]
    keys = [each.key for each in reversed(pair.a.report().stored)]
    prefixes = [Prefix("a", bytes(NAMESPACE_BYTES), key) for key in keys]
    pair.b.engine.warm_up(pair.b.gateway, WarmUp(7, prefixes))
    pair.run().kill("a")
    report = pair.b.report()
    assert report.warmed == [7] and pack(chat[:161]) in [each.key for each in report.stored]
    assert pair.check(pair.answer("b", chat, **SCORED), chat) == 161
    assert pair.check(pair.answer("b", prompt, **SCORED), prompt) >= 142


@pytest.mark.parametrize(
    "difference",
    [
        {"kv_type": "f16"},
        {"kv_layout": "per-slot"},
        {"rope_freq_base": 5000.0},
        {"revision": "one label for both"},
    ],
    ids=["KV type", "layout", "RoPE", "weights"],
)
def test_workers_whose_state_differs_have_different_fingerprints(tiny_model, tmp_path, difference):
    path, label = tiny_model, {"revision": difference.get("revision")}
    if label["revision"]:
        name = "blk.0.attn_k.weight"
        path = write_gguf(tmp_path / "tiny.gguf", "llama", edit=lambda t: t[name].__imul__(2))
    usual = real_engine(tiny_model, **label).kv_fingerprint
    assert usual != real_engine(path, **difference).kv_fingerprint != ""
    assert usual == real_engine(tiny_model, kv_tokens=512, max_seqs=2).kv_fingerprint
