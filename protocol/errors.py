"""Every exception that tokenloom raises on purpose."""

from collections.abc import Iterable
from typing import NamedTuple

ABANDONED_STATUS = 499  # as nginx logs a client that went away
_MAX_QUOTED = 300


class TokenloomError(Exception):
    """Base of all our errors. The message is one line that names the cause."""

    is_logged = False  # in a router's line for the request


class InvalidRequest(TokenloomError):
    """The request cannot succeed as written."""


class ContextExceeded(InvalidRequest):
    """The prompt and the answer that is asked for are longer than the model's context."""

    def __init__(self, context: int, prompt_tokens: int, answer_tokens: int) -> None:
        super().__init__(context, prompt_tokens, answer_tokens)
        self.sizes = context, prompt_tokens, answer_tokens

    def __str__(self) -> str:
        context, prompt, answer = self.sizes
        if prompt >= context:
            return (
                f"the prompt has {prompt} tokens and the context holds {context}, answer "
                "included; shorten the prompt or raise --max-model-len"
            )
        return (
            f"{prompt} prompt tokens and max_new_tokens={answer} exceed the context of {context}; "
            f"ask for at most {context - prompt} or leave max_new_tokens out"
        )


class UnknownModel(InvalidRequest):
    """No worker serves a model of that name. The message lists the names that there are."""

    @classmethod
    def among(cls, name: str, served: Iterable[str]) -> "UnknownModel":
        """Makes the error for a name that is not among those that are served."""
        names = ", ".join(map(repr, sorted(served))) or "none"
        return cls(
            f"no model is named {name[:80]!r}; this cluster serves {names}. To answer to other "
            "names, give a model's workers --alias NAME, or --alias '*' for any"
        )


class Unauthorized(InvalidRequest):
    """The request's key is missing, wrong or revoked."""

    @classmethod
    def of_api_key(cls) -> "Unauthorized":
        """Makes the error for an API key that nobody has."""
        return cls("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")


class Allowance(NamedTuple):
    """One of a tenant's limits, what is left of it, and how soon all of it will be back."""

    unit: str  # tokens or requests
    limit: int
    remaining: int
    reset_seconds: float


class Overloaded(TokenloomError):
    """A queue or a tenant is at its limit. The request may succeed in `retry_after` seconds."""

    exceeded = ""  # the unit of the tenant's limit, if it was one
    allowances: tuple[Allowance, ...] = ()

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RouterUnavailable(TokenloomError):
    """No router answers at the client's address."""


class RequestFailed(TokenloomError):
    """The cluster accepted the request and could not finish it."""


class DeadlineExceeded(RequestFailed):
    """The request's `deadline` passed before it finished."""


class StartupError(TokenloomError):
    """A process cannot start with this model, address or setting."""


class MalformedFrame(TokenloomError):
    """Bytes from a socket are not the message that belongs there."""


class RaggedColumns(MalformedFrame):
    """The columns of an output frame disagree about how many entries there are."""


def one_line(text: str) -> str:
    """Makes somebody else's text short, and safe for a log."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MAX_QUOTED])
