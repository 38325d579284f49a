"""What a router says of its cluster."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct, field

from tokenloom.protocol.tasks import ModelTask

# A cold model loads at its first request. One that is down has no worker, and nothing starts any.
ModelState = Literal["ready", "loading", "cold", "failed", "down"]

_BOUNDS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5))


class Histogram(Struct):
    """Counts of seconds, each up to its bound. The last count is of those above all bounds."""

    bounds: tuple[float, ...] = _BOUNDS
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))
    sum: float = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        """Counts a value, `times` times."""
        self.counts[bisect_left(self.bounds, seconds)] += times
        self.sum += seconds * times


class Latencies(Struct):
    """How long a model's requests wait for a worker, for a first token, and between tokens."""

    queue: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)


class WorkerStatus(Struct):
    """One worker's capacity, its load now, and its counters."""

    name: str
    model: str
    device: str
    max_model_len: int
    max_seqs: int
    requests: int
    running: int
    waiting: int
    kv_tokens_used: int
    kv_tokens: int
    generated_tokens: int
    prefilled_tokens: int
    cached_tokens: dict[str, int]  # by tier: device, host, disk, peer
    preemptions: int
    spec_verify_ct: int
    accept_draft_tokens: float  # per verify round
    draft_acceptance: float  # the share of drafted tokens
    is_stalled: bool
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    kernels: str = ""  # on its CPU: an instruction set's name, or stock
    ailment: str = ""  # stalled, failing or slow; empty if it is well
    is_set_aside: bool = False  # for its ailment, so that it should be restarted if that lasts
    is_leaving: bool = False  # once it has finished what no other worker can
    revision: str = ""  # changes with its weights, its vocabulary and its chat template
    is_outdated: bool = False  # a newer revision of its model takes the new calls
    encoded_images: int = 0
    role: str = "both"  # or prefill, or decode
    kv_address: str = ""  # where peers fetch KV state; empty if it takes no part in transfers
    fetches: dict[str, int] = {}  # from peers, by how they ended
    fetched_bytes: int = 0
    supplied_bytes: int = 0  # to peers


class AdapterStatus(Struct):
    """One of a model's LoRA adapters. Its place in the list is its number."""

    name: str
    default_scale: float  # for a request that chooses no adapter
    workers: int  # that have it now
    requests: int  # that this router has queued with it


class ModelStatus(Struct):
    """One model's state.

    Its counts are of this router's requests, since the model's first worker joined it.
    """

    name: str
    ready: bool
    workers: int
    max_model_len: int
    queued_requests: int
    generated_tokens: int
    latencies: Latencies
    # For what an HTTP request leaves out.
    sampling_defaults: dict[str, int | float | list[str]] = {}
    aliases: tuple[str, ...] = ()  # its other names, with * for any
    task: ModelTask = "generate"
    dimensions: int = 0  # of its embeddings
    embedded_inputs: int = 0  # or reranked
    embedded_tokens: int = 0
    takes_images: bool = False
    adapters: list[AdapterStatus] = []
    state: str = ""  # a `ModelState`; empty from an older router
    problem: str = ""  # why it, or its latest change, did not load
    is_on_demand: bool = False
    open_calls: int = 0  # waiting or running
    idle_seconds: float = 0.0  # since its last call ended, and 0 while any is open


class TenantUsage(Struct):
    """What one tenant has had of one model, since the router started."""

    model: str
    requests: int = 0  # that have ended, however they did
    failures: int = 0  # of those, the ones that the cluster could not finish
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those
    generated_tokens: int = 0


class TenantStatus(Struct):
    """One tenant's limits and usage. A limit that is None is not set."""

    name: str
    weight: float = 1.0
    open_requests: int = 0
    max_open_requests: int | None = None
    tokens_per_minute: int | None = None
    remaining_tokens: int | None = None
    models: list[str] | None = None  # that it may use
    refusals: dict[str, int] = {}  # by reason: tokens, requests, model or overload
    usage: list[TenantUsage] = []


class ClusterStatus(Struct):
    """The workers, models, queues and counters of one router."""

    ready: bool
    workers: list[WorkerStatus]
    detokenizers: int
    open_requests: int
    queued_requests: int
    malformed_frames: int
    migrations: int  # of requests from one worker to another
    refusals: int  # of calls, as `Overloaded`
    models: list[ModelStatus] = []
    oldest_call_seconds: float = 0.0  # the age of the oldest that is open
    max_tenant_requests: int = 0  # that one tenant may have open, over several calls
    tenants: list[TenantStatus] = []  # all of them for an operator, and otherwise the asker alone
    viewer: str = ""  # the asker's tenant
    is_operator: bool = True  # whether the asker sees every tenant
    has_api_keys: bool = False  # so that HTTP requests need one
    reload_problem: str = ""  # why the latest reload changed nothing; only an operator is told
