from collections import Counter

import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits
from tokenloom.protocol.engine.reports import Speed, Stored, Totals, WorkerReport, cache_namespace
from tokenloom.protocol.options import GenerationOptions
from tokenloom.router.records.workers import WorkerKey
from tokenloom.runtime.prefix_tree import pack

PLAIN = cache_namespace(GenerationOptions())
CHAT, OTHER = [2, 3] * 500, [3, 4] * 500


def cluster(workers, **options):
    world = World(workers=0, **options)
    for index in range(workers):
        world.join_ours(index)
    return world


def report(world, index, stored=(), evicted=(), speed=None, out_of_kv=False, start=0):
    entries = [Stored(n, PLAIN, pack(tokens), start) for n, tokens in enumerate(stored)]
    message = WorkerReport(0, entries, list(evicted), speed or Speed(), Totals(), out_of_kv)
    world.state.worker_report(WorkerKey(index, b""), message)


def ask(world, *prompts, **sampling):
    """Where each has gone so far; None for one that waits."""
    before = set(world.running)
    for prompt in prompts:
        world.calls += 1
        world.ask(world.calls, prompt, **{"max_new_tokens": 16} | sampling)
    placed = [number for rid, (number, _) in world.running.items() if rid not in before]
    return placed + [None] * (len(prompts) - len(placed))


@pytest.mark.parametrize("workers", [3, 200])
def test_a_request_goes_where_its_prefix_is_until_that_is_evicted(workers):
    world = cluster(workers)
    report(world, 1, [CHAT[:400]])
    report(world, 2, [CHAT[:900]])
    assert ask(world, CHAT) == [2]
    world.emit([2], LENGTH)
    report(world, 2, evicted=[0])
    assert ask(world, CHAT) == [1]
    assert ask(world, CHAT, custom_params={"cache_salt": "other tenant"}) != [1]


def test_a_stretch_without_its_beginning_is_of_no_use():
    world = cluster(2)
    report(world, 0, [CHAT], start=500)
    report(world, 1, [CHAT[:100]])
    assert ask(world, CHAT) == [1]


def test_requests_with_one_cold_prefix_stay_together_and_others_go_apart():
    assert ask(cluster(2), CHAT, CHAT, OTHER, CHAT, OTHER) == [0, 0, 1, 0, 1]


@pytest.mark.parametrize("workers", [4, 40])
def test_a_popular_prefix_spreads(workers):
    world = cluster(workers)
    ask(world, *[CHAT] * 50 * workers)
    assert Counter(number for number, _ in world.running.values()) == dict.fromkeys(
        range(workers), 4
    )


def test_a_request_waits_for_its_busy_worker_while_others_pass_but_not_for_ever():
    world = cluster(2)
    report(world, 0, [CHAT])
    assert ask(world, *[CHAT] * 5) == [0, 0, 0, 0, None]
    assert ask(world, [4] * 5) == [1]
    world.emit([2], LENGTH)
    assert world.state.status().queued_requests == 0 and len(world.running) == 5
    assert ask(world, CHAT) == [None] and world.state.needs_ticks
    world.wait(2)
    assert [number for number, _ in world.running.values()][-1] == 1


def test_a_slow_worker_gets_only_what_the_fast_one_would_finish_later():
    world = cluster(2)
    report(world, 0, speed=Speed(0.1, 0.01, 0.01))
    assert ask(world, *[[2]] * 6) == [1, 1, 1, 1, None, None]
    assert 0 in ask(world, *[[2]] * 40)


def test_a_worker_that_is_out_of_kv_gets_no_more():
    world = cluster(2)
    assert ask(world, CHAT[:20]) == [0]
    report(world, 0, out_of_kv=True)
    assert 0 not in ask(world, *[CHAT[:20]] * 8)


def test_the_other_policies_ignore_the_cache():
    for policy, last in (("round-robin", 1), ("least-load", 2)):
        world = cluster(3, policy=policy)
        report(world, 2, [CHAT])
        assert ask(world, *[CHAT] * 4) == [0, 1, 2, 0]
        world.emit([2], LENGTH, rid=list(world.running)[2])
        assert ask(world, CHAT) == [last]


def test_the_index_is_bounded_and_forgets_a_lost_worker(monkeypatch):
    monkeypatch.setattr(limits, "MAX_INDEXED_TOKENS", 1500)
    world = cluster(2)
    report(world, 1, [CHAT, OTHER])
    assert ask(world, OTHER) == [1]
    world.emit([2], LENGTH)
    assert ask(world, CHAT) == [0]
    world.emit([2], LENGTH)
    world.state.worker_lost(WorkerKey(1, b""))
    world.assert_nothing_is_left()


def test_a_worker_that_seemed_slow_is_tried_again_now_and_then():
    world, numbers = cluster(2), []
    report(world, 0, speed=Speed(0.03, 0.003, 0.003))
    for _ in range(120):
        numbers += ask(world, [2])
        world.emit([2], LENGTH)
    assert numbers.count(0) == 2
