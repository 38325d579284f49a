"""One step: schedule, draft, decode, sample."""

import logging
import time
from collections.abc import Callable

from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.worker.backend import Backend, Batch, DeviceSampler
from tokenloom.worker.engine.base import LONG_STEP_SECONDS
from tokenloom.worker.engine.step_sampling import StepSampling
from tokenloom.worker.errors import DecodeError, NoKvCacheSlot
from tokenloom.worker.images.encoding import ImageEncodings
from tokenloom.worker.sampling.sampler import Sampler
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.pace import Pace
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.scheduling.rows import Span
from tokenloom.worker.scheduling.scheduler import Scheduler
from tokenloom.worker.speculation.proposer import Drafts
from tokenloom.worker.speculation.speculator import Speculator

log = logging.getLogger(__name__)


class Stepper:
    """Carries out the scheduler's plan on the model, one step at a time."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler[Request],
        costs: CostModel,
        sampler: Sampler,
        speculator: Speculator | None = None,
        device_sampler: DeviceSampler | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.costs = costs
        self.speculator = speculator
        self.images: ImageEncodings | None = None
        self.pace = Pace()
        self.steps = 0
        self.prefilled_tokens = 0
        # Told how long a step might take, before one that could be mistaken for a hang.
        self.before_long_step: Callable[[float], None] | None = None
        # Set where the device works on its own. It is called once a decode is under way.
        self.while_computing: Callable[[], object] | None = None
        # Called before running streams have to wait for the projector, or for another group.
        self.before_turn: Callable[[], object] | None = None
        self._clock = clock
        self._backend = backend
        self._sampler = sampler
        self._device_sampler = device_sampler

    def step(self) -> list[Request]:
        """Runs a step, and returns the requests that took part.

        Those that have finished are no longer running.
        """
        spans = self.scheduler.schedule(self.costs.chunking())
        if self.images and (failed := self._encode(self.images, bool(spans))) is not None:
            return failed
        if not spans:
            return []
        turns = self.scheduler.turns
        if turns and turns.has_changed and self.before_turn:
            self.before_turn()
        spans.sort(key=_slot)  # with a stream for each slot, any other order costs extra passes
        drafts = self.speculator.draft(spans, self.scheduler, self.costs) if self.speculator else {}
        started = self._clock()
        batch = _batch(spans, drafts)
        sampling = StepSampling(self._sampler, self._device_sampler, spans, drafts, batch)
        size = len(batch.tokens), max(batch.positions)
        # Each of a row's adapters may cost as much again as a small model does.
        weight = 1 + max(map(len, batch.adapters.values()), default=0)
        self._warn(weight * self.costs.longest_plausible(*size))
        prompt_rows, beside = 0, 0.0

        def meanwhile() -> None:
            """Does all that needs no logits, so that a GPU does not wait for it."""
            nonlocal prompt_rows, beside
            beside = self._clock()
            self.scheduler.release_finished()
            if self.while_computing:
                self.while_computing()
            self.scheduler.record(spans)
            sampling.prepare()
            prompt_rows = _prompt_rows(spans)
            beside = self._clock() - beside

        try:
            logits = self._backend.decode(batch, meanwhile)
        except DecodeError as error:
            return self._recover(spans, error)
        # Only the model's own time counts, or a dear grammar would make the worker look sick.
        if is_usual := not (turns and turns.has_changed):
            expected = weight * self.costs.expected_when_well(*size)
            self.pace.record(self._clock() - started - beside, expected)
        sampling.draw(logits)
        self.steps += 1
        self.prefilled_tokens += prompt_rows
        seconds = self._clock() - started
        if turns:
            turns.spend(seconds)
        if is_usual or prompt_rows:
            self.costs.record(len(batch.tokens), prompt_rows > 0, seconds, bool(drafts))
        if prompt_rows:
            self.costs.record_prompts(spans, seconds)
        if self.speculator:
            self.speculator.learn(spans, drafts)
        self._settle(spans, drafts)
        return [span.sequence for span in spans]

    def _encode(self, images: ImageEncodings, steps_wait: bool) -> list[Request] | None:
        """Gives the projector its turn, if it is due, and returns the requests that it failed."""
        failed = images.take_turn(self.scheduler.running, steps_wait, self._before_slice)
        for request in failed or ():
            self.scheduler.remove(request)
        return failed

    def _before_slice(self, seconds: float) -> None:
        if self.before_turn:
            self.before_turn()
        self._warn(seconds)

    def _warn(self, seconds: float) -> None:
        if seconds > LONG_STEP_SECONDS and self.before_long_step:
            self.before_long_step(seconds)

    def _settle(self, spans: list[Span[Request]], drafts: Drafts) -> None:
        for request, _, end, _ in [s for s in spans if s.sequence.finish or s.sequence in drafts]:
            is_exact = request.computed == end + len(drafts.get(request, ()))
            intact = is_exact or self.scheduler.cache.rewind(request)
            if request.finish and intact and self.while_computing:
                self.scheduler.finish(request)
            elif request.finish:
                self.scheduler.remove(request, intact)
            elif not intact:
                self.scheduler.preempt(request, intact)

    def _recover(self, spans: list[Span[Request]], error: DecodeError) -> list[Request]:
        if isinstance(error, NoKvCacheSlot) and self.scheduler.make_room():
            return []
        log.error("ending the %d requests of a step: %s", len(spans), error)
        for request, *_ in spans:
            request.finish = FinishDetails.of_error(error)
            self.scheduler.remove(request, intact=False)
        return [span.sequence for span in spans]


def _batch(spans: list[Span[Request]], drafts: Drafts) -> Batch:
    batch = Batch()
    batch.owners = {request.slot: request.rid for request, _, _, _ in spans}
    batch.adapters = {each.slot: each.adapters for each, _, _, _ in spans if each.adapters}
    batch.image = spans[0].sequence.image_rows
    if not drafts and all(outputs == end - start == 1 for _, start, end, outputs in spans):
        batch.tokens = [request.tokens[start] for request, start, _, _ in spans]
        batch.positions = [span.start for span in spans]
        batch.slots, batch.outputs = list(batch.owners), list(range(len(spans)))
        return batch
    for request, start, end, outputs in spans:
        draft = drafts.get(request, [])
        batch.add(request.slot, start, request.tokens[start:end] + draft, outputs + len(draft))
    return batch


def _prompt_rows(spans: list[Span[Request]]) -> int:
    """Counts the rows of prompts, and of preempted requests that are catching up."""
    return sum([b - a for each, a, b, _ in spans if b - a > 1 or b <= each.prompt_length])


def _slot(span: Span[Request]) -> int:
    return span.sequence.slot
