"""Which waiting request goes to which worker next. One that nobody should take yet stays here."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.router.placement.cache_index import CacheIndex
from tokenloom.router.placement.fair_queue import FairQueue
from tokenloom.router.placement.load import Load
from tokenloom.router.records.calls import Tenant
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Worker
from tokenloom.runtime.prefix_tree import TOKEN_BYTES

Policy = Literal["cache-aware", "least-load", "round-robin"]

_ASSUMED_SLOTS = 32  # of an engine that does not say
_WINDOW = 32  # waiting requests that are looked at for a free slot
_SAMPLE = 8  # of a large cluster's free workers, and again of those that hold a prefix
_USUAL_ANSWER = 256  # tokens
# A worker that was slow when last measured gets no work, and so no new measurement.
_NEGLECTED_TURNS, _BENEFIT_OF_DOUBT = 25, 4
_PREFILL_WEIGHT = 1.5  # its own prefill also holds up the worker's other requests


class Placement(NamedTuple):
    """A waiting request, the worker chosen for it, and the tokens that it has to compute there."""

    request: Request
    load: Load
    uncached: int


class _Estimate(NamedTuple):
    seconds: float
    last_placed: int
    uncached: int
    load: Load


class _Deferral(NamedTuple):
    """Why a request is waiting for a busy worker though others are free."""

    load: Load
    saved_seconds: float
    turn_seconds: float  # from one free slot there to the next


class Placer:
    """One model's queue, the load of each of its workers, and the choice between them."""

    def __init__(self, policy: Policy = "cache-aware") -> None:
        self._running = Counter[Tenant]()
        self.queue = FairQueue(self._running)
        self.loads: dict[Worker, Load] = {}
        self.index = CacheIndex()
        self._policy = policy
        self._free: list[Load] = []
        self._places: dict[Load, int] = {}  # in `_free`
        self._deferrals: dict[Request, _Deferral] = {}
        self._placed = 0
        self._random = random.Random(0)

    def add_worker(self, worker: Worker) -> None:
        """Offers a worker's slots from now on."""
        slots = worker.ready.max_num_seqs
        load = self.loads[worker] = Load(worker, slots if slots > 0 else _ASSUMED_SLOTS)
        for each in [*itertools.islice(self.loads.values(), 1), load]:
            self.refresh(each)

    def remove_worker(self, worker: Worker) -> None:
        """Forgets a worker that has no requests, and all that it has cached."""
        load = self.loads.pop(worker)
        self.index.remove_worker(load)
        for each in [*itertools.islice(self.loads.values(), 1), load]:
            self.refresh(each)

    def take_report(self, worker: Worker, report: WorkerReport) -> None:
        """Takes note of a worker's room, its speed and the changes in its cache."""
        load, speed = self.loads[worker], report.speed
        load.out_of_kv = report.out_of_kv
        if report.slots > 0:
            load.slots = report.slots
        if all(0 < seconds < math.inf for seconds in (speed.step, speed.row, speed.prefill_row)):
            load.speed = speed
        if self._policy == "cache-aware":
            self.index.update(load, report.stored, report.evicted)
        self.refresh(load)

    def enqueue(self, request: Request) -> None:
        """Has a request wait for a slot."""
        self.queue.add(request)

    def dequeue(self, request: Request) -> None:
        """Stops a request waiting."""
        self.queue.remove(request)
        self._deferrals.pop(request, None)

    def choose(self, now: float) -> Placement | None:
        """Picks the next request and its worker, or returns None if all should go on waiting."""
        if not (self.queue and self._free):
            return None
        if self._policy == "cache-aware":
            return self._soonest_finish(now)
        for request in itertools.islice(self.queue, _WINDOW):
            if able := [load for load in self._free if load.can_run(request)]:
                turn = _by_load if self._policy == "least-load" else _by_turn
                return Placement(request, min(able, key=turn), 0)
        return None

    def assign(self, placement: Placement) -> None:
        """Moves a request from the queue to a slot."""
        request, load, uncached = placement
        self.dequeue(request)
        self._running[request.call.tenant] += 1
        self._placed += 1
        load.requests[request], load.last_placed = uncached, self._placed
        load.unprefilled += uncached
        if self._policy == "cache-aware":
            self.index.add_request(request, load)
        self.refresh(load)

    def mark_prefilled(self, request: Request, worker: Worker) -> None:
        """Stops counting a request's prompt as work that is ahead of the worker."""
        load = self.loads[worker]
        load.unprefilled -= load.requests[request]
        load.requests[request] = 0

    def release(self, request: Request, worker: Worker) -> None:
        """Frees a request's slot."""
        load, tenant = self.loads[worker], request.call.tenant
        load.unprefilled -= load.requests.pop(request)
        self._running[tenant] -= 1
        if not self._running[tenant]:
            del self._running[tenant]
        self.index.remove_request(request)
        self.refresh(load)

    def refresh(self, load: Load) -> None:
        """Works out again whether a worker is free, after a change in its load or its health."""
        room = load.slots - len(load.requests)
        if len(self.loads) == 1:  # with no choice to keep open, spare it the round trip
            room += 1 + load.slots // 4
        elif load.out_of_kv and load.requests:
            room = 0
        is_free = room > 0 and load.worker in self.loads and not load.worker.is_stalled
        if is_free and load not in self._places:
            self._places[load] = len(self._free)
            self._free.append(load)
        elif not is_free and load in self._places:
            place, last = self._places.pop(load), self._free.pop()
            if last is not load:
                self._free[place], self._places[last] = last, place

    def _soonest_finish(self, now: float) -> Placement | None:
        """Picks the first request that is best off on a free worker.

        Failing that, it picks one that would lose more by waiting for the busy worker that it
        prefers than by doing without.
        """
        second_best, waiting = None, len(self.queue)
        ahead = Counter[Load]()
        for request in itertools.islice(self.queue, _WINDOW):
            deferral = self._deferrals.get(request) if self._is_large else None
            if (
                deferral
                and self._is_busy(deferral.load)
                and not _is_over(deferral, request, ahead, waiting, now)
            ):
                ahead[deferral.load] += 1  # and it is spared another estimate
                continue
            free, busy = self._best_estimates(request)
            if free is None:
                continue
            placement = Placement(request, free.load, free.uncached)
            if busy is None or free.seconds <= busy.seconds:
                return placement
            saved, turn = free.seconds - busy.seconds, busy.seconds / busy.load.slots
            deferral = self._deferrals[request] = _Deferral(busy.load, saved, turn)
            if second_best is None and _is_over(deferral, request, ahead, waiting, now):
                second_best = placement
                if self._is_large:  # the others' choice hardly depends on this one's
                    break
            ahead[busy.load] += 1
        return second_best

    @property
    def _is_large(self) -> bool:
        return len(self.loads) > 2 * _SAMPLE

    def _is_busy(self, load: Load) -> bool:
        return load.worker in self.loads and load not in self._places

    def _best_estimates(self, request: Request) -> tuple[_Estimate | None, _Estimate | None]:
        """Estimates the soonest finish on a free worker, and on a busy one if it had a slot."""
        path = self.index.holders(request)
        length = len(request.key) // TOKEN_BYTES
        asked = request.source.options.max_new_tokens
        answer = _USUAL_ANSWER if asked is None else min(asked, _USUAL_ANSWER)
        neglected = self._placed - _NEGLECTED_TURNS * len(self.loads)
        best: list[_Estimate | None] = [None, None]
        for load in self._candidates(request, path):
            cached = 0
            for end, holders in path:
                if load not in holders:
                    break
                cached = end
            speed, rows = load.speed, min(len(load.requests) + 1, load.slots)
            seconds = ((length - cached) * _PREFILL_WEIGHT + load.unprefilled) * speed.prefill_row
            seconds += answer * (speed.step + rows * speed.row)
            if load.last_placed < neglected and not load.requests:
                seconds = seconds / _BENEFIT_OF_DOUBT
            is_busy = load not in self._places
            rival = best[is_busy]
            if rival is None or (seconds, load.last_placed) < rival[:2]:
                best[is_busy] = _Estimate(seconds, load.last_placed, length - cached, load)
        return best[False], best[True]

    def _candidates(self, request: Request, path: list[tuple[int, dict[Load, int]]]) -> list[Load]:
        """Returns the workers to compare. In a large cluster, the best of a few is good enough."""
        if not self._is_large:
            return [load for load in self.loads.values() if load.can_run(request)]
        free, draw = self._free, self._random.random
        sampled: Iterable[Load] = (free[int(draw() * len(free))] for _ in range(_SAMPLE))
        able = [load for load in sampled if load.can_run(request)]
        able = able or [load for load in free if load.can_run(request)][:_SAMPLE]
        deepest = itertools.chain.from_iterable(reversed(holders) for _, holders in reversed(path))
        return able + [load for load in itertools.islice(deepest, _SAMPLE) if load.can_run(request)]


def _is_over(
    deferral: _Deferral, request: Request, ahead: Counter[Load], waiting: int, now: float
) -> bool:
    """Says whether the wait, past and to come, outweighs what it would save."""
    # Those beyond the window are taken to be like those in it.
    turns = (ahead[deferral.load] + 1) * max(1, waiting / _WINDOW)
    return turns * deferral.turn_seconds + now - request.queued_since >= deferral.saved_seconds


def _by_load(load: Load) -> tuple[float, int]:
    return len(load.requests) / load.slots, load.last_placed


def _by_turn(load: Load) -> tuple[float, int]:
    return 0, load.last_placed
