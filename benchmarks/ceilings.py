"""Measures what no kernel can beat here: the cores' integer peak, and the memory's bandwidth.

python -m benchmarks.ceilings
"""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int64, c_void_p
from pathlib import Path
from statistics import median

import numpy as np

from setup import FLAGS, NATIVE, kernel_flags
from tokenloom.runtime.hardware import usable_cores
from tokenloom.worker.kernels.libraries import INSTRUCTION_SETS, runnable_sets

_BYTES = 2 << 30  # far more than any cache
_TRIES = 15


def main() -> None:
    threads = usable_cores()
    parts = np.ones(_BYTES, np.uint8)[: _BYTES // threads * threads].reshape(threads, -1)
    for name in runnable_sets():
        library = _build(name)
        multiply = ctypes.CFUNCTYPE(c_int64, c_int64, c_bool)(("multiply_for", library))
        for is_wide, weights in ((True, "8-bit"), (False, "smaller")):
            rate = _rate(multiply, [(10**7, is_wide)] * threads)
            print(f"{INSTRUCTION_SETS[name]}, {weights} weights: {rate} G products/s")
    read = ctypes.CFUNCTYPE(c_int64, c_void_p, c_int64)(("read_through", library))
    print(f"memory: {_rate(read, [(part.ctypes.data, len(part) - 256) for part in parts])} GB/s")


def _build(instruction_set: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_suffix(".cpp"), f"{folder}/{instruction_set}.so"
        flags = [*FLAGS, *kernel_flags(instruction_set), f"-I{NATIVE}", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", target], check=True)
        return ctypes.CDLL(target)


def _rate(work: Callable[..., int], arguments: list[tuple]) -> str:
    """Billions a second, with one thread for each tuple of arguments."""
    rates = []
    with ThreadPoolExecutor(len(arguments)) as pool:
        for _ in range(_TRIES):
            began = time.perf_counter()
            done = sum(pool.map(lambda each: work(*each), arguments))
            rates.append(done / (time.perf_counter() - began) / 1e9)
    return f"{median(rates):.0f} (at best {max(rates):.0f})"


if __name__ == "__main__":
    main()
