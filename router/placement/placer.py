"""Which waiting request goes to which worker next. One that nobody should take yet stays here."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tokenloom.protocol import limits
from tokenloom.protocol.engine.adapter import TENANT
from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.protocol.engine.transfers import TransferPlan
from tokenloom.router.placement.cache_index import CacheIndex, Path, reach_of
from tokenloom.router.placement.fair_queue import FairQueue
from tokenloom.router.placement.load import Eligible, Kind, Load, Standing
from tokenloom.router.placement.sources import (
    PREFILL_WEIGHT,
    begin_fetch,
    end_fetch,
    plan_for,
    prefill_cost,
)
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Worker
from tokenloom.runtime.prefix_tree import TOKEN_BYTES
from tokenloom.runtime.tenants import Tally, Tenant, Usage

Policy = Literal["cache-aware", "least-load", "round-robin"]

_ASSUMED_SLOTS = 32  # of an engine that does not say
_WINDOW = 32  # waiting requests that are looked at for a free slot
_SAMPLE = 8  # of a large cluster's free workers, and again of those that hold a prefix
_USUAL_ANSWER = 256  # tokens
# A worker that was slow when last measured gets no work, and so no new measurement.
_NEGLECTED_TURNS, _BENEFIT_OF_DOUBT = 25, 4
_INSTALMENT = 32  # tokens of an answer that count against its tenant at a time, in advance
# Tokens for each slot, after which what a tenant has had counts for half. What nobody waited for
# is soon forgotten, or a flood that has just begun would go before those who were here already.
_MEMORY_PER_SLOT, _MEMORY_WITH_NO_QUEUE = 256, 8
# Requests for each of a worker's slots, up to which a tenant may displace one of its own group,
# and one of another. A key's many names must not use up the room of other keys.
_MOST_WITHIN_GROUP, _MOST_ACROSS_GROUPS = 2, 4
_REST_SECONDS = 0.05  # after finding nobody to displace, which a flood would repeat for each call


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
    """One pool's queue, the load of each of its workers, and the choice between them."""

    def __init__(
        self,
        policy: Policy = "cache-aware",
        is_priority_global: bool = False,
        long_prompt_tokens: int = limits.LONG_PROMPT_TOKENS,
    ) -> None:
        self._usage = Usage(_MEMORY_PER_SLOT)
        self.queue = FairQueue(self._usage, self._find_eligible, is_priority_global)
        self.loads: dict[Worker, Load] = {}
        self.index = CacheIndex()
        self.slots = 0
        self._running, self._held = 0, Tally()  # slots in use, in all and by tenant
        self._policy = policy
        self._long_prompt_tokens = long_prompt_tokens
        self._has_roles = False
        self._kinds, self._free_kinds = Counter[Kind](), Counter[Kind]()
        self._best_standing = Standing.STALLED
        self._free: list[Load] = []
        self._places: dict[Load, int] = {}  # in `_free`
        self._deferrals: dict[Request, _Deferral] = {}
        self._placed = 0
        self._rests_until = 0.0
        self._random = random.Random(0)

    @property
    def has_well(self) -> bool:
        """Whether any worker is well, and staying."""
        return self._best_standing == Standing.WELL

    @property
    def has_working(self) -> bool:
        """Whether any worker that is staying answers requests, however slowly."""
        return self._best_standing <= Standing.SLOW

    @property
    def are_all_stalled(self) -> bool:
        """Whether no worker can be given anything."""
        return self._best_standing == Standing.STALLED

    @property
    def crowding(self) -> float:
        """How many requests, running or waiting, there are for each slot."""
        return (self._running + len(self.queue)) / max(self.slots, 1)

    def add_worker(self, worker: Worker) -> None:
        """Offers a worker's slots from now on."""
        slots = worker.ready.max_num_seqs
        load = self.loads[worker] = Load(worker, Kind.of(worker), 0)
        self._resize(load, slots if slots > 0 else _ASSUMED_SLOTS)
        self._count_kinds(added=load.kind)
        for each in [*itertools.islice(self.loads.values(), 1), load]:
            self._refresh(each)

    def remove_worker(self, worker: Worker) -> None:
        """Forgets a worker that has no requests, and all that it has cached."""
        load = self.loads.pop(worker)
        self.index.remove_worker(load)
        self._resize(load, 0)
        self._count_kinds(removed=load.kind)
        for each in [*itertools.islice(self.loads.values(), 1), load]:
            self._refresh(each)

    def reclassify(self, worker: Worker) -> None:
        """Takes note of a change in a worker's health, or of its leaving."""
        load = self.loads[worker]
        self._set_free(load, False)
        was, load.kind = load.kind, Kind.of(worker)
        self._count_kinds(load.kind, was)
        self._refresh(load)

    def take_report(self, worker: Worker, report: WorkerReport) -> None:
        """Takes note of a worker's room, its speed and the changes in its cache."""
        load, speed = self.loads[worker], report.speed
        load.out_of_kv = report.out_of_kv
        if report.slots > 0:
            self._resize(load, report.slots)
        if all(0 < seconds < math.inf for seconds in (speed.step, speed.row, speed.prefill_row)):
            load.speed = speed
        if self._is_indexed(load):
            self.index.update(load, report.stored, report.evicted)
        self._refresh(load)

    def enqueue(self, request: Request) -> None:
        """Has a request wait for a slot."""
        if request.call.tenant not in self.queue.tenants:
            self._rests_until = 0.0
        self.queue.add(request)

    def dequeue(self, request: Request) -> None:
        """Stops a request waiting."""
        self.queue.remove(request)
        self._deferrals.pop(request, None)

    def has_other_worker(self, request: Request) -> bool:
        """Says whether a worker that has not just failed a request could run it."""
        eligible = self._find_eligible(request)
        return bool(eligible.shunned and eligible.kinds)

    def find_misplaced(self, worker: Worker) -> list[Request]:
        """Returns a worker's requests that a worker of a better standing could run."""
        load = self.loads[worker]
        return [each for each in load.requests if load.kind not in self._find_eligible(each).kinds]

    def is_needed(self, worker: Worker) -> bool:
        """Says whether a worker has requests, or some are waiting for it."""
        load, waiting = self.loads[worker], self.queue.eligible
        return bool(load.requests) or any(load.can_run(*each) for each in waiting.items())

    def choose(self, now: float) -> Placement | None:
        """Picks the next request and its worker, or returns None if all should go on waiting."""
        if not self.queue:
            return None
        placement = None
        if self._free:
            is_cache_aware = self._policy == "cache-aware"
            placement = self._soonest_finish(now) if is_cache_aware else self._next_in_rotation()
        return placement or self._displacing(now)

    def assign(self, placement: Placement) -> None:
        """Moves a request from the queue to a slot."""
        request, load, uncached = placement
        self.dequeue(request)
        if load.worker.kv_address and request.may_transfer and len(self.loads) > 1:
            uncached = begin_fetch(request, load, self.index.match(request.namespace, request.key))
        self._running += 1
        self._held.add(request.call.tenant, 1)
        self._placed += 1
        if not request.attempt:  # a move is no wish of the tenant's
            self._count(request, uncached)
            if request.source.options.max_new_tokens != 0:
                self.charge(request)
        load.requests[request], load.last_placed = uncached, self._placed
        load.unprefilled += uncached
        load.adapter_sets[request.adapters] += 1
        if request.is_on_trial:
            load.trial = request
        if self._is_indexed(load):
            self.index.add_request(request, load)
        self._refresh(load)

    def plan_transfer(self, request: Request, worker: Worker) -> TransferPlan | None:
        """Returns what a request's worker is to be told of transfers, if anything."""
        return plan_for(request, self.loads[worker], self._kinds)

    def charge(self, request: Request) -> None:
        """Counts an answer's tokens against its tenant, up to some way beyond the latest."""
        paid_for = len(request.output) + _INSTALMENT
        self._count(request, paid_for - request.paid_for)
        request.paid_for = paid_for

    def mark_prefilled(self, request: Request, worker: Worker) -> None:
        """Stops counting a request's prompt as work that is ahead of the worker."""
        load = self.loads[worker]
        load.unprefilled -= load.requests[request]
        load.requests[request] = 0
        end_fetch(request, load)

    def end_trial(self, request: Request, worker: Worker) -> None:
        """Offers a worker's slots again, if it was kept for this request's trial."""
        load = self.loads[worker]
        if load.trial is request:
            load.trial = None
        self._refresh(load)

    def release(self, request: Request, worker: Worker) -> None:
        """Frees a request's slot."""
        load = self.loads[worker]
        load.unprefilled -= load.requests.pop(request)
        load.adapter_sets[request.adapters] -= 1
        if not load.adapter_sets[request.adapters]:
            del load.adapter_sets[request.adapters]
        self._running -= 1
        self._held.add(request.call.tenant, -1)
        self.index.remove_request(request)
        end_fetch(request, load)
        self.end_trial(request, worker)

    def _is_indexed(self, load: Load) -> bool:
        return self._policy == "cache-aware" or bool(load.worker.kv_address)

    def _resize(self, load: Load, slots: int) -> None:
        self.slots += slots - load.slots
        load.slots = slots

    def _count(self, request: Request, tokens: int) -> None:
        memory = _MEMORY_PER_SLOT if self.queue else _MEMORY_WITH_NO_QUEUE
        self._usage.memory = memory * self.slots
        self._usage.charge(request.call.tenant, tokens)

    def _count_kinds(self, added: Kind | None = None, removed: Kind | None = None) -> None:
        before = set(self._kinds)
        self._kinds += Counter(filter(None, [added]))
        self._kinds -= Counter(filter(None, [removed]))
        self._best_standing = min([k.standing for k in self._kinds], default=Standing.STALLED)
        self._has_roles = any(kind.role != "both" for kind in self._kinds)
        self.queue.regroup(have_kinds_changed=before != self._kinds.keys())

    def _find_eligible(self, request: Request) -> Eligible:
        """Returns where a request may go. It goes back where it failed only for want of another."""
        eligible = None
        if request.suspicion:
            shunned = frozenset(each for each in request.suspicion.shunned if each in self.loads)
            eligible = Eligible.among(self._kinds, request.needs, shunned)
        if not (eligible and eligible.kinds):
            eligible = Eligible.among(self._kinds, request.needs)
        if self._has_roles or request.handed_over_by:
            return eligible.suited(request, self._is_long(request))
        return eligible

    def _is_long(self, request: Request) -> bool:
        """Says whether so much of a prompt is on no worker that it is for a prefill worker."""
        if request.has_passed_prefill:
            return False
        path = self.index.match(request.namespace, request.key) if request.may_transfer else []
        held = max([end for end, holders in path if holders], default=0)
        return len(request.key) // TOKEN_BYTES - held >= self._long_prompt_tokens

    def _refresh(self, load: Load) -> None:
        """Works out again whether a worker is free, after a change in its load or its health."""
        room = load.slots - len(load.requests)
        if len(self.loads) == 1:  # with no choice to keep open, spare it the round trip
            room += 1 + load.slots // 4
        elif load.out_of_kv and load.requests:
            room = 0
        self._set_free(load, room > 0 and load.worker in self.loads and self._is_open(load))

    def _is_open(self, load: Load) -> bool:
        return not (load.trial or (load.worker.is_in_doubt and len(self.loads) > 1))

    def _set_free(self, load: Load, is_free: bool) -> None:
        if is_free and load not in self._places:
            self._places[load] = len(self._free)
            self._free.append(load)
            self._free_kinds[load.kind] += 1
        elif not is_free and load in self._places:
            place, last = self._places.pop(load), self._free.pop()
            if last is not load:
                self._free[place], self._places[last] = last, place
            self._free_kinds[load.kind] -= 1
            if not self._free_kinds[load.kind]:
                del self._free_kinds[load.kind]

    def _next_in_rotation(self) -> Placement | None:
        for request in itertools.islice(self.queue.in_turn(self._free_kinds), _WINDOW):
            if able := self._able(request, self._free):
                turn = _by_load if self._policy == "least-load" else _by_turn
                return Placement(request, min(able, key=turn), len(request.key) // TOKEN_BYTES)
        return None

    def _displacing(self, now: float) -> Placement | None:
        """Picks a light tenant's request for a full worker, which will pause a heavy tenant's."""
        if now < self._rests_until or not self._held:
            return None
        if not self.queue.interrupted and self.queue.tenants <= {self._held.heaviest()}:
            return None
        # Not in the queue's order, in which a flood's interrupted requests hide all the others.
        moving = heapq.nsmallest(
            _SAMPLE, self.queue.first_interrupted(), lambda each: self._held.rank(each.call.tenant)
        )
        for request in [*moving, *itertools.islice(self.queue.new_in_turn(self._kinds), _SAMPLE)]:
            tenant = request.call.tenant
            can_wait = self.queue.eligible[request].has_any(self._free_kinds)
            if can_wait or not self._usage.may_take_slot(tenant, self._held):
                continue
            sampled = self._random.sample(list(self.loads.values()), min(_SAMPLE, len(self.loads)))
            for load in sorted(self._able(request, sampled), key=_by_load):
                if self._can_displace(tenant, load):
                    return Placement(request, load, len(request.key) // TOKEN_BYTES)
        self._rests_until = now + _REST_SECONDS
        return None

    def _can_displace(self, tenant: Tenant, load: Load) -> bool:
        if TENANT not in load.kind.capabilities.features or not self._is_open(load):
            return False
        held = Tally((each.call.tenant, 1) for each in load.requests)
        heavy = self._usage.may_take_slot(tenant, held)
        most = _MOST_WITHIN_GROUP if heavy and heavy.group == tenant.group else _MOST_ACROSS_GROUPS
        return heavy is not None and len(load.requests) <= most * load.slots

    def _able(self, request: Request, loads: Iterable[Load]) -> list[Load]:
        eligible = self.queue.eligible[request]
        return [load for load in loads if load.can_run(request, eligible)]

    def _soonest_finish(self, now: float) -> Placement | None:
        """Picks the first request that is best off on a free worker.

        Failing that, it picks one that would lose more by waiting for the busy worker that it
        prefers than by doing without.
        """
        second_best, waiting = None, len(self.queue)
        ahead = Counter[Load]()
        for request in itertools.islice(self.queue.in_turn(self._free_kinds), _WINDOW):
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
        path = self.index.match(request.namespace, request.key)
        length = len(request.key) // TOKEN_BYTES
        asked = request.source.options.max_new_tokens
        answer = _USUAL_ANSWER if asked is None else min(asked, _USUAL_ANSWER)
        neglected = self._placed - _NEGLECTED_TURNS * len(self.loads)
        may_fetch = request.may_transfer
        best: list[_Estimate | None] = [None, None]
        for load in self._candidates(request, path):
            cached = reach_of(load, path)
            cost = prefill_cost(load, path, cached, length) if may_fetch else length - cached
            speed, rows = load.speed, min(len(load.requests) + 1, load.slots)
            seconds = (cost * PREFILL_WEIGHT + load.unprefilled) * speed.prefill_row
            steps = len(load.adapter_sets) + (request.adapters not in load.adapter_sets)
            seconds += answer * (steps * speed.step + rows * speed.row)
            if load.last_placed < neglected and not load.requests:
                seconds = seconds / _BENEFIT_OF_DOUBT
            is_busy = load not in self._places
            rival = best[is_busy]
            if rival is None or (seconds, load.last_placed) < rival[:2]:
                best[is_busy] = _Estimate(seconds, load.last_placed, length - cached, load)
        return best[False], best[True]

    def _candidates(self, request: Request, path: Path) -> list[Load]:
        """Returns the workers to compare. In a large cluster, the best of a few is good enough."""
        if not self._is_large:
            return self._able(request, self.loads.values())
        free, draw = self._free, self._random.random
        sampled: Iterable[Load] = (free[int(draw() * len(free))] for _ in range(_SAMPLE))
        able = self._able(request, sampled) or self._able(request, free)[:_SAMPLE]
        deepest = itertools.chain.from_iterable(reversed(holders) for _, holders in reversed(path))
        return able + self._able(request, itertools.islice(deepest, _SAMPLE))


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
