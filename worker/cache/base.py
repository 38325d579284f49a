"""What the scheduler asks of the KV cache. This class itself reuses nothing."""

from collections.abc import Collection

from tokenloom.worker.backend import Memory
from tokenloom.worker.sequence import Sequence


class KvCache:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def claimed(self, running: Collection[Sequence]) -> int:
        """The cells that these need for all their tokens. The other cells can be had."""
        return sum([len(sequence.tokens) for sequence in running])

    def cells_needed(self, sequence: Sequence) -> int:
        """What admitting it would add to `claimed`."""
        return len(sequence.tokens)

    def should_wait(self, sequence: Sequence, prefilling: Collection[Sequence]) -> bool:
        """Whether another sequence is about to compute tokens that this one could reuse."""
        return False

    def attach(self, sequence: Sequence, free_slots: list[int]) -> None:
        """Give it one of these slots, fill that with all that can be reused, and set `computed`."""
        sequence.slot = min(free_slots)

    def reserve(self, cells: int) -> None:
        """Free this many cells for the next step."""

    def checkpoint(self, sequence: Sequence) -> None:
        """It has reached one of its `checkpoints`."""

    def rewind(self, sequence: Sequence) -> bool:
        """Drop what its slot holds beyond `computed`. If that fails, the slot is unusable."""
        return self._memory.remove(sequence.slot, sequence.computed)

    def release(self, sequence: Sequence, intact: bool) -> None:
        """Free its slot. Unless `intact`, a failed step may have written beyond `computed`."""
        self._memory.remove(sequence.slot)

    def evict_idle(self) -> bool:
        """Free all cells that no running sequence uses. False if there were none."""
        return False

    def clear(self) -> None:
        """Forget all that no running sequence uses, in every tier."""

    def close(self) -> None:
        """Write out what is to survive a restart."""
