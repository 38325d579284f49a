"""The text and the reasoning of a message, in each of the ways that a client may give them."""

import re
import secrets
from typing import Any

from tokenloom.protocol.errors import InvalidRequest

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")

_IMAGE_LABEL = f"I{secrets.token_hex(12)}N"  # no message can guess it
IMAGE_PLACE = re.compile(rf"{_IMAGE_LABEL}(\d+)E")  # with the image's number


def text_of(content: Any, number: int) -> str:
    """Returns the `content` of message `number` as one string. Raises `InvalidRequest`.

    An image becomes an `IMAGE_PLACE`, with no line break beside it, as in llama-server.
    """
    if content is None or isinstance(content, str):
        return content or ""
    texts: list[str] = []
    joint = ""
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts += joint, text
                joint = "\n"
            case {"type": "tool_reference", "name": str(name)}:  # what a search for tools found
                texts += joint, name
                joint = "\n"
            case {"type": "image", "number": int(image)} if image >= 0:
                texts.append(f"{_IMAGE_LABEL}{image}E")
                joint = ""
            case _:
                raise InvalidRequest(
                    f"the content of message {number} must be a string, or a list of text parts "
                    "and images"
                )
    return "".join(texts)


def thought_of(message: dict[str, Any]) -> str:
    """Returns the reasoning that a message has in a field of its own."""
    thoughts = (message[key] for key in REASONING_KEYS if isinstance(message.get(key), str))
    return next(filter(None, thoughts), "")
