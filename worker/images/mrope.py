"""M-RoPE, where a chunk of an image takes fewer positions than it has cells.

The scheduler and the caches count in tokens. This turns their counts into llama.cpp's positions,
from the chunks that each sequence id has.
"""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import msgspec

from tokenloom.worker.backend import Backend, Batch, Memory, State
from tokenloom.worker.sampling.sampler import Logits

_LENGTH_BYTES = 8


class _Chunk(NamedTuple):
    start: int  # in tokens
    end: int
    extent: int  # in positions


class MropePositions:
    """A `Backend` and its `Memory`, in tokens. No range may end inside a chunk."""

    def __init__(self, backend: Backend, memory: Memory) -> None:
        self._backend = backend
        self._memory = memory
        # By id: all the chunks before its last cell, even those whose cells it does not own.
        self._chunks: dict[int, set[_Chunk]] = {}

    def decode(self, batch: Batch, meanwhile: Callable[[], object] | None = None) -> Logits:
        """Decodes a batch whose positions are indexes among its sequences' tokens."""
        if batch.image and (grid := batch.image.chunk.grid):
            start = batch.positions[0] - batch.image.first
            chunk = _Chunk(start, start + len(batch.image.chunk.embeddings), grid.extent)
            self._chunks.setdefault(batch.slots[0], set()).add(chunk)
        # A sequence's rows are all on one side of every chunk's end.
        lasts = dict(zip(batch.slots, batch.positions, strict=True))
        shifts = {slot: index - self._position(slot, index) for slot, index in lasts.items()}
        if any(shifts.values()):
            rows, batch = zip(batch.slots, batch.positions, strict=True), copy(batch)
            batch.positions = [index - shifts[slot] for slot, index in rows]
        return self._backend.decode(batch, meanwhile)

    def remove(self, owner: int, start: int = 0, end: int = -1) -> bool:
        """Drops a range of `owner`'s state. Returns False if the state cannot be cut there."""
        if any(chunk.start < start < chunk.end for chunk in self._chunks.get(owner, ())):
            return False
        positions = self._position(owner, start), self._position(owner, end)
        if end < 0:
            self._keep(owner, start)
        return self._memory.remove(owner, *positions)

    def copy(self, source: int, owner: int, start: int, end: int) -> None:
        """Shares a range of `source`'s cells with `owner`."""
        if shared := {c for c in self._chunks.get(source, ()) if end < 0 or c.start < end}:
            self._chunks.setdefault(owner, set()).update(shared)
        self._memory.copy(source, owner, self._position(source, start), self._position(source, end))

    def has_window_at(self, owner: int, position: int) -> bool:
        """Returns whether sliding-window layers still have the cells that a token attends to."""
        return self._memory.has_window_at(owner, self._position(owner, position))

    def state_size(self, owner: int) -> int:
        """Returns the size of `owner`'s state, without the short list of its chunks."""
        return self._memory.state_size(owner)

    def save(self, owner: int, partial: bool = False) -> State | None:
        """Returns `owner`'s state, after the length of a list of its chunks and that list."""
        if (state := self._memory.save(owner, partial)) is None:
            return None
        chunks = msgspec.msgpack.encode(sorted(self._chunks.get(owner, ())))
        return b"".join([len(chunks).to_bytes(_LENGTH_BYTES, "little"), chunks, state])

    def load(self, owner: int, state: State, end: int, partial: bool = False) -> bool:
        """Replaces `owner`'s state with saved state, and returns whether it then reaches `end`."""
        view = memoryview(state)
        split = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
        self._chunks[owner] = msgspec.msgpack.decode(view[_LENGTH_BYTES:split], type=set[_Chunk])
        is_loaded = self._memory.load(owner, view[split:], self._position(owner, end), partial)
        self._keep(owner, end if is_loaded else 0)
        return is_loaded

    def _position(self, owner: int, index: int) -> int:
        before = (chunk for chunk in self._chunks.get(owner, ()) if chunk.end <= index)
        return index - sum([end - start - extent for start, end, extent in before])

    def _keep(self, owner: int, length: int) -> None:
        if kept := {chunk for chunk in self._chunks.pop(owner, ()) if chunk.start < length}:
            self._chunks[owner] = kept
