"""llama.cpp's evaluation callback: graph nodes as NumPy arrays, and no exception into C."""

from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any, Protocol

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tokenloom.models.llama.library import c_function
from tokenloom.runtime.lifecycle import Stop
from tokenloom.worker.kernels.graph import Tensor, tensor_size

_DTYPES = {0: np.float32, 1: np.float16, 26: np.int32, 27: np.int64}  # by ggml_type

_name = c_function("ggml_get_name", c_char_p, c_void_p)
_copy_out = c_function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)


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
            if tensor_size(tensor):
                observer.deliver(name, _read(tensor))
        except Stop:
            raise  # the process is exiting; ctypes swallows this, and `lifecycle` raises it again
        except BaseException as failure:
            observer.fail(name, failure)
        # False after a delivery would skip the rest of the graph, and still report success.
        return not asking

    return llama_cpp.ggml_backend_sched_eval_callback(on_node)


def _read(tensor: int) -> NDArray[Any]:
    head = Tensor.from_address(tensor)
    if head.type not in _DTYPES:
        raise TypeError(f"ggml type {head.type} has no NumPy form; ask for another tensor")
    data = np.empty(tensor_size(tensor), np.uint8)
    _copy_out(tensor, data.ctypes.data, 0, len(data))
    shape, strides = head.extents[::-1], head.strides[::-1]
    return np.ndarray(shape, _DTYPES[head.type], data, strides=strides)
