"""Between a client and the router. These arrays grow only by appending fields with defaults."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from tokenloom.protocol import errors, limits
from tokenloom.protocol.chat_format import ChatFormat
from tokenloom.protocol.engine import adapter
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.options import CallOptions, EmbeddingOptions, GenerationOptions
from tokenloom.protocol.status import ClusterStatus
from tokenloom.protocol.validation import check_size

# From version 2 on, a router takes a `Chat`, and a client is told when its call is `Accepted`.
# From version 3 on, it fits an answer to the context, reports progress, and reads every `Prompt`.
# From version 4 on, it takes an `Embed`, images and adapters.
# From version 5 on, it knows tenants by their keys, and takes a `Reload`.
VERSION = 5

_MOST_TOKEN_BYTES = 5  # in msgpack

# The files for the parts of a chat's messages that are {"type": "image", "number": N}.
_Images = Annotated[tuple[bytes, ...], Meta(max_length=limits.MAX_IMAGES)]


class Message(Struct, array_like=True, tag=True):
    """An array that starts with the name of its class."""


class TextPrompt(Message):
    """Text to continue, in which a control token's spelling is that token."""

    text: str
    parse_special: bool = True  # or else such a spelling is plain text


class ChatPrompt(Message):
    """What the model's chat template is given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] | None = None
    reads_any_format: bool = False  # or else its sender reads only `ModelInfo.tool_format`
    continues: bool = False  # the last message, which is the assistant's


class TokenPrompt(Message):
    """Token ids to continue."""

    ids: list[int]


class InfillPrompt(Message):
    """The text on both sides of a gap, for a model that can fill in the middle."""

    prefix: str
    suffix: str
    middle: str = ""  # how the gap begins
    files: tuple[tuple[str, str], ...] = ()  # the name and the text of each, as context


Prompt = TextPrompt | ChatPrompt | TokenPrompt | InfillPrompt


class Chat(Message):
    """A prompt whose answer is to be read as reasoning, text and tool calls.

    The router chooses the grammar for it, which depends on the model and on the rendered prompt.
    """

    prompt: ChatPrompt
    must_call: bool = False
    only_tool: str | None = None  # or several, joined by commas
    may_call_several: bool = True


class Generate(Message):
    """Asks for `n` answers to a prompt. They come in `Chunks`, unless a `Failure` ends the call."""

    call_id: int
    prompt: Prompt | Chat
    sampling: SamplingParams
    stream: bool = True
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    priority: int = 0
    deadline: float | None = None
    # After a router was lost: the unfinished answers, by index, with their tokens so far.
    resume: dict[int, list[int]] | None = None
    model: str = ""
    request_id: str = ""
    tenant: str = ""
    vocabulary: str = ""  # the fingerprint of the one that its token ids are of, if known
    version: int = 1  # the client's
    revision: str = ""  # that began a resumed answer, and so must carry it on
    left_to_model: tuple[str, ...] = ()  # the options that take the model's defaults
    fit_to_context: bool = False  # `max_new_tokens` is only a ceiling
    return_progress: bool = False
    images: _Images = ()

    @classmethod
    def of(
        cls,
        call_id: int,
        prompt: Prompt | Chat,
        call: CallOptions,
        options: GenerationOptions,
        **fields: Any,
    ) -> Self:
        """Makes the message from our options."""
        sampling, beside = adapter.to_wire(options)
        return cls(call_id, prompt, sampling, **beside, **call.given(), **fields, version=VERSION)

    def read_options(self) -> tuple[CallOptions, GenerationOptions]:
        """Returns the message's options, checked. Raises `InvalidRequest`."""
        call = CallOptions.read(
            {name: getattr(self, name) for name in CallOptions.__struct_fields__}
        )
        options = adapter.from_wire(self.sampling, self)
        for index, tokens in (self.resume or {}).items():
            most = options.max_new_tokens
            if not 0 <= index < options.n or (most is not None and len(tokens) >= max(most, 1)):
                raise errors.InvalidRequest(
                    "resume names an answer that does not exist, or is complete"
                )
        return call, options

    def check_size(self, size: int) -> None:
        """Refuses too large a message. Images and the tokens of a resumed answer do not count."""
        resumed = _MOST_TOKEN_BYTES * sum(map(len, (self.resume or {}).values()))
        check_size(size - resumed, self.images)


class Tokenize(Message):
    """Asks for a prompt's token ids, which come as `Tokens`."""

    call_id: int
    prompt: Prompt
    model: str = ""
    tenant: str = ""
    images: _Images = ()


class Inputs(Message):
    """Texts or lists of token ids that are each to become a vector. With a `query`, a score."""

    items: list[str | list[int]]
    query: str | None = None


class Embed(Message):
    """Asks for the vectors or the scores of some inputs, which come as one `Vectors` or several."""

    call_id: int
    prompt: Inputs
    task: Literal["embed", "rerank"]
    call: CallOptions
    options: EmbeddingOptions


class Describe(Message):
    """Asks for a model's `Description`."""

    call_id: int
    model: str = ""
    fingerprint: str = ""  # of the one that is wanted, while several revisions have the name
    tenant: str = ""


