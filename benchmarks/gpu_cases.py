"""Running the cases of `gpu_check`: each in its own process, with a time limit.

A case prints its figures as lines of JSON. They are saved as they come, and then its verdict. So a
crash or a hang costs one case, and a later run can skip those that passed.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import gpu_devices

_LAST_LINES = 12  # of the log, shown after a failure


class Case(NamedTuple):
    name: str
    seconds: float
    arguments: Sequence[str | Path]  # of Python
    variables: Mapping[str, str] = {}
    shapes: Sequence[str] = ()  # the models that it reads
    devices: int = 1
    memory_mb: int | None = None  # of each RPC device


def report(**figures: Any) -> None:
    """In a case, hand over one row of figures."""
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps(rounded), flush=True)


class Runner:
    """Runs cases, and keeps results.jsonl and log.txt in `out`."""

    def __init__(
        self, out: Path, variables: Mapping[str, str], seconds: float, backend: str = "cpu"
    ) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._results, self._log = out / "results.jsonl", out / "log.txt"
        self._results.touch()
        self._variables, self._backend = variables, backend
        self._deadline = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def has_passed(self, case: Case) -> bool:
        rows = map(json.loads, self._results.read_text().splitlines())
        verdicts = [row["verdict"] for row in rows if row["case"] == case.name and "verdict" in row]
        return verdicts[-1:] == ["passed"]

    def run(self, case: Case) -> bool:
        """Whether it passed. Whatever it started is gone afterwards."""
        started, seconds = time.monotonic(), min(case.seconds, self.seconds_left)
        verdict = (
            self._on_devices(case, seconds) if seconds > 0 else "not started: no time was left"
        )
        self.save(case.name, {"verdict": verdict, "seconds": round(time.monotonic() - started, 1)})
        if verdict != "passed" and seconds > 0:
            for line in self._log.read_text(errors="replace").splitlines()[-_LAST_LINES:]:
                print(f"    {line[:200]}", flush=True)
        return verdict == "passed"

    def save(self, case: str, figures: Mapping[str, Any]) -> None:
        with self._results.open("a") as results:
            print(json.dumps({"case": case, **figures}), file=results)
        shown = (f"{k}={v}" for k, v in figures.items() if not isinstance(v, dict))
        print(f"{case}:", *shown, flush=True)

    def _on_devices(self, case: Case, seconds: float) -> str:
        wanted = (self._backend, case.devices, case.memory_mb, self._variables)
        try:
            with gpu_devices.provide(*wanted) as found:
                return self._execute(case, seconds, {**self._variables, **found, **case.variables})
        except ChildProcessError as error:
            return f"failed: {error}"

    def _execute(self, case: Case, seconds: float, variables: Mapping[str, str]) -> str:
        with self._log.open("a", buffering=1) as log:
            print(f"==== {case.name}", file=log)
            process = subprocess.Popen(
                [sys.executable, *case.arguments],
                env=variables,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
                start_new_session=True,
            )

            def read() -> None:
                for line in process.stdout or ():
                    if line.startswith('{"') and line.endswith("}\n"):
                        self.save(case.name, json.loads(line))
                    else:
                        log.write(line)

            reader = threading.Thread(target=read, daemon=True)
            reader.start()
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                return "out of time"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                reader.join(10)  # a cluster's processes hold the pipe until they have stopped
        return f"failed with status {code}" if code else "passed"
