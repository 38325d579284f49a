"""What the scheduler asks of the KV cache."""

from collections.abc import Callable, Collection

from tokenloom.worker.backend import Memory
from tokenloom.worker.sequence import Sequence


class KvCache:
    """The scheduler's interface to the KV cache, and the implementation that reuses nothing."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def warn_of_long_reads(self, warn: Callable[[float], None]) -> None:
        """Has `warn` told, before state is read from disk, how many seconds that might take."""

    def claimed(self, running: Collection[Sequence]) -> int:
        """Returns how many cells `running` need for all their tokens. The rest are available."""
        return sum([len(sequence.tokens) for sequence in running])

    def cells_needed(self, sequence: Sequence) -> int:
        """Returns how many cells admitting `sequence` would add to `claimed`."""
        return len(sequence.tokens)

    def should_wait(self, sequence: Sequence, prefilling: Collection[Sequence]) -> bool:
        """Returns whether another sequence is about to compute tokens that this one could reuse."""
        return False

    def attach(self, sequence: Sequence, free_slots: list[int]) -> None:
        """Gives `sequence` a free slot, fills it with what can be reused, and sets `computed`."""
        sequence.slot = min(free_slots)

    def reserve(self, cells: int) -> None:
        """Evicts idle state until `cells` cells are free for the next step, or none is left."""

    def checkpoint(self, sequence: Sequence) -> None:
        """Saves the state of a sequence that has reached one of its `checkpoints`."""

    def rewind(self, sequence: Sequence) -> bool:
        """Drops what the sequence's slot holds beyond `computed`.

        Returns False if that fails, and the slot is then unusable.
        """
        return self._memory.remove(sequence.slot, sequence.computed)

    def release(self, sequence: Sequence, intact: bool) -> None:
        """Frees the sequence's slot.

        Unless `intact`, a failed step may have written beyond `computed`.
        """
        self._memory.remove(sequence.slot)

    def evict_idle(self) -> bool:
        """Frees all cells that no running sequence uses, and returns whether there were any."""
        return False

    def clear(self) -> None:
        """Forgets all that no running sequence uses, in every tier."""

    def close(self) -> None:
        """Writes out what is to survive a restart."""
