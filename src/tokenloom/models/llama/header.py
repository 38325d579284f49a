"""GGUF headers, through ggml's own reader: the `gguf` package takes seconds over a vocabulary."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from tokenloom.models.llama.library import c_function, take_error
from tokenloom.models.parts import model_parts
from tokenloom.protocol.errors import StartupError

_SPLIT_KEYS = (b"split.no", b"split.count", b"split.tensors.count")
_REFETCH = "download it again"


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", c_void_p))


_open = c_function("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
_create = c_function("gguf_init_empty", c_void_p)
_free = c_function("gguf_free", None, c_void_p)
_copy_keys = c_function("gguf_set_kv", None, c_void_p, c_void_p)
_remove_key = c_function("gguf_remove_key", c_int64, c_void_p, c_char_p)
_header_size = c_function("gguf_get_meta_size", c_size_t, c_void_p)
_write_header = c_function("gguf_get_meta_data", None, c_void_p, c_void_p)
_data_offset = c_function("gguf_get_data_offset", c_size_t, c_void_p)
_tensor_count = c_function("gguf_get_n_tensors", c_int64, c_void_p)
_tensor_offset = c_function("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
_tensor_size = c_function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
_tensor_name = c_function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
_tensor_type = c_function("gguf_get_tensor_type", c_int, c_void_p, c_int64)


class TensorInfo(NamedTuple):
    name: str
    type: int  # as ggml numbers them
    size: int  # in bytes


def list_tensors(path: Path) -> list[TensorInfo]:
    """The tensors in all the files of a model."""
    tensors = []
    for part in model_parts(path):
        with _header(part) as header:
            for index in range(_tensor_count(header)):
                name = _tensor_name(header, index).decode(errors="replace")
                kind, size = _tensor_type(header, index), _tensor_size(header, index)
                tensors.append(TensorInfo(name, kind, size))
    return tensors


def check_complete(path: Path) -> None:
    with _header(path) as header:
        ends = (
            _data_offset(header) + _tensor_offset(header, index) + _tensor_size(header, index)
            for index in range(_tensor_count(header))
        )
        expected = max(ends, default=0)
    size = path.stat().st_size
    if size < expected:
        raise StartupError(f"{path} is truncated ({size:,} of {expected:,} bytes); {_REFETCH}")


def without_tensors(path: Path) -> bytes:
    """A GGUF file with only the model's metadata, which includes vocabulary and chat template."""
    with _header(path) as header:
        copy = _create()
        _copy_keys(copy, header)
    for key in _SPLIT_KEYS:
        _remove_key(copy, key)
    buffer = ctypes.create_string_buffer(_header_size(copy))
    _write_header(copy, buffer)
    _free(copy)
    return buffer.raw


@contextmanager
def _header(path: Path) -> Iterator[int]:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise StartupError(f"cannot read the model file {path}: {error.strerror}") from None
    if magic != b"GGUF":
        raise StartupError(f"{path} is not a GGUF file; give a .gguf file, a folder or a repo")
    header = _open(os.fsencode(path), _InitParams(no_alloc=True))
    if not header:
        raise StartupError(f"{path} is truncated or damaged ({take_error()}); {_REFETCH}")
    try:
        yield header
    finally:
        _free(header)
