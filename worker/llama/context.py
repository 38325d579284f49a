"""A llama.cpp context: its KV cache, and the one call that decodes a batch."""

import ctypes
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np

from tokenloom.models.llama.library import take_error
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.backend import Batch
from tokenloom.worker.errors import NoKvCacheSlot, NTokensZero, Unknown
from tokenloom.worker.llama.graph import Observer, evaluation_callback
from tokenloom.worker.llama.model import Model
from tokenloom.worker.sampling.sampler import Logits

_INVALID_BATCH = -1
_KV_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "f32": llama_cpp.GGML_TYPE_F32}


@dataclass(frozen=True, kw_only=True)
class ContextShape:
    kv_tokens: int
    slots: int
    batch_tokens: int
    scored_rows: int  # of logits in a step, beyond one for each slot
    threads: int
    kv_type: str


class Context:
    def __init__(self, model: Model, shape: ContextShape, observer: Observer | None = None) -> None:
        self.shape = shape
        self._params = _params(shape)  # kept, because it keeps the callback alive
        if observer:
            self._params.cb_eval = evaluation_callback(observer)
        self._handle: Any = llama_cpp.llama_init_from_model(model.handle, self._params)
        if not self._handle:
            raise StartupError(
                f"cannot make a KV cache of {shape.kv_tokens} tokens ({take_error()}); "
                "lower --kv-tokens, --batch-tokens or --gpu-layers"
            )
        self._memory: Any = llama_cpp.llama_get_memory(self._handle)
        if not self._memory:
            raise StartupError("the model keeps no state between tokens; use a text generator")
        self._vocabulary_size = len(model.tokenizer.pieces)
        self._max_rows = llama_cpp.llama_n_batch(self._handle)
        self._batch = _NativeBatch(self._max_rows)
        self._logits: Logits = np.empty((0, self._vocabulary_size), np.float32)
        self._logits_address = 0

    def decode(self, batch: Batch) -> Logits:
        rows, outputs = len(batch.tokens), len(batch.outputs)
        if not rows:
            raise NTokensZero
        # llama.cpp reports bad tokens, slots and positions, but aborts on these.
        if (
            rows > self._max_rows
            or outputs > self._params.n_outputs_max
            or min(batch.positions) < 0
        ):
            raise Unknown(_INVALID_BATCH, "too many rows or outputs, or a negative position")
        code = llama_cpp.llama_decode(self._handle, self._batch.fill(batch))
        if code == NoKvCacheSlot.code:
            raise NoKvCacheSlot
        if code:
            raise Unknown(code, take_error())
        return self._view_logits(outputs)

    def wipe(self, slot: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, self._checked(slot), -1, -1)

    def state_size(self, slot: int) -> int:
        """The bytes that a slot's cells, or its recurrent state, take."""
        return int(llama_cpp.llama_state_seq_get_size(self._handle, self._checked(slot)))

    def close(self) -> None:
        llama_cpp.llama_free(self._handle)

    def _checked(self, slot: int) -> Any:
        if not 0 <= slot < self.shape.slots:  # llama.cpp would abort
            raise ValueError(f"slot {slot} is not one of the context's {self.shape.slots}")
        return slot

    def _view_logits(self, rows: int) -> Logits:
        if rows:
            pointer: Any = llama_cpp.llama_get_logits(self._handle)
            address = ctypes.addressof(pointer.contents)
            if address != self._logits_address or rows > len(self._logits):
                self._logits = np.ctypeslib.as_array(pointer, (rows, self._vocabulary_size))
                self._logits_address = address
        return self._logits[:rows]


def _params(shape: ContextShape) -> Any:
    params: Any = llama_cpp.llama_context_default_params()
    params.n_ctx = max(shape.kv_tokens, shape.batch_tokens)
    params.n_batch = params.n_ubatch = shape.batch_tokens
    params.n_seq_max = shape.slots
    params.n_outputs_max = min(shape.slots + shape.scored_rows, shape.batch_tokens)
    params.n_threads = params.n_threads_batch = shape.threads
    params.kv_unified = True  # one pool, so any request can use all of it
    params.type_k = params.type_v = _KV_TYPES[shape.kv_type]
    if shape.kv_type == "f32":  # flash attention would round K and V to f16
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return params


class _NativeBatch:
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
        rows = self._struct.n_tokens = len(batch.tokens)
        self._tokens[:rows] = batch.tokens
        self._positions[:rows] = batch.positions
        self._slots[:rows] = batch.slots
        if batch.outputs != self._last_outputs:
            ctypes.memset(self._wants_logits, 0, len(self._wants_logits))
            for row in batch.outputs:
                self._wants_logits[row] = 1
            self._last_outputs = list(batch.outputs)
        return self._struct
