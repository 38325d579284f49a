import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Cancel, Failure
from tokenloom.protocol.engine.reports import Speed, Stored, Totals, WorkerReport, cache_namespace
from tokenloom.protocol.options import GenerationOptions
from tokenloom.router.records.workers import WorkerKey
from tokenloom.runtime.prefix_tree import pack


def cluster(*projectors):
    world = World(workers=0)
    for index, projector in enumerate(projectors):
        world.join_ours(index, projector=projector)
    world.wait(limits.REJOIN_SECONDS)
    return world


def placed(world):
    return [index for index, _ in world.running.values()]


def asked(world):
    return [index for index, _ in world.measuring]


def test_an_image_goes_only_to_a_worker_with_the_projector():
    world = cluster("", "eyes", "")
    for call_id in range(5):
        world.show(call_id, b"cat %d" % call_id)
    world.lay_out()
    assert asked(world) == [1] and placed(world) == [1] * 4
    prompts = [request.input_ids for _, request in world.running.values()]
    assert all(ids[:2] + ids[-1:] == [2, 4, 3] and max(ids[2:-1]) < 0 for ids in prompts)
    assert len({ids[2] for ids in prompts}) == 4


def test_a_model_without_a_projector_says_how_to_get_one():
    world = cluster("")
    world.show(0)
    assert world.failure.startswith("InvalidRequest") and "--mmproj FILE" in world.failure


def test_a_projector_that_has_been_lost_is_no_fault_of_the_caller():
    world = cluster("", "eyes")
    world.lose(1)
    world.show(0)
    assert world.failure.startswith("RequestFailed") and "has the projector now" in world.failure


def test_a_seen_image_goes_to_the_worker_that_holds_it():
    world = cluster("eyes", "eyes", "eyes")
    world.show(0, b"a cat")
    world.lay_out()
    world.show(1, b"a dog")
    holders = placed(world)
    for holder, request in list(world.running.values()):
        stored = Stored(0, cache_namespace(GenerationOptions()), pack(request.input_ids), 0)
        report = WorkerReport(0, [stored], [], Speed(), Totals())
        world.state.worker_report(WorkerKey(holder, b""), report)
        world.emit([2], LENGTH)
    world.show(2, b"a dog")
    world.show(3, b"a cat")
    assert holders == [0, 1] and placed(world) == [1, 0]


def test_the_layouts_that_were_used_last_are_remembered(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_LAYOUTS", 2)
    world, measured = cluster("eyes"), []
    for call_id, width in enumerate([1, 2, 1, 3, 1, 2]):
        world.show(call_id, size=(width, 8))
        if not world.running:
            measured.append(width)
            world.lay_out()
        world.emit([2], LENGTH)
    assert measured == [1, 2, 3, 2]


@pytest.mark.parametrize(
    ("pieces", "hint"),
    [([], "cannot take image 0, of 8 by 8 pixels"), ([-20_000], "the prompt has 20002 tokens")],
)
def test_an_image_that_cannot_fit_is_refused(pieces, hint):
    world = cluster("eyes")
    world.show(0)
    world.lay_out(pieces)
    assert hint in world.failure
    world.assert_nothing_is_left()


def test_another_worker_is_asked_when_the_first_is_lost():
    world = cluster("eyes", "eyes")
    world.show(0)
    world.lose(0)
    world.wait(0.25)
    world.lay_out()
    assert asked(world) == [0, 1] and placed(world) == [1]


def test_a_call_outlasts_a_restart_of_the_only_worker_that_can_measure():
    world = cluster("", "eyes")
    world.show(0)
    world.lose(1)
    world.wait(5)
    world.join_ours(2, projector="eyes")
    world.lay_out()
    assert placed(world) == [2]


@pytest.mark.parametrize(("workers", "expected"), [(1, [0, 0, 0]), (3, [0, 1, 0])])
def test_a_question_that_meets_silence_is_asked_again_of_two_workers_at_most(workers, expected):
    world = cluster(*["eyes"] * workers)
    world.show(0)
    for _ in range(4):
        world.wait(limits.STUCK_SECONDS / 2)
    assert asked(world) == expected


def test_a_call_does_not_wait_for_a_layout_for_ever():
    world = cluster("eyes")
    world.show(0)
    world.wait(2 * limits.CLUSTER_WAIT_SECONDS)
    assert "no worker that takes images answers" in world.failure
    world.assert_nothing_is_left()


def test_a_size_that_crashes_two_workers_gets_no_third_for_a_while():
    world = cluster("eyes", "eyes", "eyes")
    world.show(0)
    world.show(1)
    for index in range(2):
        world.lose(index)
        world.wait(0.25)
    failures = [each for each in world.replies[b"client"] if isinstance(each, Failure)]
    assert ["two workers in a row" in each.message for each in failures] == [True, True]
    assert asked(world) == [0, 1]
    world.wait(limits.CLUSTER_WAIT_SECONDS)
    world.show(2)
    assert asked(world) == [0, 1, 2]


def test_a_call_that_is_cancelled_while_it_awaits_its_layout_never_starts():
    world = cluster("eyes")
    world.show(0)
    world.tell(Cancel(0))
    world.lay_out()
    assert not world.running
    world.assert_nothing_is_left()
