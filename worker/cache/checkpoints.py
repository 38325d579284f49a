"""The prefix cache for state that cannot be cut: recurrent, hybrid and sliding-window models.

A sequence's whole state is saved at the places where another is likely to carry on. Only a
snapshot that is wholly a prefix of a request is of use to it.
"""

from tokenloom.prefix_tree import pack
from tokenloom.worker.backend import Memory
from tokenloom.worker.cache.disk import Label
from tokenloom.worker.cache.ledger import Ledger
from tokenloom.worker.cache.reusing import ReusingCache, reusable_key
from tokenloom.worker.cache.store import Snapshot, Store
from tokenloom.worker.sequence import Sequence

# A chat's next turn often spells the last few tokens of this one's prompt differently.
_PROMPT_TAIL = 8
_LEAST_GAIN = 32


class Checkpoints(ReusingCache):
    def __init__(self, memory: Memory, store: Store, ledger: Ledger, least_saved: int = 0) -> None:
        """No snapshot is taken of fewer than `least_saved` tokens."""
        super().__init__(memory, store, ledger)
        self.least_gain = max(_LEAST_GAIN, least_saved)

    def attach(self, sequence: Sequence) -> None:
        key = reusable_key(sequence)
        while snapshot := self._longest(sequence.salt, key):
            state = self._store.read(snapshot)
            if state is not None and self._memory.load(sequence.slot, state, snapshot.end):
                sequence.computed = snapshot.end
                self._ledger.hits[snapshot.tier] += snapshot.end
                break
            self._store.drop(snapshot)
        # Where it parts from an earlier request, a third may well do so too.
        parting = self._store.tree.match_length(sequence.salt, key)
        last = sequence.computed
        for position in (parting, len(sequence.tokens) - _PROMPT_TAIL):
            if position >= last + self.least_gain:
                sequence.checkpoints.append(last := position)

    def checkpoint(self, sequence: Sequence) -> None:
        key = pack(sequence.tokens[: sequence.computed])
        if self._reusable(sequence.salt, key) < sequence.computed:
            self._store.put(Label(sequence.salt, key, 0), self._memory.save(sequence.slot))

    def release(self, sequence: Sequence, intact: bool) -> None:
        if intact and sequence.computed >= self.least_gain:
            self.checkpoint(sequence)
        super().release(sequence, intact)

    def _reusable(self, salt: bytes, key: bytes) -> int:
        snapshot = self._longest(salt, key)
        return snapshot.end if snapshot else 0

    def _will_offer(self, leader: Sequence, length: int) -> bool:
        if leader.computed >= length:
            return False
        if not any(
            length - self.least_gain < position <= length for position in leader.checkpoints
        ):
            leader.checkpoints = sorted([*leader.checkpoints, length])
        return True

    def _longest(self, salt: bytes, key: bytes) -> Snapshot | None:
        for end, snapshots in reversed(self._store.tree.match(salt, key)):
            for snapshot in snapshots:
                if snapshot.end == end:
                    return snapshot
        return None
