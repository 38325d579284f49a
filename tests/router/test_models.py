"""Several models behind one router."""

import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Describe, TextPrompt, Tokenize
from tokenloom.protocol.detokenizer_wire import DetokenizerHello
from tokenloom.protocol.engine.handshake import WorkerFacts
from tokenloom.runtime.prefix_tree import pack


def join(world, index, name, **facts):
    """Each model spells token 2 as its own name."""
    facts = WorkerFacts(name=name, vocabulary_hash=name, vocabulary=name.encode(), **facts)
    world.join(index, tokenloom=facts, instance_id=f"w{index}")
    world.load_vocabularies()


@pytest.fixture
def world():
    world = World(workers=0, vocabulary=None)
    join(world, 0, "a")
    join(world, 1, "b")
    world.wait(limits.REJOIN_SECONDS)
    return world


def ask(world, call_id, model, **fields):
    world.ask(call_id, fields={"model": model, **fields})


def test_a_full_model_does_not_hold_up_another_and_each_has_its_own_words(world):
    for call_id in range(50):
        ask(world, call_id, "a")
    ask(world, 50, "b")
    world.tell(DetokenizerHello(), b"detokenizer")  # which has to be told of both again
    while world.running:
        world.emit([2], LENGTH, rid=next(reversed(world.running)))
    assert world.text == "b" + "a" * 50
    assert {(c.origin.model, c.origin.worker) for c in world.chunks} == {("a", "w0"), ("b", "w1")}
    world.assert_nothing_is_left()


@pytest.mark.parametrize(("name", "kind"), [("c", "UnknownModel"), ("", "InvalidRequest")])
def test_a_wrong_or_missing_name_lists_the_models(world, name, kind):
    ask(world, 0, name)
    assert world.failure.startswith(kind) and "'a', 'b'" in world.failure
    world.assert_nothing_is_left()


def test_a_request_moves_only_to_a_worker_of_its_own_model(world):
    ask(world, 0, "a")
    world.emit([2])
    world.lose(0)
    assert not world.running
    join(world, 2, "a")
    world.emit([2], LENGTH)
    assert world.text == "aa" and [chunk.origin.worker for chunk in world.chunks] == ["w0", "w2"]


def test_after_a_restart_calls_wait_for_their_models_workers_to_rejoin():
    world = World(workers=0, vocabulary=None)
    join(world, 0, "a")
    ask(world, 0, "b")
    ask(world, 1, "c", resume={0: [2]})
    join(world, 1, "b")
    assert [number for number, _ in world.running.values()] == [1]
    world.emit([2], LENGTH)
    world.wait(limits.CLUSTER_WAIT_SECONDS - 1)
    join(world, 2, "c")
    assert [number for number, _ in world.running.values()] == [2]


def test_a_nameless_call_that_has_not_begun_goes_to_the_model_that_replaces_its_own():
    world = World(workers=0, vocabulary=None)
    join(world, 0, "a")
    world.lose(0)
    ask(world, 0, "")
    join(world, 1, "b")
    world.emit([2], LENGTH)
    assert world.text == "b"


def test_a_model_without_workers_is_unavailable_and_in_the_end_forgotten(world):
    world.lose(0)
    ask(world, 0, "a")
    world.wait(0)
    world.wait(limits.CLUSTER_WAIT_SECONDS)
    assert "no worker for 'a'" in world.failure and world.state.needs_ticks
    world.replies.clear()
    world.wait(limits.RETIRE_SECONDS)
    ask(world, 1, "a")
    assert world.failure.startswith("UnknownModel") and world.unloaded == ["a"]
    assert not world.state.needs_ticks


def test_an_expected_model_is_waited_for_however_late_it_is():
    world = World(workers=0, vocabulary=None, expect=["b"])
    join(world, 0, "a")
    for _ in range(2):
        world.wait(limits.RETIRE_SECONDS)
    ask(world, 0, "b")
    join(world, 1, "b")
    world.emit([2], LENGTH)
    assert world.text == "b"


def test_the_number_of_models_is_limited(world, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODELS", 2)
    world.join(2, tokenloom=WorkerFacts(name="c", vocabulary=b"c"))
    assert world.refused == [2] and world.loaded == [b"a", b"b"]


def test_the_newest_workers_template_counts_and_changes_the_fingerprint(world):
    world.tell(Describe(0, "a"))
    join(world, 2, "a", chat_template="tools [TOOL_CALLS]")
    world.tell(Describe(1, "a"))
    world.tell(Tokenize(2, TextPrompt("x"), "a"))
    world.state.prompt_encoded(world.jobs.popitem()[0], pack([2]))
    world.settle()
    before, after, tokens = world.replies[b"client"]
    assert (before.info.tool_format, after.info.tool_format) == ("hermes", "mistral")
    assert tokens.fingerprint == after.info.fingerprint != before.info.fingerprint
    world.assert_nothing_is_left()


def test_latencies_are_counted_once_for_each_token(world):
    ask(world, 0, "a")
    for seconds, tokens in ((0.5, [2]), (0.3, [2, 2, 2]), (0.02, [2])):
        world.wait(seconds)
        world.emit(tokens)
    ours, others = (model.latencies for model in world.state.status().models)
    seen = [(sum(h.counts), h.sum) for h in (ours.queue, ours.first_token, ours.between_tokens)]
    assert seen == [(1, 0), (1, pytest.approx(0.5)), (4, pytest.approx(0.32))]
    assert not any(others.first_token.counts)
