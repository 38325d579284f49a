"""Chat messages as OpenAI's clients write them, made into what chat templates expect."""

import json
from typing import Any

from tokenloom.protocol.errors import InvalidRequest

Messages = list[dict[str, Any]]

# Some templates build a control token from the role, so it cannot be just any text.
_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


def normalise(messages: Messages) -> Messages:
    """Checks the messages, and gives each its content as one string, which all templates take."""
    if not messages:
        raise InvalidRequest("the list of messages is empty; give at least one")
    return [_normalised(message, number) for number, message in enumerate(messages)]


def without_system_role(messages: Messages) -> Messages:
    """Moves the system's text into the user's first message, for templates with no system role."""
    match messages:
        case [{"role": "system"} as system, {"role": "user"} as user, *rest]:
            return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]
    return messages


def _normalised(message: dict[str, Any], number: int) -> dict[str, Any]:
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequest(f'message {number} needs a "role": system, user, assistant or tool')
    if message.get("content") is None and role != "assistant":
        raise InvalidRequest(f'message {number} needs a "content"')
    # Templates ask whether a key is there, not whether it is null.
    result = {key: value for key, value in message.items() if value is not None}
    result |= {"role": _ROLES[role], "content": _text_of(message.get("content"), number)}
    if calls := result.pop("tool_calls", None):
        calls = calls if isinstance(calls, list) else [None]
        result["tool_calls"] = [_tool_call(call, number) for call in calls]
    return result


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise InvalidRequest(f'each tool call of message {number} needs a "function" and name')
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, ensure_ascii=False).encode()  # JSON can spell half a character
    except (ValueError, TypeError):  # a model wrote it, and the client is only sending it back
        arguments = str(function["arguments"])
    return {**call, "function": {"name": name, "arguments": arguments}}


def _text_of(content: Any, number: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise InvalidRequest(
                    f"the content of message {number} must be a string or a list of text parts"
                )
    return "\n".join(texts)
