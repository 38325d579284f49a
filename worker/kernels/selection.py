"""Deciding which kernels this process runs, and which of a model's weights they take."""

import re
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_int
from dataclasses import dataclass
from functools import cache

from tokenloom.models.llama.header import TensorInfo
from tokenloom.models.llama.library import c_function
from tokenloom.worker.kernels.extension import WEIGHT_TYPES, Extension
from tokenloom.worker.kernels.libraries import INSTRUCTION_SETS, KernelsUnavailable, runnable_sets
from tokenloom.worker.kernels.self_check import check_kernels

# Every architecture reads these only through whole products. Some slice their other matrices.
_MATRICES = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|output|gate|q_a|q_b|kv_a_mqa)|ssm_(in|out)"
    r"|shortconv\.(in|out)_proj|ffn_(up|gate|down|gate_up)(_exps|_shexp)?))\.weight"
)
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
# ggml multiplies these without widening them if it has the feature, and we always widen.
_NATIVE_HALVES = {"BF16": "ggml_cpu_has_avx512_bf16", "F16": "ggml_cpu_has_fp16_va"}


@dataclass(frozen=True)
class Kernels:
    """The CPU kernels in use: ours if there is an `extension`, and otherwise llama.cpp's."""

    name: str  # as `status` shows it
    extension: Extension | None = None
    problem: str | None = None  # why ours do not run, if they were wanted

    @property
    def weight_types(self) -> set[int]:
        """The types of weights that our kernels multiply faster than ggml does."""
        if not self.extension:
            return set()
        slower = [name for name, has in _NATIVE_HALVES.items() if c_function(has, c_int)()]
        return {kind for name, kind in WEIGHT_TYPES.items() if name not in slower}

    def weights_to_take(self, tensors: list[TensorInfo], output_on_cpu: bool) -> set[str]:
        """Returns the names of the tensors that our kernels should hold in their own layout."""
        kinds = self.weight_types
        # An embedding that is also the output matrix is held once, and looked up in our layout.
        is_tied = output_on_cpu and all(tensor.name != _OUTPUT for tensor in tensors)
        return {
            name
            for name, kind, _ in tensors
            if kind in kinds and (_MATRICES.fullmatch(name) or (is_tied and name == _EMBEDDING))
        }

    def loading(self, names: set[str], for_encoder: bool = False) -> AbstractContextManager[None]:
        """While a model loads, puts those of these tensors that are on the CPU in our layout."""
        return (
            self.extension.taking_weights(names, for_encoder) if self.extension else nullcontext()
        )


STOCK = Kernels("stock")


def use_kernels(setting: str) -> Kernels:
    """Applies `--kernels` to this process. With stock alone, our libraries are never opened."""
    if setting == "stock" and not load_kernels.cache_info().currsize:
        return STOCK
    kernels = load_kernels()
    if kernels.extension:
        kernels.extension.take_attention(setting != "stock")
    return STOCK if setting == "stock" else kernels


@cache
def load_kernels() -> Kernels:
    """Plugs in the fastest kernels that the CPU runs, if they pass their check."""
    try:
        instruction_set = runnable_sets()[0]
        extension = Extension(instruction_set)
        check_kernels(extension)
    except KernelsUnavailable as error:
        return Kernels(STOCK.name, problem=f"our CPU kernels are not in use: {error}")
    return Kernels(INSTRUCTION_SETS[instruction_set], extension)
