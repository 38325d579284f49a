"""Loading a model file through llama.cpp, with its log turned into one-line errors."""

import ctypes
import logging
import os
from collections import deque
from pathlib import Path
from typing import Any

import llama_cpp

from tokenloom.protocol.errors import StartupError

log = logging.getLogger("llama.cpp")

# An empty device list, which keeps llama.cpp from touching any GPU.
NO_DEVICES = ctypes.cast((ctypes.c_void_p * 1)(), ctypes.c_void_p)

_CPU_DEVICE = 0
_GGML_LOG_ERROR = 4
_errors: deque[str] = deque(maxlen=16)


def _on_log(level: int, text: bytes, _user_data: Any) -> None:
    line = text.decode(errors="replace").strip()
    if level == _GGML_LOG_ERROR:
        _errors.append(line)
    if line.strip("."):
        log.debug("%s", line)


_log_callback = llama_cpp.llama_log_callback(_on_log)


def capture_log(set_callback: Any) -> None:
    """Has a library's log come here, given its function that sets a callback."""
    set_callback(_log_callback, ctypes.c_void_p())


capture_log(llama_cpp.llama_log_set)


def take_error() -> str:
    """Returns the first error that llama.cpp logged since the last call, which is the cause."""
    cause = _errors[0].split(": ", 1)[-1] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return " ".join(cause.split())


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    """Binds a ggml function that llama-cpp-python leaves out, and libllama links in."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def cpu_device() -> int:
    """Returns the handle of ggml's CPU device."""
    return int(c_function("ggml_backend_dev_by_type", ctypes.c_void_p, ctypes.c_int)(_CPU_DEVICE))


def load_model(path: Path, params: Any) -> Any:
    """Loads a model and returns its handle, or raises `StartupError` with llama.cpp's reason."""
    _errors.clear()
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise StartupError(f"cannot load {path}: {take_error()}")
    return model


def load_without_weights(path: Path) -> Any:
    """Loads only a model's metadata and vocabulary, without touching any GPU."""
    params = llama_cpp.llama_model_default_params()
    params.vocab_only, params.devices = True, NO_DEVICES
    return load_model(path, params)


def metadata(model: Any, key: str) -> str | None:
    """Returns a loaded model's metadata value as text of up to 255 bytes, or None if absent."""
    buffer: Any = ctypes.create_string_buffer(256)
    found = llama_cpp.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer)) >= 0
    return buffer.value.decode(errors="replace") if found else None


def return_freed_memory() -> None:
    """Asks glibc, where it is the C library, to give freed memory back to the system.

    Loading a vocabulary leaves megabytes of holes, which it would otherwise keep.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