class Cancel(Message):
    """Ends a call. It gets no reply."""

    call_id: int


class GetStatus(Message):
    """Asks for the cluster's `Status`, as a tenant may see it."""

    call_id: int
    tenant: str = ""
    is_brief: bool = False  # only who the caller is: no workers, models or tenants


class Reload(Message):
    """Asks for the cluster file and the key to be read again. `Status` answers once they apply."""

    call_id: int


class Drain(Message):
    """Asks a worker to leave. `Status` answers, once it is sure to get no later call."""

    call_id: int
    worker: str


class Ping(Message):
    """Asks whether the router still has these calls. `Pong` answers."""

    open_calls: list[int]


class Pong(Message):
    """Names the calls that will get no further message: they ended, or the router lost them."""

    unknown_calls: list[int]
    version: int = 1  # the router's, which says so from version 3 on


class Origin(Struct, array_like=True, frozen=True, gc=False):
    """The model and the worker that are answering, and how long the request waited for them."""

    model: str
    worker: str
    queued_seconds: float  # in the router, for this worker
    tokenize_seconds: float = 0.0  # the part of that before the prompt was tokenized


class PromptProgress(Struct, array_like=True, frozen=True, gc=False):
    """How many of a prompt's tokens there are, how many were cached, and how many are done."""

    total: int
    cached: int
    processed: int  # the cached ones included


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
    origin: Origin | None = None  # on each worker's first tokens, and with `progress`
    progress: PromptProgress | None = None  # on a chunk without tokens, if it was asked for
    decode_seconds: float | None = None  # on the last chunk, from the first token, by the client


def progress_chunk(progress: PromptProgress, index: int, origin: Origin | None) -> Chunk:
    """Makes a chunk that has no tokens, and says how far the prompt has been read."""
    total, cached = progress.total, progress.cached
    return Chunk("", [], total, 0, cached, index=index, origin=origin, progress=progress)


class Accepted(Message):
    """Says that a `Generate` is queued for a model. If its model changes, another one follows."""

    call_id: int
    model: str
    fingerprint: str
    open_reasoning: str | None = None  # the closing marker of a block that a chat's prompt begins
    revision: str = ""
    chat_format: ChatFormat | None = None  # of a chat's answer


class Chunks(Message):
    """One step's output for one client, by call id."""

    rows: list[tuple[int, Chunk]]


_FAILURES: dict[str, type[errors.TokenloomError]] = {
    error.__name__: error
    for error in (
        errors.InvalidRequest,
        errors.UnknownModel,
        errors.Unauthorized,
        errors.RequestFailed,
        errors.DeadlineExceeded,
    )
}


class Failure(Message):
    """Ends a call with an error."""

    call_id: int
    kind: str
    message: str
    retry_after: float = 1.0
    context: tuple[int, int, int] | None = None  # the sizes of a `ContextExceeded`
    version: int = 1  # the sender's
    exceeded: str = ""  # this and the next are those of an `Overloaded`
    allowances: tuple[errors.Allowance, ...] = ()
    is_logged: bool = False

    @classmethod
    def of(cls, call_id: int, error: errors.TokenloomError) -> "Failure":
        """Makes the message for an exception, under a name that every client knows."""
        sizes = error.sizes if isinstance(error, errors.ContextExceeded) else None
        kind = errors.InvalidRequest if sizes else type(error)
        failure = cls(call_id, kind.__name__, str(error), context=sizes, version=VERSION)
        if isinstance(error, errors.Overloaded):
            failure.retry_after = error.retry_after
            failure.exceeded, failure.allowances = error.exceeded, error.allowances
        return failure

    def exception(self) -> errors.TokenloomError:
        """Returns the exception that the caller is to see."""
        error = _FAILURES.get(self.kind, errors.RequestFailed)(self.message)
        if self.context:
            error = errors.ContextExceeded(*self.context)
        elif self.kind == errors.Overloaded.__name__:
            error = errors.Overloaded(self.message, self.retry_after)
            error.exceeded, error.allowances = self.exceeded, self.allowances
        error.is_logged = self.is_logged
        return error


class Tokens(Message):
    """Answers `Tokenize`."""

    call_id: int
    ids: list[int]
    model: str
    fingerprint: str  # of the model's description, which is large, so that a client can keep it


class Vectors(Message):
    """Answers `Embed` for `count` of its inputs, from `start` on, as little-endian float32."""

    call_id: int
    run: int  # another number means that the call has begun again, on another revision
    start: int
    count: int
    total: int  # of the call's inputs
    data: bytes
    prompt_tokens: int
    origin: Origin


class Description(Message):
    """Answers `Describe`."""

    call_id: int
    info: ModelInfo


class Status(Message):
    """Answers `GetStatus`, `Drain` and `Reload`."""

    call_id: int
    cluster: ClusterStatus


FromClient = Generate | Cancel | GetStatus | Drain | Reload | Ping | Tokenize | Describe | Embed
ToClient = Accepted | Chunks | Failure | Status | Pong | Tokens | Description | Vectors
