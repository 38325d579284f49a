"""What the engine needs from the thing that runs the model."""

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
    def decode(self, batch: Batch) -> Logits:
        """One row for each of `batch.outputs`, valid until the next call. Raises `DecodeError`."""


class Memory(Protocol):
    """The model's state, by sequence id. A range is of positions, and an `end` of -1 is open."""

    def remove(self, owner: int, start: int = 0, end: int = -1) -> bool:
        """False if this kind of state cannot be cut there."""

    def copy(self, source: int, owner: int, start: int, end: int) -> None:
        """Share cells, which costs no memory."""

    def save(self, owner: int) -> State | None: ...

    def load(self, owner: int, state: State, end: int) -> bool:
        """Replace what `owner` has. False, leaving it empty, unless it then reaches `end`."""


class DeviceSampler(Protocol):
    """Keeps rows of logits on the device, and fetches only their likeliest tokens."""

    def use_for(self, slot: int, wanted: bool) -> bool:
        """Whether the slot's rows now come from `candidates`."""

    def candidates(self, batch_row: int) -> Candidates: ...
