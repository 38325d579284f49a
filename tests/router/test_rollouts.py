"""Other weights, another vocabulary or another template under one name."""

import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Accepted, Describe
from tokenloom.protocol.engine.handshake import WorkerFacts
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.runtime.prefix_tree import pack

CHANGES = [{"weights": "2"}, {"words": "new"}, {"chat_template": "2"}, {"header_hash": "2"}]


def join(world, index, words="old", weights="1", **facts):
    facts = {"vocabulary_hash": words, "vocabulary": words.encode(), "name": "chat", **facts}
    world.join(index, tokenloom=WorkerFacts(weights_hash=weights, **facts))


def ask(world, **fields):
    """Where the call has gone, or None if it waits."""
    before, world.calls = set(world.running), world.calls + 1
    world.ask(world.calls, "text", fields={"version": 2, **fields})
    tokenize(world)
    return next((index for rid, (index, _) in world.running.items() if rid not in before), None)


def tokenize(world):
    while world.jobs:
        world.state.prompt_encoded(world.jobs.popitem()[0], pack([2]))
    world.settle()


@pytest.fixture
def world():
    world = World(workers=0, vocabulary=None)
    join(world, 0)
    world.load_vocabularies()
    world.wait(limits.REJOIN_SECONDS)
    return world


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
def test_new_calls_go_to_the_new_revision_and_the_old_one_finishes_its_own(world, change):
    assert ask(world) == 0
    join(world, 1, **change)
    assert ask(world) == 0  # while its tokenizer loads
    world.load_vocabularies()
    assert ask(world) == 1
    assert [worker.is_outdated for worker in world.state.status().workers] == [True, False]
    world.emit_rows(0, world.on(0), [2])
    world.report(0, is_leaving=True)
    assert len(world.on(0)) == 2 and not world.drained
    for index in range(2):
        world.emit_rows(index, world.on(index), [2], LENGTH)
    world.wait(0.1)
    assert world.drained == [0] and world.text == "old" * 4 + change.get("words", "old")
    world.wait(limits.CLUSTER_WAIT_SECONDS)
    (model,) = world.state.status().models
    assert model.generated_tokens == 5 and world.unloaded == ["chat"]
    world.assert_nothing_is_left()
    assert not world.state.needs_ticks


def test_a_worker_of_the_first_release_is_taken_to_have_the_same_weights(world):
    join(world, 1, weights="")
    assert len(world.state.models.pools) == 1 and {ask(world), ask(world)} == {0, 1}


def test_the_newest_is_the_one_that_started_last_whichever_joins_last(world):
    join(world, 1, weights="0", age_seconds=3600)
    world.load_vocabularies()
    assert ask(world) == 0


def test_early_in_a_large_rollout_the_old_workers_take_what_would_wait_long(world):
    for index in (1, 2):
        join(world, index)
    join(world, 3, weights="2")
    world.load_vocabularies()
    places = [ask(world) for _ in range(12)]
    assert places[:8] == [3] * 6 + [None] * 2 and set(places[8:]) == {0, 1, 2}


def test_a_new_revision_that_fails_leaves_the_calls_to_the_old_one(world):
    join(world, 1, weights="2")
    world.load_vocabularies()
    ask(world)
    world.emit([], failed := FinishDetails.aborted("NaN", 500))
    tokenize(world)
    world.answer_probes(failed)
    assert world.on(0) and ask(world) == 0 and world.state.status().ready


def test_a_call_that_waited_for_the_old_model_is_tokenized_afresh_and_its_ids_are_refused(world):
    world.lose(0)
    ask(world)
    world.ask(99, [2], fields={"model": "chat"})
    join(world, 1, words="new")
    world.load_vocabularies()
    assert "tokenize the prompt again" in world.failure and len(world.jobs) == 1
    tokenize(world)
    world.emit([2], LENGTH)
    assert world.text == "new"


def test_an_answer_whose_revision_is_gone_fails_rather_than_go_on_in_another(world):
    ask(world)
    world.emit([2])
    join(world, 1, weights="2")
    world.load_vocabularies()
    world.lose(0)
    for seconds in (0, limits.CLUSTER_WAIT_SECONDS):
        assert not world.running
        world.wait(seconds)
    assert "model changed" in world.failure
    world.assert_nothing_is_left()


def test_a_client_resumes_and_describes_the_revision_that_accepted_it(world):
    ask(world)
    (accepted,) = [each for each in world.replies[b"client"] if isinstance(each, Accepted)]
    join(world, 1, words="new")
    world.load_vocabularies()
    assert ask(world, resume={0: [2]}, revision=accepted.revision) == 0
    for fingerprint in (accepted.fingerprint, ""):
        world.tell(Describe(0, "chat", fingerprint), b"asker")
    assert [each.info.pieces[2] for each in world.replies[b"asker"]] == [b"old", b"new"]


def test_the_last_worker_finishes_what_came_before_it_was_told_to_stop_and_takes_no_more(world):
    for _ in range(8):  # running and queued
        ask(world)
    world.report(0, is_leaving=True)
    world.wait(0.1)
    ask(world)
    assert not world.state.status().ready
    while world.running:
        world.emit([2], LENGTH)
    world.wait(0.1)
    assert len(world.chunks) == 8 and world.drained == [0]
    assert world.state.status().queued_requests == 1


def test_the_number_of_revisions_is_limited(world):
    for index in range(1, limits.MAX_REVISIONS + 1):
        join(world, index, weights=f"w{index}")
    assert world.refused == [limits.MAX_REVISIONS]


def test_a_new_vocabulary_that_does_not_load_changes_nothing(world):
    join(world, 1, words="new")
    world.state.vocabulary_loaded(world.loading.popitem()[0], "it is damaged")
    assert world.refused == [1] and ask(world) == 0
