"""Serving one device to one worker, with llama.cpp's RPC server. It runs as a child process."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_size_t, c_void_p
from typing import Any

from tokenloom.models.llama.library import cpu_device
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.children import exit_with_parent
from tokenloom.runtime.hardware import available_memory
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.devices import Gpu, find_gpus, rpc_function

_GetMemory = ctypes.CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))


class _DeviceHead(ctypes.Structure):
    """The leading fields of `ggml_backend_device`."""

    _fields_ = (("get_name", c_void_p), ("get_description", c_void_p), ("get_memory", c_void_p))


def choose_device(name: str | None) -> Gpu:
    """Returns the device of that name. Without a name, it is the first GPU, or else the CPU."""
    _start_function()
    gpus = [] if (name or "").upper() == "CPU" else find_gpus(WorkerConfig(device=name))
    if name and len(gpus) > 1:
        raise StartupError("an RPC server has one --device; start one for each GPU")
    return gpus[0] if gpus else Gpu("CPU", "", "CPU", is_unified=True, handle=cpu_device())


def serve_device(device: Gpu, endpoint: str, threads: int, most_bytes: int) -> None:
    """Serves `device` at `endpoint`, reporting at most `most_bytes` of memory to its client.

    Returns only if it cannot listen.
    """
    head: Any = _DeviceHead.from_address(device.handle)
    ask_device = _GetMemory(head.get_memory)

    def get_memory(handle: int, free: Any, total: Any) -> None:
        ask_device(handle, free, total)
        if device.is_unified:  # the CPU calls all of its memory free
            free[0] = min(free[0], available_memory())
        free[0], total[0] = min(free[0], most_bytes), min(total[0], most_bytes)

    callback = _GetMemory(get_memory)
    head.get_memory = ctypes.cast(callback, c_void_p)
    _start_function()(endpoint.encode(), None, threads, 1, (c_void_p * 1)(device.handle))


def _start_function() -> Any:
    return rpc_function("start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)


if __name__ == "__main__":
    exit_with_parent()
    serve_device(choose_device(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
