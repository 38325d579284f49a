"""What llama.cpp was built for, and the GPUs that it finds."""

from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

import llama_cpp

from tokenloom.models.llama.library import c_function

_GPU_DEVICE_TYPES = (1, 2)  # discrete, integrated

_count = c_function("ggml_backend_dev_count", c_size_t)
_device = c_function("ggml_backend_dev_get", c_void_p, c_size_t)
_type = c_function("ggml_backend_dev_type", c_int, c_void_p)
_name = c_function("ggml_backend_dev_description", c_char_p, c_void_p)
_memory = c_function("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)
_backend_count = c_function("ggml_backend_reg_count", c_size_t)
_backend = c_function("ggml_backend_reg_get", c_void_p, c_size_t)
_backend_name = c_function("ggml_backend_reg_name", c_char_p, c_void_p)


class Gpu(NamedTuple):
    name: str
    free_bytes: int


def backends() -> list[str]:
    return [_backend_name(_backend(number)).decode() for number in range(_backend_count())]


def cpu_features() -> str:
    return str(llama_cpp.llama_print_system_info().decode().strip(" |"))


def find_gpus() -> list[Gpu]:
    gpus = []
    for device in map(_device, range(_count())):
        if _type(device) in _GPU_DEVICE_TYPES:
            free, total = c_size_t(), c_size_t()
            _memory(device, byref(free), byref(total))
            gpus.append(Gpu(_name(device).decode(), free.value))
    return gpus
