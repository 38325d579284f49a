"""The worker's requests, from their arrival to their last frame."""

from typing import Any

import msgspec

from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest, Overloaded, TokenloomError
from tokenloom.protocol.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.reports import Totals, WorkerReport
from tokenloom.protocol.requests import TokenizedGenerateReqInput
from tokenloom.worker.cache.ledger import Ledger
from tokenloom.worker.intake import Intake
from tokenloom.worker.request import Request
from tokenloom.worker.step import Stepper

_CANCELLED = 499  # as nginx logs a client that went away


class Engine:
    def __init__(self, stepper: Stepper, intake: Intake, ledger: Ledger) -> None:
        self._stepper = stepper
        self._scheduler = stepper.scheduler
        self._intake = intake
        self._ledger = ledger
        self._requests: dict[str, Request] = {}
        self._unstarted: dict[Request, None] = {}  # held by a pause, or by their grammar
        self._frame = BatchTokenIDOutSlim.empty()
        self._due: dict[Request, None] = {}  # running, with tokens for the next frame
        self._urgent = False
        self._report_is_due = True
        self._was_out_of_kv = False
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
                if request not in self._unstarted:
                    self._scheduler.remove(request)
                request.finish = FinishDetails.aborted(reason, _CANCELLED)
                self._note_progress(request)

    def abort_all(self, reason: str) -> None:
        self.abort(list(self._requests), reason)

    def flush_caches(self) -> None:
        self._intake.grammars.clear()
        self._scheduler.cache.clear()

    def forget_frontend(self) -> None:
        self.abort_all("the frontend is gone")
        self.take_frame()
        self._ledger.start_over()
        self._report_is_due = True

    def close(self) -> None:
        self._scheduler.cache.close()

    def step(self) -> None:
        if self._unstarted and self.starts_requests:
            self._start_requests()
        if self.decodes:
            for request in self._stepper.step():
                self._note_progress(request)

    def take_report(self) -> WorkerReport | None:
        """One follows every ending and every change in the cache."""
        out_of_kv = self._scheduler.out_of_kv
        if not (self._report_is_due or self._ledger.has_news or out_of_kv != self._was_out_of_kv):
            return None
        self._report_is_due, self._was_out_of_kv = False, out_of_kv
        speed = self._stepper.pace.speed
        return WorkerReport(0, *self._ledger.take_news(), speed, self._totals(), out_of_kv)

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
            "steps": self._stepper.steps,
            "grammars_compiled": self._intake.grammars.compiled,
            **msgspec.to_builtins(self._totals()),
        }

    def _totals(self) -> Totals:
        stepper = self._stepper
        totals = Totals(
            stepper.prefilled_tokens, dict(self._ledger.hits), self._scheduler.preemptions
        )
        if speculator := stepper.speculator:
            totals.spec_verify_ct = speculator.rounds
            totals.drafted_tokens, totals.accepted_tokens = speculator.drafted, speculator.accepted
        return totals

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
            del self._requests[request.rid]
            self._due.pop(request, None)
            self._unstarted.pop(request, None)
            self._report_is_due = True
            request.report(self._frame)
        elif request.is_due:
            self._due[request] = None
            self._urgent |= request.is_urgent
