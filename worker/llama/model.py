"""A model's weights, loaded onto the CPU or the GPUs."""

from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import llama_cpp

from tokenloom.hardware import available_memory, format_size
from tokenloom.models.llama.header import model_parts
from tokenloom.models.llama.library import NO_DEVICES, c_function, load_model, metadata
from tokenloom.models.llama.vocabulary import LlamaTokenizer
from tokenloom.protocol.errors import StartupError

_COPY_BELOW_SHARE = 0.25
_GPU_DEVICE_TYPES = (1, 2)  # discrete, integrated

_device_count = c_function("ggml_backend_dev_count", c_size_t)
_device = c_function("ggml_backend_dev_get", c_void_p, c_size_t)
_device_type = c_function("ggml_backend_dev_type", c_int, c_void_p)
_device_name = c_function("ggml_backend_dev_description", c_char_p, c_void_p)


def cpu_features() -> str:
    return str(llama_cpp.llama_print_system_info().decode().strip(" |"))


def gpu_names() -> list[str]:
    devices = (_device(index) for index in range(_device_count()))
    return [_device_name(d).decode() for d in devices if _device_type(d) in _GPU_DEVICE_TYPES]


class Model:
    def __init__(self, path: Path, gpu_layers: int | None) -> None:
        llama_cpp.llama_backend_init()
        self.gpus = gpu_names() if gpu_layers != 0 else []
        if gpu_layers and not self.gpus:
            raise StartupError(
                f"--gpu-layers is {gpu_layers}, but llama.cpp finds no GPU; leave it out, or "
                "rebuild with `make setup BACKEND=cuda` (or metal)"
            )
        params: Any = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        if not self.gpus:
            params.load_mode = _cpu_load_mode(path)
            params.devices = NO_DEVICES
        self.handle = handle = load_model(path, params)
        self._check_generates_text(path)

        self.name = metadata(handle, "general.name") or path.stem
        self.tokenizer = LlamaTokenizer(handle)
        self.trained_context = llama_cpp.llama_model_n_ctx_train(handle)
        self.is_f32 = llama_cpp.llama_model_ftype(handle) == llama_cpp.LLAMA_FTYPE_ALL_F32
        self.is_recurrent = bool(
            llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle)
        )
        self.size = llama_cpp.llama_model_size(handle)
        # llama.cpp counts the output head as a layer.
        self.layers = llama_cpp.llama_model_n_layer(handle) + 1
        self.gpu_layers = min(gpu_layers or self.layers, self.layers) if self.gpus else 0

    @property
    def placement(self) -> str:
        if not self.gpu_layers:
            return f"all {self.layers} layers on the CPU"
        gpus = ", ".join(self.gpus)
        if self.gpu_layers == self.layers:
            return f"all {self.layers} layers on the GPU ({gpus})"
        return f"{self.gpu_layers} of {self.layers} layers on the GPU ({gpus}), the rest on the CPU"

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)

    def _check_generates_text(self, path: Path) -> None:
        architecture = metadata(self.handle, "general.architecture")
        if (
            llama_cpp.llama_model_has_encoder(self.handle)
            or llama_cpp.llama_model_is_diffusion(self.handle)
            or metadata(self.handle, f"{architecture}.attention.causal") == "false"
        ):
            raise StartupError(
                f"{path} is a {architecture} model, which does not generate token by token; "
                "use a decoder-only text model"
            )


def _cpu_load_mode(path: Path) -> int:
    """A private copy decodes faster; a mapping is shared between workers. Copy if that is cheap."""
    size = sum(part.stat().st_size for part in model_parts(path))
    if size > (available := available_memory()):
        raise StartupError(
            f"not enough memory: the weights take {format_size(size)} and "
            f"{format_size(available)} is available; use a smaller model or quantisation"
        )
    is_small = size < available * _COPY_BELOW_SHARE
    return llama_cpp.LLAMA_LOAD_MODE_NONE if is_small else llama_cpp.LLAMA_LOAD_MODE_AUTO
