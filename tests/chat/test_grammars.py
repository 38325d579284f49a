"""The description that reads a format also makes its grammar."""

import json
import random
import re
from functools import cache

import llguidance
import numpy as np
import pytest
from jsonschema import validate

from tests.chat.samples import QUESTION, SCHEMA, TOOLS, assistant
from tests.chat.test_round_trip import THINKING, THOUGHT, answers, writes_calls, written
from tests.support.chat_templates import VOCABULARIES, calls_of
from tests.support.real_schemas import REAL_SCHEMAS
from tokenloom import InvalidRequest
from tokenloom.router.chat.plan import find_open_reasoning
from tokenloom.router.chat.writer import write_calls
from tokenloom.worker.grammar.tokens import guidance_tokenizer
from tokenloom.worker.grammar.translation import translate

# One template for each way to write arguments.
SHAPES = ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "deepseek-ai-DeepSeek-V3.2", "google-gemma-4-31B-it"]
SHAPES += ["LFM2.5-VL", "MiniMax-M3"]
NESTED = {"type": "object", "properties": {"definitions": {"type": "integer"}}}
_guidance = cache(guidance_tokenizer)


def tool(schema, strict=False, name="tide"):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


STRICT = [tool(SCHEMA, strict=True), TOOLS[1]]


def compiled(served, options):
    (kind, source), *_ = options.grammars.items()
    grammar = translate(kind, source, served.tokenizer.controls)
    matcher = llguidance.LLMatcher(_guidance(served.tokenizer), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def refused_part(served, matcher, text):
    """The text from where the grammar refuses it, or None if it accepts all of it."""
    matcher, ids = (
        matcher.deep_copy(),
        served.tokens(text),
    )
    taken = matcher.try_consume_tokens(ids)
    return (
        None if taken == len(ids) and matcher.is_accepting() else served.model.decode(ids[taken:])
    )


@cache
def _odds(tokenizer):
    """Weights by which a random model writes short pieces, and is keen to close what is open."""
    odds = np.array([float(len(piece) == 1 and piece.isascii()) for piece in tokenizer.pieces])
    odds[[tokenizer.pieces.index(bytes([byte])) for byte in b"\"}]),'"]] = 30
    odds[[*tokenizer.control_ids, *tokenizer.added_ids]] = 30
    return odds + 1e-9


def generate(served, matcher, rng):
    """The tokens of a random answer that the grammar allows, or None if it runs long."""
    matcher, ids, tokenizer = matcher.deep_copy(), [], served.tokenizer
    while len(ids) < 400:
        forced = matcher.compute_ff_tokens()
        if not forced:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            odds = _odds(tokenizer)[allowed].cumsum()
            forced = [int(allowed[odds.searchsorted(rng.random() * odds[-1])])]
        if forced[0] in tokenizer.end_ids:
            return ids
        assert matcher.consume_tokens(forced), matcher.get_error()
        ids += forced
    return None


def writes_as_we_do(served):
    """False if it writes a list as Python does, spaces JSON otherwise, or leaves calls unclosed."""
    text = written(served, assistant(calls=[("tide", {"tags": ["a", "b"]})]))
    is_whole = served.template.format.calls.section.closing.strip() in text
    return (
        writes_calls(served)
        and is_whole
        and "['a'" not in text
        and not re.search(r'"a",(\n|"b")', text)
    )


@pytest.mark.parametrize("vocabulary", VOCABULARIES, ids=str)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_allows_what_the_template_writes_and_no_wrong_call(
    each_template, vocabulary, choice
):
    def check(name, served):
        _, options = served.plan([QUESTION], tools=STRICT, tool_choice=choice, **THINKING)
        matcher = compiled(served, options)
        for text, content, _, calls in answers(name, served, 4):
            is_plain = not any(mark in json.dumps(calls) for mark in ('\\"', "\\n", "'"))
            is_odd = name.startswith("LFM2") and not is_plain  # which do not escape their strings
            is_odd |= "DeepSeek-V4" in name and any(not arguments for _, arguments in calls)
            if not (is_odd or (content and choice == "required")):
                refused = [refused_part(served, matcher, each) for each in (text, text.rstrip())]
                assert None in refused, text
        for arguments in ({"harbour": "B", "count": "many"}, {"harbour": "B", "other": 1}, {}):
            wrong = written(served, assistant(calls=[("tide", arguments)]))
            assert refused_part(served, matcher, wrong) is not None, wrong
        text = written(served, assistant("Seven.", THOUGHT))
        assert (refused_part(served, matcher, text.rstrip()) is None) == (choice == "auto"), text

    each_template(check, vocabulary, only=writes_as_we_do)


def test_whatever_the_grammar_allows_is_read_as_a_valid_call(each_template):
    properties = {k: v for k, v in SCHEMA["properties"].items() if k in ("count", "deep", "unit")}
    properties["code"] = {"type": "string", "pattern": "^[A-Z]{2}$"}
    schema = {"type": "object", "properties": properties, "required": ["unit", "code"]}

    def check(name, served):
        named = {
            "tools": [tool(schema, strict=True)],
            "tool_choice": tool(None),
            "reasoning_effort": "low",
        }
        plan, options = served.plan([QUESTION], **named)
        matcher, rng = compiled(served, options), random.Random(name)
        opened = find_open_reasoning(*served.encode([QUESTION], **named)[1:3])
        ids = served.tokens(opened or "")
        assert matcher.consume_tokens(ids)
        ids += next(filter(None, (generate(served, matcher, rng) for _ in range(20))))
        reply = served.reply(plan, options, ids)
        ((function, arguments),) = calls_of(reply)
        validate(arguments, schema | {"additionalProperties": False})
        assert (function, reply.text.strip()) == ("tide", ""), served.model.decode(ids)

    each_template(check)


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["alone", "tools"])
def test_reasoning_comes_out_beside_a_schema(each_template, tools):
    wanted = '{"sum": 7}'

    def check(name, served):
        plan, options = served.plan(
            [QUESTION], tools=tools, json_schema={"type": "object"}, **THINKING
        )
        text, matcher = written(served, assistant(wanted, THOUGHT)), compiled(served, options)
        assert refused_part(served, matcher, text.rstrip()) is None, text
        assert refused_part(served, matcher, text.replace(wanted, "Seven.")) is not None
        reply = served.reply(plan, options, served.tokens(text))
        assert (reply.text.strip(), reply.reasoning) == (wanted, THOUGHT if THOUGHT in text else "")

    each_template(check, only=lambda served: served.template.format.reasoning)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_can_be_called_though_all_are_shown(each_template, mode):
    tools = [tool(NESTED, name=name) for name in ("first", "second", "third")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[::2]}}

    def check(name, served):
        asked = {"tools": tools, **THINKING}
        assert served.encode([QUESTION], tool_choice=choice, **asked) == served.encode(
            [QUESTION], **asked
        )
        matcher = compiled(served, served.plan([QUESTION], tool_choice=choice, **asked)[1])
        for function, is_allowed in (("first", True), ("second", False), ("third", True)):
            text = written(served, assistant(calls=[(function, {"definitions": 1})]))
            refused = [refused_part(served, matcher, each) for each in (text, text.rstrip())]
            assert (None in refused) == is_allowed, text
        text = written(served, assistant("Seven.", THOUGHT))
        assert (refused_part(served, matcher, text.rstrip()) is None) == (mode == "auto"), text

    each_template(check, only=writes_as_we_do)


