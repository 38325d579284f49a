"""The Messages API, checked against the types of the `anthropic` package."""

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.frontend.samples import ANTHROPIC_HISTORY, SCHEMA
from tests.support.http import stream
from tests.support.scripted_model import ANSWER, RESULT, THOUGHT
from tokenloom.frontend.anthropic.bodies import MessagesBody
from tokenloom.frontend.anthropic.history import to_messages
from tokenloom.frontend.api.bodies import read_body
from tokenloom.frontend.api.caller import Caller

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": SCHEMA}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.fixture
def api(scripted):
    with anthropic.Anthropic(base_url=scripted.url, api_key="a", max_retries=0) as api:
        yield api


@pytest.fixture
def ask(api, web):
    """The message, which must be the same whole and through the package's accumulator."""

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    def ask(*texts, **asked):
        asked = {"model": "claude", "max_tokens": 99, "messages": turns(*texts)} | asked
        whole = Message.model_validate(web.post(PATH, json=asked).json())
        kinds = [EVENT.validate_python(event).type for event in stream(web, PATH, asked)]
        assert kinds.count("content_block_start") == kinds.count("content_block_stop") > 0
        assert [kinds[0], *kinds[-2:]] == ["message_start", "message_delta", "message_stop"]
        with api.messages.stream(**asked) as events:
            assert essence(events.get_final_message()) == essence(whole)
        return whole

    return ask


@pytest.mark.parametrize("eager", [False, True])
def test_thinking_and_a_call_are_blocks(ask, eager):
    message = ask("Weather?", tools=[WEATHER | {"eager_input_streaming": eager}])
    thought, call = message.content
    assert thought.thinking == THOUGHT and thought.signature
    assert (call.name, call.input, message.stop_reason) == (
        "weather",
        {"city": "Paris"},
        "tool_use",
    )


def test_arguments_that_are_not_json_do_not_break_the_client(ask):
    (call,) = ask("Weather?", "!", tools=[WEATHER]).content
    assert call.input == {"INVALID_JSON": '{"city": Paris}'}


def test_a_last_turn_of_the_assistants_is_continued_until_each_kind_of_stop(ask):
    message = ask("Count.", "#", stop_sequences=["three"])
    assert message.content[0].text == "one two "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "three")
    assert ask("Count.", "#", max_tokens=2).stop_reason == "max_tokens"
    assert ask("a" * 4050, "#").stop_reason == "model_context_window_exceeded"
    assert ask(RESULT).stop_reason == "end_turn"


def test_a_thinking_budget_is_kept_or_named(ask, web):
    thinking = {"type": "enabled", "budget_tokens": 1}
    assert ask("Weather?", thinking=thinking).content[0].thinking == THOUGHT[:6]
    body = {"messages": turns("Weather?"), "thinking": thinking}
    response = web.post(PATH, json=body | {"tools": [WEATHER | {"strict": True}], "max_tokens": 9})
    assert response.is_success and response.headers["x-ignored-fields"] == "thinking.budget_tokens"


def test_a_forced_tool_and_a_schema(ask):
    clock = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
    forced = {"tools": [WEATHER, clock], "tool_choice": {"type": "tool", "name": "clock"}}
    assert ask(RESULT, **forced).content[-1].name == "clock"
    wanted = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    assert ask(RESULT, output_config=wanted).content[0].text == "[1]"


def test_usage_counts_the_cache_apart_and_adds_up_to_count_tokens(api):
    def asked(stamp):
        system = f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};Be brief, for the cache."
        return {"model": "claude", "system": system, "messages": turns(RESULT)}

    count = api.messages.count_tokens(**asked("a")).input_tokens
    first, second = (api.messages.create(max_tokens=9, **asked(stamp)) for stamp in ("bb", "ccc"))
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == count
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (1, count - 1)
    assert second.content[0].text == ANSWER and first.id != second.id and second._request_id


def test_blocks_become_messages_with_results_before_the_users_text():
    caller = Caller(None, "")
    body = read_body({"messages": ANTHROPIC_HISTORY, "system": "Hi"}, MessagesBody, caller)
    messages = to_messages(body, caller)
    assert [(each["role"], each["content"]) for each in messages] == [
        ("system", "Hi"),
        ("user", "Doc\nWhat is the weather?"),
        ("assistant", "Let me see."),
        ("tool", "Error: Hi"),
        ("user", "Hi"),
    ]
    assert messages[2]["reasoning_content"] == "Hmm." and messages[2]["tool_calls"][0]["id"] == "a"
    assert list(caller.ignored) == ["content.server_tool_use"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a" * 5000, "prompt is too long: 5019 tokens > 4095 maximum"),
        ([{"type": "image", "source": {}}], "of the type base64 or url"),
        ([{"type": "text"}], "a 'text' block lacks a field"),
    ],
    ids=["long", "image", "broken"],
)
def test_errors_have_anthropics_shape(web, content, cause):
    response = web.post(PATH, json={"messages": turns(content), "stream": True})
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert cause in error.message


def test_the_package_lists_models_and_finds_one_by_an_alias(api):
    (model,) = api.models.list()
    assert type(model).model_validate(model.to_dict()).id == "scripted"
    assert api.models.retrieve("claude").id == "scripted"
