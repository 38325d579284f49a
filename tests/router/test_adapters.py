import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits
from tokenloom.protocol.adapters import Adapter
from tokenloom.protocol.engine.adapter import FEATURES

LEGAL, MEDICAL = Adapter("legal", "aaa"), Adapter("medical", "bbb")


def cluster(*workers):
    world = World(workers=0)
    for index, adapters in enumerate(workers):
        join(world, index, *adapters)
    world.wait(limits.REJOIN_SECONDS)
    return world


def join(world, index, *adapters):
    world.join_ours(index, adapters=adapters, features=tuple(FEATURES))


def ask(world, model="", lora=None, **fields):
    world.calls += 1
    custom = None if lora is None else {"lora": lora}
    world.ask(world.calls, fields={"model": model, **fields}, custom_params=custom)


def placed(world):
    """Each running request's worker, and the adapters that it was sent with."""
    rows = world.running.values()
    return [(index, each.sampling_params.custom_params.get("lora")) for index, each in rows]


def test_a_request_goes_only_where_its_adapters_are_and_is_counted():
    world = cluster([], [LEGAL], [LEGAL, MEDICAL])
    for _ in range(3):
        ask(world, "medical")
    ask(world, lora={"legal": 0.5, "medical": 2})
    ask(world, "medical")  # which waits, though two workers are idle
    assert placed(world) == [(2, {"bbb": 1})] * 3 + [(2, {"aaa": 0.5, "bbb": 2})]
    world.emit([2], LENGTH)
    assert world.chunks[0].origin.model == "medical" and world.text == " Good"
    shown = world.state.status().models[0].adapters
    assert [(each.name, each.workers, each.requests) for each in shown] == [
        ("legal", 2, 1),
        ("medical", 1, 5),
    ]


def test_an_adapters_requests_stay_together():
    world = cluster([LEGAL, MEDICAL], [LEGAL, MEDICAL])
    for number, name in enumerate(["legal", "medical", "medical", "medical", "legal", "legal"]):
        salt = {"cache_salt": str(number)}  # or the cache alone would keep them together
        world.ask(number, fields={"model": name}, custom_params=salt)
    assert [index for index, _ in placed(world)] == [0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("asked", "hint"),
    [
        ({"model": "poetry"}, "'legal', 'medical'"),
        ({"lora": {"poetry": 1}}, "no LoRA adapter 'poetry'; it has 'legal', 'medical'"),
        ({"model": "legal", "lora": {"medical": 1}}, "is an adapter; leave lora out"),
        ({"lora": {"legal": 1, "medical": 1}}, "has all the files that this request needs"),
    ],
)
def test_what_no_worker_can_apply_is_refused(asked, hint):
    world = cluster([LEGAL], [MEDICAL])
    ask(world, **asked)
    assert hint in world.failure and not world.running


def test_a_new_call_for_a_lost_adapter_never_gets_the_base_model():
    world = cluster([], [LEGAL])
    world.lose(1)
    ask(world, "legal")
    assert world.failure.startswith("RequestFailed") and "'legal' now" in world.failure
    assert not world.running


def test_an_answer_moves_only_to_the_same_file():
    world = cluster([LEGAL])
    ask(world, "legal")
    world.emit([2])
    join(world, 1, Adapter("legal", "retrained"))
    world.lose(0)
    ask(world, "legal")
    join(world, 2, LEGAL)
    assert placed(world) == [(1, {"retrained": 1}), (2, {"aaa": 1})]


def test_queued_requests_outlast_a_restart_of_their_only_worker():
    world = cluster([], [LEGAL])
    for _ in range(5):
        ask(world, "legal")
    world.lose(1)
    world.wait(5)
    join(world, 2, LEGAL)
    for _ in range(5):
        world.emit([2], LENGTH, world.on(2)[0])
    assert world.text == " Good" * 5


def test_a_queued_request_does_not_wait_for_its_adapter_for_ever():
    world = cluster([], [LEGAL, MEDICAL], [MEDICAL])
    for name in ["medical"] * 8 + ["legal"]:
        ask(world, name)
    world.lose(1)
    while world.running:
        world.emit([2], LENGTH)
    assert world.state.status().queued_requests == 1
    world.wait(limits.CLUSTER_WAIT_SECONDS)
    assert "has the adapter 'legal' now" in world.failure
    world.assert_nothing_is_left()


def test_an_answer_from_another_router_waits_for_its_adapters_worker():
    world = cluster([], [LEGAL])
    world.lose(1)
    fields = {"model": "legal", "resume": {0: [2]}, "fit_to_context": True}
    world.ask(0, fields=fields, max_new_tokens=50_000)  # which only that worker's context cuts
    world.wait(5)
    join(world, 2, LEGAL)
    assert placed(world) == [(2, {"aaa": 1})]


def test_a_default_scale_applies_unless_the_call_chooses_none():
    world = cluster([Adapter("legal", "aaa", default_scale=0.5)])
    ask(world)
    ask(world, lora={})
    assert placed(world) == [(0, {"aaa": 0.5}), (0, {})]
