"""The native sampler on every instruction set, against the NumPy one."""

import numpy as np
import pytest

from tests.worker.test_sampling import MODES
from tokenloom.protocol.options import GenerationOptions
from tokenloom.worker.sampling.noise import make_tickets
from tokenloom.worker.sampling.sampler import Draw, Sampler

EXTREMES = [{"temperature": 0}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 2e-6}]
EXTREMES += [{"top_k": 256}, {"top_k": 257}, {"top_k": 2**64 - 1}, {"temperature": 100.0}]


def assert_same_tokens(host, rows):
    size = len(rows[0])
    draws = [
        Draw(row, GenerationOptions(**mode), seed, position)
        for position, row in enumerate(rows)
        for mode in (*MODES, *EXTREMES)
        for seed in (7, -1)
    ]
    tokens = host.sample(draws, make_tickets(max(size, 4)))
    assert tokens == Sampler(size).sample_batch(draws)
    return tokens


@pytest.mark.parametrize("size", [1, 2, 63, 1000, 3001])
def test_it_gives_the_same_tokens(host, size):
    rows = (np.random.RandomState(size).randn(4, size) * 2.5).astype(np.float32)
    rows[1, 1::2] = -np.inf
    rows[2] = rows[2].round(1) if size < 256 else rows[2]  # ties go to the lower id
    assert None not in assert_same_tokens(host, rows)


def test_a_broken_row_gives_no_token_and_harms_no_other(host):
    rows = np.zeros((4, 333), np.float32) - np.arange(333, dtype=np.float32)
    rows[0], rows[1, 332], rows[2, 5] = -np.inf, np.nan, np.inf
    tokens = np.reshape(assert_same_tokens(host, rows), (4, -1))
    assert set(tokens[:3].flat) == {None} and None not in tokens[3].tolist()
