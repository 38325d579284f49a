"""What the router remembers about calls, requests and workers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenloom.prefix_tree import pack
from tokenloom.protocol.client_wire import Generate, WorkerStatus
from tokenloom.protocol.handshake import ReadyResponse
from tokenloom.protocol.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.reports import Speed, Totals, salt_of
from tokenloom.protocol.requests import SamplingParams
from tokenloom.protocol.validation import tokens_needed

Policy = Literal["cache-aware", "least-load", "round-robin"]

_ASSUMED_SLOTS = 32  # of an engine that does not say


class WorkerKey(NamedTuple):
    """Engines that chose the same identity are told apart by the sockets that they were given."""

    lane: int
    identity: bytes


@dataclass(eq=False, slots=True)
class Call:
    """A client's `Generate`. Once tokenized, it becomes one request for each answer."""

    client: bytes
    message: Generate
    size: int
    arrived: float
    job: int | None = None  # while it is with the tokenizer
    requests: dict[str, "Request"] = field(default_factory=dict)


class Prompt(NamedTuple):
    """Shared by the requests of a call."""

    tokens: list[int]
    key: bytes
    salt: bytes
    context_needed: int

    @classmethod
    def of(cls, tokens: list[int], sampling: SamplingParams) -> "Prompt":
        needed = tokens_needed(len(tokens), sampling.max_new_tokens)
        return cls(tokens, pack(tokens), salt_of(sampling.custom_params), needed)


@dataclass(eq=False, slots=True)
class Request:
    rid: str
    call: Call
    index: int
    prompt: Prompt
    unprefilled: int = 0  # tokens that its worker is expected to compute before the first comes
    worker: "Worker | None" = None  # from dispatch until the worker ends it
    detokenizer: bytes | None = None  # from dispatch on


@dataclass(eq=False, slots=True)
class Worker:
    key: WorkerKey
    ready: ReadyResponse
    requests: dict[str, Request] = field(default_factory=dict)
    last_placed: int = 0
    generated_tokens: int = 0
    last_frame: BatchTokenIDOutSlim | None = None
    unprefilled: int = 0
    out_of_kv: bool = False
    speed: Speed = field(default_factory=Speed)
    totals: Totals = field(default_factory=Totals)
    detokenizer: bytes | None = None
    slots: int = field(init=False)

    def __post_init__(self) -> None:
        self.slots = self.ready.max_num_seqs if self.ready.max_num_seqs > 0 else _ASSUMED_SLOTS

    def can_run(self, request: Request) -> bool:
        return request.prompt.context_needed <= self.ready.max_model_len

    @property
    def name(self) -> str:
        return self.ready.instance_id or f"engine-{int.from_bytes(self.key.identity, 'little')}"

    def status(self) -> WorkerStatus:
        ready, facts, totals = self.ready, self.ready.tokenloom, self.totals
        load = self.last_frame or BatchTokenIDOutSlim.empty()
        used = load.kv_active_pages * ready.prefix_granularity
        return WorkerStatus(
            name=self.name,
            model=facts.model if facts else "",
            device=facts.device if facts else "",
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
            preemptions=totals.preemptions,
            spec_verify_ct=totals.spec_verify_ct,
            accept_draft_tokens=totals.accepted_tokens / max(totals.spec_verify_ct, 1),
            draft_acceptance=totals.accepted_tokens / max(totals.drafted_tokens, 1),
        )

    @property
    def kv_tokens(self) -> int:
        ready = self.ready
        return ready.kv_cache_size_tokens or ready.num_gpu_blocks * ready.prefix_granularity
