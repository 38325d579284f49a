"""Plugging one instruction set's library into ggml's CPU back end."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from itertools import count
from typing import Any

from tokenloom.models.llama.library import c_function, cpu_device
from tokenloom.worker.kernels.graph import name_of_operation
from tokenloom.worker.kernels.libraries import KernelsUnavailable, open_library

# native/ggml.h describes this version's private structures.
GGML_VERSION = "1.0.0"
# With ggml's numbers for them. The gguf package has those too, but costs a worker megabytes.
WEIGHT_TYPES = {
    **{"Q8_0": 8, "Q4_0": 2, "Q5_0": 6, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14},
    **{"IQ4_NL": 20, "IQ4_XS": 23, "MXFP4": 39, "F16": 1, "BF16": 30},
}

_OBJECT_BYTES = 32  # ggml's record of a tensor, beside the tensor
_OPERATIONS = (b"MUL_MAT", b"MUL_MAT_ID", b"GET_ROWS", b"FLASH_ATTN_EXT", b"UNARY", b"NORM")
_FUNCTIONS = ("ggml_barrier", "ggml_threadpool_chunk_set", "ggml_threadpool_chunk_add")
_WantsWeights = ctypes.CFUNCTYPE(c_bool, c_char_p)


class _Ggml(ctypes.Structure):
    """`Ggml` in native/ggml.h."""

    _fields_ = (
        ("extra_buffer_types", c_void_p),
        ("cpu_buffer_type", c_void_p),
        ("cpu_device", c_void_p),
        ("functions", c_void_p * len(_FUNCTIONS)),
        ("operations", c_int32 * len(_OPERATIONS)),
    )


class Extension:
    """One instruction set's kernel library, plugged into ggml's CPU back end.

    It takes no work until it is told to, and cannot be unplugged.
    """

    def __init__(self, instruction_set: str) -> None:
        self.library = library = open_library(instruction_set)
        library.tokenloom_tensor_size.restype = c_size_t
        library.tokenloom_install.restype = c_void_p
        library.tokenloom_attention_count.restype = c_int64
        try:
            ggml = _look_up_ggml(library.tokenloom_tensor_size())
        except AttributeError as error:
            raise KernelsUnavailable(f"this build of ggml lacks a function ({error})") from None
        self.buffer_type: int = library.tokenloom_install(ctypes.byref(ggml))
        if buffer_types_for_models()[0] != self.buffer_type:
            raise KernelsUnavailable("this process has loaded a model without them")

    @property
    def attention_count(self) -> int:
        """How many attention nodes it has computed."""
        return int(self.library.tokenloom_attention_count())

    def take_attention(self, takes: bool) -> None:
        """Turns our attention, GELU and layer norm on or off, for every context in the process."""
        self.library.tokenloom_take_attention(c_bool(takes))

    @contextmanager
    def taking_weights(self, names: set[str], for_encoder: bool = False) -> Iterator[None]:
        """Puts the tensors of these names into our layout as they load.

        `for_encoder`, 16-bit floats become 16-bit integers, which multiply twice as fast.
        """
        callback = _WantsWeights(lambda name: name.decode(errors="replace") in names)
        self.library.tokenloom_take_weights(callback, c_bool(for_encoder))
        try:
            yield
        finally:
            self.library.tokenloom_take_weights(None, c_bool(False))


def buffer_types_for_models() -> Any:
    """Returns ggml's own array of the CPU's extra buffer types, which ends with a null.

    llama.cpp reads it through the same function, which fills it at its first call.
    """
    device = cpu_device()
    backend = c_function("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device)
    find = c_function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    address = find(backend, b"ggml_backend_dev_get_extra_bufts")
    return ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(device)


def _look_up_ggml(tensor_bytes: int) -> _Ggml:
    version = c_function("ggml_version", c_char_p)().decode()
    overhead = c_function("ggml_tensor_overhead", c_size_t)()
    if version != GGML_VERSION or overhead != tensor_bytes + _OBJECT_BYTES:
        raise KernelsUnavailable(f"they fit ggml {GGML_VERSION}, and not this build of {version}")
    return _Ggml(
        c_function("_Z39ggml_backend_cpu_get_extra_buffer_typesv", c_void_p)(),
        c_function("ggml_backend_cpu_buffer_type", c_void_p)(),
        cpu_device(),
        tuple(ctypes.cast(c_function(name, None), c_void_p) for name in _FUNCTIONS),
        tuple(next(op for op in count() if name_of_operation(op) == name) for name in _OPERATIONS),
    )
