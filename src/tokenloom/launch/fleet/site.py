"""Where a fleet's workers run: on this machine, or on a Ray cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenloom.launch.cluster_file.contents import ClusterFile, ModelEntry
from tokenloom.protocol.tasks import ModelTask

Room = Mapping[str, float]  # so much of each place, such as the host's memory or a GPU's


@dataclass(frozen=True)
class WorkerPlan:
    """How one worker is started, and the room that it takes."""

    arguments: tuple[str, ...]  # of `tokenloom worker`
    room: Room
    identity: str  # a running worker that has another is replaced


@dataclass(frozen=True)
class ModelPlan:
    """A model's workers. Without any, it either has a problem or is still being looked at."""

    workers: tuple[WorkerPlan, ...] = ()
    problem: str = ""
    task: ModelTask = "generate"
    takes_images: bool = False
    is_spilled: bool = False  # from its GPUs to the CPU, wholly or in part
    path: str = ""  # of its file, if that is on the routers' machine


@dataclass(frozen=True)
class Plan:
    """The room that there is, and each model's part of it."""

    capacity: Room = field(default_factory=dict)
    models: Mapping[str, ModelPlan] = field(default_factory=dict)
    pending: frozenset[str] = frozenset()  # the models that are being looked at


class Exit(NamedTuple):
    """How a worker ended."""

    reason: str
    is_explained: bool  # by the worker itself, so that another try would end alike


class Process(Protocol):
    """A worker that has been started. No method waits, except `close`."""

    @property
    def name(self) -> str:
        """Its name in a router's status, or an empty one until that is known."""

    def poll(self) -> Exit | None:
        """Returns how it ended, if it has."""

    def terminate(self) -> None:
        """Tells it to hand over its requests and exit."""

    def kill(self) -> None:
        """Ends it at once."""

    def close(self) -> None:
        """Ends it if it still runs, and frees what it holds."""


class Site(Protocol):
    """Plans and starts workers. No method waits."""

    @property
    def is_looking(self) -> bool:
        """Whether any model is yet to be looked at, so that a plan may be about to change."""

    def plan(self, file: ClusterFile) -> Plan:
        """Returns the plan for a file, as far as its models have been looked at. It is polled."""

    def look_again(self, entry: ModelEntry) -> None:
        """Has the next `plan` see whether a model's files have changed, or its problem has gone."""

    def keep_only(self, file: ClusterFile) -> None:
        """Forgets what it knows for any other file, and gets ready for this one."""

    def start(self, entry: ModelEntry, plan: WorkerPlan) -> Process:
        """Starts a worker."""

    def close(self) -> None:
        """Stops whatever it runs beside the workers."""
