"""The router's decisions. Events come in as method calls; sockets and clocks are elsewhere.

The call table makes requests of a call. The dispatcher gives each to a worker and a detokenizer,
and forgets it when the detokenizer has ended it.
"""

import logging
import math
from collections.abc import Callable, Collection
from functools import partial

from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import (
    VERSION,
    Cancel,
    Describe,
    Drain,
    Embed,
    Failure,
    FromClient,
    Generate,
    GetStatus,
    Ping,
    Pong,
    Reload,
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
from tokenloom.protocol.engine.embeddings import PooledBatch
from tokenloom.protocol.engine.handshake import ReadyResponse
from tokenloom.protocol.engine.images import ImageLayout
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import InvalidRequest, MalformedFrame, RequestFailed, Unauthorized
from tokenloom.protocol.launcher_wire import Orders
from tokenloom.protocol.rules import Rules
from tokenloom.protocol.status import ClusterStatus, WorkerStatus
from tokenloom.protocol.tasks import ModelTask
from tokenloom.router.core.accounts import Accounts
from tokenloom.router.core.admission import Admission
from tokenloom.router.core.calls import MODEL_CHANGED, CallTable
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.core.dispatcher import Dispatcher
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.health import Health
from tokenloom.router.core.launcher import LauncherLink
from tokenloom.router.core.models import ModelRegistry
from tokenloom.router.core.pool import Pool
from tokenloom.router.core.warm_ups import WarmUps
from tokenloom.router.placement.load import Load
from tokenloom.router.placement.placer import Placer, Policy
from tokenloom.router.records.calls import Sender
from tokenloom.router.records.workers import Worker, WorkerKey
from tokenloom.router.tokenizer.jobs import NO_PARTS, ChatSetup, PromptParts

log = logging.getLogger(__name__)

_ABORTED = RequestFailed("its answer was aborted; see the worker's log")


class RouterState:
    """Owns the router's parts and its clock, and passes each event to the parts that it concerns.

    `name` is part of every request id, so it must differ between runs. `read_rules` gives the
    rules as they are at the time, or raises `StartupError`.
    """

    def __init__(
        self,
        effects: Effects,
        name: str,
        vocabulary: Vocabulary | None = None,
        policy: Policy = "cache-aware",
        max_requests: int = limits.MAX_OPEN_REQUESTS,
        expect: Collection[str] = (),
        is_priority_global: bool = False,
        read_rules: Callable[[], Rules] = Rules,
        long_prompt_tokens: int = limits.LONG_PROMPT_TOKENS,
    ) -> None:
        self.now = 0.0  # seconds since the start
        self.dropped = DroppedFrames()
        new_placer = partial(Placer, policy, is_priority_global, long_prompt_tokens)
        self.models = ModelRegistry(effects, new_placer, vocabulary, expect)
        self._health = Health(effects, name, self.models)
        self.detokenizers = DetokenizerPool(effects)
        self.dispatcher = Dispatcher(
            effects,
            self.models.pools,
            self.detokenizers,
            lambda w: self._health.strike(w, self.now),
        )
        self._warm_ups = WarmUps(effects)
        self._admission = Admission(max_requests)
        self.accounts = Accounts()
        self._calls = CallTable(
            effects, name, self.models, self._admission, self.dispatcher, self.accounts.identify
        )
        self._launcher = LauncherLink(
            effects, name, self.models, read_rules, self._follow, self.status
        )
        self._effects = effects
        self._name = name
        self._down_since: dict[Pool, float] = {}  # of those that cannot serve
        self._follow(read_rules())

    @property
    def needs_ticks(self) -> bool:
        """Whether anything could time out, so that `tick` has to be called."""
        if self._calls.by_peer or self._health.unwell:
            return True
        pools = self.models.pools.values()
        return any(pool.leaving or self.models.lifetime(pool) < math.inf for pool in pools)

    def advance(self, seconds: float) -> None:
        """Moves the clock on."""
        self.now += seconds

    def peer_message(
        self,
        peer: bytes,
        message: FromClient | FromDetokenizer | Orders,
        size: int,
        client_key: str = "",
    ) -> None:
        """Acts on a message from a client, a detokenizer or a launcher.

        `client_key` names the key that it came with, unless that is the cluster's own. Raises
        `MalformedFrame` if only the cluster's own processes may send it.
        """
        match message:
            case Decoded() | DetokenizerHello() | Orders() if client_key:
                raise MalformedFrame("a client's key cannot act as a detokenizer or a launcher")
            case Decoded() if peer in self.detokenizers.members:
                if self.detokenizers.accepts(peer, message, self.now):
                    self._deliver(message)
                if not (message.finished or message.failed):
                    return
            case Generate() | Embed() | Tokenize() | Describe():
                self._calls.open(self._sender(peer, client_key), message, size, self.now)
                self._launcher.tell_if_wanted(self.now)
            case Cancel():
                if call := self._calls.by_peer.get(peer, {}).get(message.call_id):
                    self._calls.close(call, self.now, "abandoned")
            case Ping():
                known = {*self._calls.by_peer.get(peer, ()), *self._launcher.waiting_calls(peer)}
                unknown = [call_id for call_id in message.open_calls if call_id not in known]
                self._effects.send_peer(peer, encode(Pong(unknown, VERSION)))
            case GetStatus():
                reply = self._answer_status(message, self._sender(peer, client_key))
                self._effects.send_peer(peer, encode(reply))
            case Reload() if client_key:
                error = InvalidRequest("a client's key cannot reload; use the cluster's")
                self._effects.send_peer(peer, encode(Failure.of(message.call_id, error)))
            case Reload():
                self._launcher.reload((peer, message.call_id), self.now)
            case Orders():
                self._obey(peer, message)
            case Drain():
                self._effects.send_peer(peer, encode(self._answer_drain(message, client_key)))
            case DetokenizerHello() | Decoded():  # the latter from one that we had given up on
                self.peer_lost(peer)
                version = message.version if isinstance(message, DetokenizerHello) else 1
                self.detokenizers.add(peer, version, self.models.vocabularies, self.now)
        self._dispatch()

    def reload(self) -> None:
        """Reads the rules again, as a `Reload` would."""
        self._launcher.reload(None, self.now)
        self._dispatch()

    def peer_lost(self, peer: bytes) -> None:
        """Ends a departed client's calls, or moves a departed detokenizer's streams."""
        for call in list(self._calls.by_peer.get(peer, {}).values()):
            self._calls.close(call, self.now, "abandoned")
        self.detokenizers.remove(peer, self.now)
        self._launcher.peer_lost(peer)
        self._dispatch()

    def worker_joined(self, key: WorkerKey, ready: ReadyResponse) -> None:
        """Adds a worker to the pool of its revision, unless it has to be refused."""
        self.worker_lost(key)
        pool = self.models.add_worker(key, ready, self.now)
        if pool and len(pool.workers) - len(pool.leaving) == 1:
            self._calls.reroute(self.now)
        if pool and pool.is_only_of_its_kind(self.models.workers[key]):
            self._calls.fail(self.dispatcher.find_unservable(pool), self.now)
        if pool:
            self._warm_ups.welcome(self.models.workers[key], pool.placer)
        self._calls.retry_postponed(self.now)
        self._dispatch()
        self._launcher.tell(self.now)

    def worker_lost(self, key: WorkerKey) -> None:
        """Moves the requests of a worker whose connection has closed."""
        if worker := self.models.workers.get(key):
            self._log(logging.WARNING, "was lost, with", worker)
            self._remove(worker, was_planned=worker.leaving_since is not None)
            self._dispatch()

    def worker_report(self, key: WorkerKey, report: WorkerReport) -> None:
        """Takes note of a worker's cache, speed and room, and of its wish to leave."""
        if worker := self.models.workers.get(key):
            worker.record_totals(report.totals)
            self.models.pool_of(worker).placer.take_report(worker, report)
            worker.allow_silence(
                self.now, report.busy_seconds if report.busy_seconds < math.inf else 0
            )
            self._health.take_pace(worker, report.is_slow, self.now)
            self._warm_ups.finish(worker, report.warmed)
            if report.handed_over:
                failures = self.dispatcher.take_back(worker, report.handed_over, self.now)
                self._calls.fail(failures, self.now)
            if report.is_leaving:
                self._drain(worker)
            for row in report.progress:
                self.dispatcher.relay_progress(worker, row)
            for rid in report.liveness_checks:
                self.dispatcher.confirm(worker, rid)
            self._dispatch()

    def worker_frame(self, key: WorkerKey, frame: BatchTokenIDOutSlim, payload: bytes) -> None:
        """Journals a step's tokens and passes them on. `payload` is the frame as it came."""
        has_endings = any(frame.finished_reasons)
        if worker := self.models.workers.get(key):
            tokens = sum(map(len, frame.output_ids))
            self.models.pool_of(worker).counters.generated_tokens += tokens
            worker.record_frame(frame, tokens)
            worker.allow_silence(self.now)
            if has_endings and not worker.is_sound:
                reasons = zip(frame.rids, frame.finished_reasons, strict=True)
                self._health.take_endings(worker, reasons, self.now)
            if has_endings and "abort" in frame.finished_reasons:
                self._retry_elsewhere(worker, frame)
            if worker.task != "generate":
                self._calls.fail(self.dispatcher.find_ended_parts(frame), self.now)
        self.dispatcher.record_frame(frame, payload, self.now)
        if has_endings or self.dispatcher.suspects.requests:
            self._dispatch()

    def worker_vectors(self, key: WorkerKey, batch: PooledBatch) -> None:
        """Passes on the vectors of the parts that a step has finished."""
        if worker := self.models.workers.get(key):
            worker.allow_silence(self.now)
            if not worker.is_sound:
                reasons = ((rid, "stop") for rid, _ in batch.rows)
                self._health.take_endings(worker, reasons, self.now)
        for rid, data in batch.rows:
            if call := self.dispatcher.record_vectors(rid, data):
                self._calls.close(call, self.now)
        self._dispatch()

    def worker_layout(self, key: WorkerKey, layout: ImageLayout) -> None:
        """Takes a worker's word on how images of one size are laid out."""
        if worker := self.models.workers.get(key):
            self.models.pool_of(worker).layouts.learn(worker, layout)
            self._calls.retry_postponed(self.now)
            self._dispatch()

    def vocabulary_loaded(self, key: str, result: Vocabulary | str) -> None:
        """Takes the vocabulary that a pool's tokenizer has loaded, or the reason why it failed."""
        pool = self.models.pools[key]
        if isinstance(result, str):
            for worker in self.models.reject_vocabulary(pool, result):
                self._remove(worker, was_planned=True)
            return
        self.detokenizers.announce(pool.set_vocabulary(result))
        self._calls.vocabulary_loaded(pool, self.now)
        self._calls.reroute(self.now)
        self._dispatch()

    def prompt_encoded(
        self,
        job: int,
        result: bytes | str,
        setup: ChatSetup | None = None,
        parts: PromptParts = NO_PARTS,
    ) -> None:
        """Takes a prompt's packed token ids and what goes with them, or why it has none."""
        self._calls.prompt_encoded(job, result, setup, parts, self.now)
        self._dispatch()

    def tick(self) -> None:
        """Acts on whatever has not happened in time."""
        now, dispatcher = self.now, self.dispatcher
        self._calls.tick(now)
        self.detokenizers.remove_frozen(now)
        for worker in self.models.workers.values():
            if worker.is_overdue(now) and self._load_of(worker).requests:
                self._log(logging.WARNING, "is stuck, with", worker)
                self._health.stalled(worker, now)
                failures = dispatcher.migrate_from(worker, now, was_planned=False, is_gone=False)
                self._calls.fail(failures, now)
        self._health.tick(now)
        for worker in [worker for worker in self._health.unwell if worker.ailment]:
            self._calls.fail(dispatcher.move_misplaced(worker, now), now)
        for pool in list(self.models.pools.values()):
            for worker in list(pool.leaving):
                self._let_go_if_done(worker)
            self._check_on(pool)
        self._dispatch()

    def status(self) -> ClusterStatus:
        """Describes the cluster as it is now, but for its tenants."""
        unqueued, oldest = self._calls.count_unqueued(), self._calls.oldest
        models = [
            model.status(unqueued.pop(name, 0), self.now)
            for name, model in self.models.by_name.items()
            if not model.is_withdrawn
        ]
        servable = (e for e in models if e.ready or (e.is_on_demand and e.state != "failed"))
        return ClusterStatus(
            ready=any(self._has_helpers(each.task) for each in servable),
            workers=list(map(self._status_of, self.models.workers.values())),
            detokenizers=len(self.detokenizers.members),
            open_requests=self._admission.open_requests,
            queued_requests=unqueued.total() + sum(model.queued_requests for model in models),
            malformed_frames=self.dropped.count,
            migrations=self.dispatcher.migrations,
            refusals=self._admission.refusals,
            models=models,
            oldest_call_seconds=self.now - oldest.arrived if oldest else 0.0,
            max_tenant_requests=self._admission.max_tenant_requests,
            reload_problem=self._launcher.reload_problem,
        )

    def _sender(self, peer: bytes, client_key: str) -> Sender:
        return Sender(peer, f"{self._name}-{peer.hex()}", client_key)

    def _answer_status(self, asked: GetStatus, sender: Sender) -> Status | Failure:
        status = ClusterStatus(False, [], 0, 0, 0, 0, 0, 0) if asked.is_brief else self.status()
        try:
            seen = self.accounts.view(status, sender, asked.tenant, self.now, asked.is_brief)
        except Unauthorized as error:
            return Failure.of(asked.call_id, error)
        return Status(asked.call_id, seen)

    def _follow(self, rules: Rules) -> None:
        self.accounts.follow(rules)
        self.models.declare(rules.models)
        self._effects.expect_loads(any(each.is_on_demand for each in rules.models.values()))

    def _obey(self, peer: bytes, orders: Orders) -> None:
        if self._launcher.take_orders(peer, orders):
            for worker in list(self.models.workers.values()):
                if worker.name in orders.leaving and worker.leaving_since is None:
                    self._drain(worker)
            self._launcher.tell(self.now)

    def _status_of(self, worker: Worker) -> WorkerStatus:
        load, pool = self._load_of(worker), self.models.pool_of(worker)
        model = self.models.by_name[pool.name]
        is_outdated = model.pools.index(pool) > model.pools.index(model.current)
        return worker.status(len(load.requests), load.slots, str(pool.revision or ""), is_outdated)

    def _load_of(self, worker: Worker) -> Load:
        return self.models.pool_of(worker).placer.loads[worker]

    def _log(self, level: int, event: str, worker: Worker) -> None:
        requests = len(self._load_of(worker).requests)
        log.log(level, "worker %r %s %d requests", worker.name[:80], event, requests)

    def _has_helpers(self, task: ModelTask) -> bool:
        return task != "generate" or bool(self.detokenizers.members)

    def _missing(self, pool: Pool) -> str | None:
        lacking = pool.missing()
        if lacking is None and not self._has_helpers(pool.offers.task):
            return "the router has no detokenizer; start one with `tokenloom detokenizer`"
        return lacking

    def _check_on(self, pool: Pool) -> None:
        missing, now = self._missing(pool), self.now
        if missing is None:
            self._calls.fail(self.dispatcher.find_stranded(pool, now), now)
            return
        model, wait_seconds = self.models.by_name[pool.name], limits.CLUSTER_WAIT_SECONDS
        if not pool.workers and model.has_workers:
            missing = MODEL_CHANGED
        elif not pool.workers and (failure := model.failure):
            missing, wait_seconds = str(failure), 0
        elif not pool.workers and model.rule:
            missing, wait_seconds = model.lateness, model.wait_seconds
        down_seconds = now - self._down_since.setdefault(pool, now)
        if down_seconds >= self.models.lifetime(pool):
            self._calls.fail(dict.fromkeys(self._calls.calls_of(pool), RequestFailed(missing)), now)
            self.models.retire(pool)
            del self._down_since[pool]
            self.detokenizers.announce(pool.set_vocabulary(Vocabulary([], [], [], False)))
        elif down_seconds >= wait_seconds and (model.open_calls or not model.rule):
            self._calls.fail_if_waited_long(pool, wait_seconds, missing, now)

    def _dispatch(self) -> None:
        if self.dispatcher.suspects.requests:
            self.dispatcher.review_suspects(self.now)
        for pool in self.models.pools.values():
            if self._missing(pool) is None:
                self._down_since.pop(pool, None)
                self.dispatcher.dispatch(pool, self.now)

    def _retry_elsewhere(self, worker: Worker, frame: BatchTokenIDOutSlim) -> None:
        """Moves what a worker has failed. What cannot be moved gets the frame's own error."""
        failed = self.dispatcher.find_failed(worker, frame)
        if not all(failed.values()):
            self._health.doubt(worker, self.now)
        for call in dict.fromkeys(e.call for e in self.dispatcher.retry(failed, worker, self.now)):
            self._calls.try_other_revision(call, self.now)

    def _answer_drain(self, message: Drain, client_key: str) -> Status | Failure:
        workers = self.models.workers.values()
        worker = next((worker for worker in workers if worker.name == message.worker), None)
        if client_key:
            reason = "a client's key cannot drain a worker; use the cluster's"
        elif worker is None:
            reason = f"no worker is named {message.worker[:80]!r}; `tokenloom status` lists them"
        else:
            self._drain(worker)
            self._dispatch()
            return Status(message.call_id, self.status())
        return Failure.of(message.call_id, InvalidRequest(reason))

    def _drain(self, worker: Worker) -> None:
        self._log(logging.INFO, "is handing over", worker)
        if worker.kv_address and worker.leaving_since is None:
            self.dispatcher.recall([], worker)
        self.models.pool_of(worker).begin_leaving(worker, self.now)
        self._let_go_if_done(worker)

    def _let_go_if_done(self, worker: Worker) -> None:
        """Moves what it can from a leaving worker, and has it exit once the rest is done."""
        self._calls.fail(self.dispatcher.move_misplaced(worker, self.now), self.now)
        if not (self.models.pool_of(worker).placer.is_needed(worker) or self._is_source(worker)):
            if worker.is_ours:  # any other cannot be told to exit
                self._effects.send_worker(worker.key, MessageType.DRAIN, b"")
            self._remove(worker, was_planned=True)

    def _is_source(self, worker: Worker) -> bool:
        """Has a leaving worker's prefixes passed on, and says whether any are being fetched."""
        assert worker.leaving_since is not None
        is_due = self.now - worker.leaving_since >= limits.HAND_OVER_SECONDS
        if is_due or not (worker.kv_address and worker.is_sound):
            return False
        placer = self.models.pool_of(worker).placer
        return not self._warm_ups.pass_on(worker, placer) or bool(placer.loads[worker].supplying)

    def _remove(self, worker: Worker, was_planned: bool) -> None:
        pool = self.models.pool_of(worker)
        failures = self.dispatcher.migrate_from(worker, self.now, was_planned, is_gone=True)
        self.detokenizers.forget_worker(worker)
        self._health.forget(worker)
        self._warm_ups.forget(worker)
        if self.models.remove_worker(worker):
            failures = self.dispatcher.find_unservable(pool) | failures
        self._calls.fail(failures, self.now)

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
                self._calls.close(request.call, self.now, request.call.receipt.error or _ABORTED)
