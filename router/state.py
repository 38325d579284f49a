"""The router's decisions. Events come in as method calls; sockets and clocks are elsewhere.

A call is parked until there is a vocabulary, then tokenized, then queued as requests. Each
request goes to a worker and a detokenizer, and is forgotten when the detokenizer has ended it.
"""

import itertools
import logging
import math

from tokenloom.protocol import limits, validation
from tokenloom.protocol.client_wire import (
    Cancel,
    ClusterStatus,
    Drain,
    Failure,
    FromClient,
    Generate,
    GetStatus,
    Ping,
    Pong,
    Status,
    TokenPrompt,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import (
    Decoded,
    DetokenizerHello,
    FromDetokenizer,
    Vocabulary,
)
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    MalformedFrame,
    RequestFailed,
    TokenloomError,
)
from tokenloom.protocol.handshake import ReadyResponse
from tokenloom.protocol.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.reports import WorkerReport
from tokenloom.protocol.requests import MessageType
from tokenloom.router.admission import Admission
from tokenloom.router.dispatcher import Dispatcher
from tokenloom.router.effects import Effects
from tokenloom.router.members import Members
from tokenloom.router.placement import Placer
from tokenloom.router.records import Call, Policy, Prompt, Request, Worker, WorkerKey
from tokenloom.router.relay import Relay

log = logging.getLogger(__name__)


