"""A model's weights, loaded onto the CPU or the GPUs."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from tokenloom.models.llama.header import TensorInfo, check_overrides, list_tensors
from tokenloom.models.llama.library import load_model, metadata
from tokenloom.models.llama.vocabulary import LlamaTokenizer
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.hardware import available_memory
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels.amx import disable_broken_amx
from tokenloom.worker.kernels.selection import use_kernels
from tokenloom.worker.llama.placement import Placement, given_placement, place
from tokenloom.worker.overrides import MetadataValue, metadata_overrides, tensor_overrides

_COPY_BELOW_SHARE = 0.25
# Their caches are compressed or indexed by block, though llama.cpp calls them plain attention.
_UNCUTTABLE = ("deepseek4", "deepseek41", "minimax-m3")
_INDEXED_HYBRIDS = ("glm5-next", "qwen4exp")  # only whole sequences may share their cells
_OVERRIDE_TYPES = {int: (0, "i64"), float: (1, "f64"), bool: (2, "bool"), str: (3, "str")}


class Model:
    """A GGUF model loaded by llama.cpp, with its placement and what its architecture allows."""

    def __init__(
        self,
        path: Path,
        config: WorkerConfig | None = None,
        placement: Placement | None = None,
        is_outline: bool = False,
        is_encoder: bool = False,
    ) -> None:
        """Loads the weights, or only an outline of them if `is_outline`.

        An outline has every tensor's size and place, but allocates none and cannot decode. An
        encoder reads whole inputs at a time, and makes no logits.
        """
        config = config or WorkerConfig()
        llama_cpp.llama_backend_init()
        self.path, self.is_outline = path, is_outline
        self.rope, self.overrides = config.rope, metadata_overrides(config.override_kv)
        self.kernels = use_kernels(config.kernels)
        self.amx_problem = disable_broken_amx()
        tensors = list_tensors(path)
        self.placement = placement = placement or given_placement(config, tensors)
        self.splits_tensors = bool(placement.gpus) and config.split_mode == "tensor"
        self._overrides_to_cpu = any(
            name.upper() == "CPU" and any(re.search(pattern, tensor.name) for tensor in tensors)
            for pattern, name in tensor_overrides(config.override_tensor)
        )
        ours = self.kernels.weights_to_take(tensors, not (placement.gpus or is_encoder))
        params: Any = llama_cpp.llama_model_default_params()
        self._referenced = place(params, placement, config)
        params.load_mtp, params.no_alloc = config.speculate == "mtp", is_outline
        if self.overrides:
            check_overrides(path, self.overrides)
            params.kv_overrides = _native_overrides(self.overrides)
        moved = placement.gpu_layers is not None or placement.cpu_experts or self._overrides_to_cpu
        if not placement.gpus:
            params.load_mode = _cpu_load_mode(tensors, ours)
        elif ours and moved:
            # Otherwise the weights that stay behind are mapped, or in the GPU's pinned memory.
            params.no_host, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        if is_outline:
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.in_our_layout = ours
        with self.kernels.loading(ours, is_encoder):
            self.handle = handle = load_model(path, params)

        self.architecture = metadata(handle, "general.architecture") or ""
        self.name = metadata(handle, "general.name") or path.stem
        vocabulary: Any = llama_cpp.llama_model_get_vocab(handle)
        self.vocabulary_size = int(llama_cpp.llama_vocab_n_tokens(vocabulary))
        self.is_f32 = llama_cpp.llama_model_ftype(handle) == llama_cpp.LLAMA_FTYPE_ALL_F32
        self.is_recurrent = bool(
            llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle)
        )
        self.rewinds_freely = not self.is_recurrent and self.architecture not in _UNCUTTABLE
        self.window = int(llama_cpp.llama_model_n_swa(handle))  # 0 without sliding-window layers
        self.can_share_cells = self.rewinds_freely and not self.window
        # Whether its state is cells of full attention, and a part of fixed size beside them.
        self.has_partial_state = bool(
            (self.window or llama_cpp.llama_model_is_hybrid(handle))
            and self.architecture not in _UNCUTTABLE + _INDEXED_HYBRIDS
        )
        self.width = llama_cpp.llama_model_n_embd(handle)
        self.size = llama_cpp.llama_model_size(handle)
        self.parameters = llama_cpp.llama_model_n_params(handle)
        mtp_layers = llama_cpp.llama_model_n_layer_nextn(handle)
        self.has_mtp_layers = mtp_layers > 0
        # llama.cpp counts the output head as a layer.
        self.layers = llama_cpp.llama_model_n_layer(handle) + 1
        # It counts MTP layers among those on the GPU, whether it loads them or not.
        asked = placement.gpu_layers and max(1, placement.gpu_layers - mtp_layers)
        self.gpu_layers = min(asked or self.layers, self.layers) if placement.gpus else 0
        self.uses_cpu = bool(
            self.gpu_layers < self.layers or placement.cpu_experts or self._overrides_to_cpu
        )

    @cached_property
    def tokenizer(self) -> LlamaTokenizer:
        """The tokenizer over the model's own vocabulary."""
        return LlamaTokenizer(self.handle)

    @property
    def trained_context(self) -> int:
        """The context length that the model was trained on.

        Once a context has been made, this is the length to which YaRN extends it.
        """
        return int(llama_cpp.llama_model_n_ctx_train(self.handle))

    @property
    def cells_per_row(self) -> float:
        """How many cells a row attends to, when that is as much arithmetic as all the rest."""
        return float(self.parameters / (2 * self.width * self.layers))

    @property
    def target_layers(self) -> list[int]:
        """The target's layers whose inputs this model reads, if it is an EAGLE-3 head."""
        layers: Any = llama_cpp.llama_model_target_layer_ids(self.handle)
        return [layers[i] for i in range(llama_cpp.llama_model_target_layer_ids_n(self.handle))]

    def setting(self, name: str) -> str | None:
        """Returns the metadata value `<architecture>.<name>` as text, or None if there is none."""
        return metadata(self.handle, f"{self.architecture}.{name}")

    def describe_placement(self) -> str:
        """Returns a phrase that says how many layers are on which GPUs, and what is on the CPU."""
        if not self.gpu_layers:
            return f"all {self.layers} layers on the CPU"
        gpus = ", ".join(dict.fromkeys(map(str, self.placement.gpus)))
        is_whole, experts = self.gpu_layers == self.layers, len(self.placement.cpu_experts)
        count = "all" if is_whole else f"{self.gpu_layers} of"
        on_cpu = [] if is_whole else ["the rest"]
        on_cpu += [f"the experts of {experts} layers"] * bool(experts)
        on_cpu += ["overridden tensors"] * self._overrides_to_cpu
        elsewhere = f", {' and '.join(on_cpu)} on the CPU" if on_cpu else ""
        return f"{count} {self.layers} layers on the GPU ({gpus}){elsewhere}"

    def close(self) -> None:
        """Frees the weights. Close the model's contexts first."""
        llama_cpp.llama_model_free(self.handle)

    def check_generates_text(self) -> None:
        """Raises `StartupError` if the model has an encoder, uses diffusion or is not causal."""
        if (
            llama_cpp.llama_model_has_encoder(self.handle)
            or llama_cpp.llama_model_is_diffusion(self.handle)
            or self.setting("attention.causal") == "false"
        ):
            raise StartupError(
                f"{self.path} is a {self.architecture} model, which does not generate token by "
                "token; use a decoder-only text model"
            )


def _native_overrides(overrides: dict[str, MetadataValue]) -> Any:
    entries = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()  # an empty key ends them
    for entry, (key, value) in zip(entries, overrides.items(), strict=False):
        (entry.tag, field), entry.key = _OVERRIDE_TYPES[type(value)], key.encode()
        setattr(entry.value, f"val_{field}", value.encode() if isinstance(value, str) else value)
    return entries


def _cpu_load_mode(tensors: list[TensorInfo], ours: set[str]) -> int:
    """Chooses between a private copy, which decodes faster, and a mapping, which workers share.

    Weights in our layout are a copy already, and a mapping beside them would hold them twice.
    """
    size = sum(tensor.size for tensor in tensors)
    rest = sum(tensor.size for tensor in tensors if tensor.name not in ours)
    is_cheap = rest < max(available_memory() * _COPY_BELOW_SHARE, size - rest)
    return llama_cpp.LLAMA_LOAD_MODE_NONE if is_cheap else llama_cpp.LLAMA_LOAD_MODE_AUTO
