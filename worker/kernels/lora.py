"""LoRA adapters as our product kernel reads them, and which rows of a step have which."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.worker.backend import AdapterSet, Batch
from tokenloom.worker.kernels.extension import Extension

STRIP, _ADAPTED = 16, 1  # as in native/lora.h, whose structures these are


class _Delta(ctypes.Structure):
    _fields_ = (("down", c_void_p), ("up", c_void_p), ("rank", c_int32), ("scale", c_float))


class _Group(ctypes.Structure):
    _fields_ = (
        ("deltas", POINTER(_Delta)),
        ("rows", POINTER(c_int32)),
        ("count", c_int32),
        ("scale", c_float),
    )


class _Layout(ctypes.Structure):
    _fields_ = (("rows", c_int64), ("group_count", c_int64), ("groups", POINTER(_Group)))


class _Step(ctypes.Structure):
    _fields_ = (
        ("names", POINTER(c_char_p)),
        ("name_count", c_int64),
        ("layouts", _Layout * 2),
        ("scratch", c_void_p),
        ("most_rank", c_int64),
        ("outcomes", c_void_p),
    )


class Factors(NamedTuple):
    """What an adapter adds to a matrix, in our layout: `scale` times `up` times `down`."""

    down: NDArray[np.float16]
    up: NDArray[np.float16]
    scale: float

    @classmethod
    def of(cls, a: NDArray[Any], b: NDArray[Any], scale: float) -> "Factors":
        """Lays out `b @ a`. Each factor is scaled to a peak of 1, where halves are precise."""
        peaks = [float(np.abs(each).max()) or 1.0 for each in (a, b)]
        b = np.pad(b, ((0, 0), (0, -len(a) % STRIP)))
        return cls(_strips(a / peaks[0]), _strips(b / peaks[1]), scale * peaks[0] * peaks[1])

    @property
    def rank(self) -> int:
        """The rank, with the zeros that fill its last strip."""
        return len(self.down) * STRIP


class RowAdapters:
    """Adapters that our kernels apply row by row, so that any requests can share a step."""

    def __init__(self, extension: Extension, adapters: Mapping[str, Mapping[str, Factors]]) -> None:
        """`adapters` has, by digest, the factors for each matrix's name."""
        self._adapt, self._factors = extension.library.tokenloom_adapt, adapters
        names = sorted({name for factors in adapters.values() for name in factors})
        self._names = (c_char_p * len(names))(*map(str.encode, names))
        self._deltas = {
            digest: (_Delta * len(names))(*(_delta(factors.get(name)) for name in names))
            for digest, factors in adapters.items()
        }
        ranks = (each.rank for factors in adapters.values() for each in factors.values())
        self._most_rank = max(ranks, default=0)
        self._outcomes = np.zeros(len(names), np.uint8)

    @property
    def reached_every_matrix(self) -> bool:
        """Whether each matrix has been in a product, and always with one row for a token."""
        return bool((self._outcomes == _ADAPTED).all())

    @contextmanager
    def applied(self, _context: object, batch: Batch) -> Iterator[None]:
        """Gives each of a batch's rows its sequence's adapters, while the batch is decoded."""
        slots = batch.slots, [batch.slots[row] for row in batch.outputs]
        layouts = [self._layout(each, batch.adapters) for each in slots]
        uses = sum([len(batch.adapters.get(slot, ())) for slot in batch.slots])
        scratch = np.empty(uses * self._most_rank, np.float32)
        step = _Step(self._names, len(self._names), tuple(layouts))
        step.scratch, step.most_rank = scratch.ctypes.data, self._most_rank
        step.outcomes = self._outcomes.ctypes.data
        self._adapt(ctypes.byref(step) if uses else None)
        try:
            yield
        finally:
            self._adapt(None)

    def _layout(self, slots: Sequence[int], adapters: Mapping[int, AdapterSet]) -> _Layout:
        rows: dict[tuple[str, float], list[int]] = {}
        for row, slot in enumerate(slots):
            for adapter in adapters.get(slot, ()):
                rows.setdefault(adapter, []).append(row)
        groups = [
            _Group(self._deltas[digest], (c_int32 * len(own))(*own), len(own), scale)
            for (digest, scale), own in sorted(rows.items())
        ]
        return _Layout(len(slots), len(groups), (_Group * len(groups))(*groups))


def _strips(matrix: NDArray[Any]) -> NDArray[np.float16]:
    padded = np.pad(matrix, ((0, -len(matrix) % STRIP), (0, 0)))
    strips = padded.reshape(-1, STRIP, matrix.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(strips, np.float16)


def _delta(factors: Factors | None) -> _Delta:
    if factors is None:
        return _Delta()
    return _Delta(factors.down.ctypes.data, factors.up.ctypes.data, factors.rank, factors.scale)
