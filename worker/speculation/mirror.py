"""Moving a head's KV cells wherever the prefix cache moves the target's."""

from tokenloom.worker.backend import Memory, State

_LENGTH_BYTES = 8


class MirroredMemory:
    """A `Memory` that applies each change to both the target's state and its head's.

    Only the target's failures count: a head that lacks cells just drafts worse.
    """

    def __init__(self, target: Memory, head: Memory) -> None:
        self._target = target
        self._head = head

    def remove(self, owner: int, start: int = 0, end: int = -1) -> bool:
        """Drops the range from both, and returns whether the target could be cut there."""
        self._head.remove(owner, start, end)
        return self._target.remove(owner, start, end)

    def copy(self, source: int, owner: int, start: int, end: int) -> None:
        """Shares the range of cells in both the target and the head."""
        self._head.copy(source, owner, start, end)
        self._target.copy(source, owner, start, end)

    def has_window_at(self, owner: int, position: int) -> bool:
        """Returns whether the target still has the window that `position` attends to."""
        return self._target.has_window_at(owner, position)

    def state_size(self, owner: int) -> int:
        """Returns the size of the target's state and the head's together."""
        return self._target.state_size(owner) + self._head.state_size(owner)

    def save(self, owner: int, partial: bool = False) -> State | None:
        """Returns the target's state, prefixed with its length and followed by the head's."""
        target, head = self._target.save(owner, partial), self._head.save(owner, partial)
        if target is None:
            return None
        return b"".join([len(target).to_bytes(_LENGTH_BYTES, "little"), target, head or b""])

    def load(self, owner: int, state: State, end: int, partial: bool = False) -> bool:
        """Loads both parts of a state from `save`, and returns whether the target's loaded."""
        split = _LENGTH_BYTES + int.from_bytes(state[:_LENGTH_BYTES], "little")
        if not self._target.load(owner, memoryview(state)[_LENGTH_BYTES:split], end, partial):
            self._head.remove(owner)
            return False
        self._head.load(owner, memoryview(state)[split:], end, partial)
        return True
