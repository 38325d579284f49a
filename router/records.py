"""What the router remembers about calls, requests and workers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.protocol.client_wire import Generate, WorkerStatus
from tokenloom.protocol.handshake import ReadyResponse
from tokenloom.protocol.outputs import BatchTokenIDOutSlim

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


@dataclass(eq=False, slots=True)
class Request:
    rid: str
    call: Call
    index: int
    prompt: list[int]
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

    @property
    def name(self) -> str:
        return self.ready.instance_id or f"engine-{int.from_bytes(self.key.identity, 'little')}"

    @property
    def slots(self) -> int:
        return self.ready.max_num_seqs if self.ready.max_num_seqs > 0 else _ASSUMED_SLOTS

    def status(self) -> WorkerStatus:
        ready, facts = self.ready, self.ready.tokenloom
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
        )

    @property
    def kv_tokens(self) -> int:
        ready = self.ready
        return ready.kv_cache_size_tokens or ready.num_gpu_blocks * ready.prefix_granularity
