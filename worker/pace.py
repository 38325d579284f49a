"""What steps cost on this worker, measured as it runs."""

from tokenloom.protocol.reports import Speed
from tokenloom.worker.scheduler import TILE_ROWS, Chunking

_DECODE_MEMORY = 0.95  # per step
_PREFILL_MEMORY = 0.5  # short, because each chunk of a long prompt is dearer than the last


class Pace:
    """A step takes `speed.step`, and so much for each row."""

    def __init__(self, speed: Speed, pause_seconds: float, cells_per_row: float) -> None:
        """Attending to `cells_per_row` cells is as much arithmetic as a row's other work."""
        self.speed = speed
        self._least_row = speed.row / 2
        self._pause_seconds = pause_seconds
        self._cells_per_row = cells_per_row
        self._decoding = _Ratio(speed.row, weight=16, memory=_DECODE_MEMORY)
        self._prefilling = _Ratio(speed.prefill_row, weight=8, memory=_PREFILL_MEMORY)

    def record(self, rows: int, has_prompts: bool, seconds: float) -> None:
        speed = self.speed
        if has_prompts and rows >= TILE_ROWS // 2:
            speed.prefill_row = self._prefilling.add(max(seconds - speed.step, seconds / 8), rows)
        elif not has_prompts:
            speed.row = max(self._least_row, self._decoding.add(seconds - speed.step, rows))

    def chunking(self) -> Chunking:
        step, row = self.speed.step, self.speed.prefill_row
        tiles = max(1, int((self._pause_seconds - step) / row) // TILE_ROWS)
        # Taking turns costs a pass over the weights. Mixing has a tile read the streams' cells.
        return Chunking(tiles * TILE_ROWS, step / row * self._cells_per_row / TILE_ROWS)


class _Ratio:
    """Seconds per row, with older steps counting for less."""

    def __init__(self, initial: float, weight: float, memory: float) -> None:
        self._seconds, self._rows, self._memory = initial * weight, weight, memory

    def add(self, seconds: float, rows: int) -> float:
        self._seconds = self._seconds * self._memory + seconds
        self._rows = self._rows * self._memory + rows
        return self._seconds / self._rows
