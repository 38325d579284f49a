"""The router's decisions. Events come in as method calls; sockets and clocks are elsewhere.

A call is parked until there is a vocabulary, then tokenized, then queued as requests. Each
request goes to a worker and a detokenizer, and is forgotten when the detokenizer has ended it.
"""

import itertools
import logging
from collections import OrderedDict

from tokenloom.protocol import limits, validation
from tokenloom.protocol.client_wire import (
    Cancel,
    ClusterStatus,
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
    CloseStream,
    Decoded,
    DetokenizerHello,
    FromDetokenizer,
    Vocabulary,
)
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import InvalidRequest, Overloaded, RequestFailed, TokenloomError
from tokenloom.protocol.handshake import ReadyResponse
from tokenloom.protocol.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.reports import WorkerReport
from tokenloom.protocol.requests import MessageType
from tokenloom.router import translate
from tokenloom.router.effects import Effects
from tokenloom.router.members import Members
from tokenloom.router.placement import Placement, Placer
from tokenloom.router.records import Call, Policy, Prompt, Request, WorkerKey

log = logging.getLogger(__name__)


class RouterState:
    def __init__(
        self,
        effects: Effects,
        name: str,
        vocabulary: Vocabulary | None = None,
        policy: Policy = "cache-aware",
    ) -> None:
        """`name` starts every request id, so it must differ between runs."""
        self._effects = effects
        self._name = name
        self._serial = itertools.count(1)
        self.placer = Placer(policy)
        self.members = Members(effects, vocabulary, self.placer)
        self.dropped = DroppedFrames()
        self._calls: dict[bytes, dict[int, Call]] = {}
        self._tokenizing: dict[int, Call] = {}
        self._requests: dict[str, Request] = {}
        self._queue: OrderedDict[str, Request] = OrderedDict()
        self._open_requests = 0
        self._open_bytes = 0
        self._stalled_since: float | None = None
        self._now = 0.0

    @property
    def needs_ticks(self) -> bool:
        is_holding = bool(self._queue) and self.placer.has_room
        return is_holding or (bool(self._calls) and self.members.missing() is not None)

    def peer_message(
        self, peer: bytes, message: FromClient | FromDetokenizer, size: int, now: float
    ) -> None:
        self._now = now
        match message:
            case Decoded() if peer in self.members.detokenizers:
                self._deliver(message)
                if not (message.finished or message.failed):
                    return
            case Generate():
                self._open(Call(peer, message, size, now))
            case Cancel():
                if call := self._calls.get(peer, {}).get(message.call_id):
                    self._close(call)
            case Ping():
                known = self._calls.get(peer, {})
                unknown = [call_id for call_id in message.open_calls if call_id not in known]
                self._effects.send_peer(peer, encode(Pong(unknown)))
            case GetStatus():
                self._effects.send_peer(peer, encode(Status(message.call_id, self.status())))
            case DetokenizerHello() | Decoded():  # the latter from one that we had given up on
                self.peer_lost(peer)
                self.members.add_detokenizer(peer)
        self._dispatch()

    def peer_lost(self, peer: bytes) -> None:
        for call in list(self._calls.get(peer, {}).values()):
            self._close(call)
        if self.members.detokenizers.pop(peer, None) is not None:
            log.warning("a detokenizer left")
            for call in {r.call: None for r in self._requests.values() if r.detokenizer == peer}:
                self._fail(call, RequestFailed("the detokenizer was lost; send the request again"))
        self._dispatch()

    def worker_joined(self, key: WorkerKey, ready: ReadyResponse) -> None:
        self.worker_lost(key)
        self.members.add_worker(key, ready)
        self._refuse_what_cannot_fit()
        self._dispatch()

    def worker_lost(self, key: WorkerKey) -> None:
        worker = self.members.workers.get(key)
        if worker is None:
            return
        self.members.remove_worker(worker)
        self._refuse_what_cannot_fit()
        log.warning("worker %r left, with %d requests", worker.name[:80], len(worker.requests))
        # The news goes through the detokenizer, so that it comes after the text already made.
        frame = BatchTokenIDOutSlim.empty()
        finish = FinishDetails.aborted("the worker was lost; send the request again", 500)
        for request in worker.requests.values():
            frame.add_row(request.rid, [], finish, len(request.prompt.tokens))
        self._forward(frame, encode(frame))

    def worker_report(self, key: WorkerKey, report: WorkerReport) -> None:
        if worker := self.members.workers.get(key):
            self.placer.take_report(worker, report)
            self._dispatch()

    def worker_frame(self, key: WorkerKey, frame: BatchTokenIDOutSlim, payload: bytes) -> None:
        if worker := self.members.workers.get(key):
            worker.last_frame = frame
            worker.generated_tokens += sum(map(len, frame.output_ids))
        self._forward(frame, payload)

    def vocabulary_loaded(self, result: Vocabulary | str) -> None:
        if isinstance(result, str):
            self.members.reject_vocabulary(result)
            return
        self.members.set_vocabulary(result)
        for call in self._all_calls():
            if any(request.detokenizer for request in call.requests.values()):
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

    def tick(self, now: float) -> None:
        """Give up on calls that have waited too long for a cluster that cannot serve."""
        self._now = now
        missing = self.members.missing()
        if missing is None:
            self._dispatch()
            return
        if self._stalled_since is None:
            self._stalled_since = now
        for call in self._all_calls():
            if now - max(call.arrived, self._stalled_since) >= limits.CLUSTER_WAIT_SECONDS:
                self._fail(call, RequestFailed(missing))

    def status(self) -> ClusterStatus:
        members = self.members
        return ClusterStatus(
            ready=members.missing() is None,
            workers=[worker.status() for worker in members.workers.values()],
            detokenizers=len(members.detokenizers),
            open_requests=self._open_requests,
            queued_requests=len(self._queue),
            malformed_frames=self.dropped.count,
        )

    def _all_calls(self) -> list[Call]:
        return [call for calls in self._calls.values() for call in calls.values()]

    def _open(self, call: Call) -> None:
        message = call.message
        try:
            if message.call_id in self._calls.get(call.client, ()):
                raise InvalidRequest(f"call id {message.call_id} is already open")
            validation.check_size(call.size)
            validation.check_sampling(message.sampling)
            self._check_room(message.sampling.n, call.size)
        except TokenloomError as error:
            self._effects.send_peer(call.client, encode(Failure.of(message.call_id, error)))
            return
        self._calls.setdefault(call.client, {})[message.call_id] = call
        self._open_requests += message.sampling.n
        self._open_bytes += call.size
        self._tokenize(call)

    def _check_room(self, requests: int, size: int) -> None:
        if (
            self._open_requests + requests > limits.MAX_OPEN_REQUESTS
            or self._open_bytes + size > limits.MAX_OPEN_REQUEST_BYTES
        ):
            raise Overloaded(
                f"the router is full, with {self._open_requests} requests in "
                f"{self._open_bytes:,} bytes; retry later or add workers"
            )

    def _tokenize(self, call: Call) -> None:
        prompt = call.message.prompt
        if isinstance(prompt, TokenPrompt):
            self._enqueue(call, prompt.ids)
        elif self.members.vocabulary:
            call.job = next(self._serial)
            self._tokenizing[call.job] = call
            self._effects.tokenize(call.job, prompt)

    def _enqueue(self, call: Call, prompt: list[int]) -> None:
        members, sampling = self.members, call.message.sampling
        if members.vocabulary is None:
            return
        try:
            if members.workers:
                validation.check_fits(len(prompt), sampling.max_new_tokens, members.longest_context)
            validation.check_token_ids(prompt, sampling, len(members.vocabulary.pieces))
            start, top = call.message.logprob_start_len, call.message.top_logprobs_num
            validation.check_logprobs(len(prompt), start, top, sampling)
        except InvalidRequest as error:
            self._fail(call, error)
            return
        shared = Prompt.of(prompt, sampling)
        for index in range(sampling.n):
            rid = f"{self._name}-{next(self._serial):x}"
            request = Request(rid, call, index, shared)
            call.requests[rid] = self._requests[rid] = self._queue[rid] = request

    def _dispatch(self) -> None:
        members = self.members
        if members.missing():
            return
        self._stalled_since = None
        while self._queue and self.placer.has_room:
            placement = self.placer.choose(self._queue.values(), self._now)
            if placement is None:
                return
            self._place(placement)

    def _refuse_what_cannot_fit(self) -> None:
        """It was queued before any worker joined, or the largest has left."""
        if not self.members.workers:
            return
        longest = self.members.longest_context
        too_long = {r.call: r for r in self._queue.values() if r.prompt.context_needed > longest}
        for call, request in too_long.items():
            asked = call.message.sampling.max_new_tokens
            try:
                validation.check_fits(len(request.prompt.tokens), asked, longest)
            except InvalidRequest as error:
                self._fail(call, error)

    def _place(self, placement: Placement) -> None:
        request, worker, _ = placement
        if not worker.ready.tokenloom and (name := translate.needs_our_worker(request)):
            reason = f"{name} needs a tokenloom worker; other engines ignore it"
            self._fail(request.call, InvalidRequest(reason))
            return
        del self._queue[request.rid]
        request.detokenizer = self.members.detokenizer_for(worker)
        self.members.detokenizers[request.detokenizer] += 1
        self.placer.assign(placement)
        self._effects.send_worker(
            worker.key, MessageType.ADD, encode(translate.for_worker(request))
        )
        self._effects.send_peer(request.detokenizer, encode(translate.for_detokenizer(request)))

    def _forward(self, frame: BatchTokenIDOutSlim, payload: bytes) -> None:
        recipients: dict[bytes, None] = {}
        for rid, finished in zip(frame.rids, frame.finished_reasons, strict=True):
            request = self._requests.get(rid)
            if request and request.worker and request.detokenizer:
                recipients[request.detokenizer] = None
                if finished:
                    self.placer.release(request, request.worker)
                elif request.unprefilled:
                    self.placer.mark_prefilled(request, request.worker)
        for peer in recipients:
            self._effects.send_peer(peer, payload)
        if self._queue and any(frame.finished_reasons):
            self._dispatch()

    def _deliver(self, decoded: Decoded) -> None:
        for client, payload in decoded.deliveries:
            if client in self._calls:
                self._effects.send_peer(client, payload)
        for rid in decoded.finished:
            if request := self._requests.get(rid):
                self._forget(request)
                if not request.call.requests:
                    self._close(request.call)
        for rid in decoded.failed:
            if request := self._requests.get(rid):
                self._close(request.call)

    def _fail(self, call: Call, error: TokenloomError) -> None:
        self._effects.send_peer(call.client, encode(Failure.of(call.message.call_id, error)))
        self._close(call)

    def _close(self, call: Call) -> None:
        self._withdraw(call)
        calls = self._calls[call.client]
        del calls[call.message.call_id]
        if not calls:
            del self._calls[call.client]
        self._open_requests -= call.message.sampling.n
        self._open_bytes -= call.size

    def _withdraw(self, call: Call) -> None:
        """Stop all work on a call."""
        if call.job is not None:
            del self._tokenizing[call.job]
            self._effects.cancel_tokenize(call.job)
            call.job = None
        for request in list(call.requests.values()):
            if request.detokenizer is not None and request.detokenizer in self.members.detokenizers:
                self._effects.send_peer(request.detokenizer, encode(CloseStream(request.rid)))
            self._forget(request)

    def _forget(self, request: Request) -> None:
        rid = request.rid
        del self._requests[rid], request.call.requests[rid]
        self._queue.pop(rid, None)
        if request.detokenizer is not None and request.detokenizer in self.members.detokenizers:
            self.members.detokenizers[request.detokenizer] -= 1
        if worker := request.worker:
            self.placer.release(request, worker)
            self._effects.send_worker(worker.key, MessageType.ABORT, encode([rid]))
