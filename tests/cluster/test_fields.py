"""Request fields that shape an answer, through real processes."""

from pathlib import Path

import pytest

from tokenloom import FinishDetails, InvalidRequest

COUNTING = "1, 2, 3, 4,"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


async def test_n_answers_differ_and_are_those_of_consecutive_seeds(client):
    options = {"max_new_tokens": 8, "ignore_eos": True}
    choices = (await client.generate("Once upon a time", n=3, seed=5, **options)).choices
    alone = await client.generate("Once upon a time", seed=7, **options)
    assert len({done.text for done in choices}) == 3 and choices[2].text == alone.text


async def test_stream_interval_sets_the_size_of_chunks(client):
    # Each number is new, so no draft is accepted and added to a chunk.
    stream = client.stream(COUNTING, max_new_tokens=10, temperature=0, stream_interval=4)
    chunks = [chunk async for chunk in stream]
    assert [len(chunk.token_ids) for chunk in chunks] == [4, 4, 2]
    assert chunks[-1].finish_details == FinishDetails("length", length=10)


async def test_no_stop_trim_shows_the_stop_and_skip_special_tokens_hides_markers(client):
    shown = {"no_stop_trim": True, "temperature": 0}
    assert (await client.generate(COUNTING, stop=", 7", **shown)).text == " 5, 6, 7"
    hidden = await client.generate(QUESTION, **shown)
    spelled = await client.generate(QUESTION, skip_special_tokens=False, **shown)
    assert spelled.text == hidden.text + "<|im_end|>"


async def test_thinking_budget_closes_the_block_and_the_answer_goes_on(tiny_client):
    options = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
    free = await tiny_client.generate("Why?<think>", **options)
    cut = await tiny_client.generate("Why?<think>", thinking_budget=5, **options)
    assert cut.token_ids[:13] == [*free.token_ids[:5], *b"</think>"]
    assert cut.completion_tokens == 20
    unopened = await tiny_client.generate("Why?", thinking_budget=0, **options)
    assert "</think>" not in unopened.text


async def test_an_unknown_option_is_refused_with_a_suggestion(tiny_client):
    with pytest.raises(InvalidRequest, match="did you mean max_new_tokens"):
        await tiny_client.generate("Hi", max_tokens=3)


def test_frames_that_are_sent_during_the_next_step_are_all_there(
    cluster, tiny_model, tiny_cluster, monkeypatch
):
    monkeypatch.chdir(Path(__file__).parents[2])
    cluster.serve(
        tiny_model, "--speculate=off", "--plugin=tests.support.plugins:pretend_to_have_a_gpu"
    )
    cluster.ready()
    options = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
    chunks = list(cluster.client.stream("Hi", **options))
    expected = tiny_cluster.client.generate("Hi", **options).token_ids
    assert [chunk.token_ids for chunk in chunks] == [[token] for token in expected]
