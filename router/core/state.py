"""The router's decisions. Events come in as method calls; sockets and clocks are elsewhere.

The call table makes requests of a call. The dispatcher gives each to a worker and a detokenizer,
and forgets it when the detokenizer has ended it.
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
from tokenloom.router.core.admission import Admission
from tokenloom.router.core.calls import CallTable
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.core.dispatcher import Dispatcher
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.models import ModelRegistry
from tokenloom.router.core.pool import Pool
from tokenloom.router.placement.load import Load
from tokenloom.router.placement.placer import Policy
from tokenloom.router.records.workers import Worker, WorkerKey

log = logging.getLogger(__name__)


class RouterState:
    """Owns the router's parts and its clock, and passes each event to the parts that it concerns.

    `name` is part of every request id, so it must differ between runs.
    """

    def __init__(
        self,
        effects: Effects,
        name: str,
        vocabulary: Vocabulary | None = None,
        policy: Policy = "cache-aware",
        max_requests: int = limits.MAX_OPEN_REQUESTS,
        expect: Collection[str] = (),
    ) -> None:
        self.now = 0.0  # seconds since the start
        self.dropped = DroppedFrames()
        self.models = ModelRegistry(effects, policy, vocabulary, expect)
        self.detokenizers = DetokenizerPool(effects)
        self.dispatcher = Dispatcher(effects, self.models.pools, self.detokenizers)
        self._admission = Admission(max_requests)
        self._calls = CallTable(effects, name, self.models, self._admission, self.dispatcher)
        self._effects = effects
        self._down_since: dict[Pool, float] = {}  # of those that cannot serve

    @property
    def needs_ticks(self) -> bool:
        """Whether anything could time out, so that `tick` has to be called."""
        return bool(self._calls.by_peer or self.models.abandoned)

    def advance(self, seconds: float) -> None:
        """Moves the clock on."""
        self.now += seconds

    def peer_message(
        self, peer: bytes, message: FromClient | FromDetokenizer, size: int, is_member: bool = True
    ) -> None:
        """Acts on a message from a client or a detokenizer.

        Raises `MalformedFrame` if only the cluster's own processes may send it.
        """
        match message:
            case Decoded() | DetokenizerHello() if not is_member:
                raise MalformedFrame("a client's key cannot act as a detokenizer")
            case Decoded() if peer in self.detokenizers.members:
                if self.detokenizers.accepts(peer, message, self.now):
                    self._deliver(message)
                if not (message.finished or message.failed):
                    return
            case Generate() | Tokenize() | Describe():
                self._calls.open(peer, message, size, self.now)
            case Cancel():
                if call := self._calls.by_peer.get(peer, {}).get(message.call_id):
                    self._calls.close(call, self.now)
            case Ping():
                known = self._calls.by_peer.get(peer, ())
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
        """Ends a departed client's calls, or moves a departed detokenizer's streams."""
        for call in list(self._calls.by_peer.get(peer, {}).values()):
            self._calls.close(call, self.now)
        self.detokenizers.remove(peer, self.now)
        self._dispatch()

    def worker_joined(self, key: WorkerKey, ready: ReadyResponse) -> None:
        """Adds a worker to its model's pool, unless it has to be refused."""
        self.worker_lost(key)
        pool = self.models.add_worker(key, ready)
        if pool and len(pool.workers) == 1:
            self._calls.models_changed(self.now)
            self._calls.fail(self.dispatcher.find_unservable(pool), self.now)
        self._dispatch()

    def worker_lost(self, key: WorkerKey) -> None:
        """Moves the requests of a worker whose connection has closed."""
        if worker := self.models.workers.get(key):
            self._log(logging.WARNING, "was lost, with", worker)
            self._remove(worker, was_planned=False)

    def worker_report(self, key: WorkerKey, report: WorkerReport) -> None:
        """Takes note of a worker's cache, speed and room, and of its wish to leave."""
        if worker := self.models.workers.get(key):
            worker.record_totals(report.totals)
            self.models.pools[worker.model].placer.take_report(worker, report)
            self._hear_from(worker, report.busy_seconds if report.busy_seconds < math.inf else 0)
            if report.is_leaving:
                self._drain(worker)
            for rid in report.liveness_checks:
                self.dispatcher.confirm(worker, rid)
            self._dispatch()

    def worker_frame(self, key: WorkerKey, frame: BatchTokenIDOutSlim, payload: bytes) -> None:
        """Journals a step's tokens and passes them on. `payload` is the frame as it came."""
        worker = self.models.workers.get(key)
        was_stalled = worker is not None and worker.is_stalled
        if worker:
            self.models.pools[worker.model].count_frame(worker, frame)
            self._hear_from(worker)
        self.dispatcher.record_frame(frame, payload, self.now)
        if was_stalled or any(frame.finished_reasons):
            self._dispatch()

    def vocabulary_loaded(self, model: str, result: Vocabulary | str) -> None:
        """Takes the vocabulary that a model's tokenizer has loaded, or the reason why it failed."""
        pool = self.models.pools[model]
        if isinstance(result, str):
            self.models.reject_vocabulary(pool, result)
            return
        self.detokenizers.announce(pool.set_vocabulary(result))
        self._calls.vocabulary_changed(pool, self.now)
        self._dispatch()

    def prompt_encoded(self, job: int, result: bytes | str) -> None:
        """Takes a prompt's packed token ids, or the reason why it has none."""
        self._calls.prompt_encoded(job, result, self.now)
        self._dispatch()

    def tick(self) -> None:
        """Acts on whatever has not happened in time."""
        now = self.now
        self._calls.tick(now)
        self.detokenizers.remove_frozen(now)
        for worker in self.models.workers.values():
            if worker.is_overdue(now) and self._load_of(worker).requests:
                self._log(logging.WARNING, "is stuck, with", worker)
                self.models.pools[worker.model].set_stalled(worker, True)
                failures = self.dispatcher.migrate_from(
                    worker, now, was_planned=False, is_gone=False
                )
                self._calls.fail(failures, now)
        for pool in list(self.models.pools.values()):
            self._check_on(pool)
        self._dispatch()

    def status(self) -> ClusterStatus:
        """Describes the cluster as it is now."""
        pools, loads = self.models.pools.values(), map(self._load_of, self.models.workers.values())
        return ClusterStatus(
            ready=any(self._missing(pool) is None for pool in pools),
            workers=[load.worker.status(len(load.requests), load.slots) for load in loads],
            detokenizers=len(self.detokenizers.members),
            open_requests=self._admission.open_requests,
            queued_requests=sum(len(pool.placer.queue) for pool in pools),
            malformed_frames=self.dropped.count,
            migrations=self.dispatcher.migrations,
            refusals=self._admission.refusals,
            models=[pool.status() for pool in pools],
        )

    def _load_of(self, worker: Worker) -> Load:
        return self.models.pools[worker.model].placer.loads[worker]

    def _log(self, level: int, event: str, worker: Worker) -> None:
        requests = len(self._load_of(worker).requests)
        log.log(level, "worker %r %s %d requests", worker.name[:80], event, requests)

    def _missing(self, pool: Pool) -> str | None:
        lacking = pool.missing()
        if lacking is None and not self.detokenizers.members:
            return "the router has no detokenizer; start one with `tokenloom detokenizer`"
        return lacking

    def _check_on(self, pool: Pool) -> None:
        missing, now = self._missing(pool), self.now
        if missing is None:
            self._calls.fail(self.dispatcher.find_stranded(pool, now), now)
            return
        down_seconds = now - self._down_since.setdefault(pool, now)
        if down_seconds >= limits.RETIRE_SECONDS and pool in self.models.abandoned:
            self._calls.fail(dict.fromkeys(self._calls.calls_of(pool), RequestFailed(missing)), now)
            self.models.retire(pool)
            del self._down_since[pool]
            self.detokenizers.announce(Vocabulary([], [], [], adds_space=False, model=pool.name))
        elif down_seconds >= limits.CLUSTER_WAIT_SECONDS:
            self._calls.fail_if_waited_long(self._calls.calls_of(pool), missing, now)

    def _dispatch(self) -> None:
        for pool in self.models.pools.values():
            if self._missing(pool) is None:
                self._down_since.pop(pool, None)
                self.dispatcher.dispatch(pool, self.now)

    def _hear_from(self, worker: Worker, busy_seconds: float = 0.0) -> None:
        worker.allow_silence(self.now, busy_seconds)
        if worker.is_stalled:
            log.info("worker %r is back", worker.name[:80])
            self.models.pools[worker.model].set_stalled(worker, False)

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
        self._log(logging.INFO, "is handing over", worker)
        if worker.is_ours:
            self._effects.send_worker(worker.key, MessageType.DRAIN, b"")
        else:  # it cannot be told to exit, only to stop working
            rids = [request.rid for request in self._load_of(worker).requests]
            self._effects.send_worker(worker.key, MessageType.ABORT, encode(rids))
        self._remove(worker, was_planned=True)

    def _remove(self, worker: Worker, was_planned: bool) -> None:
        failures = self.dispatcher.migrate_from(worker, self.now, was_planned, is_gone=True)
        self.detokenizers.forget_worker(worker)
        if self.models.remove_worker(worker):
            failures = self.dispatcher.find_unservable(self.models.pools[worker.model]) | failures
        self._calls.fail(failures, self.now)
        self._dispatch()

    def _deliver(self, decoded: Decoded) -> None:
        for client, payload in decoded.deliveries:
            if client in self._calls.by_peer:
                self._effects.send_peer(client, payload)
        for rid in decoded.finished:
            if request := self.dispatcher.find(rid):
                self.dispatcher.forget(request, has_ended=True)
                if not self.dispatcher.requests_of(request.call):
                    self._calls.close(request.call, self.now)
        for rid in decoded.failed:
            if request := self.dispatcher.find(rid):
                self._calls.close(request.call, self.now)
