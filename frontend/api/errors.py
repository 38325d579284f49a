"""The status and the message of an error, which each API then puts in its own shape."""

import re
from collections.abc import Callable
from typing import Any

from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    TokenloomError,
    Unauthorized,
    UnknownModel,
)

ErrorFormat = Callable[[TokenloomError], tuple[int, dict[str, Any]]]  # gives a status and a body

_KINDS = (
    (Unauthorized, 401, "invalid_api_key"),
    (UnknownModel, 404, "model_not_found"),
    (InvalidRequest, 400, None),
    (Overloaded, 429, "rate_limit_exceeded"),
    (DeadlineExceeded, 504, "deadline_exceeded"),
    (TokenloomError, 503, "unavailable"),
)
_THEIR_NAMES = {
    "max_new_tokens": "max_tokens",
    "top_logprobs_num": "top_logprobs",
    "structural_tag": "the grammar",  # which a client mostly asks for by `tool_choice`
}
_OUR_NAME = re.compile("|".join(_THEIR_NAMES))


class ApiError(TokenloomError):
    """An error of the HTTP API itself, with its own status and code."""

    def __init__(self, status: int, code: str | None, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def classify(error: TokenloomError) -> tuple[int, str | None, str]:
    """Returns an error's status, code and message, with options under their names over HTTP."""
    message = str(error).encode(errors="replace").decode()
    if isinstance(error, ApiError):
        return error.status, error.code, message
    status, code = next(kind[1:] for kind in _KINDS if isinstance(error, kind[0]))
    return status, code, _OUR_NAME.sub(lambda found: _THEIR_NAMES[found[0]], message)


def unsupported_content(kind: object) -> InvalidRequest:
    """Makes the error for a part of a message that is neither text nor an image."""
    name = str(kind)[:40].removeprefix("input_")
    return InvalidRequest(f"{name} input is not supported; send only text and images")
