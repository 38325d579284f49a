"""Dividing a machine's cores among those of its workers that are computing at the moment.

ggml's threads wait for each other by spinning, so more threads than cores is far slower than
an even division. A table in shared memory has a row for each worker: the threads that it wants,
and until when. No worker ever waits for another.
"""

import fcntl
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np

from tokenloom.runtime.hardware import CORES_VARIABLE, decoding_threads

_ROWS = 1024
_TABLE_BYTES = 2 * _ROWS * 8
_STEP_SECONDS = 5.0  # the longest that a worker which dies in a step keeps its part
_BETWEEN_STEPS_SECONDS = 0.05


class SharedCores:
    """One worker's row of the table."""

    def __init__(self, descriptor: int, row: int, cores: int) -> None:
        self._row, self._cores = row, cores
        os.ftruncate(descriptor, _TABLE_BYTES)
        self._memory = mmap.mmap(descriptor, _TABLE_BYTES)
        self._threads, self._until = np.frombuffer(self._memory).reshape(2, _ROWS)
        self._until[row] = 0

    @contextmanager
    def take(self, threads: int) -> Iterator[int]:
        """Yields how many of the `threads` that it wants this worker should use for one step."""
        now = time.monotonic()
        self._threads[self._row], self._until[self._row] = threads, now + _STEP_SECONDS
        wanted = max(int(self._threads[self._until > now].sum()), threads)
        cores = max(self._cores, threads)  # alone, it has as many as it was told to
        try:
            yield max(1, min(threads, threads * cores // wanted))
        finally:
            self._until[self._row] = time.monotonic() + _BETWEEN_STEPS_SECONDS


@cache
def shared_cores() -> SharedCores | None:
    """Returns this process's row, or None if it was given no table or the table is full."""
    if descriptor := os.environ.pop(CORES_VARIABLE, None):
        for row in range(_ROWS):
            with suppress(BlockingIOError, PermissionError):  # a living process has that row
                fcntl.lockf(int(descriptor), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
                return SharedCores(int(descriptor), row, decoding_threads())
    return None
