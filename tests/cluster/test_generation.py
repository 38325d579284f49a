"""Answers of the real F32 model, through real processes."""

import asyncio

import pytest

from tests.support.same_text import assert_same_greedy
from tokenloom import FinishDetails, InvalidRequest
from tokenloom.models.load_tokenizer import load_tokenizer
from tokenloom.models.resolve import resolve_tokenizer

COUNTING = "1, 2, 3, 4,"
YES_OR_NO = [{"role": "user", "content": "What is the capital of France?"}]


async def test_greedy_answers_are_those_of_transformers(client, reference):
    for case in reference["default_model"]:
        done = await client.generate(
            case["prompt"], max_new_tokens=len(case["output_ids"]), temperature=0, ignore_eos=True
        )
        assert (done.token_ids, done.text) == (case["output_ids"], case["text"])
        assert (done.prompt_tokens, done.finish_reason) == (len(case["prompt_ids"]), "length")


async def test_32_concurrent_requests_each_give_what_they_give_alone(client, f32_model):
    tokenizer = load_tokenizer(resolve_tokenizer(str(f32_model)))
    topics = ["rivers", "bread", "chess", "winter", "Python", "the Moon", "jazz", "bees"]
    forms = ["Facts about {}:", "A poem on {}\n\n", "Why do people like {}? Because", "{} is"]
    prompts = [tokenizer.encode(form.format(topic), True) for topic in topics for form in forms]
    calls = [
        {"prompt": prompt, "max_new_tokens": 10 + n % 7, "temperature": 0}
        for n, prompt in enumerate(prompts)
    ]
    together = await asyncio.gather(*(client.generate(**call) for call in calls))
    assert len({done.text for done in together}) > 24
    for call, done in zip(calls, together, strict=True):
        alone = await client.generate(**call)
        assert_same_greedy(f32_model, call["prompt"], alone.token_ids, done.token_ids)


async def test_a_seed_gives_the_same_text_alone_and_in_a_crowd(client):
    def story(seed):
        return client.generate("Once upon a time", max_new_tokens=16, temperature=0.9, seed=seed)

    alone = await story(7)
    crowd = await asyncio.gather(*map(story, range(8)))
    assert crowd[7].text == alone.text
    assert len({done.text for done in crowd}) > 4


async def test_a_chat_streams_and_ends_at_its_hidden_end_token(client):
    chunks = [chunk async for chunk in client.stream(YES_OR_NO, temperature=0)]
    text = "".join(chunk.text for chunk in chunks)
    assert "Paris" in text and "<|" not in text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert len(chunks) > 1 and chunks[-1].finish_details == FinishDetails("stop", matched=2)


async def test_a_stop_string_cuts_the_text_and_stops_the_worker(client, real_cluster):
    before = real_cluster.idle().workers[0].generated_tokens
    done = await client.generate(COUNTING, stop=[", 7"], temperature=0, ignore_eos=True)
    assert (done.text, done.finish_details) == (" 5, 6", FinishDetails("stop", matched=", 7"))
    assert real_cluster.idle().workers[0].generated_tokens - before < 200  # of a possible 2,000


async def test_held_text_is_flushed_at_the_length_limit(client):
    done = await client.generate(COUNTING, stop="5, six", max_new_tokens=3, temperature=0)
    assert (done.text, done.finish_reason) == (" 5,", "length")


async def test_characters_that_span_tokens_arrive_whole(client):
    stream = client.stream("🦩" * 6, max_new_tokens=6, temperature=0, stream_interval=1)
    texts = [chunk.text async for chunk in stream]
    assert "" in texts and set("".join(texts)) == {"🦩"}


async def test_sampling_options_reach_the_model(client):
    async def count(**options):
        return await client.generate(COUNTING, **{"max_new_tokens": 6, "temperature": 0} | options)

    plain = await count()
    space, five, comma = plain.token_ids[:3]
    assert plain.text == " 5, 6,"
    assert five not in (await count(logit_bias={five: -100})).token_ids
    assert (await count(stop_token_ids=[comma])).text == " 5"
    assert (await count(stop_token_ids=[comma], min_new_tokens=4)).token_ids[2] != comma
    assert (await count(repetition_penalty=2)).token_ids[0] != space
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert (await count(temperature=5, **narrow)).text == plain.text


async def test_a_prompt_that_cannot_fit_is_refused_with_both_numbers(client):
    with pytest.raises(InvalidRequest, match=r"5000 tokens.*2048"):
        await client.generate([100] * 5000)
    with pytest.raises(InvalidRequest, match="at most 2047"):
        await client.generate("Hi", max_new_tokens=2048)
