"""What the router tells workers of transfers: sources, roles, hand-overs and warm-ups."""

import random

import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Drain
from tokenloom.protocol.codec import Decoder, decode_abort
from tokenloom.protocol.engine.adapter import FEATURES, read_request
from tokenloom.protocol.engine.reports import Speed, Stored, Totals, WorkerReport
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.engine.transfers import Source, TransferPlan, WarmUp
from tokenloom.router.records.workers import WorkerKey
from tokenloom.runtime.prefix_tree import pack

NAMESPACE = bytes(16)


def text(seed, length=500):
    return random.Random(seed).choices(range(2, 5), k=length)


class Pool(World):
    def __init__(self, *roles, **settings):
        self.recalled, self.warm_ups, self._entries = {}, {}, 0
        super().__init__(workers=0, **settings)
        for index, role in enumerate(roles):
            self.add(index, role=role)

    def add(self, index, **facts):
        own = {"kv_address": f"tcp://host-{index}:1", "kv_fingerprint": "one"}
        self.join_ours(index, features=tuple(FEATURES), **own | facts)

    def join(self, index, max_model_len=100, **fields):
        sizes = {"instance_id": str(index), "kv_cache_size_tokens": 1000}
        super().join(index, max_model_len, max_num_batched_tokens=512, **sizes, **fields)

    def send_worker(self, worker, kind, payload):
        if kind == MessageType.HAND_OVER:
            self.recalled.setdefault(worker.pair, []).extend(decode_abort(payload))
        elif kind == MessageType.WARM_UP:
            self.warm_ups[worker.pair] = Decoder(WarmUp)(payload)
        super().send_worker(worker, kind, payload)

    def store(self, index, *prompts, speed=None):
        stored = [Stored(self._entries + n, NAMESPACE, pack(p), 0) for n, p in enumerate(prompts)]
        self._entries += len(prompts)
        report = WorkerReport(0, stored, [], speed or Speed(), Totals())
        self.state.worker_report(WorkerKey(index, b""), report)

    def place(self, prompt, **sampling):
        """Returns the worker that gets a new request, and its plan."""
        self.calls += 1
        self.ask(self.calls, prompt, **sampling)
        return self.latest

    @property
    def latest(self):
        index, message = self.running[self.rid]
        return index, read_request(message, 0).transfer

    @property
    def rid(self):
        return next(reversed(self.running))

    def use(self, prompt, times):
        for _ in range(times):
            self.place(prompt)
            self.emit([2], LENGTH, self.rid)

    def give_back(self, rid, state):
        index, _ = self.running.pop(rid)
        self.store(index, state)
        self.report(index, handed_over=[rid])

    def warmed_with(self, index):
        return [each.key for each in self.warm_ups[index].prefixes]


def source(index, tokens, *more):
    return TransferPlan(Source(f"tcp://host-{index}:1", tokens, *more))


@pytest.mark.parametrize("policy", ["round-robin", "least-load"])
def test_under_any_policy_a_request_is_told_of_the_longest_prefix_elsewhere(policy):
    pool = Pool("both", "both", "both", policy=policy)
    pool.store(1, text(0)[:100])
    pool.store(2, text(0)[:300])
    assert pool.place(text(0)) == (0, source(2, 300))


def test_a_cache_aware_router_sends_a_request_away_sooner_where_a_fetch_is_quick():
    def placed_on(fetch_row):
        pool = Pool("both", "both")
        pool.store(0, text(0))
        pool.store(1, speed=Speed(fetch_row=fetch_row))
        return [pool.place([*text(0), *text(n, 3)])[0] for n in range(3)]

    assert placed_on(1e-5) == [0, 1, 0] and placed_on(0.01) == [0, 0, 0]


@pytest.mark.parametrize(
    "facts",
    [{"kv_fingerprint": "another"}, {"kv_address": ""}, {"kv_address": "tcp://127.0.0.1:1"}],
    ids=["other state", "no part", "on the router's machine alone"],
)
def test_a_worker_that_cannot_supply_is_not_named(facts):
    pool = Pool("both", policy="round-robin")
    pool.add(1, **facts)
    pool.store(1, text(0))
    assert pool.place(text(0)) == (0, None)


def test_a_plain_engine_and_a_request_without_a_cache_are_told_nothing():
    pool = Pool("both", "both", policy="round-robin")
    pool.join(2, 10_000)
    pool.store(1, text(0))
    assert pool.place(text(0), custom_params={"cache_prompt": False}) == (0, None)
    assert [pool.place(text(0)) for _ in range(2)] == [(1, None), (2, None)]


def test_a_few_tokens_are_computed_where_that_beats_a_round_trip():
    pool = Pool("both", "both", policy="round-robin")
    quick = Speed(step=0.01, prefill_row=0.00005)
    pool.store(0, speed=quick)
    pool.store(1, text(0, 50), speed=quick)
    assert pool.place(text(0)) == (0, None)


def test_requests_for_one_cold_prefix_all_wait_for_the_worker_that_began_it():
    pool = Pool(*["both"] * 12, policy="round-robin")
    plans = [pool.place([*text(0), 1, *text(n, 20)])[1] for n in range(12)]
    assert plans[0] is None
    assert {(e.source.address, e.source.is_computing) for e in plans[1:]} == {
        ("tcp://host-0:1", True)
    }


def test_a_prefix_that_is_behind_a_long_queue_is_not_waited_for():
    pool = Pool("both", policy="round-robin")
    pool.place(text(1, 5000)), pool.place(text(0))
    pool.add(1)
    assert pool.place(text(0)) == (1, None)


