"""Where a model's weights go, and how llama.cpp is told."""

import ctypes
import re
from ctypes import c_char_p, c_void_p
from dataclasses import dataclass
from typing import Any

import llama_cpp

from tokenloom.models.llama.header import TensorInfo
from tokenloom.models.llama.library import NO_DEVICES, c_function, cpu_device
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.devices import Gpu, find_gpus
from tokenloom.worker.overrides import tensor_overrides

MAX_GPUS = 15  # ggml schedules over 16 devices, and one is the CPU
_EXPERTS = r"blk\.({layers})\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_SPLIT_MODES = {
    "none": llama_cpp.LLAMA_SPLIT_MODE_LAYER,  # of a list of one device
    "layer": llama_cpp.LLAMA_SPLIT_MODE_LAYER,
    "row": llama_cpp.LLAMA_SPLIT_MODE_ROW,
    "tensor": llama_cpp.LLAMA_SPLIT_MODE_TENSOR,
}

_buffer_type = c_function("ggml_backend_dev_buffer_type", c_void_p, c_void_p)


class _TensorOverride(ctypes.Structure):
    """`llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


@dataclass(frozen=True)
class Placement:
    """Which GPUs hold a model's weights, and which layers and experts stay on the CPU.

    With no GPUs, everything is on the CPU.
    """

    gpus: tuple[Gpu, ...] = ()
    shares: tuple[float, ...] = ()  # of the model; if none are given, llama.cpp goes by free memory
    gpu_layers: int | None = None  # None for all
    cpu_experts: frozenset[int] = frozenset()  # the layers whose experts stay on the CPU


def given_placement(config: WorkerConfig, tensors: list[TensorInfo]) -> Placement:
    """Returns the placement that the flags ask for, whether it fits or not."""
    gpus, shares = given_gpus(config)
    if not gpus:
        return Placement()
    if len(gpus) > MAX_GPUS:
        raise StartupError(f"a worker can use {MAX_GPUS} GPUs, not {len(gpus)}; give --device")
    if config.split_mode == "row" and any(gpu.backend != "SYCL" for gpu in gpus):
        raise StartupError("llama.cpp has --split-mode row only for SYCL; use layer or tensor")
    experts = [n for n in expert_layers(tensors) if config.cpu_moe or n < config.n_cpu_moe]
    return Placement(tuple(gpus), tuple(shares), config.gpu_layers, frozenset(experts))


def given_gpus(config: WorkerConfig) -> tuple[list[Gpu], list[float]]:
    """Returns the GPUs that are to hold layers, and their shares if `--tensor-split` gives them."""
    gpus = [] if config.gpu_layers == 0 else find_gpus(config)
    if config.gpu_layers and not gpus:
        raise StartupError(
            f"--gpu-layers is {config.gpu_layers}, but llama.cpp finds no GPU; leave it out, or "
            "rebuild with `make setup BACKEND=cuda` (or metal, rocm or vulkan)"
        )
    shares = config.gpu_shares
    if len(shares) > len(gpus) or config.main_gpu >= max(len(gpus), 1):
        raise StartupError(
            f"--tensor-split or --main-gpu names more GPUs than the {len(gpus)} in use"
        )
    if gpus and config.split_mode == "none":
        return [gpus[config.main_gpu]], []
    if shares:
        gpus = [gpu for gpu, share in zip(gpus, shares, strict=False) if share]
    return gpus, list(filter(None, shares))


def expert_layers(tensors: list[TensorInfo]) -> list[int]:
    """Returns the numbers of the layers that have experts' weights, ascending."""
    matches = (re.match(_EXPERTS.format(layers=r"\d+"), tensor.name) for tensor in tensors)
    return sorted({int(match[1]) for match in matches if match})


def place(params: Any, placement: Placement, config: WorkerConfig) -> object:
    """Writes `placement` into a `llama_model_params`.

    Returns the arrays that it points to, which must be kept alive as long as the model.
    """
    if not placement.gpus:
        params.devices = NO_DEVICES
        return None
    handles = [gpu.handle for gpu in placement.gpus]
    devices = (c_void_p * (len(handles) + 1))(*handles)
    shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*placement.shares)
    patterns = tensor_overrides(config.override_tensor)  # the first match counts
    if layers := "|".join(map(str, sorted(placement.cpu_experts))):
        patterns.append((_EXPERTS.format(layers=layers), "CPU"))
    overrides = (_TensorOverride * (len(patterns) + 1))(
        *[
            _TensorOverride(p.encode(), _buffer_type(_named(name, placement)))
            for p, name in patterns
        ]
    )
    params.devices, params.tensor_split = ctypes.addressof(devices), shares
    params.tensor_buft_overrides = ctypes.addressof(overrides) if patterns else None
    params.split_mode = _SPLIT_MODES[config.split_mode]
    params.n_gpu_layers = -1 if placement.gpu_layers is None else placement.gpu_layers
    return devices, shares, overrides


def _named(name: str, placement: Placement) -> int:
    devices = {"CPU": cpu_device()} | {gpu.name: gpu.handle for gpu in placement.gpus}
    for known, handle in devices.items():
        if known.lower() == name.lower():
            return handle
    raise StartupError(f"--override-tensor names {name!r}; this worker has {', '.join(devices)}")
