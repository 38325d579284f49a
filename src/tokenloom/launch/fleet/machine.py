"""This machine as the site of a fleet: its memory, and workers as children."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace

from tokenloom.launch.cluster_file.contents import ClusterFile, ModelEntry
from tokenloom.launch.fleet.allotment import HOST
from tokenloom.launch.fleet.local_worker import LocalWorker
from tokenloom.launch.fleet.memory_plan import plan_memory
from tokenloom.launch.fleet.site import Plan, WorkerPlan
from tokenloom.launch.fleet.surveys import Surveys
from tokenloom.protocol.survey import Survey
from tokenloom.runtime.hardware import available_memory, decoding_threads

_SERVICES_BYTES = 384 << 20  # the launcher, the router, the detokenizer and the frontend
_SPARE_AFTER_SECONDS = 1.0  # so that its imports do not slow the answer that a load was for


class Machine:
    """Plans workers for the memory that was free when it was made, and starts them."""

    def __init__(self, shared_arguments: Sequence[str] = ()) -> None:
        """`shared_arguments` say where every worker's router is. Without them, it only plans."""
        self._shared_arguments = shared_arguments
        self._host_bytes = max(available_memory() - _SERVICES_BYTES, 0)
        self._gpu_bytes: dict[str, float] = {}  # as first seen, which is before we took any
        self._threads = decoding_threads()
        self._surveys = Surveys(will_serve=bool(shared_arguments))
        self._cores = tempfile.TemporaryFile()  # noqa: SIM115 (until `close`)
        self._wants_kernels = False
        self._spare: LocalWorker | None = None
        self._wants_spare, self._spare_due = False, 0.0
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
        pending = frozenset(
            name for name, each in file.models.items() if self._surveys.is_due(each)
        )
        return replace(self._latest[1], pending=pending)

    def look_again(self, entry: ModelEntry) -> None:
        """Has a model's files looked at again."""
        self._surveys.renew(entry)

    def keep_only(self, file: ClusterFile) -> None:
        """Forgets the models of any other file."""
        self._surveys.keep_only(file.models.values())
        self._wants_spare = any(each.rule.is_on_demand for each in file.models.values())
        wants_kernels = all(each.worker.kernels != "stock" for each in file.models.values())
        if wants_kernels != self._wants_kernels or not self._wants_spare:
            self._drop_spare()
        self._wants_kernels = wants_kernels

    def keep_spare(self, is_quiet: bool) -> None:
        """Starts the process for the next worker, if models load on demand and none is loading."""
        now = time.monotonic()
        if self.is_looking or not is_quiet:
            self._spare_due = now + _SPARE_AFTER_SECONDS
        elif self._wants_spare and self._spare is None and now >= self._spare_due:
            # With a GPU, starting ggml for the kernels could take some of its memory.
            early = self._wants_kernels and not self._gpu_bytes
            self._spare = LocalWorker(self._cores.fileno(), kernels=early)

    def start(self, entry: ModelEntry, plan: WorkerPlan) -> LocalWorker:
        """Starts a worker."""
        arguments = ["worker", *self._shared_arguments, *plan.arguments]
        if self._spare and self._spare.poll():
            self._drop_spare()
        if self._spare and entry.rule.is_on_demand:
            worker, self._spare = self._spare, None
            worker.begin(arguments)
        else:
            worker = LocalWorker(self._cores.fileno(), arguments)
        worker.call(f"a worker of {entry.name!r}")
        return worker

    def close(self) -> None:
        """Stops the spare process, and any look at a model."""
        self._surveys.keep_only(())
        self._drop_spare()
        self._cores.close()

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None
