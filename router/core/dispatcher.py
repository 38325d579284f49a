"""Requests, from the queue to a worker, and to another one when that is lost."""

import logging
from collections import Counter
from collections.abc import Callable

from tokenloom.protocol import limits, validation
from tokenloom.protocol.client_wire import Origin
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import InvalidRequest, RequestFailed, TokenloomError
from tokenloom.protocol.request_ids import log_request, name_of
from tokenloom.router.core import crashes, messages
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.pool import Pool
from tokenloom.router.placement.placer import Placement
from tokenloom.router.records import Call, Request, Worker


class Dispatcher:
    def __init__(
        self,
        effects: Effects,
        detokenizers: DetokenizerPool,
        fail: Callable[[Call, TokenloomError], None],
    ) -> None:
        """`fail` ends a call, and has each of its requests forgotten here."""
        self.requests: dict[str, Request] = {}  # by name
        self.migrations = 0
        self._effects = effects
        self._detokenizers = detokenizers
        self._fail = fail
        self._on_workers: dict[str, Request] = {}  # by the id of their present attempt

    def add(self, request: Request) -> None:
        request.call.requests[request] = None
        self.requests[request.name] = request
        request.pool.queue.add(request)

    def find(self, rid: str) -> Request | None:
        """Whichever attempt the id is of."""
        return self.requests.get(name_of(rid))

    def forget(self, request: Request, has_ended: bool = False) -> None:
        del self.requests[request.name], request.call.requests[request]
        request.pool.queue.discard(request)
        self._detokenizers.close(request, has_ended)
        self._abort(request)

    def dispatch(self, pool: Pool, now: float) -> None:
        while pool.queue and pool.placer.has_room:
            placement = pool.placer.choose(pool.queue, now)
            if placement is None:
                return
            self._place(placement, now)

    def record_frame(self, frame: BatchTokenIDOutSlim, payload: bytes, now: float) -> None:
        requests = list(map(self._on_workers.get, frame.rids))
        rows = zip(requests, frame.output_ids, frame.finished_reasons, strict=True)
        gaps, pool = [], None
        for request, tokens, finished in rows:
            if request is None or request.worker is None:
                continue
            pool = request.pool  # the same for all, since a frame is one worker's
            if tokens:
                if request.last_token_at is not None:
                    gaps.append((request.last_token_at, len(tokens)))
                elif not request.output:
                    pool.latencies.first_token.observe(now - request.call.arrived)
                request.output += tokens
                request.last_token_at = now
            if finished:
                self._release(request, request.worker)
            elif request.answering_since is None:
                request.answering_since = now
                pool.placer.mark_prefilled(request, request.worker)
        self._detokenizers.forward(frame, payload, requests, now)
        if pool:  # most rows are alike, so counting them first is quicker
            for (since, count), alike in Counter(gaps).items():
                pool.latencies.between_tokens.observe((now - since) / count, count * alike)

    def liveness_confirmed(self, worker: Worker, rid: str) -> None:
        request = worker.requests.get(rid)
        if request and not request.is_sent:
            self._send(request, worker)

    def migrate_from(self, worker: Worker, now: float, was_planned: bool = False) -> None:
        """Each request goes on from its last token, under a new id."""
        requests = list(worker.requests.values())
        culprits = [] if was_planned else crashes.culprits(requests, now)
        for request in requests:
            old_rid = request.rid
            self._abort(request)
            request.start_again(now)
            self._detokenizers.move(request, old_rid)
            request.pool.queue.add(request)
        self.migrations += len(requests) - len(culprits)
        for request in culprits:
            log_request("giving up, after two lost workers", request.rid, logging.ERROR)
        for call in dict.fromkeys(request.call for request in culprits):
            reason = "two workers in a row were lost while they ran this request; see their logs"
            self._fail(call, RequestFailed(reason))

    def refuse_what_cannot_fit(self, pool: Pool) -> None:
        """It was queued before any worker joined, or the largest has left."""
        if not pool.workers:
            return
        longest = pool.longest_context
        new = (request for request in pool.queue.everything() if not request.attempt)
        for call, request in {r.call: r for r in new if r.prompt.context_needed > longest}.items():
            asked = call.message.sampling.max_new_tokens
            try:
                validation.check_fits(request.prompt_length, asked, longest)
                raise InvalidRequest(f"the resumed answer is longer than the context of {longest}")
            except InvalidRequest as error:
                self._fail(call, error)

    def give_up_on_stranded(self, pool: Pool, now: float) -> None:
        """Those whose worker was the only one with a long enough context."""
        longest = pool.longest_context
        stranded = [
            request.call
            for request in pool.queue.interrupted
            if request.prompt.context_needed > longest
            and now - request.waiting_since >= limits.CLUSTER_WAIT_SECONDS
        ]
        for call in dict.fromkeys(stranded):
            reason = f"its worker was lost, and the others' context is only {longest} tokens"
            self._fail(call, RequestFailed(reason))

    def _place(self, placement: Placement, now: float) -> None:
        request, worker, _ = placement
        is_ours = bool(worker.ready.tokenloom)
        if not is_ours and (refusal := messages.plain_engine_refusal(request)):
            self._fail(request.call, refusal)
            return
        request.pool.queue.discard(request)
        if not worker.requests:
            worker.quiet_until = max(worker.quiet_until, now + limits.STUCK_SECONDS)
        if request.losses and is_ours:
            # It may have gone with the last one, on the same machine, and not been missed yet.
            # That must not count as the request's second loss.
            self._effects.send_worker(worker.key, MessageType.LIVENESS_CHECK, encode(request.rid))
        else:
            self._send(request, worker)
        queued = now - request.waiting_since
        request.origin = Origin(request.pool.name, worker.name, queued)
        request.pool.latencies.queue.observe(queued)
        log_request("placed", request.rid, worker=worker.name, attempt=request.attempt)
        if request.has_stream:
            self._detokenizers.move(request, request.rid)
        else:
            self._detokenizers.open(request, worker, now)
        request.pool.placer.assign(placement)
        self._on_workers[request.rid] = request

    def _send(self, request: Request, worker: Worker) -> None:
        request.is_sent = True
        payload = encode(messages.for_worker(request, bool(worker.ready.tokenloom)))
        self._effects.send_worker(worker.key, MessageType.ADD, payload)

    def _abort(self, request: Request) -> None:
        if worker := request.worker:
            self._release(request, worker)
            if request.is_sent and worker in worker.pool.workers:
                self._effects.send_worker(worker.key, MessageType.ABORT, encode([request.rid]))

    def _release(self, request: Request, worker: Worker) -> None:
        del self._on_workers[request.rid]
        request.pool.placer.release(request, worker)
