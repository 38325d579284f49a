"""How each family of models writes a call, and the grammars that hold it to that."""

import json
from typing import Any, NamedTuple

from tokenloom.protocol.model_info import ToolFormat
from tokenloom.router.chat.tools import Function

Json = dict[str, Any]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class CallSyntax(NamedTuple):
    """The text that a family of models puts around a call's name and its arguments."""

    opening: str
    before_arguments: str  # with the function's name, as JSON for {json} and bare for {bare}
    after_arguments: str
    between_openings: str | None  # None if an answer has only one
    is_list: bool = False


SYNTAXES: dict[ToolFormat, CallSyntax] = {
    "hermes": CallSyntax(
        "<tool_call>", '\n{{"name": {json}, "arguments": ', "}\n</tool_call>", "\n"
    ),
    "llama3": CallSyntax('{"name": ', '{json}, "parameters": ', "}", None),
    "mistral": CallSyntax("[TOOL_CALLS]", '{{"name": {json}, "arguments": ', "}", None, True),
    "mistral-args": CallSyntax("[TOOL_CALLS]", "{bare}[ARGS]", "", ""),
}
PYTHON_TAG = "<|python_tag|>"
MARKERS = {"<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", PYTHON_TAG}


def only_calls(style: ToolFormat, functions: list[Function], several: bool) -> Json:
    """Makes a `structural_tag` format for an answer that is one call or more, and nothing else."""
    syntax = SYNTAXES[style]
    call = _call(syntax, {each.name: _parameters(each) for each in functions}, several)
    repeats = several and syntax.between_openings is not None
    return _separated([call], syntax.between_openings or "", repeats)


def text_with_calls(style: ToolFormat, functions: list[Function], several: bool) -> Json:
    """Makes a format for free text, where calls of `strict` functions follow their schemas."""
    syntax = SYNTAXES[style]
    schemas = {f.name: _parameters(f) if f.strict else {"type": "object"} for f in functions}
    return {
        "type": "triggered_tags",
        "triggers": [syntax.opening],
        "tags": [_call(syntax, schemas, several)],
        "stop_after_first": not several,
    }


def after_reasoning(closing: str, answer: Json) -> Json:
    """Makes a format for any text up to the marker `closing`, and then `answer`."""
    reasoning = _tag("", {"type": "any_text"}, closing)
    return _sequence(reasoning, {"type": "regex", "pattern": r"\n{0,2}"}, answer)


def json_format(schema: object) -> Json:
    """Makes a format for JSON that follows a schema."""
    return {"type": "json_schema", "json_schema": schema}


def _parameters(function: Function) -> Json:
    return {"type": "object", **function.parameters} if function.parameters else _NO_ARGUMENTS


def _call(syntax: CallSyntax, schemas: dict[str, Json], several: bool) -> Json:
    tags = [
        _tag(
            syntax.before_arguments.format(json=json.dumps(name, ensure_ascii=False), bare=name),
            json_format(schema),
            syntax.after_arguments,
        )
        for name, schema in schemas.items()
    ]
    if syntax.is_list:
        return _tag(f"{syntax.opening}[", _separated(tags, ", ", several), "]")
    return _tag(syntax.opening, {"type": "or", "elements": tags}, "")


def _tag(begin: str, content: Json, end: str) -> Json:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}


def _separated(tags: list[Json], separator: str, repeats: bool) -> Json:
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": separator,
        "at_least_one": True,
        "stop_after_first": not repeats,
    }
