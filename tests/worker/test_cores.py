"""Workers that divide a machine's cores while they compute."""

import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest

from tokenloom.runtime.hardware import CORES_VARIABLE
from tokenloom.worker import cores
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.cores import SharedCores
from tokenloom.worker.llama import context, sizing
from tokenloom.worker.llama.model import Model

CLAIM = """
from tokenloom.worker.cores import shared_cores
print(shared_cores()._row, flush=True)
input()
"""


@pytest.fixture
def table():
    with tempfile.TemporaryFile() as file:
        yield file.fileno()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(cores, "time", clock)
    return clock


def step(worker, threads):
    with worker.take(threads) as given:
        return given


@pytest.mark.parametrize(
    ("ours", "others", "given"),
    [
        (8, [], 8),
        (12, [], 12),
        (8, [8], 4),
        (8, [8, 8], 2),
        (4, [4], 4),
        (2, [2], 2),
        (8, [4, 4], 4),
        (4, [4, 8], 2),
        (1, [8, 8], 1),
    ],
)
def test_busy_workers_divide_eight_cores_by_their_threads(table, clock, ours, others, given):
    for row, threads in enumerate(others, 1):
        step(SharedCores(table, row, 8), threads)
    assert step(SharedCores(table, 0, 8), ours) == given


def test_cores_come_back_when_the_other_worker_is_idle(table, clock):
    ours, other = SharedCores(table, 0, 8), SharedCores(table, 1, 8)
    with other.take(8):
        clock.now += 4
        assert step(ours, 8) == 4
    clock.now += 0.01
    assert step(ours, 8) == 4
    clock.now += 0.1
    assert step(ours, 8) == 8


def test_cores_come_back_from_a_step_that_never_ends(table, clock):
    with SharedCores(table, 1, 8).take(8):
        clock.now += 5.1
        assert step(SharedCores(table, 0, 8), 8) == 8


def test_each_living_process_has_a_row_and_a_dead_ones_is_used_again(table):
    def start():
        return subprocess.Popen(
            [sys.executable, "-c", CLAIM],
            env={**os.environ, CORES_VARIABLE: str(table)},
            pass_fds=[table],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    with start() as first:
        assert first.stdout.readline() == b"0\n"
        with start() as second:
            assert second.stdout.readline() == b"1\n"
            first.kill()
            first.wait()
            assert start().communicate(b"\n")[0] == b"0\n"
            second.kill()


def test_a_context_decodes_on_its_part_with_the_same_result(tiny_model, table, clock, monkeypatch):
    ours, other = SharedCores(table, 0, 2), SharedCores(table, 1, 2)
    monkeypatch.setattr(context, "shared_cores", lambda: ours)
    config = WorkerConfig(kv_tokens=256, max_seqs=2, threads=2)
    opened = sizing.open_context(Model(tiny_model, None), config)

    def decode():
        batch = Batch()
        batch.add(0, 0, [1, 2, 3], 1)
        opened.memory.remove(0)
        return opened.decode(batch).copy(), llama_cpp.llama_n_threads_batch(opened.handle)

    with other.take(2):
        beside, fewer = decode()
    clock.now += 1
    alone, threads = decode()
    opened.close()
    assert (fewer, threads) == (1, 2)
    np.testing.assert_allclose(beside, alone, atol=1e-4)
