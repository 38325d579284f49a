"""Logprobs of the real F32 model, held to those of `transformers`."""

import asyncio

import numpy as np
import pytest

from tokenloom import InvalidRequest

TOLERANCE = 1e-3


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


async def test_prompt_and_output_logprobs_are_those_of_transformers(client, reference):
    async def check(case):
        options = {"logprob_start_len": 0, "top_logprobs_num": 3, "ignore_eos": True}
        done = await client.generate(case["prompt"], max_new_tokens=16, temperature=0, **options)
        (first, *prompt), ids = done.input_token_logprobs
        (first_row, *prompt_rows), (first_ids, *prompt_ids) = done.input_top_logprobs
        rows, row_ids = done.output_top_logprobs
        assert (first, first_row, first_ids, ids) == (None, None, None, case["prompt_ids"])
        assert_close(prompt + done.output_token_logprobs, case["logprobs"])
        assert_close(prompt_rows + rows, case["top_logprobs"])
        assert prompt_ids + row_ids == case["top_ids"]

    await asyncio.gather(*map(check, reference["default_model"]))


async def test_no_new_tokens_scores_a_prompt_from_the_given_start(client, reference):
    case = reference["default_model"][0]
    text = case["prompt_ids"] + case["output_ids"]
    await client.generate(text, max_new_tokens=1)  # a cached prompt must be scored all the same
    done = await client.generate(text, max_new_tokens=0, logprob_start_len=6)
    values, ids = done.input_token_logprobs
    assert (done.token_ids, done.finish_reason, ids, values[0]) == ([], "length", text[6:], None)
    assert_close(values[1:], case["logprobs"][6:])


async def test_logprobs_are_raw_whatever_the_sampling(client, reference):
    case = reference["default_model"][0]
    best, second, _ = case["top_ids"][len(case["prompt_ids"]) - 1]
    steering = {"logit_bias": {best: -100, second: 100}, "temperature": 0.3, "top_k": 5}
    done = await client.generate(case["prompt"], max_new_tokens=1, logprobs=2, **steering)
    expected = case["top_logprobs"][len(case["prompt_ids"]) - 1]
    assert (done.token_ids, done.output_top_logprobs[1]) == ([second], [[best, second]])
    assert_close(done.output_token_logprobs, expected[1:2])


async def test_prompt_logprobs_come_once_and_only_to_those_who_ask(client):
    async def chunks(**options):
        stream = client.stream("Hi there", max_new_tokens=4, stream_interval=1, **options)
        return [chunk async for chunk in stream]

    asked, plain = await asyncio.gather(
        chunks(logprob_start_len=0, ignore_eos=True), chunks(ignore_eos=True)
    )
    assert [bool(chunk.input_token_logprobs) for chunk in asked] == [True, False, False, False]
    assert not any(chunk.input_token_logprobs or chunk.output_token_logprobs for chunk in plain)


async def test_each_byte_token_of_a_character_has_its_own_logprob(tiny_client):
    done = await tiny_client.generate("Hi", regex="🙂", return_logprob=True)
    assert (done.text, bytes(done.token_ids)) == ("🙂", "🙂".encode())
    assert len(done.output_token_logprobs) == 4


async def test_a_prompt_of_many_steps_is_scored_like_its_parts(tiny_client):
    prompt = np.random.default_rng(0).integers(256, size=1500).tolist()
    whole, tail = [
        await tiny_client.generate(prompt, max_new_tokens=0, logprob_start_len=start)
        for start in (0, 1400)
    ]
    assert whole.input_token_logprobs[1] == prompt
    assert_close(whole.input_token_logprobs[0][1401:], tail.input_token_logprobs[0][1:])


@pytest.mark.parametrize("options", [{"top_logprobs_num": 65}, {"logprob_start_len": 2}])
async def test_impossible_logprobs_are_refused_by_name(tiny_client, options):
    with pytest.raises(InvalidRequest, match=next(iter(options))):
        await tiny_client.generate([1, 2], **options)
