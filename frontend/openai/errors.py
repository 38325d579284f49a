"""Our errors in OpenAI's shape."""

import re
from typing import Any

from tokenloom.protocol.errors import (
    ContextExceeded,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    TokenloomError,
    UnknownModel,
)

_KINDS = (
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


def describe_error(error: TokenloomError) -> tuple[int, dict[str, Any]]:
    """Returns an error's HTTP status and body, with options under the names that OpenAI has."""
    message = str(error).encode(errors="replace").decode()
    if isinstance(error, ApiError):
        status, code = error.status, error.code
    elif isinstance(error, ContextExceeded):  # apps look for this code and wording
        status, code, (context, prompt, answer) = 400, "context_length_exceeded", error.sizes
        message = (
            f"this model's maximum context length is {context} tokens, and the request needs "
            f"{prompt} for the prompt and {answer} for the answer; shorten the prompt or lower "
            "max_tokens"
        )
    else:
        status, code = next(kind[1:] for kind in _KINDS if isinstance(error, kind[0]))
        message = _OUR_NAME.sub(lambda found: _THEIR_NAMES[found[0]], message)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
