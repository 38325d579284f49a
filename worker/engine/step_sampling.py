"""From a step's rows of logits to each request's next tokens."""

from typing import NamedTuple

from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.errors import TokenloomError
from tokenloom.worker.backend import Batch, DeviceSampler
from tokenloom.worker.sampling.sampler import Logits, PlannedDraw, Sampler
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.scheduling.rows import Span
from tokenloom.worker.speculation.proposer import Drafts


class _Part(NamedTuple):
    """A request's rows of logits, of which the first is for `position`, and its draws."""

    request: Request
    position: int
    rows: slice
    draws: slice


class StepSampling:
    """One step's sampling. `prepare` runs during the decode, and leaves little for `draw`."""

    def __init__(
        self,
        sampler: Sampler,
        device: DeviceSampler | None,
        spans: list[Span[Request]],
        drafts: Drafts,
        batch: Batch,
    ) -> None:
        self._sampler, self._device = sampler, device
        self._spans, self._drafts, self._batch = spans, drafts, batch
        wishes = {r.slot: r.needs_only_candidates for r, *_ in spans} if device else {}
        self._narrowed = device.use_for(wishes) if device else ()
        self._plain: dict[Request, int] = {}  # to the number of its one draw
        self._on_device: dict[Request, int] = {}  # to its row in the batch
        self._constrained: dict[Request, int] = {}  # to the row that is to be drawn from
        self._others: list[_Part] = []

    def prepare(self) -> None:
        """Plans each request's draws, which needs no logits."""
        draws: list[PlannedDraw] = []
        end = 0
        for request, _, last, outputs in self._spans:
            count, first = outputs + len(self._drafts.get(request, ())), len(draws)
            row, end = end, end + count
            if not count:
                continue
            if request.slot in self._narrowed:
                self._on_device[request] = self._batch.outputs[row]
                continue
            try:
                draws += request.plan_draws(row, count)
            except TokenloomError as error:
                request.finish = FinishDetails.of_error(error)
                continue
            if request.is_plain and count == 1:
                self._plain[request] = first
                continue
            own = slice(first, len(draws))
            self._others.append(_Part(request, last - outputs, slice(row, end), own))
            if request.is_constrained and len(draws) > first:
                self._constrained[request] = row
        self._drawing = self._sampler.prepare(draws)

    def draw(self, logits: Logits) -> None:
        """Draws the step's tokens, and gives each request its own or its error."""
        for request, row in self._constrained.items():
            request.constrain(logits[row])
        tokens = self._drawing(logits)
        for request, number in self._plain.items():
            request.take(tokens[number])
        for request, position, rows, draws in self._others:
            request.take_drawn(tokens[draws])
            try:
                if draft := self._drafts.get(request):
                    request.computed += request.verify(logits[rows], draft, self._sampler)
                else:
                    request.advance(logits[rows], position, self._sampler)
            except TokenloomError as error:
                request.finish = FinishDetails.of_error(error)
        if device := self._device:
            for request, row in self._on_device.items():
                try:
                    request.advance_among(device.candidates(row), self._sampler)
                except TokenloomError as error:
                    request.finish = FinishDetails.of_error(error)
