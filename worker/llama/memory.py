"""A context's KV cache or recurrent state, by sequence id."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from tokenloom.models.llama.library import take_error
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.backend import State
from tokenloom.worker.llama.model import Model

MAX_SEQUENCE_IDS = 256
STATE_VERSION = llama_cpp.LLAMA_STATE_SEQ_VERSION

_CHUNKED = ("llama4",)  # its windows do not slide, but begin at multiples of their size
_BYTES = ctypes.POINTER(ctypes.c_uint8)


class LlamaMemory:
    """The `Memory` of a llama.cpp context. A sequence id out of range raises `ValueError`."""

    def __init__(self, context: Any, model: Model, batch_ids: int, shares_cells: bool) -> None:
        """Wraps the context's memory, or raises `StartupError` if the model keeps none.

        Where cells are shared, the ids beyond `batch_ids` can own them too, but not save.
        """
        self._context = context
        self._handle: Any = llama_cpp.llama_get_memory(context)
        if not self._handle:
            raise StartupError("the model keeps no state between tokens; use a text generator")
        self._window, self._is_chunked = model.window, model.architecture in _CHUNKED
        self._batch_ids = batch_ids
        self._owner_ids = MAX_SEQUENCE_IDS if shares_cells else batch_ids

    def remove(self, owner: int, start: int = 0, end: int = -1) -> bool:
        """Drops a range. Returns False if llama.cpp refuses, or the window at `start` is gone."""
        checked = _id(owner, self._owner_ids)
        has_window = not start or self.has_window_at(owner, start)
        return bool(llama_cpp.llama_memory_seq_rm(self._handle, checked, start, end)) and has_window

    def has_window_at(self, owner: int, position: int) -> bool:
        """Returns whether `owner` has the cells of the window at `position`, or needs none."""
        if not self._window:
            return True
        first = position - (position % self._window if self._is_chunked else self._window - 1)
        oldest = llama_cpp.llama_memory_seq_pos_min(self._handle, _id(owner, self._owner_ids))
        return bool(oldest <= max(first, 0))

    def copy(self, source: int, owner: int, start: int, end: int) -> None:
        """Makes `owner` another owner of `source`'s cells from `start` to `end`."""
        ids = _id(source, self._owner_ids), _id(owner, self._owner_ids)
        llama_cpp.llama_memory_seq_cp(self._handle, *ids, start, end)

    def length(self, owner: int) -> int:
        """Returns the position after `owner`'s last token, or 0 if it has none."""
        return (
            int(llama_cpp.llama_memory_seq_pos_max(self._handle, _id(owner, self._owner_ids))) + 1
        )

    def state_size(self, owner: int, partial: bool = False) -> int:
        """Returns how many bytes `save` needs for `owner`'s state."""
        checked = _id(owner, self._batch_ids)
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, checked, _flags(partial)))

    def save(self, owner: int, partial: bool = False) -> State | None:
        """Returns `owner`'s state in llama.cpp's format, or None if llama.cpp writes nothing."""
        state = np.empty(self.state_size(owner, partial), np.uint8)
        pointer: Any = state.ctypes.data_as(_BYTES)
        which = _id(owner, self._batch_ids), _flags(partial)
        written = llama_cpp.llama_state_seq_get_data_ext(self._context, pointer, len(state), *which)
        return state.data[:written] if written else None

    def load(self, owner: int, state: State, end: int, partial: bool = False) -> bool:
        """Loads state from `save`. Unless it reaches `end`, empties `owner` and returns False."""
        if not partial:
            self.remove(owner)
        pointer: Any = np.frombuffer(state, np.uint8).ctypes.data_as(_BYTES)
        which = _id(owner, self._batch_ids), _flags(partial)
        read = llama_cpp.llama_state_seq_set_data_ext(self._context, pointer, len(state), *which)
        if read and (not partial or self.remove(owner, end)) and self.length(owner) == end:
            return True
        take_error()
        self.remove(owner)
        return False


def _flags(partial: bool) -> Any:
    return llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0


def _id(owner: int, limit: int) -> Any:
    if not 0 <= owner < limit:  # llama.cpp would abort
        raise ValueError(f"sequence id {owner} is not one of the context's {limit}")
    return owner
