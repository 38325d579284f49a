"""Building and computing one ggml node from NumPy arrays, outside any model."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.llama.library import c_function

F32, F16, I32 = 0, 1, 26
_CONTEXT_BYTES = 1 << 20  # beyond the data; most of it is for the graph


class Tensor(ctypes.Structure):
    """`ggml_tensor`, as native/ggml.h declares it."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("extents", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("operation", c_int),
        ("parameters", c_int * 16),
        ("flags", c_int),
        ("sources", c_void_p * 10),
        ("viewed", c_void_p),
        ("view_offset", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
    )

    @property
    def operation_name(self) -> bytes:
        """What ggml calls the operation that makes it, such as MUL_MAT."""
        return bytes(name_of_operation(self.operation))


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_init = c_function("ggml_init", c_void_p, _InitParams)
_free = c_function("ggml_free", None, c_void_p)
_new_tensor = c_function("ggml_new_tensor", c_void_p, c_void_p, c_int, c_int, c_void_p)
_allocate = c_function("ggml_backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p)
_free_buffer = c_function("ggml_backend_buffer_free", None, c_void_p)
_plain_buffer_type = c_function("ggml_backend_cpu_buffer_type", c_void_p)
_set = c_function("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
tensor_size = c_function("ggml_nbytes", c_size_t, c_void_p)
_data = c_function("ggml_get_data", c_void_p, c_void_p)
_quantise = c_function(
    "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p
)
name_of_operation = c_function("ggml_op_name", ctypes.c_char_p, c_int)
_new_graph = c_function("ggml_new_graph", c_void_p, c_void_p)
_add_node = c_function("ggml_build_forward_expand", None, c_void_p, c_void_p)
_compute = c_function("ggml_graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)


def quantise(values: NDArray[Any], kind: int) -> NDArray[np.uint8]:
    """Returns the bytes of `values` in the ggml type `kind`, row after row."""
    floats = np.ascontiguousarray(values, np.float32)
    out, width = np.empty(floats.nbytes, np.uint8), floats.shape[-1]
    size = _quantise(
        kind, floats.ctypes.data, out.ctypes.data, 0, floats.size // width, width, None
    )
    return out[:size]


class Graph(ExitStack):
    """A ggml context that computes single operations on tensors made from NumPy arrays.

    It owns its tensors until it is closed. Shapes are in NumPy's order.
    """

    def __init__(self, work_bytes: int = 4 << 20) -> None:
        super().__init__()
        self._context = self._new_context(_CONTEXT_BYTES + work_bytes, allocates=True)

    def tensor(self, values: NDArray[Any], kind: int = F32, buffer_type: int | None = None) -> int:
        """Copies `values` into a new tensor of the ggml type `kind`, and returns its address."""
        data = np.ascontiguousarray(values, np.int32) if kind == I32 else quantise(values, kind)
        return self.tensor_from(data.ctypes.data, values.shape, kind, buffer_type)

    def tensor_from(
        self, address: int, shape: Sequence[int], kind: int, buffer_type: int | None
    ) -> int:
        """Copies the data at `address`, which is of the type `kind` already, into a new tensor."""
        context = self._new_context(1024, allocates=False)
        tensor: int = _new_tensor(context, kind, len(shape), (c_int64 * len(shape))(*shape[::-1]))
        self.callback(_free_buffer, _allocate(context, buffer_type or _plain_buffer_type()))
        _set(tensor, address, 0, tensor_size(tensor))
        return tensor

    def compute(self, operation: str, *arguments: int | float, threads: int) -> NDArray[np.float32]:
        """Runs `ggml_<operation>` on tensors and floats, and returns its result as a flat array."""
        types = [ctypes.c_float if isinstance(each, float) else c_void_p for each in arguments]
        node = c_function(f"ggml_{operation}", c_void_p, c_void_p, *types)(
            self._context, *arguments
        )
        graph = _new_graph(self._context)
        _add_node(graph, node)
        _compute(self._context, graph, threads)
        return np.frombuffer(ctypes.string_at(_data(node), tensor_size(node)), np.float32)

    def _new_context(self, size: int, allocates: bool) -> int:
        context: int = _init(_InitParams(size, None, not allocates))
        self.callback(_free, context)
        return context
