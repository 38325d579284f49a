"""Prints each bound's time and memory at a tenth of it and at it, and the time to refuse more.

python -m benchmarks.limits [--only NAME]   # on Linux
"""

import io
import os
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import cyclopts
import psutil

from benchmarks.limits.bounds import Attempt, Holding, Input
from benchmarks.limits.holdings import HOLDINGS
from benchmarks.limits.inputs import INPUTS
from tests.support.processes import Cluster

BOUNDS = INPUTS | HOLDINGS
_MEMORY_CAP = 4 << 30  # of each process


class Meter:
    """The most memory that any of the cluster's processes has gained, or else this process."""

    def __init__(self) -> None:
        for pid in self._pids():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        self._before = self._peaks()

    def megabytes(self) -> float:
        return max(peak - self._before.get(pid, 0) for pid, peak in self._peaks().items()) / 1e6

    def _peaks(self) -> dict[int, int]:
        peaks = {}
        for pid in self._pids():
            with suppress(OSError, IndexError):  # it has just ended
                status = Path(f"/proc/{pid}/status").read_text()
                peaks[pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        return peaks

    def _pids(self) -> list[int]:
        return [child.pid for child in psutil.Process().children(recursive=True)] or [os.getpid()]


def _attempts(bound: Input | Holding, cluster: Cluster) -> Iterator[Attempt]:
    """Yields attempts to warm up, at a tenth, at the limit, and then past it."""
    act = bound.start(cluster)
    if isinstance(bound, Input):
        sizes = max(1, bound.limit // 100), bound.limit // 10, bound.limit - bound.slack
        yield from map(act, (*sizes, bound.limit + bound.slack + 1))
        return
    count = bound.fitting or bound.limit
    tenth = max(1, count // 10)
    counts = [1, tenth, count - tenth - 1] + [1] * (count // 10 + 5)
    yield from (partial(act, each) for each in counts)


def measure(name: str) -> str:
    """Returns a bound's row of the table. Raises if it is not where or what it should be."""
    bound = BOUNDS[name]
    is_input, cells, seconds = isinstance(bound, Input), [], 0.0
    with redirect_stdout(io.StringIO()), Cluster() as cluster:
        attempts = _attempts(bound, cluster)
        next(attempts)()
        meter = Meter()
        for _ in ("a tenth", "the limit"):
            took, refusal = _time(next(attempts))
            assert not refusal or (is_input and bound.inside and bound.inside in refusal), refusal
            seconds = took if is_input else seconds + took
            cells.append(f"{1000 * seconds:,.0f} ms, {meter.megabytes():,.0f} MB")
        took, refusal = next((each for each in map(_time, attempts) if each[1]), (0, "accepted"))
        words = (bound.past,) if bound.past else (f"{bound.limit:,}", str(bound.limit))
        assert any(word in refusal for word in words), refusal
    return f"| {name} | {bound.limit:,} | {' | '.join(cells)} | {1000 * took:,.0f} ms |"


def _time(attempt: Attempt) -> tuple[float, str]:
    started = time.perf_counter()
    refusal = attempt()
    return time.perf_counter() - started, refusal


def main(*, only: tuple[str, ...] = ()) -> None:
    """Exits with 1 if anything inside a bound fails, or a refusal does not name its bound.

    Parameters
    ----------
    only
        Try just the bounds with these names.
    """
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    print("| bound | limit | at a tenth | at the limit | refused in |\n|---|---|---|---|---|")
    has_failed = False
    for name in only or BOUNDS:
        with ProcessPoolExecutor(1) as fresh:
            try:
                print(fresh.submit(measure, name).result(), flush=True)
            except Exception as error:
                print(f"| {name} | FAILED: {error!r:.500} |", flush=True)
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    cyclopts.run(main)
