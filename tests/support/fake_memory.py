"""A KV cache as strict as llama.cpp's, in which a cell is a digest of the tokens up to it."""

import zlib
from collections import defaultdict
from dataclasses import dataclass

from msgspec import msgpack


@dataclass(eq=False)
class Cell:
    digest: int
    before: int


class FakeMemory:
    def __init__(self, capacity, can_cut=True):
        self.capacity = capacity
        self.can_cut = can_cut
        self._owned = defaultdict(dict)  # by id, then by position

    @property
    def used(self):
        return len({cell for cells in self._owned.values() for cell in cells.values()})

    def append(self, owner, position, token):
        cells = self._owned[owner]
        assert len(cells) == position and all(n in cells for n in range(position)), "a gap"
        assert all(cells[n].before == cells[n - 1].digest for n in range(1, position)), "a splice"
        before = cells[position - 1].digest if position else 0
        cells[position] = Cell(zlib.crc32(bytes([token]), before), before)
        return cells[position].digest

    def remove(self, owner, start=0, end=-1):
        if start and not self.can_cut:
            return False
        for position in self._positions(owner, start, end):
            del self._owned[owner][position]
        return True

    def copy(self, source, owner, start, end):
        assert self.can_cut and len(self._positions(source, start, end)) == end - start
        for position in range(start, end):
            assert position not in self._owned[owner]
            self._owned[owner][position] = self._owned[source][position]

    def state_size(self, owner):
        return len(self.save(owner))

    def save(self, owner):
        return msgpack.encode([(n, c.digest, c.before) for n, c in self._owned[owner].items()])

    def load(self, owner, state, end):
        self._owned[owner] = {n: Cell(*cell) for n, *cell in msgpack.decode(state)}
        assert self.used <= self.capacity and max(self._owned[owner]) == end - 1
        return True

    def _positions(self, owner, start, end):
        return [n for n in self._owned[owner] if start <= n and (end < 0 or n < end)]