class RouterState:
    def __init__(
        self,
        effects: Effects,
        name: str,
        vocabulary: Vocabulary | None = None,
        policy: Policy = "cache-aware",
        max_requests: int = limits.MAX_OPEN_REQUESTS,
    ) -> None:
        """`name` starts every request id, so it must differ between runs."""
        self.now = 0.0  # the caller keeps it up to date
        self.placer = Placer(policy)
        self.members = Members(effects, vocabulary, self.placer)
        self.relay = Relay(effects)
        self.dispatcher = Dispatcher(effects, self.members, self.placer, self.relay, self._fail)
        self.dropped = DroppedFrames()
        self._effects = effects
        self._name = name
        self._serial = itertools.count(1)
        self._admission = Admission(max_requests)
        self._tokenizing: dict[int, Call] = {}
        self._deadlines: dict[Call, float] = {}
        self._stalled_since: float | None = None

    @property
    def needs_ticks(self) -> bool:
        return bool(self._admission.clients)

    def peer_message(
        self, peer: bytes, message: FromClient | FromDetokenizer, size: int, is_member: bool = True
    ) -> None:
        """Raises `MalformedFrame` for what only the cluster's own processes may send."""
        match message:
            case Decoded() | DetokenizerHello() if not is_member:
                raise MalformedFrame("a client's key cannot act as a detokenizer")
            case Decoded() if peer in self.relay.detokenizers:
                if self.relay.accepts(peer, message, self.now):
                    self._deliver(message)
                if not (message.finished or message.failed):
                    return
            case Generate():
                self._open(Call(self._admission.client(peer), message, size, self.now))
            case Cancel():
                if call := self._admission.client(peer).calls.get(message.call_id):
                    self._close(call)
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
                self.relay.add(peer, self.members.vocabulary, self.now)
        self._dispatch()

    def peer_lost(self, peer: bytes) -> None:
        for call in list(self._admission.client(peer).calls.values()):
            self._close(call)
        self.relay.remove(peer, self.now)
        self._dispatch()

    def worker_joined(self, key: WorkerKey, ready: ReadyResponse) -> None:
        self.worker_lost(key)
        had_none = not self.members.workers
        self.members.add_worker(key, ready)
        if had_none:
            self.dispatcher.refuse_what_cannot_fit()
        self._dispatch()

    def worker_lost(self, key: WorkerKey) -> None:
        if worker := self.members.workers.get(key):
            log.warning(
                "worker %r was lost, with %d requests", worker.name[:80], len(worker.requests)
            )
            self._remove(worker, was_planned=False)

    def worker_report(self, key: WorkerKey, report: WorkerReport) -> None:
        if worker := self.members.workers.get(key):
            self.placer.take_report(worker, report)
            self._hear_from(worker, report.busy_seconds if report.busy_seconds < math.inf else 0)
            if report.is_leaving:
                self._drain(worker)
            self._dispatch()

    def worker_frame(self, key: WorkerKey, frame: BatchTokenIDOutSlim, payload: bytes) -> None:
        worker = self.members.workers.get(key)
        was_stalled = worker is not None and worker.is_stalled
        if worker:
            worker.last_frame = frame
            worker.generated_tokens += sum(map(len, frame.output_ids))
            self._hear_from(worker)
        self.dispatcher.record_frame(frame, payload, self.now)
        if was_stalled or any(frame.finished_reasons):
            self._dispatch()

    def vocabulary_loaded(self, result: Vocabulary | str) -> None:
        if isinstance(result, str):
            self.members.reject_vocabulary(result)
            return
        self.members.vocabulary = result
        self.relay.announce(result)
        for call in self._admission.all_calls():
            if any(request.has_stream for request in call.requests):
                self._fail(call, RequestFailed("the cluster's model changed during the request"))
            else:  # parked, or tokenized for the model that came before
                self._withdraw(call)
                self._tokenize(call)
        self._dispatch()

    def prompt_encoded(self, job: int, result: list[int] | str) -> None:
        if call := self._tokenizing.pop(job, None):
            call.job = None
            if isinstance(result, str):
                self._fail(call, InvalidRequest(result))
            else:
                self._enqueue(call, result)
                self._dispatch()

    def tick(self) -> None:
        """Notice what has not happened in time."""
        now = self.now
        for call in [call for call, deadline in self._deadlines.items() if now >= deadline]:
            self._fail(call, DeadlineExceeded("the request did not finish by its deadline"))
        for peer in self.relay.overdue(now):
            self.relay.remove(peer, now)
        for worker in self.members.workers.values():
            if worker.requests and now > worker.quiet_until and worker.ready.tokenloom:
                log.warning(
                    "worker %r is stuck, with %d requests", worker.name[:80], len(worker.requests)
                )
                self.members.set_stalled(worker, True)
                self.dispatcher.evacuate(worker, now)
        missing = self._missing()
        if missing is None:
            self.dispatcher.give_up_on_stranded(now)
            self._dispatch()
            return
        if self._stalled_since is None:
            self._stalled_since = now
        if now - self._stalled_since >= limits.CLUSTER_WAIT_SECONDS:
            for call in self._admission.all_calls():
                if now - call.arrived >= limits.CLUSTER_WAIT_SECONDS:
                    self._fail(call, RequestFailed(missing))

    def status(self) -> ClusterStatus:
        return ClusterStatus(
            ready=self._missing() is None,
            workers=[worker.status() for worker in self.members.workers.values()],
            detokenizers=len(self.relay.detokenizers),
            open_requests=self._admission.open_requests,
            queued_requests=len(self.dispatcher.queue),
            malformed_frames=self.dropped.count,
            migrations=self.dispatcher.migrations,
            refusals=self._admission.refusals,
        )

    def _missing(self) -> str | None:
        lacking = self.members.missing()
        if lacking is None and not self.relay.detokenizers:
            return "the router has no detokenizer; start one with `tokenloom detokenizer`"
        return lacking

    def _dispatch(self) -> None:
        if self._missing() is None:
            self._stalled_since = None
            self.dispatcher.dispatch(self.now)

    def _hear_from(self, worker: Worker, busy_seconds: float = 0.0) -> None:
        worker.quiet_until = max(worker.quiet_until, self.now + limits.STUCK_SECONDS + busy_seconds)
        if worker.is_stalled:
            log.info("worker %r is back", worker.name[:80])
            self.members.set_stalled(worker, False)

    def _answer_drain(self, message: Drain, is_member: bool) -> Status | Failure:
        workers = self.members.workers.values()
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
        members = self.members
        members.remove_worker(worker)
        self.dispatcher.evacuate(worker, self.now, was_planned)
        if members.workers and members.longest_context < worker.ready.max_model_len:
            self.dispatcher.refuse_what_cannot_fit()
        self._dispatch()

    def _open(self, call: Call) -> None:
        message = call.message
        try:
            if message.call_id in call.client.calls:
                raise InvalidRequest(f"call id {message.call_id} is already open")
            validation.check_call(message, call.size)
            self._admission.admit(call)
        except TokenloomError as error:
            self._effects.send_peer(call.client.peer, encode(Failure.of(message.call_id, error)))
            return
        if message.deadline is not None:
            self._deadlines[call] = self.now + message.deadline
        self._tokenize(call)

    def _tokenize(self, call: Call) -> None:
        prompt = call.message.prompt
        if isinstance(prompt, TokenPrompt):
            self._enqueue(call, prompt.ids)
        elif self.members.vocabulary:
            call.job = next(self._serial)
            self._tokenizing[call.job] = call
            self._effects.tokenize(call.job, prompt)

    def _enqueue(self, call: Call, prompt: list[int]) -> None:
        members, message = self.members, call.message
        if members.vocabulary is None:
            return
        sampling, answers = message.sampling, message.answers
        try:
            if members.workers:
                validation.check_fits(len(prompt), sampling.max_new_tokens, members.longest_context)
                if so_far := max(map(len, answers.values())):
                    validation.check_fits(len(prompt) + so_far, None, members.longest_context)
            for tokens in (prompt, *filter(None, answers.values())):
                validation.check_token_ids(tokens, sampling, len(members.vocabulary.pieces))
            start, top = message.logprob_start_len, message.top_logprobs_num
            validation.check_logprobs(len(prompt), start, top, sampling)
        except InvalidRequest as error:
            self._fail(call, error)
            return
        shared = Prompt.of(prompt, sampling)
        for index, tokens in answers.items():
            name = f"{self._name}-{next(self._serial):x}"
            self.dispatcher.add(Request(name, call, index, shared, list(tokens)))

    def _deliver(self, decoded: Decoded) -> None:
        for client, payload in decoded.deliveries:
            if client in self._admission.clients:
                self._effects.send_peer(client, payload)
        for rid in decoded.finished:
            if request := self.dispatcher.find(rid):
                self.dispatcher.forget(request, has_ended=True)
                if not request.call.requests:
                    self._close(request.call)
        for rid in decoded.failed:
            if request := self.dispatcher.find(rid):
                self._close(request.call)

    def _fail(self, call: Call, error: TokenloomError) -> None:
        self._effects.send_peer(call.client.peer, encode(Failure.of(call.message.call_id, error)))
        self._close(call)

    def _close(self, call: Call) -> None:
        self._withdraw(call)
        self._deadlines.pop(call, None)
        self._admission.release(call, self.now)

    def _withdraw(self, call: Call) -> None:
        """Stop all work on a call."""
        if call.job is not None:
            del self._tokenizing[call.job]
            self._effects.cancel_tokenize(call.job)
            call.job = None
        for request in list(call.requests):
            self.dispatcher.forget(request)