@pytest.mark.parametrize("name", SHAPES)
def test_real_tools_are_never_refused_unless_strict_and_then_by_name(serve, name):
    served, refusals = serve()[name], 0
    tools = [tool(schema, name=f"tool_{n}") for n, schema in enumerate(REAL_SCHEMAS.values())]
    for some in (tools[:20], tools[20:40], tools[40:]):
        compiled(served, served.plan([QUESTION], tools=some, tool_choice="required")[1])
    for schema in REAL_SCHEMAS.values():
        try:
            compiled(served, served.plan([QUESTION], tools=[tool(schema, strict=True)])[1])
        except (ValueError, InvalidRequest) as error:
            assert "the tool tide" in str(error) and "turn strict off" in str(error)
            refusals += 1
    assert 0 < refusals <= 14


@pytest.mark.parametrize(
    ("name", "count"),
    [("Qwen-Qwen3-0.6B", 512), ("Qwen3-Coder", 512), ("openai-gpt-oss-120b", 240)],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_agent_may_bring_the_tools_of_many_servers(serve, name, count, choice):
    served, words = serve()[name], random.Random(0)
    names = [f"mcp__{words.randbytes(16).hex()}" for _ in range(count)]
    tools = [tool(SCHEMA, strict=each == names[0], name=each) for each in names]
    matcher = compiled(
        served, served.plan([QUESTION], tools=tools, tool_choice=choice, **THINKING)[1]
    )
    text = written(served, assistant(calls=[(names[-1], {"harbour": "Brest"})]))
    assert refused_part(served, matcher, text) is None


def test_more_tools_than_the_limit_are_refused(serve):
    tools = [tool(SCHEMA, name=f"t{n}") for n in range(513)]
    with pytest.raises(InvalidRequest, match="512"):
        serve()["Qwen-Qwen3-0.6B"].plan([QUESTION], tools=tools)


@pytest.mark.parametrize("name", SHAPES)
def test_tools_that_make_too_large_a_grammar_are_loosened_unless_strict(serve, name):
    properties = {f"parameter_{n}": {"type": "string", "maxLength": 9} for n in range(30)}
    served, schema = serve()[name], {"type": "object", "properties": properties}
    tools = [tool(schema, name=f"tool_{n}") for n in range(128)]
    matcher = compiled(
        served, served.plan([QUESTION], tools=tools, tool_choice="required", **THINKING)[1]
    )
    text = written(served, assistant(calls=[("tool_99", {"parameter_1": "a"})]))
    assert refused_part(served, matcher, text) is None
    assert refused_part(served, matcher, text.replace("tool_99", "tool_999"))
    with pytest.raises(InvalidRequest, match="make fewer tools strict"):
        served.plan([QUESTION], tools=[tool(schema, True, f"tool_{n}") for n in range(128)])


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("more", "value", "is_allowed"),
    [
        ({}, {"other": "x"}, False),
        ({"additionalProperties": True}, {"other": "x"}, True),
        ({"additionalProperties": {"type": "integer"}}, {"other": "x"}, False),
        ({"additionalProperties": {"type": "integer"}}, {"other": 1}, True),
        ({}, {"code": "a</b"}, True),
        ({}, {"code": "abcdef"}, False),
        ({}, {"code": None}, True),
        ({"properties": {"city": {}, "in": NESTED}}, {"in": {"definitions": 1}}, True),
        ({"properties": {"city": {}, "in": NESTED}}, {"in": {"definitions": "x"}}, False),
    ],
)
def test_a_parameter_must_be_declared_and_valid(serve, name, more, value, is_allowed):
    code = {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]}
    schema = {"properties": {"city": {"type": "string"}, "code": code}, "required": ["city"]} | more
    served, asked = serve()[name], {"tools": [tool(schema, strict=True)], "tool_choice": "required"}
    text = written(served, assistant(calls=[("tide", {"city": "Paris"} | value)]))
    matcher = compiled(served, served.plan([QUESTION], **asked, **THINKING)[1])
    assert (refused_part(served, matcher, text) is None) == is_allowed


@pytest.mark.parametrize("name", [*SHAPES, "google-gemma-2-2b-it"])
def test_so_must_one_of_a_forced_call_that_is_not_strict(serve, name):
    served, asked = serve()[name], {"tools": [tool({"properties": {"city": {}}})], **THINKING}
    matcher = compiled(served, served.plan([QUESTION], tool_choice="required", **asked)[1])
    for arguments in ({"city": "Paris"}, {"city": "Paris", "KEY": "VALUE"}):
        made = [{"function": {"name": "tide", "arguments": arguments}}]
        closing = find_open_reasoning(*served.encode([QUESTION], **asked)[1:3]) or ""
        text = closing + write_calls(served.template.format.calls, made)
        assert (refused_part(served, matcher, text) is None) == (len(arguments) == 1)
