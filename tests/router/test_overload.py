from collections import Counter

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits


def first_tokens(world):
    return [request.input_ids[0] for _, request in world.running.values()]


def test_a_full_router_refuses_with_a_hint_that_follows_its_pace():
    hints = []
    for endings in (0, 40):
        world = World(max_requests=20)
        for call_id in range(endings):
            world.ask(call_id)
            world.emit([2], LENGTH)
        for peer in range(20):
            world.ask(0, peer=b"%d" % peer)
        world.ask(99)
        assert world.failure.startswith("Overloaded: the router is full")
        hints.append(world.replies[b"client"][-1].exception().retry_after)
    assert hints == [20, 0.5] and world.state.status().refusals == 1


def test_open_bytes_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_REQUEST_BYTES", 200)
    world = World()
    world.ask(0)
    world.ask(1)
    assert world.failure.startswith("Overloaded") and len(world.running) == 1


def test_a_greedy_client_leaves_room_and_slots_for_another():
    world = World(max_requests=100)
    for call_id in range(76):
        world.ask(call_id, [2])
    assert "has its share" in world.failure
    for call_id in range(10):
        world.ask(call_id, [3], peer=b"modest")
    assert not world.replies[b"modest"]
    for _ in range(6):
        world.emit([2], LENGTH)
    assert Counter(first_tokens(world)) == {2: 3, 3: 3}


def test_higher_priorities_go_first_and_an_interrupted_request_before_all():
    world = World(workers=0)
    for call_id, priority in enumerate([0, -5, 7, 0]):
        world.ask(call_id, [call_id], fields={"priority": priority})
    world.join(0)
    assert first_tokens(world) == [2, 0, 3, 1]
    world.lose(0)
    world.ask(4, [4], fields={"priority": 100})
    world.join(1)
    assert first_tokens(world) == [2, 0, 3, 1, 4]


def test_a_deadline_ends_a_request_wherever_it_is():
    world = World()
    for call_id in range(8):  # running and queued
        world.ask(call_id, fields={"deadline": 5})
    world.ask(8, "being tokenized", fields={"deadline": 5})
    world.wait(4.9)
    assert not world.replies[b"client"]
    world.wait(0.2)
    assert [failure.kind for failure in world.replies[b"client"]] == ["DeadlineExceeded"] * 9
    world.assert_nothing_is_left()


def test_limits_are_checked_before_the_prompt_is_tokenized():
    for fields, sampling in (
        ({"top_logprobs_num": 65}, {}),
        ({}, {"n": 129}),
        ({"priority": 101}, {}),
    ):
        world = World()
        world.ask(0, "costly", fields=fields, **sampling)
        assert world.failure.startswith("InvalidRequest") and not world.jobs


def test_tenants_on_one_connection_take_turns():
    world = World()
    for call_id in range(16):
        world.ask(call_id, [2], fields={"tenant": "busy"})
    world.ask(16, [3], fields={"tenant": "modest"})
    world.emit([2], LENGTH)
    assert first_tokens(world)[-1] == 3


def test_a_tenant_has_one_share_over_all_its_connections():
    world = World(max_requests=100)
    for number in range(75):
        world.ask(0, peer=b"%d" % number, fields={"tenant": "busy"})
    world.ask(0, fields={"tenant": "busy"})
    world.ask(1, fields={"tenant": "modest"})
    assert "this tenant has its share" in world.failure
    assert world.state.status().open_requests == 76
