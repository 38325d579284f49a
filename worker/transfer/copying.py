"""The time that copying KV state takes from a worker's loop, and how much of it streams allow."""

import math
from typing import NamedTuple

from tokenloom.worker.scheduling.cost_model import CostModel

_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 20, 8 << 20
_WEIGHT, _MOST_SURPRISE = 0.3, 3.0  # of the latest copy, so that one hiccup teaches little
_UNWATCHED_SECONDS = 0.25  # with no stream, after which new messages are looked at
_LEAST_TURN_SECONDS = 0.002


class Allowance(NamedTuple):
    """The seconds of copying between two steps."""

    usual: float  # after which no further piece is begun
    longest: float  # of a piece that cannot be cut
    spent: float = 0.0  # of those, on transfers in the other direction

    @classmethod
    def beside(cls, streams: int, costs: CostModel) -> "Allowance":
        """Returns an allowance that slows streams a little, and keeps within their pause."""
        if not streams:
            return cls(_UNWATCHED_SECONDS, math.inf)
        step = costs.speed.step + streams * costs.speed.row
        # Where one step alone overruns the pause, a copy may still add a part of it.
        spare = max(costs.pause_seconds - step, costs.pause_seconds / 4)
        return cls(min(max(step / 4, _LEAST_TURN_SECONDS), spare / 4), spare)

    def has_time(self, so_far: float, seconds: float) -> bool:
        """Says whether a copy of so many seconds may begin now, and need not wait for a step."""
        return so_far <= self.usual and self.spent + so_far + seconds <= self.longest


class CopySpeed:
    """How fast state goes to the device, or comes from it, measured as it does."""

    def __init__(self) -> None:
        self._seconds_per_byte = 1e-9

    def seconds_for(self, size: int) -> float:
        """Returns how long a copy of so many bytes should take."""
        return size * self._seconds_per_byte

    def piece_bytes(self, allowance: Allowance) -> int:
        """Returns the size of a piece that suits an allowance."""
        size = int(allowance.usual / self._seconds_per_byte)
        return min(max(size, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)

    def record(self, size: int, seconds: float) -> None:
        """Learns from a copy, unless it was too small to tell."""
        if 2 * size >= _LEAST_PIECE_BYTES and seconds > 0:
            latest = min(seconds / size, _MOST_SURPRISE * self._seconds_per_byte)
            self._seconds_per_byte += _WEIGHT * (latest - self._seconds_per_byte)
