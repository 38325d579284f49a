"""Sampling a whole batch in one call to the kernels' library."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p

from tokenloom.worker.sampling.sampler import Draw, Sampler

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
        packed = pack_draws(draws)
        tokens = (c_int64 * len(draws))()
        self._sample(packed, len(draws), self._size, self._tickets_address, self._threads, tokens)
        return [token if token >= 0 else None for token in tokens]


def pack_draws(draws: Sequence[Draw]) -> bytes:
    return b"".join(
        [
            _DRAW.pack(
                logits.ctypes.data,
                seed & _SEED_MASK,
                position,
                1 if params.is_greedy else min(params.top_k, _MOST_TOP_K),
                params.temperature,
                params.top_p,
                params.min_p,
            )
            for logits, params, seed, position in draws
        ]
    )
