"""A request goes only to a worker that can do all that it asks."""

import pytest

from tests.support.router_world import LENGTH, World

SALTED = {"custom_params": {"cache_salt": "mine"}}


def workers_used(world):
    return {index for index, _ in world.running.values()}


@pytest.mark.parametrize("policy", ["cache-aware", "least-load", "round-robin"])
@pytest.mark.parametrize("option", [SALTED, {"thinking_budget": 1}], ids=["salt", "budget"])
def test_an_option_of_ours_passes_a_plain_engine_by(policy, option):
    world = World(workers=1, policy=policy)
    world.join_ours(1)
    for call_id in range(6):
        world.ask(call_id, **option)
    assert workers_used(world) == {1} and world.state.status().queued_requests == 2
    world.ask(6)  # which the two that wait do not hold up
    assert workers_used(world) == {0, 1}
    while world.running:
        world.emit([2], LENGTH)
    assert len(world.chunks) == 7
    world.assert_nothing_is_left()


def test_an_option_that_no_worker_has_is_refused_at_once_by_name():
    world = World(workers=1)
    world.ask(0, **SALTED)
    assert world.failure.startswith("InvalidRequest: no worker of 'default' supports cache_salt")
    world.assert_nothing_is_left()


def test_a_waiting_request_is_refused_when_the_last_worker_that_could_run_it_leaves():
    world = World(workers=1)
    world.join_ours(1)
    for call_id in range(4):
        world.ask(call_id, prompt=[2] * 200)  # too long for the other, so these fill it
    world.emit_rows(1, world.on(1), [2])
    world.ask(4, **SALTED)
    world.lose(1)
    assert "supports cache_salt" in world.failure
    world.join_ours(2)
    assert workers_used(world) == {2} and len(world.running) == 4
