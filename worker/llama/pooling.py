"""A llama.cpp context that pools each input's hidden states into a vector or a score."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from tokenloom.models.llama.library import take_error
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.backend import Batch, Vectors
from tokenloom.worker.config import Pooling
from tokenloom.worker.errors import Unknown
from tokenloom.worker.llama.batches import NativeBatch
from tokenloom.worker.llama.context import ContextShape, attention_for, context_params, own_cores
from tokenloom.worker.llama.model import Model

POOLING_TYPES: dict[Pooling, int] = {
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
    "rank": llama_cpp.LLAMA_POOLING_TYPE_RANK,
}


class PoolingContext:
    """The `Pooler` over a model. A step's inputs are one micro-batch, which pooling needs."""

    def __init__(self, model: Model, shape: ContextShape, pooling: Pooling) -> None:
        """Allocates room for `shape.batch_tokens` tokens at a time, or raises `StartupError`."""
        self._model, self._shape = model, shape
        params = context_params(shape, model.rope)
        params.embeddings, params.pooling_type = True, POOLING_TYPES[pooling]
        params.n_outputs_max = params.n_batch
        with attention_for(model):
            self.handle: Any = llama_cpp.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise StartupError(
                f"cannot make room for inputs of {shape.batch_tokens} tokens ({take_error()}); "
                "lower --max-model-len or --gpu-layers"
            )
        self._memory: Any = llama_cpp.llama_get_memory(self.handle)  # only a decoder has any
        self._batch = NativeBatch(params.n_batch)
        self.width = 1 if pooling == "rank" else llama_cpp.llama_model_n_embd_out(model.handle)

    def pool(self, tokens: bytes, lengths: list[int]) -> Vectors:
        """Returns a row for each input. A failure raises `DecodeError`."""
        batch = Batch()
        batch.tokens = memoryview(tokens).cast("i").tolist()
        batch.outputs = list(range(len(batch.tokens)))
        for slot, length in enumerate(lengths):
            batch.positions += range(length)
            batch.slots += [slot] * length
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        run = llama_cpp.llama_decode if self._memory else llama_cpp.llama_encode
        with own_cores(self.handle, self._model, self._shape):
            code = run(self.handle, self._batch.fill(batch))
        if code:
            raise Unknown(code, take_error())
        vectors = np.empty((len(lengths), self.width), np.float32)
        address, size = vectors.ctypes.data, vectors.strides[0]
        for slot in range(len(lengths)):
            pooled: Any = llama_cpp.llama_get_embeddings_seq(self.handle, slot)
            ctypes.memmove(address + slot * size, pooled, size)
        return vectors
