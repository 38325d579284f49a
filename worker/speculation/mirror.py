"""Moving a head's KV cells wherever the prefix cache moves the target's."""

from tokenloom.worker.backend import Memory, State

_LENGTH_BYTES = 8


class MirroredMemory:
    """Only the target's failures count: a head that lacks cells just drafts worse."""

    def __init__(self, target: Memory, head: Memory) -> None:
        self._target = target
        self._head = head

    def remove(self, owner: int, start: int = 0, end: int = -1) -> bool:
        self._head.remove(owner, start, end)
        return self._target.remove(owner, start, end)

    def copy(self, source: int, owner: int, start: int, end: int) -> None:
        self._head.copy(source, owner, start, end)
        self._target.copy(source, owner, start, end)

    def save(self, owner: int) -> State | None:
        target, head = self._target.save(owner), self._head.save(owner)
        if target is None:
            return None
        return b"".join([len(target).to_bytes(_LENGTH_BYTES, "little"), target, head or b""])

    def load(self, owner: int, state: State, end: int) -> bool:
        split = _LENGTH_BYTES + int.from_bytes(state[:_LENGTH_BYTES], "little")
        if not self._target.load(owner, memoryview(state)[_LENGTH_BYTES:split], end):
            return False
        self._head.load(owner, memoryview(state)[split:], end)
        return True
