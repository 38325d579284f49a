"""Workers that fail, stall or crawl. The simulation mixes them."""

import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits
from tokenloom.protocol.engine.outputs import FinishDetails

FAILED = FinishDetails.aborted("the device is broken", 500)


def cluster(workers):
    world = World(workers=0, policy="round-robin")
    for index in range(workers):
        world.join_ours(index)
    return world


def ailments(world):
    return [worker.ailment for worker in world.state.status().workers]


def only_worker(world):
    ((index, _),) = world.running.values()
    return index


@pytest.mark.parametrize("status", [500, 503, 499, None])
def test_a_request_that_fails_for_its_workers_reason_goes_on_elsewhere(status):
    world = cluster(2)
    world.ask(0, [4])
    world.emit([2])
    world.emit([4], FinishDetails("abort", status_code=status))
    assert only_worker(world) == 1 and bool(world.probes) == (status != 503)
    world.emit([3], LENGTH)
    assert world.text == " Good morning"
    world.assert_nothing_is_left()


def test_a_requests_own_fault_is_not_tried_again():
    world = cluster(2)
    world.ask(0)
    world.emit([], FinishDetails.aborted("bad", 400))
    assert world.failure == "InvalidRequest: bad" and not (world.running or world.probes)


def test_a_worker_that_fails_its_probe_is_set_aside_told_so_and_probed_until_it_is_well():
    world = cluster(2)
    world.ask(0)
    world.emit([], FAILED)
    world.answer_probes(FAILED)
    for call_id in range(1, 9):
        world.ask(call_id)
    assert ailments(world) == ["failing", ""] and not world.on(0)
    assert world.ailments == {0: "failing"} and world.state.status().ready
    for outcome in (FAILED, LENGTH):
        world.wait(1)
        world.answer_probes(outcome)
    assert ailments(world) == ["", ""] and world.ailments == {0: ""} and len(world.on(0)) == 4


def test_with_no_other_worker_the_error_stands_and_the_cluster_is_not_ready():
    world = cluster(1)
    for call_id in range(2):
        world.replies.clear()
        world.ask(call_id)
        world.emit([], FAILED)
        assert world.failure == "RequestFailed: the device is broken"
        if not call_id:
            world.answer_probes(FAILED)
        status = world.state.status()
        assert not (status.ready or status.models[0].ready)
    world.assert_nothing_is_left()


@pytest.mark.parametrize(("probes", "tries"), [(LENGTH, 3), (FAILED, 6)], ids=["sound", "sick"])
def test_only_sound_workers_failures_count_against_a_request(probes, tries):
    world, tried = cluster(6), set()
    world.ask(0)
    while world.running:
        tried.add(only_worker(world))
        world.emit([], FAILED)
        if world.probes:
            world.answer_probes(probes)
    assert len(tried) == tries and "broken" in world.failure


def test_a_worker_that_passes_probes_but_keeps_failing_good_requests_rests_ever_longer():
    world, rests = cluster(2), []
    while len(rests) < 4:
        world.calls += 1
        world.ask(world.calls)
        if only_worker(world) == 0:
            world.emit([], FAILED)
            world.answer_probes()
        world.emit([2], LENGTH)
        if ailments(world)[0]:
            since = world.state.now
            while not world.probes:
                world.wait(1)
            world.answer_probes()
            rests.append(world.state.now - since)
    assert rests == [1, 2, 3, 5] and len(world.chunks) == world.calls


def test_a_worker_that_sits_on_its_probe_is_failing():
    world = cluster(2)
    world.ask(0)
    world.emit([], FAILED)
    world.emit([2], LENGTH)
    world.wait(limits.PROBE_SECONDS)
    assert ailments(world) == ["failing", ""]


def test_a_slow_worker_loses_its_requests_but_only_to_one_that_is_well():
    world = cluster(1)
    world.ask(0)
    world.emit([2])
    world.report(0, is_slow=True)
    world.wait(0.1)
    status = world.state.status()
    assert status.ready and only_worker(world) == 0
    assert (status.workers[0].ailment, status.workers[0].is_set_aside) == ("slow", False)
    world.join_ours(1)
    world.wait(0.1)
    assert only_worker(world) == 1 and world.state.status().workers[0].is_set_aside
    world.answer_probes()
    assert ailments(world) == ["slow", ""]
    world.report(0, is_slow=False)
    world.wait(1)
    assert ailments(world) == ["", ""]


def test_a_sick_worker_still_gets_what_no_other_could_run():
    world = World(workers=0)
    for index, context in enumerate([1000, 100]):
        world.join_ours(index, context)
    world.report(0, is_slow=True)
    for call_id, length in enumerate([500, 5, 5]):
        world.ask(call_id, [2] * length)
    world.wait(0.1)
    assert [index for index, _ in world.running.values()] == [0, 1, 1]
