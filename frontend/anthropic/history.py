"""Anthropic's turns and their blocks, as the chat layer's messages."""

import re
from typing import Any

from tokenloom import InvalidRequest
from tokenloom.frontend.anthropic.bodies import MessagesBody, Turn
from tokenloom.frontend.api.bodies import Json
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.chats import tool_call
from tokenloom.frontend.api.errors import unsupported_content
from tokenloom.frontend.api.images import as_content, image_part

# Claude Code begins its system prompt with a stamp that changes, so no prefix would be cached.
_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\s]*;)*\s*")


def to_messages(body: MessagesBody, caller: Caller) -> list[Json]:
    """Returns the conversation. Turns of one role that follow each other are one message."""
    system = _BILLING_STAMP.sub("", _text_of(body.system))
    messages = [{"role": "system", "content": system}] if system else []
    turns: list[tuple[str, list[Json]]] = []
    for turn in body.messages:
        if not turns or turns[-1][0] != turn.role:
            turns.append((turn.role, []))
        turns[-1][1].extend(_blocks_of(turn))
    for role, blocks in turns:
        messages += [_answer(blocks, caller)] if role == "assistant" else _question(role, blocks)
    return messages


def _blocks_of(turn: Turn) -> list[Json]:
    content = turn.content
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _answer(blocks: list[Json], caller: Caller) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                calls.append(tool_call(call_id, name, given))
            case {"type": "redacted_thinking"}:  # only Anthropic can read it
                pass
            case {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):
                caller.ignore(f"content.{kind}", "unsupported block")
            case _:
                texts.append(_block_text(block))
    message = {"content": "\n".join(texts), "reasoning_content": "\n".join(thoughts)}
    return {"role": "assistant", **message, "tool_calls": calls}


def _question(role: str, blocks: list[Json]) -> list[Json]:
    """Returns the tools' results, which must follow their calls, and then the turn's own text."""
    results, parts = [], []
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                content = _result(block.get("content") or "", bool(block.get("is_error")))
                results.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case _:
                parts.append(_part(block))
    return results + [{"role": role, "content": as_content(parts)}] * bool(parts or not results)


def _result(content: Any, is_error: bool) -> str | list[Json]:
    first, *rest = map(_part, content) if isinstance(content, list) else [_text_of(content)]
    if is_error and not isinstance(first, str):
        return as_content(["Error:", first, *rest])
    if is_error and isinstance(first, str) and not first.lower().startswith("error"):
        first = f"Error: {first}"  # no template has a field for it
    return as_content([first, *rest])


def _part(block: Any) -> str | Json:
    """Returns a block's text, or the part of a message that is its image."""
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_part(data)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return image_part(url)
        case {"type": "image"}:
            raise InvalidRequest('an image\'s "source" must be of the type base64 or url')
    return _block_text(block)


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(map(_block_text, content if isinstance(content, list) else [None]))


def _block_text(block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case (
            {"type": "document", "source": {"type": "text", "data": content}}
            | {"type": "document", "source": {"type": "content", "content": content}}
            | {"type": "search_result", "content": content}
        ):
            about = (block.get(key) for key in ("title", "source", "context"))
            return "\n".join([*(each for each in about if isinstance(each, str)), _plain(content)])
        case {"type": "document"}:
            raise unsupported_content("document")
        case {"type": str(kind)}:
            raise InvalidRequest(f"a {kind[:40]!r} block lacks a field, or does not belong there")
    raise InvalidRequest('a content must be a string, or a list of blocks that each have a "type"')


def _plain(content: Any) -> str:
    """Returns the text of a document, which holds no further documents."""
    blocks = content if isinstance(content, list) else []
    if any(isinstance(each, dict) and each.keys() & {"source", "content"} for each in blocks):
        raise InvalidRequest("a document or a search result can hold only text")
    return _text_of(content)
