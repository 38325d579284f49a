"""A Ray cluster as the site of a cluster file's fleet, and the launcher that runs it.

Workers outlive their launcher. An actor's name says all that the next launcher needs to adopt it.
Calls to Ray can wait for as long as its head is away, so the loop leaves them to threads.
"""

import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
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
from tokenloom.launch.fleet.fleet import Fleet
from tokenloom.launch.fleet.links import Links
from tokenloom.launch.fleet.site import Exit, ModelPlan, Plan, Process, Room, WorkerPlan
from tokenloom.launch.fleet.surveys import Surveys
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.survey import Survey
from tokenloom.runtime.lifecycle import reload_on_hangup, stop_on_signals
from tokenloom.worker.config import NO_PROJECTOR, WorkerConfig

log = logging.getLogger(__name__)

_CPU, _GPU = "CPU", "GPU"  # as Ray names them
_ROUNDING = 1e-6
_POLL_SECONDS, _NODES_SECONDS, _CLOSE_SECONDS = 0.1, 1.0, 3.0
_REPORT_SECONDS = 2.0  # a call that never ended would hold an actor's thread for a dead launcher
_ANSWER_SECONDS = 10.0  # in which a router, or an actor that has a node, has answered
_LOST_NODE_SECONDS = 10.0  # for its workers to be missed, or others would be let go in their place


class _Label(msgspec.Struct):
    """What an actor's name says, as JSON."""

    model: str
    room: dict[str, float]
    connect: list[str]
    identity: str
    nonce: str


def run_launcher(
    file: ClusterFile,
    read: Callable[[], ClusterFile],
    routers: Sequence[str],
    handshakes: Sequence[str],
) -> None:
    """Keeps a file's workers on Ray for these routers, until a stop signal. The workers stay."""

    def reread() -> ClusterFile:
        changed = read()
        changed.check_reloadable(file, "launch", "logs")
        _check(changed)
        return changed

    _check(file)
    ray_workers.connect(file.launch.ray_address)
    stop_on_signals(is_server=True)  # Ray has put in its own handler
    with (
        closing(RaySite(file, handshakes)) as site,
        closing(Links(routers, file.key)) as links,
    ):
        fleet = Fleet(file, site, links, reread, left_running=site.left_running)
        reload_on_hangup(fleet.ask_for_reload)
        fleet.run_for(_ANSWER_SECONDS)
        if not site.is_in_charge:
            log.warning(
                "still waiting for a router at %s; it is not running, has another key, or has "
                "another launcher",
                ", ".join(routers),
            )
        while True:
            fleet.run_for(_ANSWER_SECONDS)


def remove_workers(file: ClusterFile, handshakes: Sequence[str]) -> int:
    """Stops every worker that a launcher has started for these routers, and returns how many."""

    def remove(name: str) -> None:
        with suppress(ValueError):  # it has gone by itself
            ray_workers.stop_actor(ray.get_actor(name))

    ray_workers.connect(file.launch.ray_address)
    names = [name for name, _ in _labelled(handshakes)]
    with ThreadPoolExecutor(len(names) or 1) as threads:
        return len(list(threads.map(remove, names)))


def _check(file: ClusterFile) -> None:
    if not file.models:
        raise StartupError(f'{file.path} has no model; add [models.NAME], with source = "..."')
    for name, entry in file.models.items():
        ray_workers.check_gpus(entry.keys.gpus, f"{file.path}: [models.{name}]: gpus")


def _labelled(handshakes: Sequence[str]) -> Iterator[tuple[str, _Label]]:
    """Yields the name and the label of each launcher's actor that joins any of these routers."""
    for name in map(str, ray.util.list_named_actors()):
        try:
            label = msgspec.json.decode(name, type=_Label)
        except msgspec.DecodeError:
            continue
        if not set(label.connect).isdisjoint(handshakes):
            yield name, label


