"""Comparing each of our kernels with ggml's on a small problem, before any model trusts them."""

import numpy as np
from numpy.typing import NDArray

from tokenloom.worker.kernels.extension import WEIGHT_TYPES, Extension
from tokenloom.worker.kernels.graph import F16, I32, Graph
from tokenloom.worker.kernels.libraries import KernelsUnavailable

_TOLERANCE = 0.03  # both sides round their activations to bytes
_THREADS = 2


def check_kernels(extension: Extension) -> None:
    """Compares our kernels' results with ggml's, for each weight type and each operation.

    Raises `KernelsUnavailable`, naming the first kernel that disagrees.
    """
    for name, kind in WEIGHT_TYPES.items():
        _check_weights(extension, name, kind)
    with extension.taking_weights(set(), for_encoder=True):
        _check_weights(extension, "F16 in an encoder", F16)
    for name in ("F16", "Q8_0"):
        _check_attention(extension, name)
    _check_rowwise(extension)


def _check_weights(extension: Extension, name: str, kind: int) -> None:
    weights = _noise(2, 35, 256)
    with Graph() as graph:
        experts = graph.tensor(np.arange(3).reshape(3, 1) % 2, I32)
        nodes = (
            ("mul_mat", weights[0], [graph.tensor(_noise(37, 256))]),
            ("mul_mat_id", weights, [graph.tensor(_noise(3, 1, 256)), experts]),
            ("get_rows", weights[0], [graph.tensor(np.array([0, 34]), I32)]),
        )
        for operation, values, inputs in nodes:
            ours, stock = (
                graph.compute(operation, graph.tensor(values, kind, at), *inputs, threads=_THREADS)
                for at in (extension.buffer_type, None)
            )
            _compare(f"{operation} at {name}", ours, stock)


def _check_attention(extension: Extension, cache_type: str) -> None:
    tokens, cells, size = 5, 96, 64
    sees = np.tri(tokens, cells, 70, dtype=bool) | np.eye(tokens, cells, 90, dtype=bool)
    with Graph() as graph:
        q, mask = graph.tensor(_noise(4, tokens, size)), np.where(sees, 0, -np.inf)
        k, v = (graph.tensor(each, WEIGHT_TYPES[cache_type]) for each in _noise(2, 2, cells, size))
        arguments = (q, k, v, graph.tensor(mask, F16), size**-0.5, 0.0, 0.0)
        before, results = extension.attention_count, []
        for takes in (True, False):
            extension.take_attention(takes)
            results.append(graph.compute("flash_attn_ext", *arguments, threads=_THREADS))
    if extension.attention_count != before + 1:
        raise KernelsUnavailable("ggml does not hand attention to them")
    _compare(f"attention at {cache_type}", *results)


def _check_rowwise(extension: Extension) -> None:
    with Graph() as graph:
        x = graph.tensor(3 * _noise(5, 100) + 1)
        for operation, arguments in (("gelu", [x]), ("norm", [x, 1e-5])):
            results = []
            for takes in (True, False):
                extension.take_attention(takes)
                results.append(graph.compute(operation, *arguments, threads=_THREADS))
            _compare(operation, *results)


def _compare(what: str, ours: NDArray[np.float32], stock: NDArray[np.float32]) -> None:
    error = float(np.linalg.norm(ours - stock) / np.linalg.norm(stock))
    if not error < _TOLERANCE:
        raise KernelsUnavailable(f"their {what} differs from ggml's by {error:.0%}")


def _noise(*shape: int) -> NDArray[np.float64]:
    """Returns fixed values with no short period. numpy.random would stay in a worker's memory."""
    return np.sin(np.arange(np.prod(shape), dtype=float).reshape(shape) ** 1.5)
