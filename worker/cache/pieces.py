"""KV state on its way from one worker's cache to another's."""

from collections.abc import Callable
from typing import NamedTuple

from tokenloom.runtime.prefix_tree import TOKEN_BYTES
from tokenloom.worker.backend import State
from tokenloom.worker.cache.disk import Label
from tokenloom.worker.sequence import Sequence


class Piece(NamedTuple):
    """The state of a sequence's tokens from `start` to `end`, and then of the packed `rest`."""

    start: int
    end: int
    rest: bytes  # where the state could not be cut at `end`
    state: State
    checkpoint: State | None = None  # the partial state at `end`, if that of `state` is beyond it

    @property
    def length(self) -> int:
        """The position that its state reaches."""
        return self.end + len(self.rest) // TOKEN_BYTES

    @property
    def size(self) -> int:
        """Its bytes of state."""
        return len(self.state) + len(self.checkpoint or b"")

    def label(self, wanted: Sequence) -> Label:
        """Returns what its state covers, given the sequence that it was made for."""
        key = wanted.packed[: self.end * TOKEN_BYTES] + self.rest
        return Label(wanted.namespace, key, self.start)


class Offer(NamedTuple):
    """A piece that can be made until the cache next changes, and the copying that this takes."""

    device_bytes: int
    disk_bytes: int
    make: Callable[[], Piece | None]  # None if the state has been lost
