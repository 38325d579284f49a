"""A model's LoRA adapters in llama.cpp, which applies one set of them to a whole batch."""

import ctypes
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llama_cpp

from tokenloom.models.llama.header import check_complete
from tokenloom.models.llama.library import take_error
from tokenloom.protocol.adapters import Adapter
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.adapter_flags import AdapterFlag
from tokenloom.worker.backend import AdapterSet, Batch
from tokenloom.worker.llama.model import Model


class Adapters:
    """The adapters of --lora, loaded beside a model."""

    def __init__(self, model: Model, flags: Sequence[AdapterFlag]) -> None:
        """Loads each file, or raises `StartupError` if it is not an adapter for this model."""
        self.offered = tuple(map(describe_adapter, flags))
        self._handles = {
            adapter.digest: _load(model, flag)
            for adapter, flag in zip(self.offered, flags, strict=True)
        }
        self._applied: AdapterSet = ()

    @contextmanager
    def applied(self, context: Any, batch: Batch) -> Iterator[None]:
        """Gives a context the adapters of a batch, all of whose sequences have the same ones."""
        adapters = batch.adapters.get(batch.slots[0], ())
        if adapters != self._applied:
            pointers: Any = llama_cpp.llama_adapter_lora_p_ctypes * len(adapters)
            handles = pointers(*(self._handles[digest] for digest, _ in adapters))
            scales = (ctypes.c_float * len(adapters))(*(scale for _, scale in adapters))
            llama_cpp.llama_set_adapters_lora(context, handles, len(adapters), scales)
            self._applied = adapters
        yield

    def close(self) -> None:
        """Frees the adapters, which no context may have any more."""
        for handle in self._handles.values():
            llama_cpp.llama_adapter_lora_free(handle)


def describe_adapter(flag: AdapterFlag) -> Adapter:
    """Returns what routers are told of an adapter. Raises `StartupError` for a bad file."""
    if flag.path.is_dir() or flag.path.suffix == ".safetensors":
        raise StartupError(
            f"--lora takes a GGUF file; make one from {flag.path} with llama.cpp's "
            "convert_lora_to_gguf.py"
        )
    check_complete(flag.path)
    with flag.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return Adapter(flag.name, digest, flag.default_scale)


def _load(model: Model, flag: AdapterFlag) -> Any:
    handle: Any = llama_cpp.llama_adapter_lora_init(model.handle, os.fsencode(flag.path))
    if not handle:
        raise StartupError(
            f"cannot load the adapter {flag.path} ({take_error()}); give --lora one that was "
            f"trained on {model.name}"
        )
    if llama_cpp.llama_adapter_get_alora_n_invocation_tokens(handle):
        raise StartupError(f"{flag.path} is an activated LoRA, which cannot be used; leave it out")
    return handle
