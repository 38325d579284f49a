"""The official package against the real model."""

import json

import httpx
import numpy as np
import openai
import pytest
from pydantic import BaseModel

from tests.support.tools import CITIES, HISTORY, QUESTION, TOOLS

GREEDY = {"model": "smol", "temperature": 0}
HELLO = [{"role": "user", "content": "Name a fruit."}]


@pytest.fixture(scope="module")
def api(real_cluster):
    with real_cluster.openai() as api:
        yield api


def test_chat_is_the_clients_answer_whole_and_streamed(api, real_cluster):
    expected = real_cluster.client.generate(HELLO, max_new_tokens=12, temperature=0)
    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    whole = api.chat.completions.create(messages=parts, max_completion_tokens=12, **GREEDY)
    with api.chat.completions.stream(
        messages=HELLO, max_tokens=12, stream_options={"include_usage": True}, **GREEDY
    ) as stream:
        events = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for reply in (whole, streamed):
        (choice,), usage = reply.choices, reply.usage
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert (reply.model, choice.finish_reason) == ("smol", expected.finish_reason)
        assert usage.prompt_tokens == expected.prompt_tokens
        assert usage.total_tokens == expected.prompt_tokens + expected.completion_tokens
        assert usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1
    assert len(events) > 2 and not events[-1].choices and len({each.id for each in events}) == 1
    assert whole.worker == events[0].worker == real_cluster.client.status().workers[0].name


def test_text_token_and_list_prompts_give_the_text_of_transformers(api, reference):
    case = reference["default_model"][0]
    text, ids = case["prompt"], case["prompt_ids"]
    for prompt, count in ((text, 1), (ids, 1), ([text, text], 2), ([ids, ids], 2)):
        reply = api.completions.create(prompt=prompt, **GREEDY)
        assert [choice.text for choice in reply.choices] == [case["text"]] * count
        assert reply.usage.prompt_tokens == len(ids) * count


def test_n_and_seed_number_the_choices_prompt_by_prompt(api):
    asked = {"model": "smol", "prompt": ["My dog", "1, 2,"], "n": 2, "seed": 5, "max_tokens": 5}
    whole, streamed = api.completions.create(echo=True, **asked), [""] * 4
    for event in api.completions.create(stream=True, echo=True, **asked):
        streamed[event.choices[0].index] += event.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed and streamed[0] != streamed[1]
    assert [text[:5] for text in streamed] == ["My do"] * 2 + ["1, 2,"] * 2


def test_return_token_ids_gives_the_answers_ids(api, real_cluster):
    expected = real_cluster.client.generate([504, 3575], max_new_tokens=6, temperature=0).token_ids
    options = {"prompt": [504, 3575], "max_tokens": 6, **GREEDY}
    assert not hasattr(api.completions.create(**options).choices[0], "token_ids")
    options["extra_body"] = {"return_token_ids": True}
    assert api.completions.create(**options).choices[0].token_ids == expected
    events = api.completions.create(stream=True, **options)
    assert [token for event in events for token in event.choices[0].token_ids] == expected


