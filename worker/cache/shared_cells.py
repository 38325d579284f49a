"""The prefix cache for full attention, where any stretch of cells can be shared or cut.

A tree says which sequence ids own which cells, and no token in it has two cells. A running
sequence's latest cells are private until somebody could use them, so a step never touches the
tree. A finished sequence's cells pass to a spare id, and stay until their room is needed.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tokenloom.runtime.prefix_tree import (
    TOKEN_BYTES,
    Node,
    PrefixTree,
    pack,
    whole_chunks,
)
from tokenloom.worker.backend import Memory, State
from tokenloom.worker.cache.disk import Label
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.pieces import Offer, Piece
from tokenloom.worker.cache.reusing import MOST_LOADED_PER_GAINED, ReusingCache, reusable_key
from tokenloom.worker.cache.store import Snapshot, Store
from tokenloom.worker.sequence import Sequence

_PIECE_CELLS = 1024  # that a long entry gives up at a time, since every stream waits for the copy
_LEAST_OFFERED_CELLS = 32
_SIGN_BIT = 0x80  # in a packed token's last byte


class _Published(NamedTuple):
    key: bytes
    node: Node[int]
    claim: Node[int]

    @property
    def length(self) -> int:
        return self.node.end


class _Idle(NamedTuple):
    namespace: bytes
    key: bytes
    node: Node[int]
    number: int


class SharedCells(ReusingCache):
    """A prefix cache in which sequences with a common prefix share its cells on the device."""

    least_gain = 8
    has_stretches = True

    def __init__(
        self,
        memory: Memory,
        store: Store,
        events: CacheEvents,
        cells: int,
        scratch: int,
        spare_ids: Iterable[int],
        least_saved: int = 0,
    ) -> None:
        """Sets up the cache over a pool of `cells` cells.

        State moves through the id `scratch`. Without `spare_ids`, no idle cell stays.

        An entry that leaves for want of an id is saved only if `least_saved` cells are its own.
        """
        super().__init__(memory, store, events)
        self._cells = cells
        self._scratch = scratch
        self._spare_ids = list(spare_ids)
        self._least_saved = least_saved
        self._owned = PrefixTree[int]()
        self._claimed = PrefixTree[int]()  # the part that running sequences own
        self._running: dict[Sequence, _Published] = {}
        self._published_tokens = 0
        self._cell_bytes = 0  # once a piece has shown it
        self._idle = OrderedDict[int, _Idle]()  # by id, least recently used first

    def claimed(self, running: Collection[Sequence]) -> int:
        """Returns how many cells `running` need, counting each shared cell once."""
        return super().claimed(running) - self._published_tokens + self._claimed.held_tokens

    def cells_needed(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's tokens no running sequence can share with it."""
        return len(sequence.tokens) - self._publish_what_helps(sequence, reusable_key(sequence))

    def attach(self, sequence: Sequence, free_slots: list[int]) -> None:
        """Gives `sequence` a slot with its longest prefix, from the device and then the store."""
        super().attach(sequence, free_slots)
        key = reusable_key(sequence)
        self._publish_what_helps(sequence, key)
        sequence.computed, owner = self._longest(sequence.namespace, key)
        if sequence.computed:
            self._memory.copy(owner, sequence.slot, 0, sequence.computed)
            self._events.hits["device"] += sequence.computed
            if owner in self._idle:
                self._idle.move_to_end(owner)
        self._register(sequence, key[: sequence.computed * TOKEN_BYTES])
        for snapshot, end in self._chain(sequence.namespace, key, sequence.computed):
            if not self._restore(sequence, snapshot, end):
                break

    def reserve(self, cells: int) -> None:
        """Evicts idle entries, least recently used first, until `cells` cells are free."""
        while self._idle and (lacking := cells - self._free_cells()) > 0:
            if not self._trim_oldest(max(lacking, _PIECE_CELLS)):
                self._evict_oldest()

    def release(self, sequence: Sequence, intact: bool) -> None:
        """Frees the slot, and keeps its cells under a spare id or else offers them to the store."""
        if not intact:
            self.rewind(sequence)
        self._publish(sequence)
        key = self._running[sequence].key
        if key:
            self._keep(sequence, key)
        self._unregister(sequence)
        self._memory.remove(sequence.slot)

    def evict_idle(self) -> bool:
        """Moves every idle entry off the device, into the store if that is enabled."""
        had_any = bool(self._idle)
        while self._idle:
            self._evict_oldest()
        return had_any

    def clear(self) -> None:
        """Drops the idle entries and empties the store, saving nothing."""
        for owner in list(self._idle):
            self._forget(owner, self._idle.pop(owner))
        super().clear()

    def reusable(self, namespace: bytes, key: bytes) -> int:
        """Returns how much of `key` is on the device, and then in the store."""
        length, _ = self._longest(namespace, key)
        chain = self._chain(namespace, key, length)
        return chain[-1][1] if chain else length

    def offer(self, wanted: Sequence, usual_bytes: int) -> Offer | None:
        """Offers the next stretch of `wanted`, from the device or else from the store."""
        key, start = reusable_key(wanted), wanted.computed
        self._publish_what_helps(wanted, key)
        length, owner = self._longest(wanted.namespace, key)
        if length <= start:
            chain = self._chain(wanted.namespace, key, start)
            return self._offer_stored(*chain[0]) if chain else None
        cells = self._cell_bytes and usual_bytes // self._cell_bytes
        end = _end_near(key, start + max(cells, _LEAST_OFFERED_CELLS), length)

        def make() -> Piece | None:
            if (state := self._save(owner, start, end)) is None:
                return None
            self._cell_bytes = len(state) // (end - start)
            return Piece(start, end, b"", state)

        return Offer((end - start) * self._cell_bytes, 0, make)

    def take(self, sequence: Sequence, piece: Piece) -> bool:
        """Adds a peer's stretch to the sequence's own cells."""
        return self._has_room(piece.length - piece.start) and self._extend(
            sequence, piece.state, piece.length, piece.end, "peer"
        )

    def keep(self, wanted: Sequence, piece: Piece) -> None:
        """Puts a peer's stretch in the store."""
        self._store.put(label := piece.label(wanted), piece.state)
        self._touch_stretches(label.namespace, label.key)

    def _longest(self, namespace: bytes, key: bytes) -> tuple[int, int]:
        """Returns how much of `key` is on the device, and an id that owns all of that."""
        path = self._owned.match(namespace, key)
        return (path[-1][0], next(iter(path[-1][1]))) if path else (0, -1)

    def _free_cells(self) -> int:
        private = sum([each.computed for each in self._running]) - self._published_tokens
        return self._cells - self._owned.held_tokens - private

    def _publish_what_helps(self, sequence: Sequence, key: bytes) -> int:
        """Publishes running sequences' private cells that match `key`, so that they can be shared.

        Returns how much of `key` running sequences then hold.
        """
        # Idle cells do not count here, or a running twin of them would be claimed twice.
        length = self._claimed.match_length(sequence.namespace, key)
        for other, published in list(self._running.items()):
            if (
                published.length <= length < min(other.computed, sequence.first_output)
                and other.namespace == sequence.namespace
                and other.tokens[length] == sequence.tokens[length]
            ):
                self._publish(other)
                length = self._claimed.match_length(sequence.namespace, key)
        return length

    def _publish(self, sequence: Sequence) -> None:
        start, length = self._running[sequence].length, sequence.whole_chunks(sequence.computed)
        if length == start:
            return
        key = pack(sequence.tokens[:length])
        end, owner = self._longest(sequence.namespace, key)
        if end > start:  # computed twice: give up ours, so that the count of cells stays exact
            self._memory.remove(sequence.slot, start, end)
            self._memory.copy(owner, sequence.slot, start, end)
        self._unregister(sequence)
        self._register(sequence, key)

    def _register(self, sequence: Sequence, key: bytes) -> None:
        nodes = (
            tree.add(sequence.namespace, key, sequence.slot)
            for tree in (self._owned, self._claimed)
        )
        published = self._running[sequence] = _Published(key, *nodes)
        self._published_tokens += published.length

    def _unregister(self, sequence: Sequence) -> None:
        published = self._running.pop(sequence)
        self._published_tokens -= published.length
        self._owned.remove(published.node, sequence.slot)
        self._claimed.remove(published.claim, sequence.slot)

    def _keep(self, sequence: Sequence, key: bytes) -> None:
        namespace, path = sequence.namespace, self._owned.match(sequence.namespace, key)
        if longer := [owner for owner in path[-1][1] if owner in self._idle]:
            self._idle.move_to_end(longer[0])
            return
        for owner in [owner for owner in path[0][1] if owner in self._idle]:
            if key.startswith(self._idle[owner].key):  # as the last turn of a chat is
                self._forget(owner, self._idle.pop(owner))
        if self._idle and not self._spare_ids:
            self._evict_oldest(self._least_saved)
        if not self._spare_ids:
            self._spill(sequence.slot, namespace, key, self._least_saved)
            return
        owner = self._spare_ids.pop()
        self._memory.copy(sequence.slot, owner, 0, sequence.computed)
        self._hold(owner, namespace, key)

    def _evict_oldest(self, least_saved: int = 0) -> None:
        owner, idle = self._idle.popitem(last=False)
        self._spill(owner, idle.namespace, idle.key, least_saved)
        self._forget(owner, idle)

    def _trim_oldest(self, cells: int) -> bool:
        """Evicts just the last cells of the oldest entry, if that leaves it a piece of its own."""
        owner, (namespace, key, node, number) = next(iter(self._idle.items()))
        kept = whole_chunks(key, max(len(key) // TOKEN_BYTES - cells, 0))
        if kept < _PIECE_CELLS or kept - self._shared_length(namespace, key) < _PIECE_CELLS:
            return False
        self._spill(owner, namespace, key, first=kept)
        self._memory.remove(owner, kept)
        self._owned.remove(node, owner)
        self._events.remove(number)
        self._hold(owner, namespace, key[: kept * TOKEN_BYTES])
        return True

    def _hold(self, owner: int, namespace: bytes, key: bytes) -> None:
        node = self._owned.add(namespace, key, owner)
        self._idle[owner] = _Idle(namespace, key, node, self._events.add(namespace, key))

    def _shared_length(self, namespace: bytes, key: bytes) -> int:
        shared = [end for end, owners in self._owned.match(namespace, key) if len(owners) > 1]
        return max(shared, default=0)

    def _forget(self, owner: int, idle: _Idle) -> None:
        self._memory.remove(owner)
        self._owned.remove(idle.node, owner)
        self._events.remove(idle.number)
        self._spare_ids.append(owner)

    def _spill(
        self, owner: int, namespace: bytes, key: bytes, least: int = 0, first: int = 0
    ) -> None:
        """Saves `owner`'s own cells from `first` on, if there are `least`, where not stored."""
        if not self._store.is_enabled:
            return
        gaps, start = [], first or self._shared_length(namespace, key)
        if len(key) // TOKEN_BYTES - start < least:
            return
        saved, cursor = self._store.tree.match(namespace, key), 0
        for end, snapshots in saved:
            if snapshots and end > start:
                if cursor > start:
                    gaps.append((start, cursor))
                start = end
            cursor = end
        if start < len(key) // TOKEN_BYTES:
            gaps.append((start, len(key) // TOKEN_BYTES))
        for start, end in reversed([each for gap in gaps for each in _cut(key, *gap)]):
            label = Label(namespace, key[: end * TOKEN_BYTES], start)
            self._store.put(label, self._save(owner, start, end))
        self._touch_stretches(namespace, key)

    def _touch_stretches(self, namespace: bytes, key: bytes) -> None:
        """Has the store drop the later stretches of `key` first, as they need the earlier."""
        for _, snapshots in reversed(self._store.tree.match(namespace, key)):
            if snapshots:
                self._store.touch(next(iter(snapshots)))

    def _save(self, owner: int, start: int, end: int) -> State | None:
        self._memory.remove(self._scratch)
        self._memory.copy(owner, self._scratch, start, end)
        state = self._memory.save(self._scratch)
        self._memory.remove(self._scratch)
        return state

    def _chain(self, namespace: bytes, key: bytes, start: int) -> list[tuple[Snapshot, int]]:
        """Returns the snapshots that continue `key` from `start`, each with how far it reaches."""
        chain: list[tuple[Snapshot, int]] = []
        for end, snapshots in self._store.tree.match(namespace, key):
            if end <= start:
                continue
            if not snapshots:
                break
            if chain and chain[-1][0] in snapshots:
                chain[-1] = chain[-1][0], end
            else:
                chain.append((next(iter(snapshots)), end))
        loaded = sum(snapshot.cells for snapshot, _ in chain)
        return chain if chain and loaded <= (chain[-1][1] - start) * MOST_LOADED_PER_GAINED else []

    def _restore(self, sequence: Sequence, snapshot: Snapshot, end: int) -> bool:
        tier, state = snapshot.tier, self._store.read(snapshot)
        if state is not None and not self._has_room(snapshot.cells):
            return False
        if state is not None and self._extend(sequence, state, snapshot.end, end, tier):
            return True
        self._store.drop(snapshot)
        return False

    def _has_room(self, cells: int) -> bool:
        self.reserve(cells)
        return self._free_cells() >= cells

    def _extend(self, sequence: Sequence, state: State, length: int, end: int, tier: str) -> bool:
        """Takes a sequence to `end`, with saved state that reaches `length`."""
        if not self._memory.load(self._scratch, state, length):
            return False
        self._memory.copy(self._scratch, sequence.slot, sequence.computed, end)
        self._memory.remove(self._scratch)
        self._events.hits[tier] += end - sequence.computed
        sequence.computed = end
        return True


def _cut(key: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Cuts a stretch into those that a peer can load between two steps."""
    while start < end:
        yield start, (start := _end_near(key, start + _PIECE_CELLS, end))


def _end_near(key: bytes, position: int, most: int) -> int:
    """Returns the first place from `position` to `most` that follows text, and no image's cell.

    With M-RoPE, state that ends in a cell cannot be told from state that ends too soon.
    """
    while position < most and key[position * TOKEN_BYTES - 1] & _SIGN_BIT:
        position += 1
    return min(position, most)
