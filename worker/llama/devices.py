"""What llama.cpp was built for, the GPUs that it finds, and how workers share them."""

import json
import sys
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

from tokenloom.models.llama.library import c_function
from tokenloom.models.parts import model_size

GPU_SPARE_BYTES = 1536 << 20  # on each, for compute buffers
_DISCRETE, _INTEGRATED = 1, 2
_LEAST_CACHE = 0.25  # of the weights: with less room, a GPU to itself is no gain to a worker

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
    """The GPUs that llama.cpp would use, in its order. Discrete ones displace integrated ones."""
    devices = [_device(number) for number in range(_count())]
    kind = _DISCRETE if _DISCRETE in map(_type, devices) else _INTEGRATED
    gpus = []
    for device in devices:
        if _type(device) == kind:
            free, total = c_size_t(), c_size_t()
            _memory(device, byref(free), byref(total))
            gpus.append(Gpu(_name(device).decode(), free.value))
    return gpus


def share_gpus(free: Sequence[int], weights: int, workers: int) -> list[dict[str, Any]]:
    """Settings for workers that start in turn, which give each as few GPUs as will hold it.

    `free` is each GPU's memory. The list is empty if the GPUs cannot hold that many workers.
    """
    for count in range(min(len(free), workers), 0, -1):
        settings: list[dict[str, Any]] = []
        for index in range(workers):
            group = range(index % count, len(free), count)
            sharers = len(range(index % count, workers, count))
            fixed = weights + GPU_SPARE_BYTES * len(group)
            cache = sum(free[gpu] for gpu in group) / sharers - fixed
            if cache <= (weights * _LEAST_CACHE if count > 1 else 0):
                break
            # What is free once it has loaded must also hold all of those that start later.
            later = sharers - 1 - index // count
            share = max(cache / (cache + later * (cache + fixed)), 0.001)
            settings.append({"memory_share": share, **_confine(group, free)})
        else:
            return settings
    return []


def _confine(group: range, free: Sequence[int]) -> dict[str, Any]:
    if len(group) == len(free):
        return {}
    if len(group) == 1:
        return {"split_mode": "none", "main_gpu": group[0]}
    shares = (size >> 20 if gpu in group else 0 for gpu, size in enumerate(free))
    return {"tensor_split": ",".join(map(str, shares))}


if __name__ == "__main__":  # for the supervisor, which must hold no GPU's memory itself
    size = model_size(Path(sys.argv[1]))
    print(json.dumps(share_gpus([gpu.free_bytes for gpu in find_gpus()], size, int(sys.argv[2]))))
