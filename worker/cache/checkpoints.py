"""The prefix cache for state that cannot be cut, such as a recurrent model's.

A sequence's whole state is saved at the places where another is likely to carry on. Only a
snapshot that is wholly a prefix of a request is of use to it.
"""

from tokenloom.runtime.prefix_tree import pack
from tokenloom.worker.backend import Memory
from tokenloom.worker.cache.disk import Label
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.pieces import Offer, Piece
from tokenloom.worker.cache.reusing import ReusingCache, reusable_key
from tokenloom.worker.cache.store import Snapshot, Store
from tokenloom.worker.sequence import Sequence

# A chat's next turn often spells the last few tokens of this one's prompt differently.
PROMPT_TAIL = 8
LEAST_GAIN = 32


class Checkpoints(ReusingCache):
    """A prefix cache that saves and loads snapshots of a sequence's whole state."""

    def __init__(
        self, memory: Memory, store: Store, events: CacheEvents, least_saved: int = 0
    ) -> None:
        """Sets up the cache to take no snapshot of fewer than `least_saved` tokens."""
        super().__init__(memory, store, events)
        self.least_gain = max(LEAST_GAIN, least_saved)

    def attach(self, sequence: Sequence, free_slots: list[int]) -> None:
        """Loads the longest snapshot that is a prefix of `sequence`, and plans its checkpoints."""
        super().attach(sequence, free_slots)
        key = reusable_key(sequence)
        while snapshot := self._longest(sequence.namespace, key):
            state = self._store.read(snapshot)
            if state is not None and self._memory.load(sequence.slot, state, snapshot.end):
                sequence.computed = snapshot.end
                self._events.hits[snapshot.tier] += snapshot.end
                break
            self._store.drop(snapshot)
        self._plan_checkpoints(sequence, self._store.tree.match_length(sequence.namespace, key))

    def checkpoint(self, sequence: Sequence) -> None:
        """Saves the sequence's whole state to the store, unless it is there already."""
        key = pack(sequence.tokens[: sequence.computed])
        self._save_whole(Label(sequence.namespace, key, 0), sequence.slot)

    def release(self, sequence: Sequence, intact: bool) -> None:
        """Frees the slot, after saving its state if that is intact and long enough."""
        if intact and sequence.computed >= self.least_gain:
            self.checkpoint(sequence)
        super().release(sequence, intact)

    def reusable(self, namespace: bytes, key: bytes) -> int:
        """Returns the length of the longest snapshot that is a prefix of `key`."""
        snapshot = self._longest(namespace, key)
        return snapshot.end if snapshot else 0

    def offer(self, wanted: Sequence, usual_bytes: int) -> Offer | None:
        """Offers the longest snapshot that is a prefix of `wanted`, if that gains enough."""
        snapshot = self._longest(wanted.namespace, reusable_key(wanted))
        if snapshot and snapshot.end >= wanted.computed + LEAST_GAIN:
            return self._offer_stored(snapshot, snapshot.end)
        return None

    def take(self, sequence: Sequence, piece: Piece) -> bool:
        """Replaces the sequence's state with a peer's, and keeps that for later requests."""
        if is_loaded := self._memory.load(sequence.slot, piece.state, piece.end):
            self.keep(sequence, piece)
        return self._move_to(sequence, piece.end * is_loaded)

    def keep(self, wanted: Sequence, piece: Piece) -> None:
        """Puts a peer's whole state in the store, unless it is there already."""
        if self._lacks_whole(label := piece.label(wanted)):
            self._store.put(label, piece.state)

    def _move_to(self, sequence: Sequence, position: int) -> bool:
        """Notes that a peer's state has taken a sequence to `position`, or has emptied its slot."""
        self._events.hits["peer"] += max(position - sequence.computed, 0)
        sequence.computed = position
        sequence.checkpoints = [each for each in sequence.checkpoints if each > position]
        return position > 0

    def _plan_checkpoints(self, sequence: Sequence, parting: int) -> None:
        """Plans checkpoints at `parting` and near the end of the prompt, if they gain enough.

        `parting` is where the sequence differs from an earlier request, as a third may well do too.
        """
        last = sequence.computed
        for wanted in (parting, len(sequence.tokens) - PROMPT_TAIL):
            position = sequence.whole_chunks(max(wanted, 0))
            if position >= last + self.least_gain:
                sequence.checkpoints.append(last := position)

    def _save_whole(self, label: Label, slot: int) -> None:
        if self._lacks_whole(label):
            self._store.put(label, self._memory.save(slot))

    def _lacks_whole(self, label: Label) -> bool:
        saved = self._longest(label.namespace, label.key)
        return self._store.is_enabled and not (saved and saved.label == label)

    def _will_offer(self, leader: Sequence, length: int) -> bool:
        if leader.computed >= length:
            return False
        if not any(
            length - self.least_gain < position <= length for position in leader.checkpoints
        ):
            leader.checkpoints = sorted([*leader.checkpoints, length])
        return True

    def _longest(self, namespace: bytes, key: bytes) -> Snapshot | None:
        for end, snapshots in reversed(self._store.tree.match(namespace, key)):
            for snapshot in snapshots:
                if snapshot.end == end and not snapshot.label.start:
                    return snapshot
        return None
