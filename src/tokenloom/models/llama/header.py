"""GGUF headers, through ggml's own reader: the `gguf` package takes seconds over a vocabulary."""

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.models.llama.library import c_function, take_error
from tokenloom.models.parts import model_parts
from tokenloom.protocol.errors import StartupError

_SPLIT_KEYS = (b"split.no", b"split.count", b"split.tensors.count")
_REFETCH = "download it again"


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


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
_find_key = c_function("gguf_find_key", c_int64, c_void_p, c_char_p)
_key_type = c_function("gguf_get_kv_type", c_int, c_void_p, c_int64)
_VALUE_TYPES: dict[int, type] = {6: float, 7: bool, 8: str, 9: list, 12: float}  # the rest are int
_GETTERS: dict[int, Any] = {  # by ggml's number for the type
    4: c_function("gguf_get_val_u32", c_uint32, c_void_p, c_int64),
    5: c_function("gguf_get_val_i32", c_int, c_void_p, c_int64),
    7: c_function("gguf_get_val_bool", c_bool, c_void_p, c_int64),
    8: c_function("gguf_get_val_str", c_char_p, c_void_p, c_int64),
}
_SETTERS: dict[type, Any] = {
    int: c_function("gguf_set_val_u32", None, c_void_p, c_char_p, c_uint32),
    float: c_function("gguf_set_val_f32", None, c_void_p, c_char_p, c_float),
    bool: c_function("gguf_set_val_bool", None, c_void_p, c_char_p, c_bool),
    str: c_function("gguf_set_val_str", None, c_void_p, c_char_p, c_char_p),
}


class TensorInfo(NamedTuple):
    """A tensor as a GGUF header lists it."""

    name: str
    type: int  # as ggml numbers them
    size: int  # in bytes


def list_tensors(path: Path) -> list[TensorInfo]:
    """Lists the tensors in all the files of a model, reading only their headers."""
    tensors = []
    for part in model_parts(path):
        with _header(part) as header:
            for index in range(_tensor_count(header)):
                name = _tensor_name(header, index).decode(errors="replace")
                kind, size = _tensor_type(header, index), _tensor_size(header, index)
                tensors.append(TensorInfo(name, kind, size))
    return tensors


def read_values(path: Path, *keys: str) -> list[int | str | None]:
    """Returns the number, truth value or text under each key of a file's metadata, or None.

    In a key, `{arch}` stands for the file's architecture.
    """
    with _header(path) as header:

        def read(key: str) -> int | str | None:
            index = _find_key(header, key.encode())
            getter = _GETTERS.get(_key_type(header, index)) if index >= 0 else None
            value = getter(header, index) if getter else None
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return [read(key.replace("{arch}", str(read("general.architecture")))) for key in keys]


def check_complete(path: Path) -> None:
    """Raises `StartupError` unless the file is GGUF and long enough for all its tensors."""
    with _header(path) as header:
        ends = (
            _data_offset(header) + _tensor_offset(header, index) + _tensor_size(header, index)
            for index in range(_tensor_count(header))
        )
        expected = max(ends, default=0)
    size = path.stat().st_size
    if size < expected:
        raise StartupError(f"{path} is truncated ({size:,} of {expected:,} bytes); {_REFETCH}")


def check_overrides(path: Path, overrides: Mapping[str, object]) -> None:
    """Refuses a value of another type than the file's, which llama.cpp would quietly ignore."""
    with _header(path) as header:
        for key, value in overrides.items():
            index = _find_key(header, key.encode())
            kind = _VALUE_TYPES.get(_key_type(header, index), int) if index >= 0 else type(value)
            if kind is not type(value):
                fix = "lists cannot be changed" if kind is list else f"use {kind.__name__}:"
                raise StartupError(f"--override-kv gives {key} the wrong type; {fix}")


def without_tensors(path: Path, overrides: Mapping[str, object] | None = None) -> bytes:
    """Returns a GGUF file of only the model's metadata, vocabulary and chat template included.

    Of `overrides`, only the `tokenizer.` keys are applied.
    """
    with _header(path) as header:
        copy = _create()
        _copy_keys(copy, header)
    for key in _SPLIT_KEYS:
        _remove_key(copy, key)
    for name, value in (overrides or {}).items():
        if name.startswith("tokenizer."):
            _SETTERS[type(value)](
                copy, name.encode(), value.encode() if isinstance(value, str) else value
            )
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
