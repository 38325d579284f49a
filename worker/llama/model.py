"""A model's weights, loaded onto the CPU or the GPUs."""

import ctypes
from pathlib import Path
from typing import Any

import llama_cpp

from tokenloom.hardware import available_memory, format_size
from tokenloom.models.llama.header import TensorInfo, list_tensors
from tokenloom.models.llama.library import NO_DEVICES, load_model, metadata
from tokenloom.models.llama.vocabulary import LlamaTokenizer
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels.selection import use_kernels
from tokenloom.worker.llama.devices import Gpu, find_gpus

_COPY_BELOW_SHARE = 0.25
_SPLIT_MODES = {
    "none": llama_cpp.LLAMA_SPLIT_MODE_NONE,
    "layer": llama_cpp.LLAMA_SPLIT_MODE_LAYER,
    "row": llama_cpp.LLAMA_SPLIT_MODE_ROW,
}
# Their caches are compressed or indexed by block, though llama.cpp calls them plain attention.
_UNCUTTABLE = ("deepseek4", "deepseek41", "minimax-m3")


class Model:
    def __init__(self, path: Path, config: WorkerConfig | None = None) -> None:
        config = config or WorkerConfig()
        gpu_layers = config.gpu_layers
        llama_cpp.llama_backend_init()
        self.path = path
        self._gpu_numbers = _choose_gpus(config)
        self.kernels = use_kernels(config.kernels)
        tensors = list_tensors(path)
        ours = self.kernels.weights_to_take(tensors, output_on_cpu=not self._gpu_numbers)
        params: Any = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        params.load_mtp = config.speculate == "mtp"
        if self._gpu_numbers:
            params.split_mode, params.main_gpu = _SPLIT_MODES[config.split_mode], config.main_gpu
            shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*config.gpu_shares)
            params.tensor_split = shares
            if ours and gpu_layers is not None:
                # Otherwise the layers that stay behind are mapped, or in the GPU's pinned memory.
                params.no_host, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        else:
            params.load_mode = _cpu_load_mode(tensors, ours)
            params.devices = NO_DEVICES
        with self.kernels.loading(ours):
            self.handle = handle = load_model(path, params)

        self.architecture = metadata(handle, "general.architecture") or ""
        self.name = metadata(handle, "general.name") or path.stem
        self.tokenizer = LlamaTokenizer(handle)
        self.trained_context = llama_cpp.llama_model_n_ctx_train(handle)
        self.is_f32 = llama_cpp.llama_model_ftype(handle) == llama_cpp.LLAMA_FTYPE_ALL_F32
        self.is_recurrent = bool(
            llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle)
        )
        self.rewinds_freely = not self.is_recurrent and self.architecture not in _UNCUTTABLE
        self.can_share_cells = self.rewinds_freely and not llama_cpp.llama_model_n_swa(handle)
        self.width = llama_cpp.llama_model_n_embd(handle)
        self.parameters = llama_cpp.llama_model_n_params(handle)
        self.has_mtp_layers = llama_cpp.llama_model_n_layer_nextn(handle) > 0
        self.size = llama_cpp.llama_model_size(handle)
        # llama.cpp counts the output head as a layer.
        self.layers = llama_cpp.llama_model_n_layer(handle) + 1
        self.gpu_layers = min(gpu_layers or self.layers, self.layers) if self.gpus else 0

    @property
    def gpus(self) -> list[Gpu]:
        found = find_gpus() if self._gpu_numbers else []
        return [found[number] for number in self._gpu_numbers]

    @property
    def target_layers(self) -> list[int]:
        """Of an EAGLE-3 head: the target's layers whose inputs it reads."""
        layers: Any = llama_cpp.llama_model_target_layer_ids(self.handle)
        return [layers[i] for i in range(llama_cpp.llama_model_target_layer_ids_n(self.handle))]

    def setting(self, name: str) -> str | None:
        return metadata(self.handle, f"{self.architecture}.{name}")

    @property
    def placement(self) -> str:
        if not self.gpu_layers:
            return f"all {self.layers} layers on the CPU"
        gpus = ", ".join(gpu.name for gpu in self.gpus)
        if self.gpu_layers == self.layers:
            return f"all {self.layers} layers on the GPU ({gpus})"
        return f"{self.gpu_layers} of {self.layers} layers on the GPU ({gpus}), the rest on the CPU"

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)

    def check_generates_text(self) -> None:
        if (
            llama_cpp.llama_model_has_encoder(self.handle)
            or llama_cpp.llama_model_is_diffusion(self.handle)
            or self.setting("attention.causal") == "false"
        ):
            raise StartupError(
                f"{self.path} is a {self.architecture} model, which does not generate token by "
                "token; use a decoder-only text model"
            )


def _choose_gpus(config: WorkerConfig) -> list[int]:
    count = 0 if config.gpu_layers == 0 else len(find_gpus())
    if config.gpu_layers and not count:
        raise StartupError(
            f"--gpu-layers is {config.gpu_layers}, but llama.cpp finds no GPU; leave it out, or "
            "rebuild with `make setup BACKEND=cuda` (or metal)"
        )
    shares = config.gpu_shares
    if len(shares) > count or config.main_gpu >= max(count, 1):
        raise StartupError(f"--tensor-split or --main-gpu names more GPUs than the {count} in use")
    if count and config.split_mode == "none":
        return [config.main_gpu]
    return [number for number, share in enumerate(shares or [1] * count) if share]


def _cpu_load_mode(tensors: list[TensorInfo], ours: set[str]) -> int:
    """Chooses between a private copy, which decodes faster, and a mapping, which workers share.

    Weights in our layout are a copy already, and a mapping beside them would hold them twice.
    """
    size = sum(tensor.size for tensor in tensors)
    if size > (available := available_memory()):
        raise StartupError(
            f"not enough memory: the weights take {format_size(size)} and "
            f"{format_size(available)} is available; use a smaller model or quantisation"
        )
    rest = sum(tensor.size for tensor in tensors if tensor.name not in ours)
    is_cheap = rest < max(available * _COPY_BELOW_SHARE, size - rest)
    return llama_cpp.LLAMA_LOAD_MODE_NONE if is_cheap else llama_cpp.LLAMA_LOAD_MODE_AUTO
