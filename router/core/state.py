"""The router's decisions. Events come in as method calls; sockets and clocks are elsewhere.

`CallTable` makes requests of a call. Each request goes to a worker and a detokenizer, and is
forgotten when the detokenizer has ended it.
"""

import logging
import math
from collections.abc import Collection

from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import (
    Cancel,
    Describe,
    Drain,
    Failure,
    FromClient,
    Generate,
    GetStatus,
    Ping,
    Pong,
    Status,
    Tokenize,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import (
    Decoded,
    DetokenizerHello,
    FromDetokenizer,
    Vocabulary,
)
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.engine.handshake import ReadyResponse
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import InvalidRequest, MalformedFrame, RequestFailed
from tokenloom.protocol.status import ClusterStatus
from tokenloom.router.core.calls import CallTable
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.models import ModelRegistry
from tokenloom.router.core.pool import Pool
from tokenloom.router.records import Policy, Worker, WorkerKey

log = logging.getLogger(__name__)


class RouterState:
    def __init__(
        self,
        effects: Effects,
        name: str,
        vocabulary: Vocabulary | None = None,
        policy: Policy = "cache-aware",
        max_requests: int = limits.MAX_OPEN_REQUESTS,
        expect: Collection[str] = (),
    ) -> None:
        """`name` is part of every request id, so it must differ between runs."""
        self.models = ModelRegistry(effects, policy, vocabulary, expect)
        self.detokenizers = DetokenizerPool(effects)
        self.dropped = DroppedFrames()
        self._effects = effects
        self._calls = CallTable(effects, name, self.models, self.detokenizers, max_requests)
        self._admission = self._calls.admission
        self.dispatcher = self._calls.dispatcher

    @property
    def now(self) -> float:
        """Seconds since the start. The caller keeps it up to date."""
        return self._calls.now

    @now.setter
    def now(self, seconds: float) -> None:
        self._calls.now = seconds

    @property
    def needs_ticks(self) -> bool:
        return bool(self._admission.clients or self.models.abandoned)

    def peer_message(
        self, peer: bytes, message: FromClient | FromDetokenizer, size: int, is_member: bool = True
    ) -> None:
        """Raises `MalformedFrame` for what only the cluster's own processes may send."""
        match message:
            case Decoded() | DetokenizerHello() if not is_member:
                raise MalformedFrame("a client's key cannot act as a detokenizer")
            case Decoded() if peer in self.detokenizers.members:
                if self.detokenizers.accepts(peer, message, self.now):
                    self._deliver(message)
                if not (message.finished or message.failed):
                    return
            case Generate() | Tokenize() | Describe():
                self._calls.open(peer, message, size)
            case Cancel():
                if call := self._admission.client(peer).calls.get(message.call_id):
                    self._calls.close(call)
            case Ping():
                known = self._admission.client(peer).calls
                unknown = [call_id for call_id in message.open_calls if call_id not in known]
                self._effects.send_peer(peer, encode(Pong(unknown)))
            case GetStatus():
                self._effects.send_peer(peer, encode(Status(message.call_id, self.status())))
            case Drain():
                self._effects.send_peer(peer, encode(self._answer_drain(message, is_member)))
            case DetokenizerHello() | Decoded():  # the latter from one that we had given up on
                self.peer_lost(peer)
                self.detokenizers.add(peer, self.models.vocabularies, self.now)
        self._dispatch()

    def peer_lost(self, peer: bytes) -> None:
        for call in list(self._admission.client(peer).calls.values()):
            self._calls.close(call)
        self.detokenizers.remove(peer, self.now)
        self._dispatch()

    def worker_joined(self, key: WorkerKey, ready: ReadyResponse) -> None:
        self.worker_lost(key)
        worker = self.models.add_worker(key, ready)
        if worker and len(worker.pool.workers) == 1:
            self._calls.models_changed()
            self.dispatcher.refuse_what_cannot_fit(worker.pool)
        self._dispatch()

    def worker_lost(self, key: WorkerKey) -> None:
        if worker := self.models.workers.get(key):
            log.warning(
                "worker %r was lost, with %d requests", worker.name[:80], len(worker.requests)
            )
            self._remove(worker, was_planned=False)

    def worker_report(self, key: WorkerKey, report: WorkerReport) -> None:
        if worker := self.models.workers.get(key):
            worker.pool.placer.take_report(worker, report)
            self._hear_from(worker, report.busy_seconds if report.busy_seconds < math.inf else 0)
            if report.is_leaving:
                self._drain(worker)
            for rid in report.liveness_checks:
                self.dispatcher.liveness_confirmed(worker, rid)
            self._dispatch()

    def worker_frame(self, key: WorkerKey, frame: BatchTokenIDOutSlim, payload: bytes) -> None:
        worker = self.models.workers.get(key)
        was_stalled = worker is not None and worker.is_stalled
        if worker:
            tokens = sum(map(len, frame.output_ids))
            worker.last_frame = frame
            worker.generated_tokens += tokens
            worker.pool.generated_tokens += tokens
            self._hear_from(worker)
        self.dispatcher.record_frame(frame, payload, self.now)
        if was_stalled or any(frame.finished_reasons):
            self._dispatch()

    def vocabulary_loaded(self, model: str, result: Vocabulary | str) -> None:
        pool = self.models.pools[model]
        if isinstance(result, str):
            self.models.reject_vocabulary(pool, result)
            return
        result.model, pool.vocabulary = model, result
        self.detokenizers.announce(result)
        self._calls.vocabulary_changed(pool)
        self._dispatch()

    def prompt_encoded(self, job: int, result: list[int] | str) -> None:
        self._calls.prompt_encoded(job, result)
        self._dispatch()

    def tick(self) -> None:
        """Notice what has not happened in time."""
        now = self.now
        self._calls.tick()
        for peer in self.detokenizers.overdue(now):
            self.detokenizers.remove(peer, now)
        for worker in self.models.workers.values():
            if worker.requests and now > worker.quiet_until and worker.ready.tokenloom:
                log.warning(
                    "worker %r is stuck, with %d requests", worker.name[:80], len(worker.requests)
                )
                worker.pool.set_stalled(worker, True)
                self.dispatcher.migrate_from(worker, now)
        for pool in list(self.models.pools.values()):
            self._check_on(pool)
        self._dispatch()

    def status(self) -> ClusterStatus:
        pools = self.models.pools.values()
        return ClusterStatus(
            ready=any(self._missing(pool) is None for pool in pools),
            workers=[worker.status() for worker in self.models.workers.values()],
            detokenizers=len(self.detokenizers.members),
            open_requests=self._admission.open_requests,
            queued_requests=sum(len(pool.queue) for pool in pools),
            malformed_frames=self.dropped.count,
            migrations=self.dispatcher.migrations,
            refusals=self._admission.refusals,
            models=[pool.status() for pool in pools],
        )

    def _missing(self, pool: Pool) -> str | None:
        lacking = pool.missing()
        if lacking is None and not self.detokenizers.members:
            return "the router has no detokenizer; start one with `tokenloom detokenizer`"
        return lacking

    def _check_on(self, pool: Pool) -> None:
        missing = self._missing(pool)
        if missing is None:
            self.dispatcher.give_up_on_stranded(pool, self.now)
            return
        if pool.down_since is None:
            pool.down_since = self.now
        down_seconds = self.now - pool.down_since
        if down_seconds >= limits.RETIRE_SECONDS and pool in self.models.abandoned:
            for call in self._calls.calls_of(pool):
                self._calls.fail(call, RequestFailed(missing))
            self.models.retire(pool)
            self.detokenizers.announce(Vocabulary([], [], [], adds_space=False, model=pool.name))
        elif down_seconds >= limits.CLUSTER_WAIT_SECONDS:
            self._calls.give_up(self._calls.calls_of(pool), missing)

    def _dispatch(self) -> None:
        for pool in self.models.pools.values():
            if self._missing(pool) is None:
                pool.down_since = None
                self.dispatcher.dispatch(pool, self.now)

    def _hear_from(self, worker: Worker, busy_seconds: float = 0.0) -> None:
        worker.quiet_until = max(worker.quiet_until, self.now + limits.STUCK_SECONDS + busy_seconds)
        if worker.is_stalled:
            log.info("worker %r is back", worker.name[:80])
            worker.pool.set_stalled(worker, False)

    def _answer_drain(self, message: Drain, is_member: bool) -> Status | Failure:
        workers = self.models.workers.values()
        worker = next((worker for worker in workers if worker.name == message.worker), None)
        if not is_member:
            reason = "a client's key cannot drain a worker; use the cluster's"
        elif worker is None:
            reason = f"no worker is named {message.worker[:80]!r}; `tokenloom status` lists them"
        else:
            self._drain(worker)
            return Status(message.call_id, self.status())
        return Failure.of(message.call_id, InvalidRequest(reason))

    def _drain(self, worker: Worker) -> None:
        log.info("worker %r is handing over %d requests", worker.name[:80], len(worker.requests))
        if worker.ready.tokenloom:
            self._effects.send_worker(worker.key, MessageType.DRAIN, b"")
        else:  # it cannot be told to exit, only to stop working
            self._effects.send_worker(worker.key, MessageType.ABORT, encode(list(worker.requests)))
        self._remove(worker, was_planned=True)

    def _remove(self, worker: Worker, was_planned: bool) -> None:
        self.models.remove_worker(worker)
        self.dispatcher.migrate_from(worker, self.now, was_planned)
        if worker.pool.longest_context < worker.ready.max_model_len:
            self.dispatcher.refuse_what_cannot_fit(worker.pool)
        self._dispatch()

    def _deliver(self, decoded: Decoded) -> None:
        for client, payload in decoded.deliveries:
            if client in self._admission.clients:
                self._effects.send_peer(client, payload)
        for rid in decoded.finished:
            if request := self.dispatcher.find(rid):
                self.dispatcher.forget(request, has_ended=True)
                if not request.call.requests:
                    self._calls.close(request.call)
        for rid in decoded.failed:
            if request := self.dispatcher.find(rid):
                self._calls.close(request.call)
