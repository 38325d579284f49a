"""A worker as the router knows it: what it can do, and what it has last said."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from tokenloom.protocol import adapters, limits
from tokenloom.protocol.engine import images
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import Totals
from tokenloom.protocol.engine.transfers import Role
from tokenloom.protocol.status import WorkerStatus
from tokenloom.router.records.calls import Call

Ailment = Literal["", "stalled", "failing", "slow"]


class WorkerKey(NamedTuple):
    """A worker's address: the number of its socket pair, and its identity there."""

    pair: int
    identity: bytes


class Capabilities(NamedTuple):
    """What a worker offers, or what a request needs of one."""

    context: int  # in tokens
    features: frozenset[str]  # those in `adapter.FEATURES`, a task, adapters and a projector

    def cover(self, needs: "Capabilities") -> bool:
        """Says whether a worker with these can run a request with those needs."""
        return needs.context <= self.context and needs.features <= self.features


def files_as_features(adapter_digests: Iterable[str], projector: str) -> frozenset[str]:
    """Returns the features of having these adapters, and this projector unless it is empty."""
    names = [adapters.FEATURE_PREFIX + digest for digest in adapter_digests]
    return frozenset(names + [images.FEATURE_PREFIX + projector] * bool(projector))


class Worker:
    """One connected worker. Its load is the placer's to keep."""

    def __init__(self, key: WorkerKey, ready: ReadyResponse, model: str, pool: str) -> None:
        self.key = key
        self.ready = ready
        self.model = model
        self.pool = pool  # its key
        self.is_ours = bool(ready.tokenloom)  # and not an engine that has only the plain wire
        facts = ready.tokenloom or WorkerFacts(features=())
        self.task, self.projector = facts.task, facts.projector
        self.role = facts.role if facts.role in get_args(Role) else "both"
        self.kv_address = facts.kv_address if facts.kv_fingerprint else ""
        self.kv_fingerprint = facts.kv_fingerprint if facts.kv_address else ""
        # Another machine would dial itself, and not this worker.
        self.is_kv_local = self.kv_address.startswith(("ipc://", "tcp://127.", "tcp://[::1]"))
        features = files_as_features([each.digest for each in facts.adapters], facts.projector)
        features |= {*facts.features, facts.task} - {"generate"}  # which no request names
        self.capabilities = Capabilities(ready.max_model_len, features)
        self.ailment: Ailment = ""
        self.is_in_doubt = False  # it has failed a request, and not yet answered a probe
        self.is_set_aside = False
        self.leaving_since: float | None = None
        self._quiet_until = 0.0
        self._generated_tokens = 0
        self._last_frame = BatchTokenIDOutSlim.empty()
        self._totals = Totals()

    @property
    def name(self) -> str:
        """The name that the status, the logs and `drain` know it by."""
        return self.ready.instance_id or f"engine-{int.from_bytes(self.key.identity, 'little')}"

    @property
    def is_sound(self) -> bool:
        """Whether nothing is known or suspected to be wrong with it."""
        return not (self.ailment or self.is_in_doubt)

    def takes(self, call: Call) -> bool:
        """Says whether it may work on a call. One that is leaving starts no later one."""
        return self.leaving_since is None or call.arrived <= self.leaving_since or call.is_resumed

    def allow_silence(self, now: float, busy_seconds: float = 0.0) -> None:
        """Gives it the usual time from now to say something, and `busy_seconds` more."""
        self._quiet_until = max(self._quiet_until, now + limits.STUCK_SECONDS + busy_seconds)

    def is_overdue(self, now: float) -> bool:
        """Says whether it has been silent for too long, which only one of ours can be."""
        return self.is_ours and now > self._quiet_until

    def record_frame(self, frame: BatchTokenIDOutSlim, tokens: int) -> None:
        """Keeps the load that a frame reports, and counts the `tokens` in it."""
        self._last_frame = frame
        self._generated_tokens += tokens

    def record_totals(self, totals: Totals) -> None:
        """Keeps the counters of its latest report."""
        self._totals = totals

    def status(self, requests: int, slots: int, revision: str, is_outdated: bool) -> WorkerStatus:
        """Describes it, with what its placer and its pool know of it."""
        ready, facts, totals, load = (
            self.ready,
            self.ready.tokenloom,
            self._totals,
            self._last_frame,
        )
        kv_tokens = ready.kv_cache_size_tokens or ready.num_gpu_blocks * ready.prefix_granularity
        return WorkerStatus(
            name=self.name,
            model=self.model,
            device=facts.device if facts else "",
            kernels=facts.kernels if facts else "",
            max_model_len=ready.max_model_len,
            max_seqs=slots,
            requests=requests,
            running=load.num_running,
            waiting=load.num_waiting,
            kv_tokens_used=max(0, min(load.kv_active_pages * ready.prefix_granularity, kv_tokens)),
            kv_tokens=kv_tokens,
            generated_tokens=self._generated_tokens,
            prefilled_tokens=totals.prefilled_tokens,
            cached_tokens=totals.cached_tokens,
            is_stalled=self.ailment == "stalled",
            ailment=self.ailment,
            is_set_aside=self.is_set_aside,
            is_leaving=self.leaving_since is not None,
            revision=revision,
            is_outdated=is_outdated,
            preemptions=totals.preemptions,
            spec_verify_ct=totals.spec_verify_ct,
            accept_draft_tokens=totals.accepted_tokens / max(totals.spec_verify_ct, 1),
            draft_acceptance=totals.accepted_tokens / max(totals.drafted_tokens, 1),
            drafted_tokens=totals.drafted_tokens,
            accepted_tokens=totals.accepted_tokens,
            encoded_images=totals.encoded_images,
            role=self.role,
            kv_address=self.kv_address,
            fetches=totals.fetches,
            fetched_bytes=totals.fetched_bytes,
            supplied_bytes=totals.supplied_bytes,
        )
