"""A Ray cluster as the site of a fleet."""

import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os.path import exists, isabs
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError

from tokenloom import ray_workers
from tokenloom.launch.cluster_file.contents import ClusterFile, ModelEntry
from tokenloom.launch.commands import as_flags
from tokenloom.launch.fleet.allotment import total
from tokenloom.launch.fleet.site import ModelPlan, Plan, Process, Room, WorkerPlan
from tokenloom.launch.fleet.surveys import Surveys
from tokenloom.launch.roles import with_roles
from tokenloom.protocol.survey import Survey
from tokenloom.ray_fleet.actors import Actor, Label, labelled
from tokenloom.ray_fleet.room import (
    CPU,
    GPU,
    ROUNDING,
    count_workers,
    lack_of_room,
    room_of,
)
from tokenloom.worker.config import NO_PROJECTOR, WorkerConfig

log = logging.getLogger(__name__)

_NODES_SECONDS, _CLOSE_SECONDS = 1.0, 3.0
_LOST_NODE_SECONDS = 10.0  # for its workers to be missed, or others would be let go in their place


class RaySite:
    """Plans workers for the CPUs and GPUs of a Ray cluster's nodes, and starts them as actors."""

    def __init__(self, file: ClusterFile, handshakes: Sequence[str]) -> None:
        """`file` has the settings that no reload changes. Ray must be connected."""
        self.is_in_charge = False  # since a router has taken this launcher's orders
        self._handshakes = list(handshakes)
        self._wait_seconds = file.launch.wait_seconds
        self._shared_arguments = [
            *(f"--connect={address}" for address in handshakes),
            *([f"--key={file.launch.key.absolute()}"] if file.launch.key else []),
            f"--log-level={file.logs.log_level}",
            f"--log-format={file.logs.log_format}",
        ]
        self._surveys = Surveys(will_serve=False)
        self._is_visible: dict[str, bool] = {}  # by source
        self._surveyed: set[str] = set()  # the models that have had a source on this machine
        self._workers: list[Actor] = []
        self._latest: tuple[object, Plan] = None, Plan()
        self._warnings: set[str] = set()
        self._seen: dict[str, tuple[Room, float]] = {}  # each node, and when it was last alive
        self._look_at_nodes()
        self._is_closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch_nodes, name="nodes", daemon=True)
        self._watcher.start()

    @property
    def is_looking(self) -> bool:
        """Whether a plan may be about to change."""
        return self._surveys.is_busy

    def plan(self, file: ClusterFile) -> Plan:
        """Returns the plan for a file, on the nodes that there are now."""
        self._surveys.poll()
        subjects = {n: _files_of(e) for n, e in file.models.items() if self._can_survey(e)}
        found = {name: self._surveys.latest(each) for name, each in subjects.items()}
        if self._latest[0] != (known := (file, found, self._nodes)):
            self._latest = known, Plan(models=self._plan_models(*known))
        pending = frozenset(name for name, each in subjects.items() if self._surveys.is_due(each))
        return replace(self._latest[1], capacity=self._capacity, pending=pending)

    def look_again(self, entry: ModelEntry) -> None:
        """Has a model's files looked at again, if this machine has them."""
        self._is_visible.pop(entry.keys.source, None)
        if self._can_survey(entry):
            self._surveys.renew(_files_of(entry))

    def keep_only(self, file: ClusterFile) -> None:
        """Forgets the models of any other file."""
        self._surveys.keep_only([_files_of(each) for each in file.models.values()])
        self._surveyed &= file.models.keys()

    def start(self, entry: ModelEntry, plan: WorkerPlan) -> Process:
        """Asks Ray for a worker."""
        room, nonce = dict(plan.room), secrets.token_hex(4)
        label = Label(entry.name, room, self._handshakes, plan.identity, nonce)
        actor = msgspec.json.encode(label).decode(), room[CPU], room.get(GPU, 0), plan.arguments
        return self._follow(label, lambda: ray_workers.start_actor(*actor))

    def left_running(self) -> list[tuple[str, WorkerPlan, Process]]:
        """Returns the workers of earlier launchers, each with its model's name and its plan."""
        self.is_in_charge = True
        found = [
            (
                label.model,
                WorkerPlan((), label.room, label.identity),
                self._follow(label, partial(ray.get_actor, name)),
            )
            for name, label in labelled(self._handshakes)
        ]
        log.info("in charge, with %d workers that were running already", len(found))
        return found

    def close(self) -> None:
        """Stops its threads and any look at a model. The workers go on."""
        self._surveys.keep_only(())
        self._is_closed.set()
        for worker in self._workers:
            worker.release()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in (self._watcher, *(each.thread for each in self._workers)):
            thread.join(max(deadline - time.monotonic(), 0))

    def _follow(self, label: Label, find: Callable[[], Any]) -> Process:
        worker = Actor(label, find, self._wait_seconds, self._is_overbooked)
        self._workers = [*(each for each in self._workers if not each.poll()), worker]
        return worker

    def _is_overbooked(self) -> bool:
        taken = total(each.room for each in self._workers if not each.poll())
        return any(size > self._capacity[place] + ROUNDING for place, size in taken.items())

    def _watch_nodes(self) -> None:
        while not self._is_closed.wait(_NODES_SECONDS):
            with suppress(RayError):  # the nodes stay as they were last seen
                self._look_at_nodes()

    def _look_at_nodes(self) -> None:
        alive = {
            node["NodeID"]: {place: node["Resources"].get(place, 0) for place in (CPU, GPU)}
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"]
        }
        now = time.monotonic()
        seen = self._seen | {node: (room, now) for node, room in alive.items()}
        self._seen = {node: s for node, s in seen.items() if now - s[1] < _LOST_NODE_SECONDS}
        self._capacity = total(alive.values())
        self._nodes = [room for room, _ in self._seen.values()]

    def _can_survey(self, entry: ModelEntry) -> bool:
        """Says whether to look at a model here. Only the nodes with workers need have its files.

        Once this machine has had a model's source, one that it lacks is taken for a mistake.
        """
        if not isabs(source := entry.keys.source):  # a repo, which each node downloads
            return False
        if source not in self._is_visible:
            self._is_visible[source] = exists(source) or exists(source.rpartition(":")[0])
        if self._is_visible[source]:
            self._surveyed.add(entry.name)
        return entry.name in self._surveyed

    def _plan_models(
        self, file: ClusterFile, found: Mapping[str, Survey | str | None], nodes: Sequence[Room]
    ) -> dict[str, ModelPlan]:
        models, usable = {}, []
        for name, entry in file.models.items():
            if name in found and not isinstance(survey := found[name], Survey):
                models[name] = ModelPlan(problem=survey or "")
            else:
                usable.append(entry)
        warnings = set()
        for name, count in count_workers(usable, nodes).items():
            entry, survey = file.models[name], found.get(name)
            assert not isinstance(survey, str)
            problem = "" if count else lack_of_room(room_of(entry), nodes)
            configs = with_roles([entry.worker] * count, entry.keys.prefill_workers)
            workers = tuple(self._worker_plan(entry, each, survey) for each in configs)
            models[name] = ModelPlan(workers, problem, survey.task if survey else "generate")
            if 0 < count < entry.keys.workers:
                warnings.add(
                    f"{name!r} has room on Ray for {count} of {entry.keys.workers} workers"
                )
        for warning in sorted(warnings - self._warnings):
            log.warning("%s", warning)
        self._warnings = warnings
        return models

    def _worker_plan(
        self, entry: ModelEntry, config: WorkerConfig, survey: Survey | None
    ) -> WorkerPlan:
        config, _ = ray_workers.confine(config, entry.keys.cpus, entry.keys.gpus)
        arguments = *self._shared_arguments, *as_flags(config), "--", entry.keys.source
        room, stamps = room_of(entry), sorted(survey.stamps.values()) if survey else []
        identity = hashlib.sha256(msgspec.json.encode([arguments, room, stamps])).hexdigest()[:16]
        drain = f"--drain-seconds={entry.keys.drain_seconds}"
        return WorkerPlan((drain, *arguments), room, identity)


def _files_of(entry: ModelEntry) -> ModelEntry:
    """Returns a model without the settings that would depend on this machine, or download to it."""
    own = entry.worker
    config = WorkerConfig(
        chat_template=own.chat_template,
        pooling=own.pooling,
        lora=own.lora,
        mmproj=own.mmproj if own.mmproj is None or isabs(own.mmproj) else NO_PROJECTOR,
        override_kv=own.override_kv,
        gpu_layers=0,
    )
    return replace(entry, keys=replace(entry.keys, workers=1), worker=config)
