"""What the router remembers about calls, requests and workers."""

import struct
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from tokenloom.protocol.client_wire import Generate, Origin
from tokenloom.protocol.engine.handshake import ReadyResponse
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import Speed, Totals, cache_namespace
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.request_ids import attempt_id
from tokenloom.protocol.status import WorkerStatus
from tokenloom.protocol.validation import tokens_needed
from tokenloom.runtime.prefix_tree import pack

if TYPE_CHECKING:
    from tokenloom.router.core.pool import Pool

Policy = Literal["cache-aware", "least-load", "round-robin"]

_ASSUMED_SLOTS = 32  # of an engine that does not say


class WorkerKey(NamedTuple):
    """Engines that chose the same identity are told apart by the sockets that they were given."""

    pair: int
    identity: bytes


@dataclass(eq=False, slots=True)
class Client:
    peer: bytes
    calls: dict[int, "Call"] = field(default_factory=dict)
    open_requests: int = 0
    open_bytes: int = 0
    running: int = 0


@dataclass(eq=False, slots=True)
class Call:
    """A client's `Generate`. Once tokenized, it becomes one request for each answer."""

    client: Client
    message: Generate
    size: int
    arrived: float
    kind: type = Generate  # of the message that the client sent
    pool: "Pool | None" = None
    job: int | None = None  # while it is with the tokenizer
    requests: dict["Request", None] = field(default_factory=dict)

    @property
    def has_begun(self) -> bool:
        return any(request.has_stream for request in self.requests)


class TokenizedPrompt(NamedTuple):
    """What a worker has to read before it can generate."""

    tokens: list[int]
    key: bytes
    namespace: bytes
    context_needed: int

    @classmethod
    def of(cls, tokens: list[int], sampling: SamplingParams) -> "TokenizedPrompt":
        needed = tokens_needed(len(tokens), sampling.max_new_tokens)
        return cls(tokens, pack(tokens), cache_namespace(sampling.custom_params), needed)


class Deferral(NamedTuple):
    """Why a request is waiting for a busy worker though others are free."""

    worker: "Worker"
    saved_seconds: float
    turn_seconds: float  # from one free slot there to the next


@dataclass(eq=False, slots=True)
class Request:
    name: str
    call: Call
    pool: "Pool"
    index: int
    prompt: TokenizedPrompt
    prompt_length: int = field(init=False)  # the caller's own
    output: list[int] = field(default_factory=list)  # the journal: every token so far
    attempt: int = 0
    rid: str = field(init=False)  # of this attempt
    waiting_since: float = field(init=False)
    hold: Deferral | None = None

    worker: "Worker | None" = None  # from dispatch until the worker ends it
    is_sent: bool = False  # to that worker, which may first have to answer a liveness check
    unprefilled: int = 0  # tokens that its worker is expected to compute before the first comes
    answering_since: float | None = None  # on this attempt
    last_token_at: float | None = None
    origin: Origin | None = None
    losses: int = 0  # of workers, in a row
    silent_losses: int = 0  # those of them that gave it no token

    has_stream: bool = False  # from its first dispatch on
    detokenizer: "Detokenizer | None" = None
    opened_at: int = 0  # how many frames that detokenizer had been sent
    backlog: list[BatchTokenIDOutSlim] = field(default_factory=list)  # while it has none

    def __post_init__(self) -> None:
        self.prompt_length, self.waiting_since = len(self.prompt.tokens), self.call.arrived
        self._begin_attempt()

    def start_again(self, now: float) -> None:
        self.attempt += 1
        self.waiting_since, self.answering_since, self.is_sent = now, None, False
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self.rid = attempt_id(self.name, self.attempt)
        if self.output:
            tokens = self.prompt.tokens[: self.prompt_length] + self.output
            needed = max(self.prompt.context_needed, len(tokens) + 1)
            key = self.prompt.key
            with suppress(struct.error):  # a faulty engine's token, which the detokenizer refuses
                key = pack(tokens)
            self.prompt = TokenizedPrompt(tokens, key, self.prompt.namespace, needed)


@dataclass(eq=False, slots=True)
class Detokenizer:
    peer: bytes
    epoch: int
    streams: dict[Request, None] = field(default_factory=dict)
    sent: int = 0
    # The last frames sent, whose text has not come back, each with its rows' requests.
    unanswered: deque[tuple[BatchTokenIDOutSlim, list[Request | None]]] = field(
        default_factory=deque
    )
    last_heard: float = 0.0


@dataclass(eq=False, slots=True)
class Worker:
    key: WorkerKey
    ready: ReadyResponse
    pool: "Pool"
    requests: dict[str, Request] = field(default_factory=dict)
    last_placed: int = 0
    generated_tokens: int = 0
    last_frame: BatchTokenIDOutSlim | None = None
    unprefilled: int = 0
    out_of_kv: bool = False
    speed: Speed = field(default_factory=Speed)
    totals: Totals = field(default_factory=Totals)
    is_stalled: bool = False
    quiet_until: float = 0.0  # with requests, it is stuck if nothing is heard by then
    detokenizer: Detokenizer | None = None
    slots: int = field(init=False)

    def __post_init__(self) -> None:
        self.slots = self.ready.max_num_seqs if self.ready.max_num_seqs > 0 else _ASSUMED_SLOTS

    def can_run(self, request: Request) -> bool:
        return request.prompt.context_needed <= self.ready.max_model_len and not self.is_stalled

    @property
    def name(self) -> str:
        return self.ready.instance_id or f"engine-{int.from_bytes(self.key.identity, 'little')}"

    def status(self) -> WorkerStatus:
        ready, facts, totals = self.ready, self.ready.tokenloom, self.totals
        load = self.last_frame or BatchTokenIDOutSlim.empty()
        used = load.kv_active_pages * ready.prefix_granularity
        return WorkerStatus(
            name=self.name,
            model=self.pool.name,
            device=facts.device if facts else "",
            kernels=facts.kernels if facts else "",
            max_model_len=ready.max_model_len,
            max_seqs=self.slots,
            requests=len(self.requests),
            running=load.num_running,
            waiting=load.num_waiting,
            kv_tokens_used=max(0, min(used, self.kv_tokens)),
            kv_tokens=self.kv_tokens,
            generated_tokens=self.generated_tokens,
            prefilled_tokens=totals.prefilled_tokens,
            cached_tokens=totals.cached_tokens,
            is_stalled=self.is_stalled,
            preemptions=totals.preemptions,
            spec_verify_ct=totals.spec_verify_ct,
            accept_draft_tokens=totals.accepted_tokens / max(totals.spec_verify_ct, 1),
            draft_acceptance=totals.accepted_tokens / max(totals.drafted_tokens, 1),
            drafted_tokens=totals.drafted_tokens,
            accepted_tokens=totals.accepted_tokens,
        )

    @property
    def kv_tokens(self) -> int:
        ready = self.ready
        return ready.kv_cache_size_tokens or ready.num_gpu_blocks * ready.prefix_granularity
