"""A chat is one call, and token ids go only to the vocabulary that they are of."""

import json

import pytest

from tests.support.router_world import LENGTH, VOCABULARY, World
from tests.support.tools import QUESTION, TOOLS
from tokenloom.protocol.client_wire import Accepted, Chunks, Describe
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.model_info import vocabulary_of
from tokenloom.router.client.options import make_chat_call, make_generate
from tokenloom.runtime.prefix_tree import pack

THINKER = Vocabulary([*VOCABULARY.pieces, b"<think>"], [0, 1], [1], adds_space=True)


def chat(world, prompt, **options):
    world.tell(make_chat_call([QUESTION], None, options, stream=True))
    job, _ = world.jobs.popitem()
    world.state.prompt_encoded(job, pack(prompt))
    world.settle()


def test_one_message_starts_a_chat_and_its_token_ids_never_reach_the_client():
    world = World()
    chat(world, [2, 3])
    ((_, sent),) = world.running.values()
    world.emit([2], LENGTH)
    assert sent.input_ids == [2, 3] and sent.sampling_params.structural_tag is None
    assert [type(reply) for reply in world.replies[b"client"]] == [Accepted, Chunks]
    world.assert_nothing_is_left()


@pytest.mark.parametrize(("prompt", "closing"), [([2], None), ([2, 5], "</think>")])
def test_the_router_chooses_the_grammar_from_the_rendered_prompt(prompt, closing):
    world = World(vocabulary=THINKER)
    chat(world, prompt, tools=TOOLS, tool_choice="required")
    ((_, sent),) = world.running.values()
    grammar = json.dumps(json.loads(sent.sampling_params.structural_tag))
    assert "<tool_call>" in grammar and ("</think>" in grammar) == bool(closing)
    assert world.replies[b"client"][0].open_reasoning == closing


def test_a_chat_whose_options_do_not_go_together_is_refused_and_forgotten():
    world = World()
    chat(world, [2], tools=TOOLS, tool_choice="required", stop="x")
    assert "stop could break" in world.failure and not world.running
    world.assert_nothing_is_left()


def model_of(world):
    world.tell(Describe(0), b"asker")
    return world.replies[b"asker"][0].info


def test_token_ids_are_refused_by_a_model_with_another_vocabulary():
    before, after = World(), World(vocabulary=THINKER)
    call = make_generate([2], {"model": model_of(before)}, stream=True)
    for world in (before, after):
        world.tell(call)
    assert before.running and not after.running
    assert "tokenize the prompt again" in after.failure


def test_a_resumed_answer_fails_rather_than_go_on_in_another_vocabulary():
    call, world = make_generate([2], {}, stream=True), World(vocabulary=THINKER)
    call.resume, call.vocabulary = {0: [3]}, vocabulary_of(model_of(World()).fingerprint)
    world.tell(call)
    assert world.failure == "RequestFailed: the cluster's model changed during the request"