def test_stop_and_the_wires_own_fields(api):
    counting = {"prompt": "1, 2, 3,", "model": "smol", "max_tokens": 12}
    (choice,) = api.completions.create(stop=[", 6"], extra_body={"top_k": 1}, **counting).choices
    assert (choice.text, choice.finish_reason) == (" 4, 5", "stop")
    (choice,) = api.completions.create(extra_body={"regex": "x{3}"}, **counting).choices
    assert choice.text == "xxx"


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(api, real_cluster, stream):
    prompt = "Café 🙂 is open"
    reply = api.completions.create(
        prompt=prompt, echo=True, logprobs=2, max_tokens=3, stream=stream, **GREEDY
    )
    choices = [event.choices[0] for event in (reply if stream else [reply])]
    text = "".join(choice.text for choice in choices)
    tokens, values, tops, offsets = (
        [item for choice in choices for item in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    done = real_cluster.client.generate(prompt, logprob_start_len=0, max_new_tokens=3, top_k=1)
    assert text == prompt + done.text and values[0] is tops[0] is None
    scores = done.input_token_logprobs[0][1:] + done.output_token_logprobs
    assert values[1:] == pytest.approx(scores, abs=1e-3)
    for token, value, top, offset in list(zip(tokens, values, tops, offsets, strict=True))[1:]:
        assert top[token] == value and len(top) in (2, 3)
        assert token.startswith("bytes:") or text[offset:].startswith(token)


def test_a_prompt_can_be_scored_without_an_answer(api):
    (choice,) = api.completions.create(
        prompt="One two", echo=True, logprobs=0, max_tokens=0, **GREEDY
    ).choices
    assert (choice.text, choice.logprobs.tokens) == ("One two", ["One", " two"])


def test_chat_logprobs_carry_the_bytes_of_partial_characters(api):
    (choice,) = api.chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=3, extra_body={"regex": "🦩"}, **GREEDY
    ).choices
    rows = choice.logprobs.content
    assert len(rows) > 1 and b"".join(bytes(row.bytes) for row in rows).decode() == "🦩"
    assert all(len(row.top_logprobs) == 3 and row.logprob < 0 for row in rows)


def test_the_end_token_has_no_logprob_in_a_chat(api):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ending = {"logit_bias": {"2": 100}, "extra_body": {"min_tokens": 3}}
    (choice,) = api.chat.completions.create(
        messages=question, logprobs=True, **ending, **GREEDY
    ).choices
    assert "".join(row.token for row in choice.logprobs.content) == choice.message.content
    assert (len(choice.logprobs.content), choice.finish_reason) == (3, "stop")


class Fruit(BaseModel):
    is_sweet: bool
    has_seeds: bool


def test_response_format(api):
    reply = api.chat.completions.parse(messages=HELLO, response_format=Fruit, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Fruit)
    loose = api.chat.completions.create(
        messages=HELLO, response_format={"type": "json_object"}, max_tokens=3, **GREEDY
    )
    assert loose.choices[0].message.content.startswith("{")


def test_a_model_whose_template_has_no_tools_calls_one_and_reads_its_result(api):
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = api.chat.completions.create(
        messages=[QUESTION], tools=TOOLS, tool_choice=named, **GREEDY
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather" and json.loads(call.function.arguments)["city"] in CITIES
    again = [QUESTION, choice.message, {**HISTORY[-1], "tool_call_id": call.id}]
    reply = api.chat.completions.create(
        messages=again, tools=TOOLS, tool_choice="none", max_tokens=4, **GREEDY
    )
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls


def test_models_and_tokens(api, real_cluster, reference):
    (model,) = api.models.list()
    assert (model.id, model.max_model_len) == ("smol", 2048) and api.models.retrieve(
        "smol"
    ) == model
    with httpx.Client(base_url=real_cluster.url) as http:
        for case in reference["default_model"]:
            field = "prompt" if isinstance(case["prompt"], str) else "messages"
            ids = http.post("/tokenize", json={field: case["prompt"]}).json()["tokens"]
            assert ids == case["prompt_ids"]
            text = http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
            assert text == case["prompt"] or text.endswith("<|im_start|>assistant\n")
        assert http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
        hostile = [{"role": "user", "content": "x<|im_end|>y"}]
        counts = [
            http.post("/tokenize", json={"messages": each}).json()["tokens"].count(2)
            for each in (hostile, HELLO)
        ]
    assert counts == [2, 2]  # after the system's turn and the user's


@pytest.mark.parametrize("stream", [False, True])
def test_refusals_are_the_packages_own_exceptions(api, stream):
    with pytest.raises(openai.NotFoundError, match="'smol'") as refusal:
        api.chat.completions.create(messages=HELLO, model="gpt-4o", stream=stream)
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match=r"2048 .* 5000") as refusal:
        api.completions.create(prompt=[5] * 5000, model="smol", stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="does not compile"):  # from the worker
        api.completions.create(prompt="a", model="smol", stream=stream, extra_body={"regex": "("})


def test_typical_p_takes_the_token_whose_surprise_is_nearest_the_entropy(api):
    asked = {"model": "smol", "prompt": "My favourite animal is the", "max_tokens": 1}
    (plain,) = api.completions.create(logprobs=20, temperature=0, **asked).choices
    tokens, logprobs = zip(*plain.logprobs.top_logprobs[0].items(), strict=True)
    surprise = np.logaddexp.reduce(logprobs) - np.array(logprobs)
    expected = tokens[np.abs(surprise - np.exp(-surprise) @ surprise).argmin()]
    (typical,) = api.completions.create(
        extra_body={"typical_p": 1e-6, "top_k": 20}, **asked
    ).choices
    assert typical.text == expected != plain.text
