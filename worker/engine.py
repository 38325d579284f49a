"""The worker's step: schedule, decode, sample. Requests go in and frames come out."""

import logging

from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.requests import TokenizedGenerateReqInput
from tokenloom.worker.backend import Backend, Batch
from tokenloom.worker.errors import DecodeError, NoKvCacheSlot
from tokenloom.worker.request import ModelFacts, Request
from tokenloom.worker.sampling.sampler import Logits, NoTokenAllowed, Sampler
from tokenloom.worker.scheduler import Plan, Scheduler

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, backend: Backend, scheduler: Scheduler[Request], model: ModelFacts) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._model = model
        self._sampler = Sampler(model.vocabulary_size)
        self._requests: dict[str, Request] = {}
        self._frame = BatchTokenIDOutSlim.empty()
        self._due: dict[Request, None] = {}  # running, with tokens for the next frame
        self._urgent = False

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def add(self, rid: str, message: TokenizedGenerateReqInput) -> None:
        if rid in self._requests:
            refusal = FinishDetails.aborted("duplicate id: a request with this rid is running", 400)
        elif message.validation_error:
            refusal = FinishDetails.aborted(message.validation_error, 400)
        elif len(self._requests) >= limits.MAX_WORKER_REQUESTS:
            reason = f"the worker holds {len(self._requests)} requests, its limit; retry later"
            refusal = FinishDetails.aborted(reason, 503)
        else:
            try:
                self._accept(Request(rid, message, self._model))
                return
            except InvalidRequest as error:
                refusal = FinishDetails.aborted(str(error), 400)
        self._frame.add_row(rid, [], refusal, len(message.input_ids))

    def abort(self, rids: list[str]) -> None:
        for rid in rids:
            if request := self._requests.get(rid):
                self._finish(request, FinishDetails.aborted("aborted by the frontend", 499))

    def abort_all(self) -> None:
        self.abort(list(self._requests))

    def step(self) -> None:
        plan = self._scheduler.schedule()
        for slot in plan.wipe_slots:
            self._backend.wipe(slot)
        if not plan.spans:
            return
        batch = Batch()
        sampling = []
        for request, start, end in plan.spans:
            is_last = end == len(request.tokens)
            batch.add(request.slot, start, request.tokens[start:end], is_last)
            if is_last:
                sampling.append(request)
        try:
            logits = self._backend.decode(batch)
        except DecodeError as error:
            self._recover(plan, error)
            return
        self._scheduler.record(plan)
        for row, request in enumerate(sampling):
            self._advance(request, logits[row])

    def take_frame(self, only_if_urgent: bool = False) -> BatchTokenIDOutSlim | None:
        """All that has happened since the last frame, if anything has.

        Urgent are an ending, a first token, and the tokens of a request with a `stream_interval`.
        """
        frame = self._frame
        if not frame.rids and (not self._due or (only_if_urgent and not self._urgent)):
            return None
        for request in self._due:
            self._report(request, None)
        self._due.clear()
        self._urgent = False
        self._frame = BatchTokenIDOutSlim.empty()
        frame.num_running = len(self._scheduler.running)
        frame.num_waiting = len(self._scheduler.waiting)
        frame.kv_active_pages = self._scheduler.kv_used
        frame.kv_total_pages = self._scheduler.kv_tokens
        return frame

    def _accept(self, request: Request) -> None:
        if finish := request.length_reached():
            self._report(request, finish)
        else:
            self._requests[request.rid] = request
            self._scheduler.add(request)

    def _advance(self, request: Request, logits: Logits) -> None:
        if request.adjustments:
            request.adjustments.apply(logits)
        if self._model.suppressed_ids:
            logits[list(self._model.suppressed_ids)] = float("-inf")
        try:
            token = self._sampler.sample(logits, request.params, request.seed, request.generated)
        except NoTokenAllowed:
            reason = "no token can be sampled: the logits are not finite, or all are banned"
            self._finish(request, FinishDetails.aborted(reason, 500))
            return
        if finish := request.append(token):
            self._finish(request, finish)
        elif len(request.tokens) - request.sent >= request.send_interval:
            self._due[request] = None
            if request.generated == 1 or request.params.stream_interval:
                self._urgent = True

    def _recover(self, plan: Plan[Request], error: DecodeError) -> None:
        if isinstance(error, NoKvCacheSlot) and self._scheduler.make_room():
            return
        log.error("%s; ending the %d requests of that step", error, len(plan.spans))
        for span in plan.spans:
            self._finish(span.sequence, FinishDetails.aborted(str(error), 500))

    def _finish(self, request: Request, finish: FinishDetails) -> None:
        del self._requests[request.rid]
        self._due.pop(request, None)
        self._scheduler.remove(request)
        self._report(request, finish)

    def _report(self, request: Request, finish: FinishDetails | None) -> None:
        self._frame.add_row(
            request.rid, request.take_unsent(), finish, request.prompt_length, request.generated
        )
