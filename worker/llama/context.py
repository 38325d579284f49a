"""A llama.cpp context: its KV cache, and the one call that decodes a batch."""

import ctypes
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np

from tokenloom.models.llama.library import take_error
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.backend import Batch
from tokenloom.worker.cores import shared_cores
from tokenloom.worker.errors import NoKvCacheSlot, NTokensZero, Unknown
from tokenloom.worker.kernels.lora import RowAdapters
from tokenloom.worker.llama.adapters import Adapters
from tokenloom.worker.llama.batches import NativeBatch
from tokenloom.worker.llama.graph import Observer, evaluation_callback
from tokenloom.worker.llama.memory import LlamaMemory
from tokenloom.worker.llama.model import Model
from tokenloom.worker.sampling.sampler import Logits

_INVALID_BATCH = -1
_NO_LISTS = "LLAMA_KV_ROWS_DISABLE"
_KV_TYPES = {
    "f32": llama_cpp.GGML_TYPE_F32,
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}
_FLASH_ATTENTION = {
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    "on": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_ROPE_SCALING = {
    "none": llama_cpp.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": llama_cpp.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN,
}


@dataclass(frozen=True, kw_only=True)
class ContextShape:
    """The sizes and options with which a context is made."""

    kv_tokens: int
    slots: int
    batch_tokens: int
    scored_rows: int  # of logits in a step, beyond one for each slot
    threads: int
    kv_type: str
    flash_attention: str
    unified: bool  # one pool of cells, so that any request can use all of it
    shares_cells: bool  # then one id beyond the slots is the prefix cache's scratch
    rewind_tokens: int = 0  # by which recurrent state must be able to go back
    is_mtp_head: bool = False
    keeps_old_windows: bool = False  # of sliding-window layers, so that any tokens can be cut

    @property
    def batch_ids(self) -> int:
        """How many sequence ids a batch may use: the slots, and any scratch id."""
        return self.slots + self.shares_cells


class Context:
    """A llama.cpp context over a model: the `Backend` that decodes, and its `memory`."""

    def __init__(
        self,
        model: Model,
        shape: ContextShape,
        observer: Observer | None = None,
        target: "Context | None" = None,
    ) -> None:
        """Allocates the context, or raises `StartupError`.

        A head may borrow tensors from its `target`.
        """
        self.model = model
        self.shape = shape
        self._params = context_params(shape, model.rope)  # kept, to keep the callback alive
        if observer:
            self._params.cb_eval = evaluation_callback(observer)
        if target:
            self._params.ctx_other = target.handle
        # Our kernels know weights that have no memory only by their names.
        names = model.in_our_layout if model.is_outline else set()
        with model.kernels.loading(names), attention_for(model):
            self.handle: Any = llama_cpp.llama_init_from_model(model.handle, self._params)
        if not self.handle:
            raise StartupError(
                f"cannot make a {shape.kv_type} KV cache of {shape.kv_tokens} tokens "
                f"for {shape.slots} slots ({take_error()}); lower --kv-tokens, --max-seqs, "
                "--batch-tokens or --gpu-layers, or change --kv-type"
            )
        self.memory = LlamaMemory(self.handle, model, shape.batch_ids, shape.shares_cells)
        self.vocabulary_size = model.vocabulary_size
        self.max_outputs = int(self._params.n_outputs_max)
        self._max_rows = llama_cpp.llama_n_batch(self.handle)
        self._batch = NativeBatch(self._max_rows)
        self._logits: Logits = np.empty((0, self.vocabulary_size), np.float32)
        self._logits_address = 0
        self.adapters: Adapters | RowAdapters | None = None  # of which each batch has its own

    @property
    def rewind_tokens(self) -> float:
        """How many of a step's tokens can be taken back."""
        return math.inf if self.model.rewinds_freely else int(llama_cpp.llama_n_rs_seq(self.handle))

    def decode(self, batch: Batch, meanwhile: Callable[[], object] | None = None) -> Logits:
        """Runs `llama_decode`, and returns a view of llama.cpp's logits for `batch.outputs`."""
        rows, outputs = len(batch.tokens), len(batch.outputs)
        if not rows:
            raise NTokensZero
        # llama.cpp reports bad tokens, slots and positions, but aborts on these.
        if rows > self._max_rows or outputs > self.max_outputs or min(batch.positions) < 0:
            raise Unknown(_INVALID_BATCH, "too many rows or outputs, or a negative position")
        if sees_ahead := bool(batch.image and not batch.image.chunk.is_causal):
            llama_cpp.llama_set_causal_attn(self.handle, False)
        adapted = self.adapters.applied(self.handle, batch) if self.adapters else nullcontext()
        with adapted, own_cores(self.handle, self.model, self.shape):
            code = llama_cpp.llama_decode(self.handle, self._batch.fill(batch))
        if sees_ahead:
            llama_cpp.llama_set_causal_attn(self.handle, True)
        if code == NoKvCacheSlot.code:
            raise NoKvCacheSlot
        if code:
            raise Unknown(code, take_error())
        if meanwhile:
            meanwhile()
        return self._view_logits(outputs)

    def close(self) -> None:
        """Frees the context and its KV cache, but not the model."""
        llama_cpp.llama_free(self.handle)

    def _view_logits(self, rows: int) -> Logits:
        if rows:
            pointer: Any = llama_cpp.llama_get_logits(self.handle)
            address = ctypes.addressof(pointer.contents)
            if address != self._logits_address or rows > len(self._logits):
                self._logits = np.ctypeslib.as_array(pointer, (rows, self.vocabulary_size))
                self._logits_address = address
        else:
            llama_cpp.llama_synchronize(self.handle)  # or the step would seem to take no time
        return self._logits[:rows]


@contextmanager
def own_cores(handle: Any, model: Model, shape: ContextShape) -> Iterator[None]:
    """Keeps a context to this worker's part of the cores for one step, if it shares them."""
    if model.uses_cpu and (cores := shared_cores()):
        with cores.take(shape.threads) as threads:
            llama_cpp.llama_set_n_threads(handle, threads, threads)
            yield
    else:
        yield


@contextmanager
def attention_for(model: Model) -> Iterator[None]:
    """Turns off attention over lists of cells while a context is made, if any device is remote.

    An RPC device claims to have every operation, though Vulkan and ROCm lack that one.
    """
    is_needed = any(gpu.is_remote for gpu in model.placement.gpus) and _NO_LISTS not in os.environ
    if is_needed:
        os.environ[_NO_LISTS] = "1"
    try:
        yield
    finally:
        if is_needed:
            del os.environ[_NO_LISTS]


def context_params(shape: ContextShape, rope: dict[str, str | float]) -> Any:
    """Returns llama.cpp's parameters for a context of this shape."""
    params: Any = llama_cpp.llama_context_default_params()
    params.n_batch = params.n_ubatch = rows = max(shape.batch_tokens, shape.batch_ids)
    params.n_ctx = max(shape.kv_tokens, rows)
    params.n_seq_max = shape.batch_ids
    params.n_rs_seq = shape.rewind_tokens
    params.n_outputs_max = min(shape.slots + shape.scored_rows, rows)
    params.n_threads = params.n_threads_batch = shape.threads
    params.kv_unified, params.swa_full = shape.unified, shape.keeps_old_windows
    params.type_k = params.type_v = _KV_TYPES[shape.kv_type]
    params.flash_attn_type = _FLASH_ATTENTION[shape.flash_attention]
    if shape.is_mtp_head:
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    for name, value in rope.items():
        if name == "rope_scaling":
            params.rope_scaling_type = _ROPE_SCALING[str(value)]
        else:
            setattr(params, name, value)
    return params
