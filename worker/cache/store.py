"""State that has left the device: in host memory, then on disk. Each tier drops its oldest."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tokenloom.protocol import limits
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, Node, PrefixTree
from tokenloom.worker.backend import State
from tokenloom.worker.cache.disk import Disk, Label
from tokenloom.worker.cache.events import CacheEvents

_SLOWEST_DISK = 5e6  # bytes a second


@dataclass(eq=False, slots=True)
class Snapshot:
    """A piece of saved state, held in host memory (`state`) or in a file (`path`)."""

    label: Label
    size: int
    number: int
    state: State | None = None
    path: Path | None = None
    node: "Node[Snapshot]" = field(init=False)

    @property
    def end(self) -> int:
        """The position after the last token that it covers."""
        return len(self.label.key) // TOKEN_BYTES

    @property
    def cells(self) -> int:
        """How many tokens it covers."""
        return self.end - self.label.start

    @property
    def disk_bytes(self) -> int:
        """How many bytes have to be read from disk to get its state."""
        return self.size if self.state is None else 0

    @property
    def tier(self) -> str:
        """The name of the tier that holds it: host or disk."""
        return "disk" if self.state is None else "host"


class _Tier:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.snapshots = OrderedDict[Snapshot, None]()  # least recently used first
        self._size = 0

    def add(self, snapshot: Snapshot) -> None:
        self.snapshots[snapshot] = None
        self._size += snapshot.size

    def discard(self, snapshot: Snapshot) -> None:
        if snapshot in self.snapshots:
            del self.snapshots[snapshot]
            self._size -= snapshot.size

    def next_to_go(self) -> Snapshot | None:
        if self._size > self.capacity or len(self.snapshots) > limits.MAX_ENTRIES_PER_TIER:
            return next(iter(self.snapshots))
        return None


class Store:
    """The host and disk tiers, with a prefix tree that finds their snapshots by tokens."""

    def __init__(self, events: CacheEvents, host_bytes: int, disk: Disk | None = None) -> None:
        self.tree = PrefixTree[Snapshot]()
        self.disk = disk
        self.before_long_read: Callable[[float], None] | None = None  # told how long it might take
        self._events = events
        self._in_host = _Tier(host_bytes)
        self._on_disk = _Tier(disk.capacity if disk else 0)
        for path, label, size in disk.scan() if disk else ():
            snapshot = self._index(label, size)
            snapshot.path = path
            self._on_disk.add(snapshot)
        self._shrink()

    @property
    def is_enabled(self) -> bool:
        """Whether either tier has any capacity."""
        return bool(self._in_host.capacity or self._on_disk.capacity)

    @property
    def host_bytes(self) -> int:
        """The capacity of the host tier."""
        return self._in_host.capacity

    def put(self, label: Label, state: State | None) -> None:
        """Adds `state`, unless it is None, to the host tier, and evicts what no longer fits."""
        if state is None:
            return
        snapshot = self._index(label, len(state))
        snapshot.state = state
        self._in_host.add(snapshot)
        if snapshot.size > self._in_host.capacity:  # or it would push out all the others first
            self._demote(snapshot)
        self._shrink()

    def read(self, snapshot: Snapshot) -> State | None:
        """Returns a snapshot's state and marks it as used. None means that it has been lost."""
        self.touch(snapshot)
        if snapshot.state is None and snapshot.path and self.disk:
            if self.before_long_read:
                self.before_long_read(snapshot.size / _SLOWEST_DISK)
            return self.disk.read(snapshot.path, snapshot.label)
        return snapshot.state

    def touch(self, snapshot: Snapshot) -> None:
        """Marks a snapshot as the most recently used in its tier."""
        for tier in (self._in_host, self._on_disk):
            if snapshot in tier.snapshots:
                tier.snapshots.move_to_end(snapshot)

    def drop(self, snapshot: Snapshot) -> None:
        """Removes a snapshot from the store and deletes its file, unless it is gone already."""
        if snapshot.state is None and snapshot.path is None:
            return
        self._in_host.discard(snapshot)
        self._on_disk.discard(snapshot)
        if snapshot.path and self.disk:
            self.disk.delete(snapshot.path)
        snapshot.state = snapshot.path = None
        self.tree.remove(snapshot.node, snapshot, snapshot.label.start)
        self._events.remove(snapshot.number)

    def clear(self) -> None:
        """Drops every snapshot in both tiers."""
        for snapshot in [*self._in_host.snapshots, *self._on_disk.snapshots]:
            self.drop(snapshot)

    def close(self, deadline: float) -> None:
        """Moves the host tier to disk, newest first, until `deadline`, and closes the disk tier."""
        if self.disk:
            room = self._on_disk.capacity
            for snapshot in reversed(list(self._in_host.snapshots)):
                room -= snapshot.size
                if room < 0 or time.monotonic() > deadline:
                    break
                self._demote(snapshot, wait=True)
                self._shrink()
            self.disk.close()

    def _index(self, label: Label, size: int) -> Snapshot:
        snapshot = Snapshot(label, size, self._events.add(*label))
        snapshot.node = self.tree.add(label.namespace, label.key, snapshot, label.start)
        return snapshot

    def _shrink(self) -> None:
        while snapshot := self._in_host.next_to_go():
            self._demote(snapshot)
        while snapshot := self._on_disk.next_to_go():
            self.drop(snapshot)

    def _demote(self, snapshot: Snapshot, wait: bool = False) -> None:
        if self.disk and snapshot.state is not None and snapshot.size <= self._on_disk.capacity:
            snapshot.path = self.disk.write(snapshot.label, snapshot.state, wait)
        if snapshot.path is None:
            self.drop(snapshot)
            return
        snapshot.state = None
        self._in_host.discard(snapshot)
        self._on_disk.add(snapshot)
