"""Writes a model again in another type, with llama.cpp's quantiser.

python -m benchmarks.quantise SOURCE TYPE TARGET
"""

import ctypes
import os
from pathlib import Path

import cyclopts
import llama_cpp

from tokenloom.models.llama.library import take_error

_FILE_TYPES = {"Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}


def quantise(source: Path, kind: str, target: Path) -> Path:
    """KIND is a type for every matrix, such as Q5_K, or the usual mixture Q4_K_M."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{_FILE_TYPES.get(kind, kind)}")
    params.pure = not kind.endswith("_M")
    names = map(os.fsencode, (source, target))
    if llama_cpp.llama_model_quantize(*names, ctypes.byref(params)):
        raise SystemExit(f"cannot quantise {source}: {take_error()}")
    return target


if __name__ == "__main__":
    cyclopts.run(quantise)
