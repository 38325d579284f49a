"""What the engine needs from the thing that runs the model."""

from collections.abc import Callable, Container
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.worker.sampling.sampler import Candidates, Logits

State = bytes | bytearray | memoryview
Hidden = NDArray[np.float32]


class Batch:
    """The rows of one decode, as columns."""

    __slots__ = ("hidden", "outputs", "owners", "positions", "slots", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.outputs: list[int] = []  # the rows whose logits are wanted, ascending
        self.owners: dict[int, str] = {}  # the request in each slot
        self.hidden: Hidden | None = None  # for a head: a state beside each token

    def add(self, slot: int, start: int, tokens: list[int], outputs: int) -> None:
        """Append tokens of one sequence, and ask for the logits of the last `outputs` of them."""
        self.tokens += tokens
        self.positions += range(start, start + len(tokens))
        self.slots += [slot] * len(tokens)
        self.outputs += range(len(self.tokens) - outputs, len(self.tokens))


class Backend(Protocol):
    def decode(self, batch: Batch, meanwhile: Callable[[], object] | None = None) -> Logits:
        """One row for each of `batch.outputs`, valid until the next call. Raises `DecodeError`.

        `meanwhile` is called once the decode can no longer fail. A GPU has then only just begun.
        """


class Memory(Protocol):
    """The model's state, by sequence id. A range is of positions, and an `end` of -1 is open."""

    def remove(self, owner: int, start: int = 0, end: int = -1) -> bool:
        """False if this kind of state cannot be cut there."""

    def copy(self, source: int, owner: int, start: int, end: int) -> None:
        """Share cells, which costs no memory."""

    def has_window_at(self, owner: int, position: int) -> bool:
        """Whether sliding-window layers still have the cells that `position` attends to."""

    def save(self, owner: int, partial: bool = False) -> State | None:
        """Partial state is all but the cells of full attention: recurrent state, or a window."""

    def load(self, owner: int, state: State, end: int, partial: bool = False) -> bool:
        """Replace what `owner` has. False, leaving it empty, unless it then reaches `end`.

        Partial state is loaded beside the cells of full attention, which are cut at `end`.
        """


class DeviceSampler(Protocol):
    """Keeps rows of logits on the device, and fetches only their likeliest tokens."""

    def use_for(self, wishes: dict[int, bool]) -> Container[int]:
        """Told which of a step's slots want it, gives those whose rows come from `candidates`."""

    def candidates(self, batch_row: int) -> Candidates: ...
