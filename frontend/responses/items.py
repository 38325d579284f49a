"""A response's input items, as the chat layer's messages."""

import base64
from contextlib import suppress
from typing import Any

from tokenloom import InvalidRequest
from tokenloom.frontend.api.bodies import Json
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.chats import tool_call
from tokenloom.frontend.api.errors import unsupported_content
from tokenloom.frontend.api.images import as_content, image_part
from tokenloom.frontend.responses.tools import full_name

_PACKED = "tokenloom-1:"  # begins reasoning that a client keeps for us, with its format's version
_KNOWN = (
    *("message", "reasoning", "function_call", "custom_tool_call"),
    *("function_call_output", "custom_tool_call_output"),
)


def pack_reasoning(text: str) -> str:
    """Returns the `encrypted_content` for reasoning. It is only encoded: nothing is kept secret."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def tools_in(items: list[Json]) -> list[Json]:
    """Returns the tools that items add to those of the request."""
    lists = (each.get("tools") for each in items if each.get("type") == "additional_tools")
    return [t for tools in lists if isinstance(tools, list) for t in tools if isinstance(t, dict)]


def is_unfinished(item: Json) -> bool:
    """Says whether an item is a message of the assistant's that is to be continued."""
    return item.get("role") == "assistant" and item.get("status") in ("in_progress", "incomplete")


def to_messages(instructions: str | None, items: list[Json], caller: Caller) -> list[Json]:
    """Returns the conversation. The items of one answer become one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        match item:
            case {"type": "reasoning"}:
                if thought := _thought_of(item):
                    messages.append({"role": "assistant", "reasoning_content": thought})
            case {"type": "function_call", "name": str(name), "arguments": str(arguments)}:
                _add_call(messages, item, name, arguments)
            case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
                _add_call(messages, item, name, {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                result = {"tool_call_id": item.get("call_id"), "content": _content_of(output)}
                messages.append({"role": "tool", **result})
            case {"type": "additional_tools"}:
                pass
            case {"role": "assistant", "content": content}:
                if "content" in (answer := _answer(messages)):
                    messages.append(answer := {"role": "assistant"})
                answer["content"] = _text_of(content)
            case {"role": str(role), "content": content}:
                messages.append({"role": role, "content": _content_of(content)})
            case {"type": str(kind)} if kind not in _KNOWN:  # such as a hosted tool's call
                caller.ignore(f"input.{kind}", "unsupported item")
            case _:
                kind = str(item.get("type", "message"))[:40]
                raise InvalidRequest(f"an input item of type {kind!r} lacks a field that it needs")
    if not messages:
        raise InvalidRequest("input is empty; give a text, or a list of items")
    return messages


def _answer(messages: list[Json]) -> Json:
    """Returns the assistant's message at the conversation's end, which it adds if need be."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def _add_call(messages: list[Json], item: Json, name: str, arguments: str | Json) -> None:
    call = tool_call(str(item.get("call_id")), full_name(name, item.get("namespace")), arguments)
    _answer(messages).setdefault("tool_calls", []).append(call)


def _thought_of(item: Json) -> str:
    packed = item.get("encrypted_content")
    if not item.get("content") and isinstance(packed, str) and packed.startswith(_PACKED):
        with suppress(ValueError):  # a client may have cut it short
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return _text_of(item.get("content") or item.get("summary") or "")


def _text_of(content: Any) -> str:
    if isinstance(text := _content_of(content), str):
        return text
    raise InvalidRequest("an image must be in a user's message, or in a tool's output")


def _content_of(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[str | Json] = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                parts.append(text)
            case {"type": "input_image", "image_url": str(url)}:
                parts.append(image_part(url))
            case {"type": "input_image"}:
                raise InvalidRequest('an input_image needs an "image_url"; no files are stored')
            case {"type": "input_file" | "input_audio" as kind}:
                raise unsupported_content(kind)
            case _:
                raise InvalidRequest(
                    "an item's content must be a string, or a list of text parts and images"
                )
    return as_content(parts)
