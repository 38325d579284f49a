"""The worker's step: schedule, decode, sample. Requests go in and frames come out."""

import logging
from typing import Any

from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest, Overloaded, TokenloomError
from tokenloom.protocol.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.requests import TokenizedGenerateReqInput
from tokenloom.worker.backend import Backend, Batch
from tokenloom.worker.errors import DecodeError, NoKvCacheSlot
from tokenloom.worker.intake import Intake
from tokenloom.worker.request import Request
from tokenloom.worker.sampling.sampler import Sampler
from tokenloom.worker.scheduler import Plan, Scheduler

log = logging.getLogger(__name__)

_CANCELLED = 499  # as nginx logs a client that went away


class Engine:
    def __init__(self, backend: Backend, scheduler: Scheduler[Request], intake: Intake) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._intake = intake
        self._sampler = Sampler(len(intake.tokenizer.pieces))
        self._requests: dict[str, Request] = {}
        self._unstarted: dict[Request, None] = {}  # held by a pause, or by their grammar
        self._frame = BatchTokenIDOutSlim.empty()
        self._due: dict[Request, None] = {}  # running, with tokens for the next frame
        self._urgent = False
        self._steps = 0
        self.starts_requests = True
        self.decodes = True

    @property
    def has_work(self) -> bool:
        return self.decodes and self._scheduler.has_work

    @property
    def awaits_grammar(self) -> bool:
        return self.starts_requests and bool(self._unstarted)

    @property
    def is_drained(self) -> bool:
        return not self._scheduler.has_work

    def add(self, rid: str, message: TokenizedGenerateReqInput) -> None:
        try:
            if rid in self._requests:
                raise InvalidRequest("duplicate id: a request with this rid is running")
            if len(self._requests) >= limits.MAX_WORKER_REQUESTS:
                raise Overloaded(f"the worker is full, with {len(self._requests)} requests")
            request = self._requests[rid] = self._intake.accept(rid, message)
            self._unstarted[request] = None
        except TokenloomError as error:
            self._frame.add_row(rid, [], FinishDetails.of_error(error), len(message.input_ids))

    def abort(self, rids: list[str], reason: str = "aborted by the frontend") -> None:
        for rid in rids:
            if request := self._requests.get(rid):
                self._finish(request, FinishDetails.aborted(reason, _CANCELLED))

    def abort_all(self, reason: str) -> None:
        self.abort(list(self._requests), reason)

    def flush_caches(self) -> None:
        """Finished requests keep no KV cells, so only compiled grammars are cached."""
        self._intake.grammars.clear()

    def step(self) -> None:
        if self._unstarted and self.starts_requests:
            self._start_requests()
        if not self.decodes:
            return
        plan = self._scheduler.schedule()
        for slot in plan.wipe_slots:
            self._backend.wipe(slot)
        if not plan.spans:
            return
        batch = Batch()
        for request, start, end, outputs in plan.spans:
            batch.add(request.slot, start, request.tokens[start:end], outputs)
            batch.owners[request.slot] = request.rid
        try:
            logits = self._backend.decode(batch)
        except DecodeError as error:
            self._recover(plan, error)
            return
        self._steps += 1
        self._scheduler.record(plan)
        row = 0
        for request, _, end, outputs in plan.spans:
            try:
                request.advance(logits[row : row + outputs], end - outputs, self._sampler)
            except TokenloomError as error:
                request.finish = FinishDetails.of_error(error)
            self._note_progress(request)
            row += outputs

    def take_frame(self, only_if_urgent: bool = False) -> BatchTokenIDOutSlim | None:
        """All that has happened since the last frame, if anything has.

        Urgent are an ending, a first token, and the tokens of a request with a `stream_interval`.
        """
        frame = self._frame
        if not frame.rids and (not self._due or (only_if_urgent and not self._urgent)):
            return None
        for request in self._due:
            request.report(frame)
        self._due.clear()
        self._urgent = False
        self._frame = BatchTokenIDOutSlim.empty()
        frame.num_running = len(self._scheduler.running)
        frame.num_waiting = len(self._requests) - frame.num_running
        frame.kv_active_pages = self._scheduler.kv_used
        frame.kv_total_pages = self._scheduler.kv_tokens
        return frame

    def counters(self) -> dict[str, Any]:
        scheduler = self._scheduler
        return {
            "num_running": len(scheduler.running),
            "num_waiting": len(self._requests) - len(scheduler.running),
            "kv_active_pages": scheduler.kv_used,
            "kv_total_pages": scheduler.kv_tokens,
            "steps": self._steps,
            "preemptions": scheduler.preemptions,
            "grammars_compiled": self._intake.grammars.compiled,
        }

    def _start_requests(self) -> None:
        for request in list(self._unstarted):
            try:
                if not request.start():
                    continue
            except TokenloomError as error:
                request.finish = FinishDetails.of_error(error)
            if not request.finish:
                del self._unstarted[request]
                self._scheduler.add(request)
            self._note_progress(request)

    def _note_progress(self, request: Request) -> None:
        if request.finish:
            self._finish(request, request.finish)
        elif request.is_due:
            self._due[request] = None
            if request.generated == 1 or request.params.stream_interval:
                self._urgent = True

    def _recover(self, plan: Plan[Request], error: DecodeError) -> None:
        """Ending a request wipes its slot, and with it whatever the failed step wrote."""
        if isinstance(error, NoKvCacheSlot) and self._scheduler.make_room():
            return
        log.error("ending the %d requests of a step: %s", len(plan.spans), error)
        for span in plan.spans:
            self._finish(span.sequence, FinishDetails.of_error(error))

    def _finish(self, request: Request, finish: FinishDetails) -> None:
        del self._requests[request.rid]
        self._due.pop(request, None)
        if request in self._unstarted:
            del self._unstarted[request]
        else:
            self._scheduler.remove(request)
        request.finish = finish
        request.report(self._frame)
