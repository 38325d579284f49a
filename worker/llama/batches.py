"""A step's rows in the arrays of a `llama_batch`."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from tokenloom.worker.backend import Batch, ImageRows


class NativeBatch:
    """A `llama_batch` over arrays that are allocated once. Each row has one sequence id."""

    def __init__(self, capacity: int) -> None:
        column: Any = ctypes.c_int32 * capacity
        self._tokens, self._positions, self._slots = column(), column(), column()
        self._wants_logits = (ctypes.c_int8 * capacity)()
        self._last_outputs: list[int] = []
        first_slot = ctypes.addressof(self._slots)
        slot_pointers = (ctypes.c_void_p * capacity)(
            *range(first_slot, first_slot + 4 * capacity, 4)
        )
        self._struct: Any = llama_cpp.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=column(*[1] * capacity),
            seq_id=ctypes.cast(slot_pointers, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))),
            logits=self._wants_logits,
        )

    def fill(self, batch: Batch) -> Any:
        """Returns the struct for a batch, which is valid until the next call."""
        rows = self._struct.n_tokens = len(batch.tokens)
        self._tokens[:rows] = batch.tokens
        self._positions[:rows] = batch.positions
        self._slots[:rows] = batch.slots
        if batch.hidden is not None:
            self._hidden = np.ascontiguousarray(batch.hidden)  # alive until the next batch
            self._struct.embd = self._hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        if batch.outputs != self._last_outputs:
            ctypes.memset(self._wants_logits, 0, len(self._wants_logits))
            for row in batch.outputs:
                self._wants_logits[row] = 1
            self._last_outputs = list(batch.outputs)
        return self._with_cells(batch.image, batch.positions[0]) if batch.image else self._struct

    def _with_cells(self, image: ImageRows, position: int) -> Any:
        """Returns a struct that has an image's embeddings in place of tokens."""
        struct: Any = llama_cpp.llama_batch.from_buffer_copy(self._struct)
        chunk, rows = image.chunk, slice(image.first, image.first + struct.n_tokens)
        struct.token = None
        struct.embd = chunk.embeddings[rows].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        if chunk.grid:
            start = position - image.first
            self._grid = np.ascontiguousarray(chunk.grid.at(start)[:, rows], np.int32)
            struct.pos = self._grid.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        return struct