def test_a_request_on_trial_fetches_nothing():
    pool = Pool("both", "both", "both", policy="round-robin")
    pool.store(2, text(0))
    assert pool.place(text(0))[1]
    pool.place(text(1)), pool.place(text(2))
    pool.emit([2], LENGTH, pool.on(1)[0])
    pool.lose(0)
    assert pool.latest == (1, None)


def test_a_long_prompt_is_read_by_a_prefill_worker_and_carried_on_by_another():
    pool, prompt = Pool("decode", "prefill"), text(0, limits.LONG_PROMPT_TOKENS)
    assert pool.place(prompt) == (1, TransferPlan(hands_over=True))
    pool.emit([3], rid=pool.rid)
    pool.give_back(pool.rid, prompt)
    plan = TransferPlan(source(1, len(prompt)).source, cached_tokens=0)
    assert pool.latest == (0, plan) and not pool.state.status().migrations
    pool.emit([2], LENGTH, pool.rid)
    assert pool.text == " morning Good"
    assert pool.place(text(1, len(prompt) - 1)) == (0, None)
    assert pool.place(prompt + text(2, 100))[0] == 0, "only what no worker has counts"


def test_an_answer_whose_state_was_not_kept_is_not_sent_back_to_be_read_again():
    pool = Pool("decode", "prefill")
    pool.place(text(0))
    pool.emit([3], rid=pool.rid)
    pool.give_back(pool.rid, [2])
    assert pool.latest[0] == 0


@pytest.mark.parametrize(("lost", "length"), [(0, 10), (0, 500), (1, 10), (1, 500)])
def test_when_either_kind_is_lost_the_other_does_both(lost, length):
    pool = Pool("decode", "prefill")
    pool.lose(lost)
    assert pool.place(text(0, length)) == (1 - lost, None)


def test_when_both_kinds_are_leaving_a_request_stays_with_the_one_that_took_it():
    pool = Pool("decode", "prefill")
    pool.place(text(0, 10))
    pool.tell(Drain(98, "0"))
    pool.wait(1)
    assert pool.place(text(1, 10))[0] == 1
    pool.tell(Drain(99, "1"))
    assert pool.recalled[1] == []


def test_a_prefill_worker_keeps_an_answer_whose_state_no_other_can_load():
    pool = Pool("prefill")
    pool.add(1, role="decode", kv_fingerprint="another")
    assert pool.place(text(0)) == (0, None)


def test_a_leaving_worker_stays_until_its_requests_and_its_prefixes_have_been_fetched():
    pool = Pool("both")
    pool.store(0, text(1), text(2))
    pool.place(text(0))
    pool.emit([3], rid=(rid := pool.rid))
    pool.add(1)
    pool.tell(Drain(99, "0"))
    assert pool.recalled == {0: [rid]} and pool.on(0) == [rid]
    pool.give_back(rid, text(0))
    pool.wait(1)
    assert pool.latest[1].source == source(0, 500).source and pool.state.status().migrations == 1
    assert set(pool.warmed_with(1)) == {pack(text(1)), pack(text(2))}
    pool.report(1, warmed=[pool.warm_ups[1].number])
    pool.wait(1)
    assert not pool.drained
    pool.emit([3], rid=pool.rid)
    pool.wait(1)
    assert pool.drained == [0]


@pytest.mark.parametrize("trouble", ["silent", "lost", "leaving"])
def test_a_leaving_worker_does_not_wait_for_ever_for_its_heir(trouble):
    pool = Pool("both", "both")
    pool.store(0, text(1))
    pool.tell(Drain(99, "0"))
    assert pool.warm_ups and not pool.drained
    if trouble != "silent":
        pool.lose(1) if trouble == "lost" else pool.tell(Drain(98, "1"))
    pool.wait(limits.HAND_OVER_SECONDS if trouble == "silent" else 0.1)
    assert 0 in pool.drained


def test_a_leavers_prefixes_are_shared_out_the_most_used_first_and_none_twice():
    pool = Pool("both")
    for seed, times in ((1, 1), (2, 5), (3, 3), (4, 2)):
        pool.store(0, text(seed))
        pool.use(text(seed), times)
    pool.store(0, text(2)[:200], text(5))
    pool.add(1), pool.add(2)
    pool.store(1, text(5))
    pool.tell(Drain(99, "0"))
    shares = sorted(map(pool.warmed_with, (1, 2)), key=len)
    by_use = [pack(each) for each in (text(2)[:200], text(2), text(3), text(4), text(1))]
    assert sorted(shares[0] + shares[1]) == sorted(by_use) and len(shares[0]) == 2
    assert all(share == sorted(share, key=by_use.index) for share in shares)
    assert set(shares[1][:2]) == set(by_use[:2]), "the stretches of one text stay together"


def test_a_new_worker_starts_with_what_is_used_most_up_to_the_size_of_its_cache():
    pool, opening = Pool("both"), text(0, 300)
    for ending in ([2, *text(1, 50)], [3, *text(2, 50)]):
        pool.place(opening + ending)
        pool.store(0, opening + ending)
        pool.emit([2], LENGTH, pool.rid)
    pool.add(1)
    assert pool.warmed_with(1) == [pack(opening)]
    for seed, times in ((3, 4), (4, 5), (5, 3)):
        pool.store(0, text(seed, 600))
        pool.use(text(seed, 600), times)
    pool.add(2)
    assert pool.warmed_with(2) == [pack(text(4, 600)), pack(text(3, 600))]
