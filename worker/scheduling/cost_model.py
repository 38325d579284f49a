"""What steps cost on this worker, measured as it runs."""

from collections.abc import Sequence
from typing import Any

from tokenloom.protocol.engine.reports import Speed
from tokenloom.worker.scheduling.rows import LEAST_CHUNK_ROWS, Chunking, Span, count_rows

_STOCK_TILE_ROWS = 64  # of llama.cpp's attention, which is far slower with fewer
_DECODE_MEMORY = 0.98  # per step
_PREFILL_MEMORY = 0.5  # short, because each chunk of a long prompt is dearer than the last
_PROMPT_WEIGHT = 0.7  # of the latest step with prompts
_MOST_SURPRISE = 2.0  # times the predicted, so that one hiccup teaches little
_LEAST_PAUSE_SECONDS = 1e-6
_DRAFT_WEIGHT = 0.25  # of the latest step with drafts
_DRAFT_MEMORY = 0.995  # per step without, so that drafts are tried again
_SLOWEST_ATTENTION = 4  # times its arithmetic's share, beside quantised weights' quicker kernels
_PATIENCE = 10  # times the expected
_ANCHOR_ROWS = (1, 8)
_ANCHOR_WEIGHT = 3.0  # in steps


class CostModel:
    """Predicts a step's time as `speed.step`, and so much for each row."""

    def __init__(
        self, speed: Speed, pause_seconds: float, cells_per_row: float, own_attention: bool = False
    ) -> None:
        """Starts from measured speeds.

        Attending to `cells_per_row` cells is as much arithmetic as a row's other work.
        `own_attention` says that our kernel computes attention, and not llama.cpp's.
        """
        self.speed = speed
        self._at_start = Speed(speed.step, speed.row, min(speed.row, speed.prefill_row))
        # What steps with drafts have cost beyond their rows, such as for a new CUDA graph.
        self.draft_seconds = 0.0
        self.pause_seconds = pause_seconds
        self.copying_seconds = 0.0  # of that pause, which transfers have just taken
        self._cells_per_row = cells_per_row
        self._own_attention = own_attention
        self._decoding = _Line(speed.step, speed.row)
        self._prefill_seconds, self._prefill_rows = speed.prefill_row, 1.0
        self._prompts = _PromptCost(speed.prefill_row, cells_per_row)

    def record(
        self, rows: int, has_prompts: bool, seconds: float, has_drafts: bool = False
    ) -> None:
        """Learns from the time that a step took."""
        speed = self.speed
        if has_drafts and not (has_prompts or self._own_attention):
            # Its cost is not in its rows alone, and would bend the line.
            excess = max(0.0, seconds - speed.step - rows * speed.row)
            self.draft_seconds += _DRAFT_WEIGHT * (excess - self.draft_seconds)
        elif not has_prompts:
            self.draft_seconds *= _DRAFT_MEMORY
            speed.step, speed.row = self._decoding.fit(rows, seconds)
        elif 2 * rows >= (LEAST_CHUNK_ROWS if self._own_attention else _STOCK_TILE_ROWS):
            spent = self._spent_on_rows(seconds)
            self._prefill_seconds = self._prefill_seconds * _PREFILL_MEMORY + spent
            self._prefill_rows = self._prefill_rows * _PREFILL_MEMORY + rows
            speed.prefill_row = self._prefill_seconds / self._prefill_rows

    def record_prompts(self, spans: Sequence[Span[Any]], seconds: float) -> None:
        """Learns from a step with prompts what long contexts and rows of logits add to it."""
        # The time of a few rows, such as those between an image's tiles, is lost in the step's own.
        if 2 * count_rows(spans) >= LEAST_CHUNK_ROWS:
            self._prompts.fit(spans, self._spent_on_rows(seconds))

    def prompt_seconds(self, start: int, end: int) -> float:
        """Returns how long it would take to compute a prompt's tokens between two positions."""
        return self._prompts.predict([Span[Any](None, start, end, 0)])

    def longest_plausible(self, rows: int, context: int) -> float:
        """Returns the seconds beyond which such a step should be taken for a hang."""
        return _PATIENCE * self._at_most(self.speed, rows, context)

    def expected_when_well(self, rows: int, context: int) -> float:
        """Returns the most that such a step would have taken at start-up."""
        return self._at_most(self._at_start, rows, _SLOWEST_ATTENTION * context)

    def uneven_row_seconds(self, spans: Sequence[Span[Any]]) -> float:
        """Returns what each row costs more if a step's sequences have unequal numbers of rows.

        llama.cpp's attention then takes every row over every sequence's cells.
        """
        if self._own_attention:
            return 0.0
        others = sum([span.end for span in spans]) * (1 - 1 / len(spans))
        return self.speed.row * others / self._cells_per_row

    def chunking(self) -> Chunking:
        """Returns how to feed prompts in, so that running answers pause no longer than allowed."""
        step, row = self.speed.step, self.speed.prefill_row
        rows, tile = int((self.pause_seconds - self.copying_seconds - step) / row), _STOCK_TILE_ROWS
        cells, pauses = self._cells_per_row, self._pauses
        if self._own_attention:
            return Chunking(max(rows, LEAST_CHUNK_ROWS), cells_per_row=cells, pauses=pauses)
        # Taking turns costs a pass over the weights. Mixing has a tile read the streams' cells.
        mixed_cells = step / row * cells / tile
        return Chunking(max(1, rows // tile) * tile, tile, mixed_cells, cells, pauses)

    def _spent_on_rows(self, seconds: float) -> float:
        return max(seconds - self.speed.step, seconds / 8)

    def _pauses(self, spans: Sequence[Span[Any]]) -> float:
        for_rows = self.pause_seconds - self.copying_seconds - self.speed.step
        return self._prompts.predict(spans) / max(for_rows, _LEAST_PAUSE_SECONDS)

    def _at_most(self, speed: Speed, rows: int, context: int) -> float:
        row = max(speed.row, speed.prefill_row) * (1 + context / self._cells_per_row)
        return speed.step + rows * row


class _PromptCost:
    """Seconds for each row, for each cell that a row attends to, and for each row of logits.

    A step's error is shared among the three by their parts in its prediction. So steps with a
    short context leave what is known of long ones alone.
    """

    def __init__(self, row: float, cells_per_row: float) -> None:
        self._rates = [row, row / cells_per_row, row]

    def predict(self, spans: Sequence[Span[Any]]) -> float:
        return sum(self._parts(spans))

    def fit(self, spans: Sequence[Span[Any]], seconds: float) -> None:
        parts = self._parts(spans)
        predicted = sum(parts)
        if seconds > 0:
            surprise = min(max(seconds / predicted, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
            for which, part in enumerate(parts):
                self._rates[which] *= surprise ** (_PROMPT_WEIGHT * part / predicted)

    def _parts(self, spans: Sequence[Span[Any]]) -> list[float]:
        row, cell, output = self._rates
        return [
            row * sum([end - start for _, start, end, _ in spans]),
            cell * sum([(end * end - start * start) / 2 for _, start, end, _ in spans]),
            output * sum([span.outputs for span in spans]),
        ]


class _Line:
    """Least squares of seconds on rows, with older steps counting for less.

    Steps of one size cannot show a slope. So two points of the line from start-up always take
    part, scaled by how much slower or quicker the steps have been since.
    """

    def __init__(self, step: float, row: float) -> None:
        self._step, self._row = step, row
        self._count = self._rows = self._squares = self._seconds = self._products = 0.0

    def fit(self, rows: int, seconds: float) -> tuple[float, float]:
        count = self._count = self._count * _DECODE_MEMORY + 1
        x = self._rows = self._rows * _DECODE_MEMORY + rows
        xx = self._squares = self._squares * _DECODE_MEMORY + rows * rows
        y = self._seconds = self._seconds * _DECODE_MEMORY + seconds
        xy = self._products = self._products * _DECODE_MEMORY + rows * seconds
        scale = y / (count * self._step + x * self._row)
        for anchor in _ANCHOR_ROWS:
            weighted = _ANCHOR_WEIGHT * scale * (self._step + anchor * self._row)
            count, x = count + _ANCHOR_WEIGHT, x + _ANCHOR_WEIGHT * anchor
            xx, y, xy = xx + _ANCHOR_WEIGHT * anchor**2, y + weighted, xy + weighted * anchor
        row = max((count * xy - x * y) / (count * xx - x * x), scale * self._row / 4)
        return max((y - row * x) / count, scale * self._step / 4), row
