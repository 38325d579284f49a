"""Sampling a whole batch in one call to the kernels' library."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p

import numpy as np

from tokenloom.protocol.options import GenerationOptions
from tokenloom.worker.sampling.sampler import Draw, Drawing, Logits, PlannedDraw, Sampler

_DRAW = struct.Struct("PQqqddd")  # `Draw` in kernels/native/sampling.h
_SEED_MASK = 2**64 - 1
_MOST_TOP_K = 2**63 - 1  # the wire's integers go further


class NativeSampler(Sampler):
    """Gives the tokens that `Sampler` does. Rows must be contiguous, as llama.cpp's are."""

    def __init__(self, vocabulary_size: int, library: ctypes.CDLL, threads: int) -> None:
        super().__init__(vocabulary_size)
        prototype = ctypes.CFUNCTYPE(None, c_char_p, c_int64, c_int64, c_void_p, c_int64, c_void_p)
        self._sample = prototype(("tokenloom_sample", library))
        self._threads = threads
        self._tickets_address = self._tickets.ctypes.data

    def sample_batch(self, draws: Sequence[Draw]) -> list[int | None]:
        """Returns a token for each draw, or None where no token is allowed."""
        return self._sample_packed(pack_draws(draws), len(draws))

    def prepare(self, draws: Sequence[PlannedDraw]) -> Drawing:
        """Packs the draws now, and returns the function that samples them from the logits."""
        packed = bytearray().join([_pack(*draw) for draw in draws])
        rows = np.frombuffer(packed, np.int64)[:: _DRAW.size // 8]

        def draw(logits: Logits) -> list[int | None]:
            rows[:] = logits.ctypes.data + rows * logits.strides[0]
            return self._sample_packed(bytes(packed), len(draws))

        return draw

    def _sample_packed(self, packed: bytes, count: int) -> list[int | None]:
        tokens = (c_int64 * count)()
        self._sample(packed, count, self._size, self._tickets_address, self._threads, tokens)
        return [token if token >= 0 else None for token in tokens[:]]


def pack_draws(draws: Sequence[Draw]) -> bytes:
    """Lays draws out as the native sampler reads them."""
    return b"".join([_pack(draw.logits.ctypes.data, *draw[1:]) for draw in draws])


def _pack(address: int, options: GenerationOptions, seed: int, position: int) -> bytes:
    top_k = 1 if options.is_greedy else min(options.top_k, _MOST_TOP_K)
    filters = options.temperature, options.top_p, options.min_p
    return _DRAW.pack(address, seed & _SEED_MASK, position, top_k, *filters)
