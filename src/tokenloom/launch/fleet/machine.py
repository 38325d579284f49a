"""This machine as the site of a fleet: its memory, and workers as children."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tokenloom.launch.cluster_file.contents import ClusterFile, ModelEntry
from tokenloom.launch.commands import EXPLAINED_EXIT, LAST_WORDS_VARIABLE, start_command
from tokenloom.launch.fleet.allotment import HOST
from tokenloom.launch.fleet.memory_plan import plan_memory
from tokenloom.launch.fleet.site import Exit, Plan, WorkerPlan
from tokenloom.launch.fleet.surveys import Surveys
from tokenloom.protocol.survey import Survey
from tokenloom.runtime.hardware import available_memory, decoding_threads
from tokenloom.runtime.lifecycle import worker_name

_SERVICES_BYTES = 384 << 20  # the launcher, the router, the detokenizer and the frontend
# OpenMP's threads would spin through the turns of another model's.
_SHARING_CORES = {"GOMP_SPINCOUNT": "10000"}


class _Worker:
    def __init__(self, name: str, arguments: Sequence[str], variables: dict[str, str]) -> None:
        descriptor, self._last_words = tempfile.mkstemp(prefix="tokenloom-")
        os.close(descriptor)
        variables = variables | {LAST_WORDS_VARIABLE: self._last_words}
        self._child = start_command(name, "worker", *arguments, **variables)
        self.name = worker_name(self._child.process.pid)
        self.terminate, self.kill = self._child.process.terminate, self._child.process.kill

    def poll(self) -> Exit | None:
        if (status := self._child.process.poll()) is None:
            return None
        words = Path(self._last_words).read_text(errors="replace")
        is_explained = status == EXPLAINED_EXIT and bool(words)
        return Exit(words if is_explained else self._child.describe_exit(), is_explained)

    def close(self) -> None:
        self._child.stop()
        Path(self._last_words).unlink(missing_ok=True)


class Machine:
    """Plans workers for the memory that was free when it was made, and starts them."""

    def __init__(self, shared_arguments: Sequence[str] = ()) -> None:
        """`shared_arguments` are every worker's, such as its router's address."""
        self._shared_arguments = shared_arguments
        self._host_bytes = max(available_memory() - _SERVICES_BYTES, 0)
        self._gpu_bytes: dict[str, float] = {}  # as first seen, which is before we took any
        self._threads = decoding_threads()
        self._surveys = Surveys()
        self._variables: dict[str, str] = {}
        self._latest: tuple[object, Plan] = None, Plan()

    @property
    def is_looking(self) -> bool:
        """Whether a plan may be about to change."""
        return self._surveys.is_busy

    def plan(self, file: ClusterFile) -> Plan:
        """Returns the plan for a file, as far as its models have been looked at."""
        self._surveys.poll()
        in_order = sorted(file.models.values(), key=lambda entry: entry.rule.is_on_demand)
        found = {entry.name: self._surveys.latest(entry) for entry in in_order}
        if self._latest[0] != (file, found):
            for survey in (each for each in found.values() if isinstance(each, Survey)):
                for name, (free, _) in survey.gpu_memory.items():
                    self._gpu_bytes.setdefault(name, free)
            megabytes = file.launch.total_memory_mb
            capacity = {HOST: megabytes << 20 if megabytes else self._host_bytes, **self._gpu_bytes}
            self._latest = (file, found), plan_memory(file.models, found, capacity, self._threads)
        return self._latest[1]

    def look_again(self, entry: ModelEntry) -> None:
        """Has a model's files looked at again."""
        self._surveys.renew(entry)

    def keep_only(self, file: ClusterFile) -> None:
        """Forgets the models of any other file."""
        self._surveys.keep_only(file.models.values())
        is_shared = len(file.models) > 1 and not _SHARING_CORES.keys() & os.environ.keys()
        self._variables = _SHARING_CORES if is_shared else {}

    def start(self, entry: ModelEntry, plan: WorkerPlan) -> _Worker:
        """Starts a worker."""
        arguments = [*self._shared_arguments, *plan.arguments]
        return _Worker(f"a worker of {entry.name!r}", arguments, self._variables)

    def close(self) -> None:
        """Stops any look at a model."""
        self._surveys.keep_only(())
