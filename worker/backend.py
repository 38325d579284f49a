"""What the engine needs from the thing that runs the model."""

from collections.abc import Callable, Container
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.worker.sampling.sampler import Candidates, Logits

State = bytes | bytearray | memoryview
Hidden = NDArray[np.float32]
Vectors = NDArray[np.float32]  # a row for each input
AdapterSet = tuple[tuple[str, float], ...]  # digests with their scales, sorted


class Grid(NamedTuple):
    """The M-RoPE positions of a chunk's cells, with a row for each of the four axes."""

    from_zero: NDArray[np.int32]
    follows_start: NDArray[np.int32]  # 1 where a position moves with that of the chunk, else 0
    extent: int  # the positions that the chunk takes, which may be far fewer than its cells

    def at(self, start: int) -> NDArray[np.int32]:
        """Returns the positions for a chunk that begins at the position `start`."""
        return self.from_zero + self.follows_start * start


class EncodedChunk(NamedTuple):
    """One chunk of an image, as the projector has made it."""

    embeddings: Hidden  # a row for each cell
    grid: Grid | None = None
    is_causal: bool = True  # or else its cells see each other, and must be in one batch


class ImageRows(NamedTuple):
    """Says that a batch's rows are a chunk's cells, from the cell `first` on."""

    chunk: EncodedChunk
    first: int


class Batch:
    """The rows of one decode, as columns."""

    __slots__ = ("adapters", "hidden", "image", "outputs", "owners", "positions", "slots", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.outputs: list[int] = []  # the rows whose logits are wanted, ascending
        self.owners: dict[int, str] = {}  # the request in each slot
        self.hidden: Hidden | None = None  # for a head: a state beside each token
        self.adapters: dict[int, AdapterSet] = {}  # of each slot that has any
        self.image: ImageRows | None = None  # then the batch is of one sequence

    def add(self, slot: int, start: int, tokens: list[int], outputs: int) -> None:
        """Appends one sequence's tokens, and asks for the logits of the last `outputs` of them."""
        self.tokens += tokens
        self.positions += range(start, start + len(tokens))
        self.slots += [slot] * len(tokens)
        self.outputs += range(len(self.tokens) - outputs, len(self.tokens))


class Backend(Protocol):
    """Runs the model on one batch at a time."""

    def decode(self, batch: Batch, meanwhile: Callable[[], object] | None = None) -> Logits:
        """Runs the model on a batch, and returns a row of logits for each of `batch.outputs`.

        The rows are valid until the next call. A failure raises `DecodeError`.

        `meanwhile` is called once the decode can no longer fail. A GPU has then only just begun.
        """


class Memory(Protocol):
    """The model's state, by sequence id. A range is of positions, and an `end` of -1 is open."""

    def remove(self, owner: int, start: int = 0, end: int = -1) -> bool:
        """Drops a range of `owner`'s state. Returns False if the state cannot be cut there."""

    def copy(self, source: int, owner: int, start: int, end: int) -> None:
        """Shares a range of `source`'s cells with `owner`, which costs no memory."""

    def has_window_at(self, owner: int, position: int) -> bool:
        """Returns whether sliding-window layers still have the cells that `position` attends to."""

    def state_size(self, owner: int) -> int:
        """Returns about how many bytes `save` would copy."""

    def save(self, owner: int, partial: bool = False) -> State | None:
        """Returns a copy of `owner`'s state in host memory, or None if it cannot be saved.

        Partial state is all but the cells of full attention: recurrent state, or a window.
        """

    def load(self, owner: int, state: State, end: int, partial: bool = False) -> bool:
        """Replaces `owner`'s state with saved state, and returns whether it then reaches `end`.

        If it does not, `owner` is left empty. Partial state is loaded beside the cells of full
        attention, which are cut at `end`.
        """


class DeviceSampler(Protocol):
    """Keeps rows of logits on the device, and fetches only their likeliest tokens."""

    def use_for(self, wishes: dict[int, bool]) -> Container[int]:
        """Turns device sampling on or off for each of a step's slots, as `wishes` asks.

        Returns the slots whose rows must then be read with `candidates`.
        """

    def candidates(self, batch_row: int) -> Candidates:
        """Returns the ids and logits of the likeliest tokens for a row of the last batch."""
