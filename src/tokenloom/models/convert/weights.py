"""Reading safetensors files as float32, one tensor at a time."""

from pathlib import Path

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from tokenloom.models.hf_folder import SHARD_INDEX, weight_files
from tokenloom.protocol.errors import StartupError

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def list_tensors(folder: Path) -> dict[str, LocalTensor]:
    """Returns the tensors of all the model's shards by name, without reading their data."""
    index = folder / SHARD_INDEX
    tensors: dict[str, LocalTensor] = {}
    for name in weight_files(index if index.exists() else None):
        tensors |= _list_shard(folder / name)
    return tensors


def load_float32(tensor: LocalTensor) -> NDArray[np.float32]:
    """Reads an F32, F16 or BF16 tensor from its file as a float32 array."""
    stored = tensor.mmap_bytes().view(_STORED_AS[tensor.dtype]).reshape(tensor.shape)
    if tensor.dtype == "BF16":  # the top half of a float32
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return np.asarray(stored, np.float32)


def _list_shard(path: Path) -> dict[str, LocalTensor]:
    damaged = StartupError(f"{path} is truncated or damaged; download it again")
    try:
        tensors = SafetensorsLocal(path).tensors
    except OSError as error:
        raise StartupError(f"cannot read the weights in {path}: {error.strerror}") from None
    except (ValueError, KeyError):
        raise damaged from None
    size = path.stat().st_size
    for name, tensor in tensors.items():
        if tensor.data_range.offset + tensor.data_range.size > size:
            raise damaged
        if tensor.dtype not in _STORED_AS:
            raise StartupError(f"{name} is {tensor.dtype}; only F32, F16 and BF16 are converted")
    return tensors
