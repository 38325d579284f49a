"""The sizes of a context's buffers on each device, as llama.cpp itself counts them."""

import ctypes
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_size_t, c_void_p
from typing import Any, NamedTuple

from tokenloom.models.llama.library import c_function, cpu_device
from tokenloom.runtime.hardware import format_size
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.devices import Gpu
from tokenloom.worker.llama.model import Model

# llama.cpp gives them only as a std::map. These are the words that hold the root of its tree, and a
# node's children, in libc++ and in libstdc++. In both, a node's entry follows four words.
_ROOT, _CHILDREN = (1, (0, 1)) if sys.platform == "darwin" else (2, (2, 3))
_ENTRY = 4


class _Map(ctypes.Structure):
    _fields_ = (("words", c_size_t * 6),)


_breakdown = c_function("_Z26llama_get_memory_breakdownPK13llama_context", _Map, c_void_p)
_delete = c_function("_ZdlPv", None, c_void_p)
_is_host = c_function("ggml_backend_buft_is_host", c_bool, c_void_p)
_device_of = c_function("ggml_backend_buft_get_device", c_void_p, c_void_p)


class Buffers(NamedTuple):
    """The bytes of weights, state and compute buffers on one device."""

    weights: int = 0
    state: int = 0  # the KV cache, and recurrent state
    compute: int = 0

    def plus(self, other: "Buffers") -> "Buffers":
        """Returns the sum of the two, field by field."""
        return Buffers(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


Footprint = dict[Gpu | None, Buffers]  # the host's are under None


def measure_buffers(*contexts: Context) -> Footprint:
    """Returns what the contexts hold on each device, or would if their models are only outlines."""
    footprint: Footprint = dict.fromkeys([*contexts[0].model.placement.gpus, None], Buffers())
    for number, context in enumerate(contexts):
        is_counted = any(other.model is context.model for other in contexts[:number])
        for place, part in buffers_of(context.model, context.handle):
            footprint[place] = footprint[place].plus(
                part._replace(weights=0) if is_counted else part
            )
        # The breakdown leaves out the logits.
        logits = 4 * context.max_outputs * context.vocabulary_size
        footprint[None] = footprint[None].plus(Buffers(compute=logits))
    return footprint


def buffers_of(model: Model, handle: Any) -> Iterator[tuple[Gpu | None, Buffers]]:
    """Yields the buffers of a `llama_context` and its model, each with its place."""
    for buffer_type, buffers in _entries(_breakdown(handle).words[_ROOT]):
        yield from _locate(model, buffer_type, buffers)


def describe_footprint(footprint: Footprint) -> str:
    """Returns one line for the log, with the weights, cache and buffers on each device."""
    return "; ".join(
        f"{gpu.name if gpu else 'the host'} has {format_size(weights)} of weights, "
        f"{format_size(state)} of cache and {format_size(compute)} of buffers"
        for gpu, (weights, state, compute) in footprint.items()
    )


def _entries(node: int) -> Iterator[tuple[int, Buffers]]:
    """Reads the tree under `node`, and frees it."""
    if node:
        pointer: Any = ctypes.cast(node, POINTER(c_size_t))
        words = pointer[: _ENTRY + 1 + len(Buffers._fields)]
        _delete(node)
        yield words[_ENTRY], Buffers(*words[_ENTRY + 1 :])
        for child in _CHILDREN:
            yield from _entries(words[child])


def _locate(
    model: Model, buffer_type: int, buffers: Buffers
) -> Iterator[tuple[Gpu | None, Buffers]]:
    placement, device = model.placement, _device_of(buffer_type)
    if _is_host(buffer_type) or device in (None, cpu_device()):
        yield None, buffers
    elif owners := [gpu for gpu in placement.gpus if gpu.handle == device]:
        yield owners[0], buffers
    elif model.splits_tensors:  # over one device that stands for all the GPUs
        shares = placement.shares or (1,) * len(placement.gpus)
        for gpu, share in zip(placement.gpus, shares, strict=True):
            weights, state = (int(size * share / sum(shares)) for size in buffers[:2])
            yield gpu, Buffers(weights, state, buffers.compute)
    else:  # an accelerator in host memory, such as BLAS
        yield None, buffers
