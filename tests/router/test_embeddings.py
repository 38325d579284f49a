from array import array

import pytest

from tests.support.router_world import World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Cancel, Vectors
from tokenloom.protocol.engine.adapter import TENANT
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.errors import InvalidRequest, RequestFailed
from tokenloom.router.client.embeddings import join_vectors
from tokenloom.router.tokenizer.jobs import PromptParts

CORPUS = [100] * 120  # 20 parts
BROKEN = FinishDetails.of_error(RequestFailed("the device is broken"))


def cluster(workers, task="embed"):
    world = World(workers=0)
    for index in range(workers):
        join(world, index, task)
    return world


def join(world, index, task="embed", context=512):
    world.join_ours(index, context, task=task, dimensions=8, features=(TENANT,))


def parts_of(world, peer=b"client"):
    return [reply for reply in world.replies[peer] if isinstance(reply, Vectors)]


def finish(world):
    """Answers the newest part first, and returns the vectors as the client would join them."""
    while world.running:
        world.pool(list(world.running)[-1])
    world.assert_nothing_is_left()
    return array("f", join_vectors(parts_of(world)).data).tolist()


def test_a_large_call_spreads_over_the_workers_and_is_counted():
    world = cluster(3)
    world.embed(0, CORPUS)
    assert [len(world.on(index)) for index in range(3)] == [4, 4, 4]
    assert finish(world) == list(range(120))
    (model,) = world.state.status().models
    assert (model.embedded_inputs, model.embedded_tokens) == (120, 12_000)


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [([5] * 100, [100]), ([1] * 600, [256, 256, 88]), ([512, 1, 511, 1], [1, 2, 1])],
)
def test_a_part_has_enough_tokens_and_not_too_many_inputs(lengths, counts):
    world = cluster(1)
    world.embed(0, lengths)
    assert [len(part.lengths) for _, part in world.running.values()] == counts


def test_an_input_goes_only_to_a_worker_with_room_for_it():
    world = cluster(0)
    join(world, 0, context=64)
    join(world, 1)
    world.embed(0, [512, 512])
    assert len(world.on(1)) == 2


def test_only_a_lost_workers_unanswered_parts_are_run_again():
    world = cluster(2)
    world.embed(0, CORPUS)
    world.pool(world.on(0)[0])
    world.lose(0)
    assert finish(world) == list(range(120))
    assert world.state.status().migrations == 4


def test_a_stuck_workers_late_vectors_are_dropped():
    world = cluster(1)
    world.embed(0, [5])
    held = dict(world.running)
    join(world, 1)
    world.wait(limits.STUCK_SECONDS + 1)
    world.running |= held
    world.pool(*held)
    assert not parts_of(world) and finish(world) == [0]


def test_a_call_begins_again_on_other_weights_so_that_no_vectors_are_mixed():
    world = World(workers=0)
    world.join_ours(0, task="embed", weights_hash="old")
    world.embed(0, [512, 512])
    world.pool(world.on(0)[0])
    world.join_ours(1, task="embed", weights_hash="new")
    world.lose(0)
    world.wait(0.25)
    world.finish_tokenizing([0] * 512 + [1] * 512, PromptParts(lengths=[512, 512]))
    while world.running:
        world.pool(world.on(1)[0])
    old, *new = parts_of(world)
    assert [part.start for part in new] == [0, 1] and old.run != new[0].run == new[1].run


def test_a_call_that_crashes_two_workers_gets_no_third():
    world = cluster(3)
    world.embed(0, [5])
    for _ in range(2):
        ((index, _),) = world.running.values()
        world.lose(index)
    assert "two workers in a row" in world.failure and not world.running
    world.assert_nothing_is_left()


@pytest.mark.parametrize("ending", ["cancel", "disconnect", "deadline", "refusal"])
def test_an_early_end_frees_every_part(ending):
    world = cluster(2)
    world.embed(0, CORPUS, deadline=1.0)
    world.pool(world.on(0)[0])
    if ending == "cancel":
        world.tell(Cancel(0))
    elif ending == "disconnect":
        world.state.peer_lost(b"client")
    elif ending == "deadline":
        world.wait(1)
        assert world.failure.startswith("DeadlineExceeded")
    else:
        world.emit([], FinishDetails.of_error(InvalidRequest("a bad input")))
        assert world.failure == "InvalidRequest: a bad input"
    assert not world.running
    world.assert_nothing_is_left()


def test_a_query_passes_another_tenants_corpus():
    world = cluster(2)
    world.embed(0, CORPUS, tenant="corpus")
    world.embed(0, [5], b"other", tenant="query")
    assert world.state.status().queued_requests == 12
    (query,) = [rid for rid, (_, part) in world.running.items() if part.tenant[0] == "query"]
    world.pool(query)
    assert len(parts_of(world, b"other")) == 1 and not parts_of(world)


def test_a_worker_that_fails_a_part_is_probed_with_an_input():
    world = cluster(2)
    world.embed(0, [5])
    world.emit([], BROKEN)
    ((index, probe),) = world.probes.values()
    assert (index, probe.lengths) == (0, [8]) and len(world.on(1)) == 1
    world.answer_probes(BROKEN)
    assert world.ailments == {0: "failing"}
    world.wait(2)
    world.pool(*world.probes)
    assert world.ailments == {0: ""} and finish(world) == [0]


def test_embedding_needs_no_detokenizer():
    world = cluster(1)
    world.state.peer_lost(b"detokenizer")
    world.embed(0, [5])
    assert world.state.status().ready and finish(world) == [0]


@pytest.mark.parametrize(
    ("can", "asked", "hint"),
    [
        ("embed", "generate", "cannot generate text; it can make embeddings, through /v1/embed"),
        ("embed", "rerank", "cannot rerank documents; it can make embeddings"),
        ("rerank", "embed", "cannot make embeddings; it can rerank documents, through /v1/rerank"),
        ("generate", "embed", "cannot make embeddings; it can generate text, through /v1/chat"),
    ],
)
def test_the_wrong_task_is_told_what_the_model_can_do(can, asked, hint):
    world = cluster(1, can)
    world.ask(0) if asked == "generate" else world.embed(0, [5], task=asked)
    assert world.failure.startswith("InvalidRequest") and hint in world.failure
    assert not world.running


def test_a_prompt_that_came_before_an_embedding_worker_is_not_sent_to_it():
    world = cluster(0)
    world.ask(0)
    join(world, 0)
    assert not world.running and "it can make embeddings" in world.failure


def test_more_dimensions_than_the_model_has_are_refused():
    world = cluster(1)
    world.embed(0, [5], dimensions=9)
    assert "dimensions must be at most 8" in world.failure
