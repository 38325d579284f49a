"""What the caches that reuse tokens have in common."""

import time
from collections.abc import Callable, Collection

from tokenloom.protocol import limits
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, common_length
from tokenloom.worker.backend import Memory
from tokenloom.worker.cache.base import KvCache
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.pieces import Offer, Piece
from tokenloom.worker.cache.store import Snapshot, Store
from tokenloom.worker.sequence import Sequence

MOST_LOADED_PER_GAINED = 16  # beyond this, computing the tokens may be quicker
_CLOSING_SECONDS = 2.0  # a supervisor waits three


class ReusingCache(KvCache):
    """The base of the prefix caches, which keep state that leaves the device in a `Store`."""

    least_gain: int  # fewer tokens than this are not worth a step's wait
    has_stretches = False  # which can be passed on one by one, and not only as a whole state

    def __init__(self, memory: Memory, store: Store, events: CacheEvents) -> None:
        super().__init__(memory)
        self._store = store
        self._events = events

    def warn_of_long_reads(self, warn: Callable[[float], None]) -> None:
        """Has `warn` told, before state is read from disk, how many seconds that might take."""
        self._store.before_long_read = warn

    def should_wait(self, sequence: Sequence, prefilling: Collection[Sequence]) -> bool:
        """Returns whether waiting for one of `prefilling` saves `least_gain` tokens or more."""
        if sequence.follows:
            leader, shared = sequence.follows
            if leader in prefilling and self._will_offer(leader, shared):
                return True
            sequence.follows = None
        opening = sequence.tokens[: self.least_gain]
        leaders = [
            other
            for other in prefilling
            if other.namespace == sequence.namespace and other.tokens[: self.least_gain] == opening
        ]
        if not leaders:
            return False
        key = reusable_key(sequence)
        enough = self.reusable(sequence.namespace, key) + self.least_gain
        for leader in leaders:
            shared = leader.whole_chunks(common_length(key, leader.packed))
            if shared >= enough and self._will_offer(leader, shared):
                sequence.follows = leader, shared
                return True
        return False

    def clear(self) -> None:
        """Drops every snapshot in host memory and on disk."""
        self._store.clear()

    def close(self) -> None:
        """Moves idle and host state to the disk tier, if there is one, as far as time allows."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        if self._store.disk:
            self.evict_idle()
        self._store.close(deadline)

    @property
    def host_bytes(self) -> int:
        """The capacity of the host tier."""
        return self._store.host_bytes

    @property
    def transit_bytes(self) -> int:
        """The most state that may be on its way to peers, and again from them."""
        return min(max(self.host_bytes // 2, limits.LEAST_TRANSIT_BYTES), limits.MAX_PIECE_BYTES)

    def reusable(self, namespace: bytes, key: bytes) -> int:
        """Returns how many of the first tokens of `key` a new sequence would get from the cache."""
        raise NotImplementedError

    def offer(self, wanted: Sequence, usual_bytes: int) -> Offer | None:
        """Finds state that would take a peer's sequence beyond its `computed`.

        Where state can be cut, the piece has about `usual_bytes`.
        """
        raise NotImplementedError

    def take(self, sequence: Sequence, piece: Piece) -> bool:
        """Loads a peer's piece into a running sequence's slot, and moves `computed` to its end.

        Returns False if there is no room, or llama.cpp refuses it. `computed` is right even then.
        """
        raise NotImplementedError

    def keep(self, wanted: Sequence, piece: Piece) -> None:
        """Puts a peer's piece of `wanted` in the store."""
        raise NotImplementedError

    def _offer_stored(self, snapshot: Snapshot, end: int) -> Offer:
        def make() -> Piece | None:
            if (state := self._store.read(snapshot)) is None:
                self._store.drop(snapshot)
                return None
            return Piece(snapshot.label.start, end, snapshot.label.key[end * TOKEN_BYTES :], state)

        return Offer(0, snapshot.disk_bytes, make)

    def _will_offer(self, leader: Sequence, length: int) -> bool:
        """Returns whether `leader` has yet to compute about `length` tokens and will share them."""
        return leader.computed < length


def reusable_key(sequence: Sequence) -> bytes:
    """Returns the packed tokens that a cache may supply: those before the first wanted logits."""
    return sequence.packed[: sequence.first_output * TOKEN_BYTES]
