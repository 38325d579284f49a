"""Which of a fleet's workers start and which leave. It has no sockets and no clock of its own."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tokenloom.launch.cluster_file.contents import ModelEntry
from tokenloom.launch.fleet.allotment import total
from tokenloom.launch.fleet.site import Exit, ModelPlan, Plan, Process, Room, Site, WorkerPlan
from tokenloom.protocol import limits
from tokenloom.protocol.launcher_wire import Demand, ModelDemand, ModelReport

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.5  # one HTTP request can be several calls, with gaps between them
_LEAST_TURN_SECONDS, _LOADS_PER_TURN = 5.0, 4
_TRIES = 3  # at a worker that dies without a word
_STEADY_SECONDS = 10.0  # of serving, after which a death is a new matter
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 10.0, 300.0  # after a failure
_ROUNDING = 1.000001


@dataclass(eq=False)
class _Worker:
    model: str
    plan: WorkerPlan
    process: Process
    started: float
    joined: float | None = None
    absent_since: float | None = None  # from the routers, or from those at work there
    is_leaving: bool = False
    is_told: bool = False  # by a signal, since no router has it yet


@dataclass(eq=False)
class _Model:
    entry: ModelEntry
    plan: ModelPlan = field(default_factory=ModelPlan)
    demand: ModelDemand = field(default_factory=ModelDemand)
    waiting_since: float | None = None  # for room
    turn_ends: float = 0.0
    problem: str = ""
    deaths: int = 0  # in a row
    failures: int = 0
    rests_until: float = -math.inf


class Residency:
    """Keeps the workers that are wanted running, within the room that there is.

    A worker that is to go is drained, so it finishes what it has begun.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._models: dict[str, _Model] = {}
        self._workers: list[_Worker] = []
        self._capacity: Room = {}

    @property
    def leaving(self) -> list[str]:
        """The names of the workers that the routers are to drain."""
        return [each.process.name for each in self._workers if each.is_leaving]

    @property
    def processes(self) -> list[Process]:
        """Every worker that has been started and has not ended."""
        return [each.process for each in self._workers]

    @property
    def is_loading(self) -> bool:
        """Whether any worker has been started and has not joined yet."""
        return any(each.joined is None for each in self._workers)

    @property
    def is_busy(self) -> bool:
        """Whether anything is about to change, so that `step` should be called often."""
        is_waiting = any(each.waiting_since is not None for each in self._models.values())
        return is_waiting or self.is_loading or any(each.is_leaving for each in self._workers)

    @property
    def has_settled(self) -> bool:
        """Whether each model that is always loaded has all its workers, or has failed."""
        return all(
            model.failures
            or sum(w.joined is not None for w in self._staying(model)) >= model.entry.keys.workers
            for model in self._models.values()
            if not model.entry.rule.is_on_demand
        )

    def follow(self, entries: Mapping[str, ModelEntry], plan: Plan) -> None:
        """Takes the models that there are to be, and their plan."""
        self._models = {name: self._models.get(name) or _Model(e) for name, e in entries.items()}
        self._capacity = plan.capacity
        for name, model in self._models.items():
            if model.plan.problem and not plan.models[name].problem:
                model.problem, model.rests_until = "", -math.inf
            model.entry, model.plan = entries[name], plan.models[name]

    def adopt(self, model: str, plan: WorkerPlan, process: Process, now: float) -> None:
        """Takes over a worker that an earlier launcher started."""
        self._workers.append(_Worker(model, plan, process, now))

    def forgive(self) -> None:
        """Has every model whose workers have failed tried again."""
        for model in self._models.values():
            if not model.plan.problem:
                model.failures, model.rests_until = 0, -math.inf

    def reports(self, now: float) -> dict[str, ModelReport]:
        """Returns what the routers are to know of each model."""
        return {
            name: ModelReport(
                is_loading=self._is_wanted(model),
                has_failed=now < model.rests_until,
                problem=model.problem,
                task=model.plan.task,
                takes_images=model.plan.takes_images,
                path=model.plan.path,
            )
            for name, model in self._models.items()
        }

    def step(self, demand: Demand | None, now: float) -> None:
        """Acts on the workers that have ended and, if a router has spoken, on what it wants."""
        for worker in list(self._workers):
            if ending := worker.process.poll():
                self._bury(worker, ending, now)
        if demand is None:
            return
        for name, model in self._models.items():
            model.demand = demand.models.get(name, ModelDemand())
        for worker in self._workers:
            self._check_on(worker, demand.workers.get(worker.process.name), now)
        for worker in self._workers:
            if worker.model not in self._models:
                self._dismiss([worker], "it is no longer in the file")
        for model in self._models.values():
            self._trim(model, now)
        self._start_what_is_missing(now)

    def _staying(self, model: _Model) -> list[_Worker]:
        return [w for w in self._workers if w.model == model.entry.name and not w.is_leaving]

    def _is_wanted(self, model: _Model) -> bool:
        is_in_use = bool(model.demand.open_calls or self._staying(model))
        return is_in_use or not model.entry.rule.is_on_demand

    def _match(self, model: _Model) -> tuple[list[WorkerPlan], list[_Worker]]:
        """Returns the model's plans that no worker has, and its workers that have none of them."""
        missing, others = list(model.plan.workers), []
        for worker in self._staying(model):
            if own := next((e for e in missing if e.identity == worker.plan.identity), None):
                missing.remove(own)
            else:
                others.append(worker)
        return missing, others

    def _bury(self, worker: _Worker, ending: Exit, now: float) -> None:
        self._workers.remove(worker)
        worker.process.close()
        model = self._models.get(worker.model)
        if worker.is_leaving or model is None:
            return
        is_steady = worker.joined is not None and now - worker.joined >= _STEADY_SECONDS
        model.deaths = 0 if is_steady else model.deaths + 1
        if worker.joined is None and (ending.is_explained or model.deaths >= _TRIES):
            self._fail(model, ending.reason, now)
        else:
            log.warning("%s; starting it again", ending.reason)

    def _fail(self, model: _Model, problem: str, now: float) -> None:
        rest = min(_FIRST_REST_SECONDS * 2 ** min(model.failures, 8), _LONGEST_REST_SECONDS)
        model.problem, model.rests_until, model.deaths = problem, now + rest, 0
        model.failures += 1
        log.error("%r cannot load: %s; trying again in %g seconds", model.entry.name, problem, rest)

    def _check_on(self, worker: _Worker, is_working: bool | None, now: float) -> None:
        """Notes what the routers say of a worker, which is None if none of them has it."""
        model = self._models.get(worker.model)
        if is_working and worker.joined is None:
            worker.joined = now
            if model:
                model.problem, model.failures = "", 0
                turn = max(_LEAST_TURN_SECONDS, _LOADS_PER_TURN * (now - worker.started))
                model.turn_ends = now + turn
        if worker.is_leaving and worker.joined is None and not worker.is_told:
            worker.is_told = True
            worker.process.terminate()
        worker.absent_since = None if is_working else worker.absent_since or now
        seconds = now - (worker.absent_since or now)
        if worker.joined is None and model and seconds > model.entry.keys.load_seconds:
            worker.is_leaving, worker.absent_since = True, None
            worker.process.kill()
            self._fail(model, "its worker had not loaded after load_seconds", now)
        elif worker.joined is not None and seconds > _patience(worker):
            log.warning("a worker of %r has not worked for %.0f seconds", worker.model, seconds)
            worker.absent_since = None
            worker.process.kill()

    def _trim(self, model: _Model, now: float) -> None:
        """Lets go of a model that has been idle for long, and of workers that have successors."""
        staying, demand = self._staying(model), model.demand
        idle_seconds = max(model.entry.keys.idle_seconds, _QUIET_SECONDS)
        if model.entry.rule.is_on_demand and self._idle_seconds(model, now) >= idle_seconds:
            self._dismiss(staying, f"it has been idle for {demand.idle_seconds:.0f} seconds")
        elif model.plan.workers:
            _, outdated = self._match(model)
            surplus = sum(each.joined is not None for each in staying) - len(model.plan.workers)
            self._dismiss(outdated[: max(surplus, 0)], "the file has changed")

    def _idle_seconds(self, model: _Model, now: float) -> float:
        """Returns how long a model has been loaded and unused. A router may be newer than it."""
        joined = [now if each.joined is None else each.joined for each in self._staying(model)]
        return min(model.demand.idle_seconds, now - min(joined, default=now))

    def _start_what_is_missing(self, now: float) -> None:
        for model in self._models.values():
            if model.plan.problem and now >= model.rests_until:
                self._fail(model, model.plan.problem, now)
                self._site.look_again(model.entry)
            is_due = self._is_wanted(model) and now >= model.rests_until
            is_short = is_due and bool(self._match(model)[0])
            model.waiting_since = (model.waiting_since or now) if is_short else None
        waiting = [each for each in self._models.values() if each.waiting_since is not None]
        self._admit([each for each in waiting if not each.entry.rule.is_on_demand], [], now)
        self._admit([each for each in waiting if each.entry.rule.is_on_demand], self._kept(), now)

    def _kept(self) -> list[Room]:
        """Returns the room of the workers that are always to be loaded, and are not just now."""
        always = (each for each in self._models.values() if not each.entry.rule.is_on_demand)
        lacking = (missing[len(outdated) :] for missing, outdated in map(self._match, always))
        return [plan.room for plans in lacking for plan in plans]

    def _admit(self, waiting: list[_Model], promised: list[Room], now: float) -> None:
        """Starts a worker for each model that there is room for, after those that came first."""
        for model in sorted(waiting, key=lambda m: (bool(self._staying(m)), m.waiting_since)):
            if self._must_wait_its_turn(model):
                continue
            plan = self._match(model)[0][0]
            promised.append(plan.room)
            if self._fits(promised, self._workers):
                promised.pop()
                process = self._site.start(model.entry, plan)
                self._workers.append(_Worker(model.entry.name, plan, process, now))
            else:
                self._make_room(model, promised, now)

    def _must_wait_its_turn(self, model: _Model) -> bool:
        """Workers load one at a time, since each times itself. Only a call cannot wait for that."""
        own = (each for each in self._workers if each.model == model.entry.name)
        if model.entry.worker.kv_disk and not self._staying(model) and any(own):
            return True  # for the cache that the last one is writing
        loading = {each.model for each in self._workers if each.joined is None}
        is_urgent = model.demand.open_calls and not self._staying(model)
        return model.entry.name in loading if is_urgent else bool(loading)

    def _fits(self, rooms: list[Room], beside: Iterable[_Worker]) -> bool:
        taken = total([*rooms, *(each.plan.room for each in beside)])
        return all(taken[place] <= self._capacity.get(place, 0) * _ROUNDING for place in rooms[-1])

    def _make_room(self, model: _Model, promised: list[Room], now: float) -> None:
        """Dismisses as few workers as will do, or none if not enough may go yet."""
        staying = [each for each in self._workers if not each.is_leaving]

        def suffices(groups: list[list[_Worker]]) -> bool:
            return self._fits(promised, set(staying).difference(*groups))

        chosen = self._who_may_go(model, now)
        if suffices(chosen):
            for group in reversed(list(chosen)):
                if suffices(rest := [each for each in chosen if each is not group]):
                    chosen = rest
            for group in chosen:
                self._dismiss(group, f"{model.entry.name!r} needs the room")

    def _who_may_go(self, model: _Model, now: float) -> list[list[_Worker]]:
        """Returns the groups of workers that may make room for a model, the least missed first."""
        others = [each for each in self._models.values() if each is not model]
        on_demand = [e for e in others if e.entry.rule.is_on_demand and self._has_loaded(e)]
        on_demand.sort(key=lambda each: (-each.demand.idle_seconds, each.turn_ends))
        idle = [each for each in on_demand if each.demand.idle_seconds >= _QUIET_SECONDS]
        groups = [self._staying(each) for each in idle]
        groups += [[each] for each in self._match(model)[1]]
        if model.entry.rule.is_on_demand and self._staying(model):
            return groups  # it can answer already
        groups += [[worker] for each in others for worker in self._oversized(each)]
        return groups + [
            self._staying(e) for e in on_demand if e not in idle and now >= e.turn_ends
        ]

    def _has_loaded(self, model: _Model) -> bool:
        return any(each.joined is not None for each in self._staying(model))

    def _oversized(self, model: _Model) -> list[_Worker]:
        """Returns the workers that were given more room than the plan now has for them."""
        planned = {each.identity: each.room for each in model.plan.workers}
        return [
            worker
            for worker in self._staying(model)
            if not model.entry.rule.is_on_demand and (room := planned.get(worker.plan.identity))
            if any(size > room.get(p, 0) * _ROUNDING for p, size in worker.plan.room.items())
        ]

    def _dismiss(self, workers: list[_Worker], reason: str) -> None:
        for worker in workers:
            if not worker.is_leaving:
                worker.is_leaving = True
                log.info("a worker of %r is leaving, because %s", worker.model, reason)


def _patience(worker: _Worker) -> float:
    """Returns how long a worker may be absent. One that has left may be writing its cache."""
    return limits.LOAD_SECONDS if worker.is_leaving else limits.RESTART_SECONDS