class _Worker:
    """One actor, and the thread that follows it. Only its first worker process counts.

    Ray restarts the process of an actor that has no launcher. Here the actor is removed instead,
    since the launcher decides whether to try again.
    """

    def __init__(
        self,
        label: _Label,
        find: Callable[[], Any],
        wait_seconds: float,
        is_overbooked: Callable[[], bool],
    ) -> None:
        """`find` returns the actor, which waits for a node for less long if `is_overbooked`."""
        self.name, self.room = "", label.room
        self._model, self._wait_seconds = label.model, wait_seconds
        self._is_overbooked = is_overbooked
        self._ending: Exit | None = None
        self._is_told = self._is_doomed = self._is_released = False
        self.thread = threading.Thread(target=self._run, args=[find], name="actor", daemon=True)
        self.thread.start()

    def poll(self) -> Exit | None:
        return self._ending

    def terminate(self) -> None:
        self._is_told = True

    def kill(self) -> None:
        self._is_doomed = True

    def close(self) -> None:
        self.kill()

    def release(self) -> None:
        """Stops following the actor, and leaves it running unless it was to be killed."""
        self._is_released = True

    def _run(self, find: Callable[[], Any]) -> None:
        actor = None
        try:
            ending = self._follow(actor := find())
        except Exception as error:  # or else the launcher would count on this worker for ever
            ending = self._lost(f"was lost by Ray: {' '.join(str(error).split())[:400]}")
        try:
            if ending and actor is not None:
                with suppress(RayError):
                    ray.kill(actor, no_restart=True)
        finally:
            self._ending = ending

    def _follow(self, actor: Any) -> Exit | None:
        """Returns how the worker ended, or None once it has been released."""
        asked, report = time.monotonic(), actor.report.remote(0)
        while not self._is_doomed:
            if ray.wait([report], timeout=_POLL_SECONDS)[0]:
                name, fields = ray.get(report)
                if self.name not in ("", name):
                    return self._lost("was restarted by Ray")
                self.name = name
                if fields:
                    reason, is_explained = fields
                    reason = reason if is_explained else f"{self._model!r} on {name}: {reason}"
                    return Exit(reason, is_explained)
                report = actor.report.remote(_REPORT_SECONDS)
            elif not self.name and (ending := self._give_up(time.monotonic() - asked)):
                return ending
            if self._is_told and self.name:
                self._is_told = False
                actor.terminate.remote()
            elif self._is_told and time.monotonic() - asked > _REPORT_SECONDS:
                break  # one that is waiting for a node has nothing to hand over
            if self._is_released:
                return None
        return self._lost("was killed")

    def _give_up(self, seconds: float) -> Exit | None:
        """Returns why an actor that has had no node for so long is to wait no more, if it is."""
        if seconds <= _ANSWER_SECONDS:
            return None
        if self._is_overbooked():
            return self._lost("has no room, since Ray has lost a node")
        problem = f"Ray had no node with {_describe(self.room)} free for {seconds:.0f} seconds"
        is_late = seconds > self._wait_seconds
        return Exit(f"{problem}; see `ray status`", is_explained=True) if is_late else None

    def _lost(self, how: str) -> Exit:
        return Exit(f"a worker of {self._model!r} {how}", is_explained=False)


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
        self._workers: list[_Worker] = []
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
        label = _Label(entry.name, room, self._handshakes, plan.identity, nonce)
        actor = msgspec.json.encode(label).decode(), room[_CPU], room.get(_GPU, 0), plan.arguments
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
            for name, label in _labelled(self._handshakes)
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

    def _follow(self, label: _Label, find: Callable[[], Any]) -> Process:
        worker = _Worker(label, find, self._wait_seconds, self._is_overbooked)
        self._workers = [*(each for each in self._workers if not each.poll()), worker]
        return worker

    def _is_overbooked(self) -> bool:
        taken = total(each.room for each in self._workers if not each.poll())
        return any(size > self._capacity[place] + _ROUNDING for place, size in taken.items())

    def _watch_nodes(self) -> None:
        while not self._is_closed.wait(_NODES_SECONDS):
            with suppress(RayError):  # the nodes stay as they were last seen
                self._look_at_nodes()

    def _look_at_nodes(self) -> None:
        alive = {
            node["NodeID"]: {place: node["Resources"].get(place, 0) for place in (_CPU, _GPU)}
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
        for name, count in _count_workers(usable, nodes).items():
            entry, survey = file.models[name], found.get(name)
            assert not isinstance(survey, str)
            problem = "" if count else _lack_of_room(_room_of(entry), nodes)
            workers = (self._worker_plan(entry, survey),) * count
            models[name] = ModelPlan(workers, problem, survey.task if survey else "generate")
            if 0 < count < entry.keys.workers:
                warnings.add(
                    f"{name!r} has room on Ray for {count} of {entry.keys.workers} workers"
                )
        for warning in sorted(warnings - self._warnings):
            log.warning("%s", warning)
        self._warnings = warnings
        return models

    def _worker_plan(self, entry: ModelEntry, survey: Survey | None) -> WorkerPlan:
        config, _ = ray_workers.confine(entry.worker, entry.keys.cpus, entry.keys.gpus)
        arguments = *self._shared_arguments, *as_flags(config), "--", entry.keys.source
        room, stamps = _room_of(entry), sorted(survey.stamps.values()) if survey else []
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


def _room_of(entry: ModelEntry) -> Room:
    keys = entry.keys
    _, cpus = ray_workers.confine(entry.worker, keys.cpus, keys.gpus)
    return {_CPU: cpus, _GPU: float(keys.gpus)} if keys.gpus else {_CPU: cpus}


def _count_workers(entries: Sequence[ModelEntry], nodes: Sequence[Room]) -> dict[str, int]:
    """Returns how many workers each model can have.

    Each model that is always loaded gets one, and then its others. Any one on-demand model may
    have what is left.
    """
    left, counts = total(nodes), dict.fromkeys((each.name for each in entries), 0)
    always = [each for each in entries if not each.rule.is_on_demand]
    on_demand = [each for each in entries if each.rule.is_on_demand]
    turns = [(each, 1) for each in always] + [(e, e.keys.workers) for e in always + on_demand]
    for entry, wanted in turns:
        room, held = _room_of(entry), counts[entry.name]
        on_nodes = sum(_times(room, node) for node in nodes)
        counts[entry.name] = count = min(wanted, on_nodes, held + _times(room, left))
        if not entry.rule.is_on_demand:
            left.subtract({place: size * (count - held) for place, size in room.items()})
    return counts


def _times(room: Room, whole: Room) -> int:
    """Returns how often a worker's room goes into another."""
    return min(int(whole.get(place, 0) / size + _ROUNDING) for place, size in room.items())


def _lack_of_room(room: Room, nodes: Sequence[Room]) -> str:
    if not any(_times(room, node) for node in nodes):
        return f"no Ray node has {_describe(room)}; add one, or lower its cpus or gpus"
    return (
        f"it needs {_describe(room)}, and the models that are always loaded leave less of the Ray "
        'cluster; add a node, or give one of them fewer workers or load = "on-demand"'
    )


def _describe(room: Room) -> str:
    return " and ".join(f"{size:g} {place}{'s' * (size != 1)}" for place, size in room.items())
