"""Showing tools to a model: in its template's own way, or else in the Hermes way."""

import hashlib
import itertools
import json
from functools import lru_cache
from typing import Any

from tokenloom.protocol.limits import MAX_MODELS
from tokenloom.protocol.model_info import ToolFormat
from tokenloom.router.tokenizer.messages import Messages

_MISTRAL_ID_LENGTH = 9
_INSTRUCTIONS = """These functions are available to you:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "the_name", "arguments": {{"a_parameter": "its value"}}}}
</tool_call>"""


@lru_cache(MAX_MODELS)
def tool_format(template: str | None) -> ToolFormat | None:
    """Detects the format in which a chat template writes tool calls.

    Returns None for a template that has no tools, or writes calls in a way that we cannot read.
    """
    if template is None or "tools" not in template:
        return None
    if "[TOOL_CALLS]" in template:
        return "mistral-args" if "[ARGS]" in template else "mistral"
    if "<|start_header_id|>" in template and '"parameters": ' in template:
        return "llama3"
    has_xml_arguments = "<function=" in template or "<arg_key>" in template
    has_calls = "<tool_call>" in template and "tool_calls" in template
    return "hermes" if has_calls and not has_xml_arguments else None


def with_mistral_ids(messages: Messages) -> Messages:
    """Rewrites tool call ids as nine letters and digits, which Mistral's templates require."""

    def shortened(holder: dict[str, Any], key: str) -> dict[str, Any]:
        given = str(holder.get(key))
        if len(given) != _MISTRAL_ID_LENGTH or not given.isalnum():
            given = hashlib.sha256(given.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]
        return {**holder, key: given}

    def converted(message: dict[str, Any]) -> dict[str, Any]:
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [shortened(call, "id") for call in calls]}
        return shortened(message, "tool_call_id") if message["role"] == "tool" else message

    return list(map(converted, messages))


def as_plain_turns(messages: Messages, tools: list[dict[str, Any]] | None) -> Messages:
    """Rewrites the tools, calls and results as text in the turns that every template has."""
    turns: Messages = []
    for is_result, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = (_tagged("tool_response", each["content"]) for each in group)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += map(_with_calls_as_text, group)
    if tools:
        described = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
        turns.insert(0, {"role": "system", "content": system + described})
    return turns


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    calls = [_tagged("tool_call", _json(c["function"])) for c in message.pop("tool_calls", ())]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
