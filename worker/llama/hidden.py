"""A context's hidden states. Each view lasts until its next decode."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from tokenloom.models.llama.library import take_error
from tokenloom.worker.backend import Hidden
from tokenloom.worker.errors import Unknown
from tokenloom.worker.llama.context import Context

_NO_RESULT = -3


class HiddenStates:
    """Has a context keep chosen hidden states from each decode, and reads them as arrays."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._handle = context.handle
        self._model = context.model.handle
        self._layers = llama_cpp.llama_model_n_layer(self._model)

    def keep_final(self, outputs_only: bool) -> None:
        """Makes later decodes keep the final hidden state, of every row or of the outputs only."""
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, outputs_only)

    def final(self, rows: int) -> Hidden:
        """Returns a view of the first `rows` final states that the last decode kept."""
        width = llama_cpp.llama_model_n_embd_out(self._model)
        return _view(llama_cpp.llama_get_embeddings_nextn(self._handle), rows, width)

    def keep_input_of(self, layer: int) -> None:
        """Makes later decodes keep the input of `layer` for every row.

        The input of the layer after the last is the final state.
        """
        if layer == self._layers:
            self.keep_final(outputs_only=False)
        else:
            llama_cpp.llama_set_embeddings_layer_inp(self._handle, layer, True)

    def input_of(self, layer: int, rows: int) -> Hidden:
        """Returns a view of the first `rows` inputs of `layer` that the last decode kept."""
        if layer == self._layers:
            return self.final(rows)
        width = llama_cpp.llama_model_n_embd(self._model)
        return _view(llama_cpp.llama_get_embeddings_layer_inp(self._handle, layer), rows, width)

    def encode(self, features: Hidden) -> Hidden:
        """Runs an EAGLE-3 head's fusing layer on `features`, and returns a state for each row."""
        size, parts = self._context.max_outputs, []
        for start in range(0, len(features), size):
            part = np.ascontiguousarray(features[start : start + size])
            batch: Any = llama_cpp.llama_batch(
                n_tokens=len(part),
                embd=part.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
                logits=(ctypes.c_int8 * len(part))(*[1] * len(part)),
            )
            if code := llama_cpp.llama_encode(self._handle, batch):
                raise Unknown(code, take_error())
            parts.append(self.final(len(part)).copy())
        return np.concatenate(parts)


def _view(pointer: Any, rows: int, width: int) -> Hidden:
    if not pointer:
        raise Unknown(_NO_RESULT, "the graph gave no hidden states")
    return np.ctypeslib.as_array(pointer, (rows, width))
