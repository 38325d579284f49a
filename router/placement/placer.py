"""Which waiting request goes to which worker next. One that nobody should take yet stays here."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.router.placement.cache_index import CacheIndex
from tokenloom.router.placement.fair_queue import FairQueue
from tokenloom.router.records import Deferral, Policy, Request, Worker

_WINDOW = 32  # waiting requests that are looked at for a free slot
_SAMPLE = 8  # of a large cluster's free workers, and again of those that hold a prefix
_USUAL_ANSWER = 256  # tokens
# A worker that was slow when last measured gets no work, and so no new measurement.
_NEGLECTED_TURNS, _BENEFIT_OF_DOUBT = 25, 4
_PREFILL_WEIGHT = 1.5  # its own prefill also holds up the worker's other requests


class Placement(NamedTuple):
    request: Request
    worker: Worker
    uncached: int


class _Estimate(NamedTuple):
    seconds: float
    last_placed: int
    uncached: int
    worker: Worker


class Placer:
    def __init__(self, policy: Policy = "cache-aware") -> None:
        self.index = CacheIndex()
        self._policy = policy
        self._workers: dict[Worker, None] = {}
        self._free: list[Worker] = []
        self._places: dict[Worker, int] = {}  # in `_free`
        self._placed = 0
        self._random = random.Random(0)

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def add_worker(self, worker: Worker) -> None:
        self._workers[worker] = None
        for each in [*itertools.islice(self._workers, 1), worker]:
            self.refresh(each)

    def remove_worker(self, worker: Worker) -> None:
        self._workers.pop(worker, None)
        self.index.remove_worker(worker)
        for each in [*itertools.islice(self._workers, 1), worker]:
            self.refresh(each)

    def take_report(self, worker: Worker, report: WorkerReport) -> None:
        worker.totals, worker.out_of_kv = report.totals, report.out_of_kv
        if report.slots > 0:
            worker.slots = report.slots
        speed = report.speed
        if all(0 < seconds < math.inf for seconds in (speed.step, speed.row, speed.prefill_row)):
            worker.speed = speed
        if self._policy == "cache-aware":
            self.index.update(worker, report.stored, report.evicted)
        self.refresh(worker)

    def assign(self, placement: Placement) -> None:
        request, worker, uncached = placement
        request.worker, request.unprefilled, request.hold = worker, uncached, None
        worker.requests[request.rid] = request
        request.call.client.running += 1
        worker.unprefilled += request.unprefilled
        self._placed += 1
        worker.last_placed = self._placed
        if self._policy == "cache-aware":
            self.index.add_request(request, worker)
        self.refresh(worker)

    def mark_prefilled(self, request: Request, worker: Worker) -> None:
        worker.unprefilled -= request.unprefilled
        request.unprefilled = 0

    def release(self, request: Request, worker: Worker) -> None:
        self.mark_prefilled(request, worker)
        del worker.requests[request.rid]
        request.call.client.running -= 1
        request.worker = None
        self.index.remove_request(request)
        self.refresh(worker)

    def choose(self, queue: FairQueue, now: float) -> Placement | None:
        if self._policy == "cache-aware":
            return self._soonest_finish(queue, now)
        for request in itertools.islice(queue, _WINDOW):
            if able := [worker for worker in self._free if worker.can_run(request)]:
                turn = _by_load if self._policy == "least-load" else _by_turn
                return Placement(request, min(able, key=turn), 0)
        return None

    def _soonest_finish(self, queue: FairQueue, now: float) -> Placement | None:
        """First a request that is best off on a free worker. Failing that, one that would lose
        more by waiting for the busy worker that it prefers than by doing without.
        """
        second_best = None
        ahead = Counter[Worker]()
        for request in itertools.islice(queue, _WINDOW):
            hold = request.hold if self._is_large else None
            if (
                hold
                and self._is_busy(hold.worker)
                and not _is_over(hold, request, ahead, len(queue), now)
            ):
                ahead[hold.worker] += 1  # and it is spared another estimate
                continue
            free, busy = self._best_estimates(request)
            if free is None:
                continue
            placement = Placement(request, free.worker, free.uncached)
            if busy is None or free.seconds <= busy.seconds:
                return placement
            hold = Deferral(
                busy.worker, free.seconds - busy.seconds, busy.seconds / busy.worker.slots
            )
            request.hold = hold
            if second_best is None and _is_over(hold, request, ahead, len(queue), now):
                second_best = placement
                if self._is_large:  # the others' choice hardly depends on this one's
                    break
            ahead[hold.worker] += 1
        return second_best

    @property
    def _is_large(self) -> bool:
        return len(self._workers) > 2 * _SAMPLE

    def _is_busy(self, worker: Worker) -> bool:
        return worker in self._workers and worker not in self._places

    def _best_estimates(self, request: Request) -> tuple[_Estimate | None, _Estimate | None]:
        """On a free worker, and on a busy one if it had a slot."""
        path = self.index.holders(request)
        length = len(request.prompt.tokens)
        asked = request.call.message.sampling.max_new_tokens
        answer = _USUAL_ANSWER if asked is None else min(asked, _USUAL_ANSWER)
        neglected = self._placed - _NEGLECTED_TURNS * len(self._workers)
        best: list[_Estimate | None] = [None, None]
        for worker in self._candidates(request, path):
            cached = 0
            for end, holders in path:
                if worker not in holders:
                    break
                cached = end
            speed, rows = worker.speed, min(len(worker.requests) + 1, worker.slots)
            seconds = ((length - cached) * _PREFILL_WEIGHT + worker.unprefilled) * speed.prefill_row
            seconds += answer * (speed.step + rows * speed.row)
            if worker.last_placed < neglected and not worker.requests:
                seconds = seconds / _BENEFIT_OF_DOUBT
            is_busy = worker not in self._places
            rival = best[is_busy]
            if rival is None or (seconds, worker.last_placed) < rival[:2]:
                best[is_busy] = _Estimate(seconds, worker.last_placed, length - cached, worker)
        return best[False], best[True]

    def _candidates(
        self, request: Request, path: list[tuple[int, dict[Worker, int]]]
    ) -> list[Worker]:
        """In a large cluster, the best of a few is nearly the best of all, in constant time."""
        if not self._is_large:
            return [worker for worker in self._workers if worker.can_run(request)]
        free, draw = self._free, self._random.random
        sampled: Iterable[Worker] = (free[int(draw() * len(free))] for _ in range(_SAMPLE))
        able = [worker for worker in sampled if worker.can_run(request)]
        able = able or [worker for worker in free if worker.can_run(request)][:_SAMPLE]
        deepest = itertools.chain.from_iterable(reversed(holders) for _, holders in reversed(path))
        warm = (worker for worker in itertools.islice(deepest, _SAMPLE) if worker in self._workers)
        return able + [worker for worker in warm if worker.can_run(request)]

    def refresh(self, worker: Worker) -> None:
        """Its load or its health has changed."""
        room = worker.slots - len(worker.requests)
        if len(self._workers) == 1:  # with no choice to keep open, spare it the round trip
            room += 1 + worker.slots // 4
        elif worker.out_of_kv and worker.requests:
            room = 0
        is_free = room > 0 and worker in self._workers and not worker.is_stalled
        if is_free and worker not in self._places:
            self._places[worker] = len(self._free)
            self._free.append(worker)
        elif not is_free and worker in self._places:
            place, last = self._places.pop(worker), self._free.pop()
            if last is not worker:
                self._free[place], self._places[last] = last, place


def _is_over(
    hold: Deferral, request: Request, ahead: Counter[Worker], waiting: int, now: float
) -> bool:
    """Whether the wait, past and to come, outweighs what it would save."""
    # Those beyond the window are taken to be like those in it.
    turns = (ahead[hold.worker] + 1) * max(1, waiting / _WINDOW)
    return turns * hold.turn_seconds + now - request.waiting_since >= hold.saved_seconds


def _by_load(worker: Worker) -> tuple[float, int]:
    return len(worker.requests) / worker.slots, worker.last_placed


def _by_turn(worker: Worker) -> tuple[float, int]:
    return 0, worker.last_placed
