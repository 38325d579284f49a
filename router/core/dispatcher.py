"""Requests, from the queue to a worker, and to another one when that is lost or sick."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Chunks, Origin, PromptProgress, progress_chunk
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.adapter import PROGRESS, ask_for_progress, write_request
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.reports import Prefilled
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import InvalidRequest, Overloaded, RequestFailed, TokenloomError
from tokenloom.protocol.request_ids import log_request, name_of
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.fitting import fit_or_refuse
from tokenloom.router.core.pool import Pool
from tokenloom.router.core.suspects import Suspects, crash_error
from tokenloom.router.placement.placer import Placement
from tokenloom.router.records.calls import Call
from tokenloom.router.records.parts import Part
from tokenloom.router.records.requests import (
    Confirming,
    Decoding,
    Finishing,
    OnWorker,
    Prefilling,
    Queued,
    Request,
)
from tokenloom.router.records.workers import Worker

Failures = dict[Call, TokenloomError]  # for the caller to end


class Dispatcher:
    """Moves each request through its states, and keeps its journal of tokens."""

    def __init__(
        self,
        effects: Effects,
        pools: Mapping[str, Pool],
        detokenizers: DetokenizerPool,
        blame_worker: Callable[[Worker], None],
    ) -> None:
        self.requests: dict[str, Request] = {}  # by name
        self.migrations = 0
        self.suspects = Suspects(blame_worker)
        self._effects = effects
        self._pools = pools
        self._detokenizers = detokenizers
        self._of_call: dict[Call, dict[Request, None]] = {}
        self._on_workers: dict[str, Request] = {}  # by the id of their present attempt

    def add(self, request: Request, losses: int) -> None:
        """Puts a new request in its pool's queue. Its call has lost `losses` workers elsewhere."""
        self.suspects.admit(request, losses)
        self._of_call.setdefault(request.call, {})[request] = None
        self.requests[request.name] = request
        self._pool_of(request).placer.enqueue(request)

    def find(self, rid: str) -> Request | None:
        """Returns the request that has or had this id, on whichever attempt."""
        return self.requests.get(name_of(rid))

    def requests_of(self, call: Call) -> Collection[Request]:
        """Returns the unfinished requests of a call."""
        return self._of_call.get(call, ())

    def forget(self, request: Request, has_ended: bool = False) -> None:
        """Stops all work on a request. `has_ended` says that its detokenizer has ended it."""
        del self.requests[request.name], self._of_call[request.call][request]
        if not self._of_call[request.call]:
            del self._of_call[request.call]
        receipt = request.call.receipt
        receipt.generated_tokens += len(request.output) - request.resumed_tokens
        receipt.last_token_at = max(receipt.last_token_at, request.last_token_at or 0)
        self._detokenizers.close(request, has_ended)
        self._withdraw(request)
        self.suspects.forget(request)

    def dispatch(self, pool: Pool, now: float) -> None:
        """Sends waiting requests to workers for as long as the placer finds a place for one."""
        while placement := pool.placer.choose(now):
            self._place(pool, placement, now)

    def record_frame(self, frame: BatchTokenIDOutSlim, payload: bytes, now: float) -> None:
        """Adds a frame's tokens to the journals, and passes it on to the detokenizers."""
        requests = list(map(self._on_workers.get, frame.rids))
        columns = frame.output_ids, frame.finished_reasons, frame.cached_tokens
        gaps = []
        for request, tokens, finished, cached in zip(requests, *columns, strict=True):
            if request is None:
                continue
            if tokens:
                if request.last_token_at is not None:
                    gaps.append((request.last_token_at, len(tokens)))
                elif not request.output:
                    latencies = self._pool_of(request).counters.latencies
                    latencies.first_token.observe(now - request.call.arrived)
                request.output += tokens
                request.last_token_at = now
                if len(request.output) > request.paid_for:
                    self._pool_of(request).placer.charge(request)
            if finished or type(request.state) is not Decoding:
                request.call.receipt.begin(cached, len(tokens), now)
                request.cached_tokens = min(max(cached, 0), len(request.source.tokens))
                self._advance(request, finished, now)
        self._detokenizers.forward(frame, payload, requests, now)
        if gaps:  # a frame is of one model, and most rows are alike, so counting first is quicker
            between = self._pool_of(next(filter(None, requests))).counters.latencies.between_tokens
            for (since, count), alike in Counter(gaps).items():
                between.observe((now - since) / count, count * alike)

    def record_vectors(self, rid: str, data: bytes) -> Call | None:
        """Passes a part's vectors to its client. Returns its call if that is now complete."""
        part = self._on_workers.get(rid)
        if not isinstance(part, Part):
            return None
        reply, counters = part.answer(data), self._pool_of(part).counters
        counters.embedded_inputs += reply.count
        counters.embedded_tokens += reply.prompt_tokens
        self._effects.send_peer(part.call.peer, encode(reply))
        self._advance(part, "stop", 0.0)
        self.forget(part)
        return None if self.requests_of(part.call) else part.call

    def find_ended_parts(self, frame: BatchTokenIDOutSlim) -> Failures:
        """Returns the calls whose parts a frame ends, since no detokenizer will tell of those."""
        return {
            part.call: (row.finish_details or FinishDetails("abort")).error()
            for row in frame.outputs()
            if isinstance(part := self._on_workers.get(row.rid), Part)
        }

    def relay_progress(self, worker: Worker, row: Prefilled) -> None:
        """Tells a client how far a worker has read its prompt. The request's state is unchanged."""
        request = self._on_workers.get(row.rid)
        if request and request.call.wants_progress and request.state == Prefilling(worker):
            call, origin = request.call, self._detokenizers.origin_of(request)
            progress = PromptProgress(len(request.source.tokens), row.cached, row.processed)
            chunk = progress_chunk(progress, request.index, origin)
            self._effects.send_peer(call.peer, encode(Chunks([(call.call_id, chunk)])))

    def confirm(self, worker: Worker, rid: str) -> None:
        """Sends the request that was waiting for this answer to a liveness check."""
        request = self._on_workers.get(rid)
        if request and request.state == Confirming(worker):
            self._send(request, worker)

    def review_suspects(self, now: float) -> None:
        """Clears the suspects that have proved harmless, and starts the trials that can start."""
        for request in self.suspects.find_cleared(now):
            if isinstance(state := request.state, Decoding):
                self._pool_of(request).placer.end_trial(request, state.worker)
            self.suspects.clear(request)
        for request in self.suspects.requests:
            if isinstance(request.state, Confirming) and not request.state.is_checking:
                self._check_and_send(request, request.state.worker)

    def migrate_from(
        self, worker: Worker, now: float, was_planned: bool, is_gone: bool
    ) -> Failures:
        """Queues all a worker's requests again, and fails any that has crashed it."""
        requests = list(self._pools[worker.pool].placer.loads[worker].requests)
        culprits = [] if was_planned else self.suspects.after_loss(requests, now)
        failures = self._requeue(requests, worker, now, abort=not is_gone)
        self.migrations -= len(culprits)
        for request in culprits:
            log_request("giving up, after two lost workers", request.rid, logging.ERROR)
            failures[request.call] = crash_error()
        return failures

    def move_misplaced(self, worker: Worker, now: float) -> Failures:
        """Queues those of a sick or leaving worker's requests again that a fitter one can run.

        One that is only leaving is asked to give them back, so that their state is as their
        journals are. A recurrent state could not go back to a token that the router has last seen.
        """
        misplaced = self._pools[worker.pool].placer.find_misplaced(worker)
        if worker.kv_address and worker.is_sound:
            sent = [e for e in misplaced if not isinstance(e.state, Confirming)]
            if unasked := [each for each in sent if not each.is_recalled]:
                self.recall(unasked, worker)
            misplaced = [each for each in misplaced if not each.is_recalled]
        return self._requeue(misplaced, worker, now, abort=True)

    def recall(self, requests: list[Request], worker: Worker) -> None:
        """Tells a leaving worker to give requests back, and to stay until it is drained."""
        for request in requests:
            request.is_recalled = True
        rids = [request.rid for request in requests]
        self._effects.send_worker(worker.key, MessageType.HAND_OVER, encode(rids))

    def take_back(self, worker: Worker, rids: list[str], now: float) -> Failures:
        """Queues the requests that a worker has handed over, with their state left there."""
        held = self._pools[worker.pool].placer.loads[worker].requests
        found = (self._on_workers.get(rid) for rid in dict.fromkeys(rids))
        requests = [each for each in found if each and each in held]
        self.migrations -= sum([not each.is_recalled for each in requests])  # as planned
        for request in requests:
            request.handed_over_by = worker.kv_fingerprint
        return self._requeue(requests, worker, now, abort=False)

    def find_failed(self, worker: Worker, frame: BatchTokenIDOutSlim) -> dict[Request, bool]:
        """Returns the requests that a frame ends for its worker's reasons.

        With each goes whether the worker only had no room for it.
        """
        failed = {}
        for row in frame.outputs():
            request = self._on_workers.get(row.rid) if row.finish_reason == "abort" else None
            if request and request in self._pools[worker.pool].placer.loads[worker].requests:
                error = (row.finish_details or FinishDetails("abort")).error()
                request.call.receipt.error = error
                if not isinstance(error, InvalidRequest):
                    failed[request] = isinstance(error, Overloaded)
        return failed

    def retry(self, failed: dict[Request, bool], worker: Worker, now: float) -> list[Request]:
        """Queues failed requests for other workers, and returns those for which there is none.

        This must come before their frame is recorded, so that its rows for them do not count.
        """
        for was_refusal in set(failed.values()):
            alike = [request for request in failed if failed[request] == was_refusal]
            self.suspects.after_failure(alike, worker, was_refusal)
        placer, left = self._pools[worker.pool].placer, []
        for request in sorted(failed, key=lambda each: each.is_on_trial):
            if self.suspects.has_failed_enough(request) or not placer.has_other_worker(request):
                left.append(request)
            else:  # if no worker can carry it on, `find_stranded` will say so
                self._requeue([request], worker, now, abort=False)
        return left

    def find_unservable(self, pool: Pool) -> Failures:
        """Returns the new calls in the queue that none of the pool's present workers can run.

        Any waiting request that may be shortened to suit those workers is. One whose adapter or
        projector is missing waits for it, as it would for a model that has no worker.
        """
        queue = pool.placer.queue
        refusals = {request: fit_or_refuse(request, pool) for request in queue.eligible}
        queue.regroup(have_kinds_changed=True)
        return {
            request.call: error
            for request, error in refusals.items()
            if error and not (request.attempt or pool.lacks_files(request))
        }

    def find_stranded(self, pool: Pool, now: float) -> Failures:
        """Returns the calls that lost the only worker that could run them, too long ago."""
        return {
            request.call: RequestFailed(f"its worker was lost, and no other can go on: {error}")
            for request in pool.placer.queue.without_worker()
            if now - request.queued_since >= limits.CLUSTER_WAIT_SECONDS
            and (error := pool.refusal(request))
        }

    def _requeue(
        self, requests: list[Request], worker: Worker, now: float, abort: bool
    ) -> Failures:
        """Takes requests from a worker, to go on from their last tokens under new ids."""
        pool, failures = self._pools[worker.pool], Failures()
        # A trial keeps its worker to itself, so the others go first.
        for request in sorted(requests, key=lambda each: each.is_on_trial):
            old_rid = request.rid
            self._withdraw(request, abort)
            request.begin_attempt()
            request.call.receipt.moves += 1
            request.state, request.is_recalled = Queued(now), False
            self._detokenizers.move(request, old_rid)
            error = fit_or_refuse(request, pool)
            pool.placer.enqueue(request)
            # A worker like this one may come back, but it could not carry this request on.
            if error and not request.needs.features <= worker.capabilities.features:
                failures[request.call] = error
        self.migrations += len(requests)
        return failures

    def _place(self, pool: Pool, placement: Placement, now: float) -> None:
        request, load, _ = placement
        worker, queued = load.worker, now - request.queued_since
        if not load.requests:
            worker.allow_silence(now)
        # With workers enough to share out, each keeps to one, so that its frames are read once.
        stays = bool(load.requests) and len(pool.workers) >= len(self._detokenizers.members)
        pool.placer.assign(placement)
        self._on_workers[request.rid] = request
        if request.suspicion:
            self._check_and_send(request, worker)
        else:
            self._send(request, worker)
        pool.counters.latencies.queue.observe(queued)
        request.call.receipt.place(request.name, worker.name, now)
        log_request("placed", request.rid, worker=worker.name, attempt=request.attempt)
        tokenizing = 0.0 if request.attempt else request.source.tokenized_at - request.call.arrived
        origin = Origin(pool.name_for(request.call), worker.name, queued, tokenizing)
        if isinstance(request, Part):
            request.origin = origin
            return
        assert pool.vocabulary
        self._detokenizers.open(request, origin, pool.vocabulary, worker, stays, now)

    def _check_and_send(self, request: Request, worker: Worker) -> None:
        """Sends a suspect once nothing else could be blamed on it."""
        beside = self._pool_of(request).placer.loads[worker].requests.keys() - {request}
        if request.is_on_trial and any(
            e.suspicion or type(e.state) is not Decoding for e in beside
        ):
            request.state = Confirming(worker, is_checking=False)
        elif worker.is_ours:
            # It may have gone with the last one, on the same machine, and not been missed yet.
            request.state = Confirming(worker)
            self._effects.send_worker(worker.key, MessageType.LIVENESS_CHECK, encode(request.rid))
        else:
            self._send(request, worker)

    def _send(self, request: Request, worker: Worker) -> None:
        request.state = Prefilling(worker)
        if isinstance(request, Part):
            self._effects.send_worker(worker.key, MessageType.EMBED, encode(request.as_message()))
            return
        plan = self._pool_of(request).placer.plan_transfer(request, worker)
        message = write_request(request.rid, request.for_worker(worker)._replace(transfer=plan))
        can_report = PROGRESS in worker.capabilities.features
        if request.call.wants_progress and can_report and not request.output:
            ask_for_progress(message)
        self._effects.send_worker(worker.key, MessageType.ADD, encode(message))

    def _advance(self, request: Request, reason: str, now: float) -> None:
        state = request.state
        if not isinstance(state, OnWorker):  # a faulty engine's second row for it
            return
        if reason:
            self._withdraw(request, abort=False)
            request.state = Finishing()
            if reason != "abort":
                self.suspects.clear(request)
        else:
            request.state = Decoding(state.worker, now, len(request.output))
            self._pool_of(request).placer.mark_prefilled(request, state.worker)

    def _withdraw(self, request: Request, abort: bool = True) -> None:
        """Takes a request out of the queue or out of its slot, whichever it holds."""
        placer = self._pool_of(request).placer
        match request.state:
            case Queued():
                placer.dequeue(request)
            case Confirming(worker) | Prefilling(worker) | Decoding(worker):
                del self._on_workers[request.rid]
                placer.release(request, worker)
                if abort and not isinstance(request.state, Confirming):
                    self._effects.send_worker(worker.key, MessageType.ABORT, encode([request.rid]))

    def _pool_of(self, request: Request) -> Pool:
        return self._pools[request.source.pool]
