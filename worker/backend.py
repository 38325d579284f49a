"""What the engine needs from the thing that runs the model."""

from typing import Protocol

from tokenloom.worker.sampling.sampler import Logits


class Batch:
    """The rows of one decode, as columns."""

    __slots__ = ("outputs", "owners", "positions", "slots", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.outputs: list[int] = []  # the rows whose logits are wanted, ascending
        self.owners: dict[int, str] = {}  # the request in each slot

    def add(self, slot: int, start: int, tokens: list[int], outputs: int) -> None:
        """Append tokens of one sequence, and ask for the logits of the last `outputs` of them."""
        self.tokens += tokens
        self.positions += range(start, start + len(tokens))
        self.slots += [slot] * len(tokens)
        self.outputs += range(len(self.tokens) - outputs, len(self.tokens))


class Backend(Protocol):
    def decode(self, batch: Batch) -> Logits:
        """One row for each of `batch.outputs`, valid until the next call. Raises `DecodeError`."""

    def wipe(self, slot: int) -> None:
        """Free all of a slot's KV cells."""
