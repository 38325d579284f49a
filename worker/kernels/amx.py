"""Keeping models off ggml's AMX kernels where the compiler has broken them.

GCC 12 drops their tile configuration, and their first matrix product then kills the process.
So this module, run as a program, tries one in a process of its own.
"""

import resource
import subprocess
import sys
from ctypes import c_char_p, c_int, c_void_p
from functools import cache

import numpy as np

from tokenloom.models.llama.library import c_function
from tokenloom.worker.kernels.extension import WEIGHT_TYPES, buffer_types_for_models
from tokenloom.worker.kernels.graph import Graph

_PROBLEM = (
    "llama.cpp's AMX kernels are not in use: they crash, as they do when GCC 12 builds them; "
    'to have them, reinstall llama-cpp-python with CXXFLAGS="-fno-tree-dse -fno-dse"'
)


@cache
def disable_broken_amx() -> str | None:
    """Takes ggml's AMX buffer type away from models if it crashes, and returns a warning if so.

    Our own kernels cannot be plugged in after this.
    """
    if not c_function("ggml_cpu_has_amx_int8", c_int)():
        return None
    index = _find_amx()
    if index is None or _survives_a_product():
        return None
    buffer_types = buffer_types_for_models()
    while buffer_types[index]:
        buffer_types[index] = buffer_types[index + 1]
        index += 1
    return _PROBLEM


def _find_amx() -> int | None:
    name_of = c_function("ggml_backend_buft_name", c_char_p, c_void_p)
    buffer_types, index = buffer_types_for_models(), 0
    while buffer_types[index] and name_of(buffer_types[index]) != b"AMX":
        index += 1
    return index if buffer_types[index] else None


def _survives_a_product() -> bool:
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _multiply() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    values = np.ones((32, 32))  # a product with a single row would not use the tiles
    with Graph() as graph:
        weights = graph.tensor(values, WEIGHT_TYPES["Q8_0"], buffer_types_for_models()[_find_amx()])
        graph.compute("mul_mat", weights, graph.tensor(values), threads=1)


if __name__ == "__main__":
    _multiply()
