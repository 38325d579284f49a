"""The prefix cache for sliding-window and hybrid models, which leaves long state where it is.

Their state has two parts. The cells of full attention grow with the text, and can be shared and
cut. The partial state, a window or a recurrent state, has a fixed size and cannot go back.

A finished sequence stays in its slot, so a chat's next turn carries on with nothing copied. To go
back, a checkpoint of the partial state alone is loaded beside the cells. Whole state goes to the
host only when a slot or its cells are needed.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from tokenloom.runtime.prefix_tree import TOKEN_BYTES, Node, PrefixTree, pack, whole_chunks
from tokenloom.worker.backend import Memory, State
from tokenloom.worker.cache.checkpoints import LEAST_GAIN, PROMPT_TAIL, Checkpoints
from tokenloom.worker.cache.disk import Label
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.pieces import Offer, Piece
from tokenloom.worker.cache.reusing import MOST_LOADED_PER_GAINED, reusable_key
from tokenloom.worker.cache.store import Snapshot, Store
from tokenloom.worker.sequence import Sequence


class _Running(NamedTuple):
    sequence: Sequence
    node: Node[int]  # of its prompt


class _Idle(NamedTuple):
    label: Label
    node: Node[int]
    number: int
    given_up_from: int  # a request that reuses this much of it takes its slot over


class _Start(NamedTuple):
    """A way to give a request its first `position` tokens."""

    position: int
    cells: int | Snapshot  # the slot that has them, or whole state in the store
    checkpoint: Snapshot | None = None  # unless the partial state beside those cells will do


class IdleSlots(Checkpoints):
    """A prefix cache that leaves finished sequences in their slots until the room is needed."""

    def __init__(
        self,
        memory: Memory,
        store: Store,
        events: CacheEvents,
        cells: int,
        window: int = 0,
        least_saved: int = 0,
        cells_stay: bool = False,
    ) -> None:
        """Sets up the cache over a pool of `cells` cells.

        With a `window`, the partial state is only that, and can be cut while it is all there.

        If `cells_stay`, none is copied to the host, and so a window cannot be lent.
        """
        super().__init__(memory, store, events, least_saved)
        self._cells = cells
        self._window = window
        self._cells_stay = cells_stay
        self._slots = PrefixTree[int]()
        self._running: dict[int, _Running] = {}
        self._idle = OrderedDict[int, _Idle]()  # least recently used first

    def attach(self, sequence: Sequence, free_slots: list[int]) -> None:
        """Gives `sequence` a slot with the best prefix that a slot or the store can supply."""
        namespace, key = sequence.namespace, reusable_key(sequence)
        parting = max(tree.match_length(namespace, key) for tree in (self._slots, self._store.tree))
        start = self._best_start(namespace, key)
        slot = sequence.slot = self._vacate(start, free_slots)
        if start and self._resume(slot, start):
            sequence.computed = start.position
        else:
            self._memory.remove(slot)
        self._running[slot] = _Running(
            sequence, self._slots.add(namespace, pack(sequence.tokens), slot)
        )
        # So short a text is likely to be still inside its window when it is wanted again.
        if self._store.is_enabled and len(sequence.tokens) > self._window // 2:
            self._plan_checkpoints(sequence, parting)

    def reserve(self, cells: int) -> None:
        """Evicts idle slots, least recently used first, until `cells` cells are free."""
        while self._idle and self._free_cells() < cells:
            self._evict(next(iter(self._idle)))

    def checkpoint(self, sequence: Sequence) -> None:
        """Saves only the sequence's partial state, unless the store has it for that position."""
        key, end = pack(sequence.tokens[: sequence.computed]), sequence.computed
        if self._store.is_enabled and end not in self._checkpoints(sequence.namespace, key):
            state = self._memory.save(sequence.slot, partial=True)
            self._store.put(Label(sequence.namespace, key, end - 1), state)

    def release(self, sequence: Sequence, intact: bool) -> None:
        """Leaves the sequence's state idle in its slot, or drops it if short or not `intact`."""
        slot, length = sequence.slot, sequence.computed
        prompt = self._running.pop(slot).node
        given_up_from = max(min(prompt.end, length) - PROMPT_TAIL, length // 2)
        self._slots.remove(prompt, slot)
        if not intact or length < LEAST_GAIN:
            self._memory.remove(slot)
            return
        label = Label(sequence.namespace, pack(sequence.tokens[:length]), 0)
        node = self._slots.add(label.namespace, label.key, slot)
        self._idle[slot] = _Idle(label, node, self._events.add(*label), given_up_from)

    def evict_idle(self) -> bool:
        """Empties every idle slot, saving its state to the store unless `cells_stay`."""
        had_any = bool(self._idle)
        for slot in list(self._idle):
            self._evict(slot)
        return had_any

    def clear(self) -> None:
        """Empties the idle slots and the store, saving nothing."""
        for slot in list(self._idle):
            self._forget(slot)
            self._memory.remove(slot)
        super().clear()

    def reusable(self, namespace: bytes, key: bytes) -> int:
        """Returns the position from which a slot or the store could carry `key` on."""
        start = self._best_start(namespace, key)
        return start.position if start else 0

    def offer(self, wanted: Sequence, usual_bytes: int) -> Offer | None:
        """Offers the whole state that has the best start, with the checkpoint that it needs."""
        start = self._best_start(wanted.namespace, reusable_key(wanted), is_for_peer=True)
        if start is None or start.position < wanted.computed + LEAST_GAIN:
            return None
        position, cells, checkpoint = start
        if isinstance(cells, Snapshot):
            whole = self._offer_stored(cells, position)
        else:
            whole = Offer(self._memory.state_size(cells), 0, lambda: self._copy(cells, position))
        if checkpoint is None:
            return whole
        beside = self._offer_stored(checkpoint, position)

        def make() -> Piece | None:
            partial = beside.make()
            piece = partial and whole.make()
            return piece._replace(checkpoint=partial.state) if partial and piece else None

        return Offer(whole.device_bytes, whole.disk_bytes + beside.disk_bytes, make)

    def take(self, sequence: Sequence, piece: Piece) -> bool:
        """Replaces the sequence's state with a peer's, and takes that back to the piece's end."""
        slot, more = sequence.slot, piece.length - sequence.computed
        self.reserve(piece.length)
        if self._free_cells() < more:
            return False
        is_there = self._memory.load(slot, piece.state, piece.length) and (
            self._memory.remove(slot, piece.end)
            if piece.checkpoint is None
            else self._memory.load(slot, piece.checkpoint, piece.end, partial=True)
        )
        if is_there:
            self._keep_checkpoint(sequence, piece)
        else:
            self._memory.remove(slot)
        return self._move_to(sequence, piece.end * is_there)

    def keep(self, wanted: Sequence, piece: Piece) -> None:
        """Puts a peer's whole state and its checkpoint in the store, unless they are there."""
        super().keep(wanted, piece)
        self._keep_checkpoint(wanted, piece)

    def _keep_checkpoint(self, wanted: Sequence, piece: Piece) -> None:
        key = wanted.packed[: piece.end * TOKEN_BYTES]
        if piece.checkpoint and piece.end not in self._checkpoints(wanted.namespace, key):
            self._store.put(Label(wanted.namespace, key, piece.end - 1), piece.checkpoint)

    def _copy(self, slot: int, position: int) -> Piece | None:
        idle = self._idle.get(slot)
        key = idle.label.key if idle else self._running[slot].sequence.packed
        rest = key[position * TOKEN_BYTES : self._length(slot) * TOKEN_BYTES]
        state = self._memory.save(slot)
        return None if state is None else Piece(0, position, rest, state)

    def _best_start(self, namespace: bytes, key: bytes, is_for_peer: bool = False) -> _Start | None:
        checkpoints = self._checkpoints(namespace, key)
        starts = []
        for cells, shared, is_ready in self._holders(namespace, key, is_for_peer):
            position = shared if is_ready else max([0, *(n for n in checkpoints if n <= shared)])
            if position < LEAST_GAIN:
                continue
            if isinstance(cells, int) or cells.end <= position * MOST_LOADED_PER_GAINED:
                starts.append(_Start(position, cells, None if is_ready else checkpoints[position]))
        if self._cells_stay and self._window:
            starts = list(filter(self._takes_over, starts))
        return max(starts, key=self._merit, default=None)

    def _holders(
        self, namespace: bytes, key: bytes, is_for_peer: bool
    ) -> Iterator[tuple[int | Snapshot, int, bool]]:
        """Yields each slot or snapshot that has cells of `key`.

        With each comes how many it has, and whether its partial state suits that many.
        """
        in_slots = {slot: end for end, slots in self._slots.match(namespace, key) for slot in slots}
        for slot, end in in_slots.items():
            shared = whole_chunks(key, min(end, length := self._length(slot)))
            if is_for_peer:
                yield slot, shared, self._copy_suits(shared, length)
            else:
                can_cut = bool(self._window) and self._memory.has_window_at(slot, shared)
                yield slot, shared, shared == length or can_cut
        stored = {
            each: end for end, found in self._store.tree.match(namespace, key) for each in found
        }
        for snapshot, shared in stored.items():
            if not snapshot.label.start:
                yield snapshot, shared, self._copy_suits(shared, snapshot.end)

    def _copy_suits(self, position: int, length: int) -> bool:
        """Says whether saved state, which has only its last window, can resume at `position`."""
        return position == length or length <= self._window

    def _merit(self, start: _Start) -> tuple[int, bool, bool]:
        gain = start.position - (self.least_gain if isinstance(start.cells, Snapshot) else 0)
        return gain, self._takes_over(start), start.checkpoint is None

    def _takes_over(self, start: _Start) -> bool:
        idle = self._idle.get(start.cells) if isinstance(start.cells, int) else None
        return idle is not None and start.position >= idle.given_up_from

    def _checkpoints(self, namespace: bytes, key: bytes) -> dict[int, Snapshot]:
        """Returns the checkpoints along `key`, by position.

        In the store, each stands for its last token alone.
        """
        path = self._store.tree.match(namespace, key)
        return {end: each for end, found in path for each in found if each.label.start}

    def _vacate(self, start: _Start | None, free_slots: list[int]) -> int:
        """Chooses a slot. It is empty, unless it has the cells of `start`."""
        for snapshot in (start.cells, start.checkpoint) if start else ():
            if isinstance(snapshot, Snapshot):
                self._store.touch(snapshot)  # or saving a slot might push it out
        donor = start.cells if start and isinstance(start.cells, int) else -1
        if start and self._takes_over(start):
            self._forget(donor)
            return donor
        if donor in self._idle:
            self._idle.move_to_end(donor)
        if empty := [slot for slot in free_slots if slot not in self._idle]:
            return min(empty)
        slot = next(iter(self._idle))
        if self._length(slot) >= self.least_gain:
            self._spill(slot)
        self._forget(slot)
        if slot != donor:
            self._memory.remove(slot)
        return slot

    def _resume(self, slot: int, start: _Start) -> bool:
        """Brings `slot` to `start`. If that fails, it may be left with anything."""
        position, cells, checkpoint = start
        partial: State | None = None
        if checkpoint and (partial := self._store.read(checkpoint)) is None:
            self._store.drop(checkpoint)
            return False
        tier = "device" if isinstance(cells, int) else cells.tier
        if isinstance(cells, Snapshot):
            if not self._load_whole(slot, cells):
                return False
        elif cells != slot:
            partial = self._borrow(cells, slot, position, partial)
        if partial is None:
            is_there = self._memory.remove(slot, position)
        elif (
            not (is_there := self._memory.load(slot, partial, position, partial=True))
            and checkpoint
        ):
            self._store.drop(checkpoint)
        self._events.hits[tier] += position * is_there
        return is_there

    def _borrow(self, donor: int, slot: int, position: int, partial: State | None) -> State | None:
        """Shares a slot's cells, and gives the partial state that must then be loaded.

        That cannot stay shared: llama.cpp never reuses a cell of a window that has two owners.
        """
        if partial is None and position == self._length(donor):
            partial = self._memory.save(donor, partial=True)
        self._memory.copy(donor, slot, 0, position)
        if partial is None:
            partial = self._memory.save(slot, partial=True)
        self.reserve(position)
        return partial

    def _load_whole(self, slot: int, snapshot: Snapshot) -> bool:
        state = self._store.read(snapshot)
        if state is not None:
            self.reserve(snapshot.end)
            if self._free_cells() < snapshot.end:
                return False
            if self._memory.load(slot, state, snapshot.end):
                return True
        self._store.drop(snapshot)
        return False

    def _length(self, slot: int) -> int:
        idle = self._idle.get(slot)
        return idle.node.end if idle else self._running[slot].sequence.computed

    def _free_cells(self) -> int:
        """Returns a lower bound on the free cells: one that two slots share is counted twice."""
        running = sum([each.sequence.computed for each in self._running.values()])
        return self._cells - running - sum([each.node.end for each in self._idle.values()])

    def _evict(self, slot: int) -> None:
        self._spill(slot)
        self._forget(slot)
        self._memory.remove(slot)

    def _spill(self, slot: int) -> None:
        if not self._cells_stay:
            self._save_whole(self._idle[slot].label, slot)

    def _forget(self, slot: int) -> None:
        idle = self._idle.pop(slot)
        self._slots.remove(idle.node, slot)
        self._events.remove(idle.number)
