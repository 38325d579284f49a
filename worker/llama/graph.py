"""llama.cpp's evaluation callback: graph nodes as NumPy arrays, and no exception into C."""

import ctypes
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any, Protocol

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tokenloom.models.llama.library import c_function
from tokenloom.runtime.lifecycle import Stop

_DTYPES = {0: np.float32, 1: np.float16, 26: np.int32, 27: np.int64}  # by ggml_type

_name = c_function("ggml_get_name", c_char_p, c_void_p)
_size = c_function("ggml_nbytes", c_size_t, c_void_p)
_operation_name = c_function("ggml_op_name", c_char_p, ctypes.c_int)
_copy_out = c_function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)


class _TensorHead(ctypes.Structure):
    """The leading fields of `ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", c_void_p),
        ("extents", ctypes.c_int64 * 4),
        ("strides", c_size_t * 4),
        ("operation", ctypes.c_int),
    )


class Observer(Protocol):
    """Receives chosen nodes of the graph while a context decodes."""

    def wants(self, name: str) -> bool:
        """Returns whether the node `name` is to be delivered once it has been computed."""

    def deliver(self, name: str, values: NDArray[Any]) -> None:
        """Receives a copy of a wanted node's values, with ggml's four axes, the outermost first."""

    def fail(self, name: str, failure: BaseException) -> None:
        """Receives an exception raised while handling the node `name`. The decode carries on."""


def evaluation_callback(observer: Observer) -> Any:
    """Returns a C callback for `cb_eval` that shows the graph's nodes to `observer`.

    The caller must keep the result alive as long as the context.
    """

    def on_node(tensor: int, asking: bool, _user_data: int) -> bool:
        name = ""
        try:
            name = _name(tensor).decode(errors="replace")
            if asking:
                return observer.wants(name)
            if _size(tensor):
                observer.deliver(name, _read(tensor))
        except Stop:
            raise  # the process is exiting; ctypes swallows this, and `lifecycle` raises it again
        except BaseException as failure:
            observer.fail(name, failure)
        # False after a delivery would skip the rest of the graph, and still report success.
        return not asking

    return llama_cpp.ggml_backend_sched_eval_callback(on_node)


def is_dear(node: int) -> bool:
    """Says whether a node is a matrix product or attention, in which a graph spends its time."""
    name = _operation_name(_TensorHead.from_address(node).operation)
    return name in (b"MUL_MAT", b"MUL_MAT_ID", b"FLASH_ATTN_EXT", b"CONV_2D")


def _read(tensor: int) -> NDArray[Any]:
    head = _TensorHead.from_address(tensor)
    if head.type not in _DTYPES:
        raise TypeError(f"ggml type {head.type} has no NumPy form; ask for another tensor")
    data = np.empty(_size(tensor), np.uint8)
    _copy_out(tensor, data.ctypes.data, 0, len(data))
    shape, strides = head.extents[::-1], head.strides[::-1]
    return np.ndarray(shape, _DTYPES[head.type], data, strides=strides)
