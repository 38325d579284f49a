"""Between a client and the router. These arrays grow only by appending fields with defaults."""

from typing import Any

from msgspec import Struct

from tokenloom.protocol import errors
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.status import ClusterStatus


class Message(Struct, array_like=True, tag=True):
    pass


class TextPrompt(Message):
    text: str


class ChatPrompt(Message):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] | None = None


class TokenPrompt(Message):
    ids: list[int]


Prompt = TextPrompt | ChatPrompt | TokenPrompt


class Generate(Message):
    call_id: int
    prompt: Prompt
    sampling: SamplingParams
    stream: bool = True
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    priority: int = 0
    deadline: float | None = None  # in seconds from now
    # After a router was lost: the unfinished answers, by index, with their tokens so far.
    resume: dict[int, list[int]] | None = None
    model: str = ""  # empty for the only one
    request_id: str = ""  # for the logs

    @property
    def answers(self) -> dict[int, list[int]]:
        return self.resume or {index: [] for index in range(self.sampling.n)}

    @property
    def answer_count(self) -> int:
        return len(self.resume) if self.resume else self.sampling.n


class Tokenize(Message):
    """Answered by `Tokens`."""

    call_id: int
    prompt: Prompt
    model: str = ""


class Describe(Message):
    """Answered by `Description`."""

    call_id: int
    model: str = ""


class Cancel(Message):
    call_id: int


class GetStatus(Message):
    call_id: int


class Drain(Message):
    """Answered by `Status`, once the worker's requests have been taken from it."""

    call_id: int
    worker: str


class Ping(Message):
    open_calls: list[int]


class Pong(Message):
    """`unknown_calls` will get no further message: they ended, or the router lost them."""

    unknown_calls: list[int]


class Origin(Struct, array_like=True, frozen=True, gc=False):
    """Who is answering."""

    model: str
    worker: str
    queued_seconds: float  # in the router, for this worker


class Chunk(Struct, array_like=True, omit_defaults=True, gc=False):
    """New text and tokens of one answer. The counts are totals so far."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    finish_reason: str | None = None
    finish_details: FinishDetails | None = None
    index: int = 0  # which of the `n` answers
    output_token_logprobs: list[float] | None = None
    output_top_logprobs: tuple[list[list[float]], list[list[int]]] | None = None
    input_token_logprobs: tuple[list[float | None], list[int]] | None = None
    input_top_logprobs: tuple[list[list[float] | None], list[list[int] | None]] | None = None
    spec_verify_ct: int | None = None
    accept_draft_tokens: float | None = None
    origin: Origin | None = None  # on the first chunk from each worker


class Chunks(Message):
    """One step's output for one client, by call id."""

    rows: list[tuple[int, Chunk]]


_FAILURES: dict[str, type[errors.TokenloomError]] = {
    error.__name__: error
    for error in (
        errors.InvalidRequest,
        errors.UnknownModel,
        errors.RequestFailed,
        errors.DeadlineExceeded,
    )
}


class Failure(Message):
    call_id: int
    kind: str
    message: str
    retry_after: float = 1.0

    @classmethod
    def of(cls, call_id: int, error: errors.TokenloomError) -> "Failure":
        return cls(call_id, type(error).__name__, str(error), getattr(error, "retry_after", 1.0))

    def exception(self) -> errors.TokenloomError:
        if self.kind == errors.Overloaded.__name__:
            return errors.Overloaded(self.message, self.retry_after)
        return _FAILURES.get(self.kind, errors.RequestFailed)(self.message)


class Tokens(Message):
    call_id: int
    ids: list[int]
    model: str
    fingerprint: str  # of the model's description, which is large, so that a client can keep it


class Description(Message):
    call_id: int
    info: ModelInfo


class Status(Message):
    call_id: int
    cluster: ClusterStatus


FromClient = Generate | Cancel | GetStatus | Drain | Ping | Tokenize | Describe
ToClient = Chunks | Failure | Status | Pong | Tokens | Description
