"""One step: schedule, draft, decode, sample."""

import logging
import time
from collections.abc import Callable

from tokenloom.protocol.errors import TokenloomError
from tokenloom.protocol.outputs import FinishDetails
from tokenloom.worker.backend import Backend, Batch, DeviceSampler
from tokenloom.worker.errors import DecodeError, NoKvCacheSlot
from tokenloom.worker.pace import Pace
from tokenloom.worker.request import Request
from tokenloom.worker.sampling.sampler import Draw, Logits, Sampler
from tokenloom.worker.scheduler import Scheduler, Span
from tokenloom.worker.speculation.proposer import Drafts
from tokenloom.worker.speculation.speculator import Speculator

log = logging.getLogger(__name__)

_LONG_STEP_SECONDS = 3.0


class Stepper:
    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler[Request],
        pace: Pace,
        sampler: Sampler,
        speculator: Speculator | None = None,
        device_sampler: DeviceSampler | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.pace = pace
        self.speculator = speculator
        self.steps = 0
        self.prefilled_tokens = 0
        # Told how long a step might take, before one that could be mistaken for a hang.
        self.before_long_step: Callable[[float], None] | None = None
        self._clock = clock
        self._backend = backend
        self._sampler = sampler
        self._device_sampler = device_sampler

    def step(self) -> list[Request]:
        """The requests that took part. Those that have finished have left the scheduler."""
        spans = self.scheduler.schedule(self.pace.chunking())
        if not spans:
            return []
        spans.sort(key=_slot)  # with a stream for each slot, any other order costs extra passes
        drafts = self.speculator.draft(spans, self.scheduler, self.pace) if self.speculator else {}
        started = self._clock()
        batch = Batch()
        for request, start, end, outputs in spans:
            draft = drafts.get(request, [])
            batch.add(request.slot, start, request.tokens[start:end] + draft, outputs + len(draft))
            batch.owners[request.slot] = request.rid
        narrowed = self._narrow(spans)
        at_worst = self.pace.longest_plausible(len(batch.tokens), max(batch.positions))
        if at_worst > _LONG_STEP_SECONDS and self.before_long_step:
            self.before_long_step(at_worst)
        try:
            logits = self._backend.decode(batch)
        except DecodeError as error:
            return self._recover(spans, error)
        self.steps += 1
        self.scheduler.record(spans)
        self._sample(spans, drafts, batch, logits, narrowed)
        prompt_rows = _prompt_rows(spans)
        self.prefilled_tokens += prompt_rows
        self.pace.record(len(batch.tokens), prompt_rows > 0, self._clock() - started)
        if self.speculator:
            self.speculator.learn(spans, drafts)
        self._settle(spans, drafts)
        return [span.sequence for span in spans]

    def _narrow(self, spans: list[Span[Request]]) -> set[int]:
        """The slots whose logits stay on the device."""
        device = self._device_sampler
        if device is None:
            return set()
        return {r.slot for r, *_ in spans if device.use_for(r.slot, r.needs_only_candidates)}

    def _sample(
        self,
        spans: list[Span[Request]],
        drafts: Drafts,
        batch: Batch,
        logits: Logits,
        narrowed: set[int],
    ) -> None:
        sampler, device = self._sampler, self._device_sampler
        draws: list[Draw] = []
        on_host, row = [], 0
        for request, _, end, outputs in spans:
            draft = drafts.get(request, [])
            rows = logits[row : row + outputs + len(draft)]
            try:
                if device and outputs and request.slot in narrowed:
                    request.advance_among(device.candidates(batch.outputs[row]), sampler)
                else:
                    first = len(draws)
                    draws += request.draws(rows)
                    on_host.append((request, rows, end - outputs, draft, slice(first, len(draws))))
            except TokenloomError as error:
                request.finish = FinishDetails.of_error(error)
            row += len(rows)
        tokens = sampler.sample_batch(draws)
        for request, rows, position, draft, own in on_host:
            request.take_drawn(tokens[own])
            try:
                if draft:
                    request.computed += request.verify(rows, draft, sampler)
                else:
                    request.advance(rows, position, sampler)
            except TokenloomError as error:
                request.finish = FinishDetails.of_error(error)

    def _settle(self, spans: list[Span[Request]], drafts: Drafts) -> None:
        for request, _, end, _ in spans:
            is_exact = request.computed == end + len(drafts.get(request, ()))
            intact = is_exact or self.scheduler.cache.rewind(request)
            if request.finish:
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


def _prompt_rows(spans: list[Span[Request]]) -> int:
    """How many rows are of prompts, or of preempted requests catching up."""
    return sum([b - a for each, a, b, _ in spans if b - a > 1 or b <= each.prompt_length])


def _slot(span: Span[Request]) -> int:
    return span.sequence.slot
