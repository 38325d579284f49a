"""The order in which waiting requests are offered a slot.

First come those that have lost their worker. Then the tenants take turns, from the one that has
had the fewest tokens lately, each with its highest priority first. Requests that need different
workers are in different lines, so none waits behind one that cannot run.
"""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Container, Iterator

from tokenloom.router.placement.load import Eligible, Kind
from tokenloom.router.records.requests import Request
from tokenloom.runtime.tenants import Tenant, Usage

_TENANTS_COMPARED = 32  # the others' turn comes as these are served

_Line = OrderedDict[Request, int]  # each with the number of its arrival
_Rank = tuple[int, tuple[float, float]]


class _Waiting:
    """The tenants that wait for the same workers. Thousands cost no more to look at than a few."""

    def __init__(self) -> None:
        self.counts = Counter[Tenant]()
        self._shortlist: dict[Tenant, None] = {}  # the lightest when last ranked, and newcomers
        self._turns = 0  # that those have had

    def add(self, tenant: Tenant) -> None:
        self.counts[tenant] += 1
        self._shortlist[tenant] = None

    def remove(self, tenant: Tenant) -> None:
        self.counts[tenant] -= 1
        self._turns += tenant in self._shortlist
        if not self.counts[tenant]:
            del self.counts[tenant]
            self._shortlist.pop(tenant, None)

    def lightest(self, rank: Callable[[Tenant], _Rank]) -> Collection[Tenant]:
        """Returns a few tenants, among which are those whose turn is next."""
        if len(self.counts) <= _TENANTS_COMPARED:
            return self.counts
        rivals: Collection[Tenant] = self._shortlist
        if not rivals or self._turns >= _TENANTS_COMPARED:
            rivals, self._turns = self.counts, 0
        self._shortlist = dict.fromkeys(heapq.nsmallest(_TENANTS_COMPARED, rivals, key=rank))
        return self._shortlist


class FairQueue:
    """One pool's waiting requests, each with the workers that it may go to."""

    def __init__(
        self, usage: Usage, find_eligible: Callable[[Request], Eligible], is_priority_global: bool
    ) -> None:
        self.interrupted: dict[Request, None] = {}
        self.eligible: dict[Request, Eligible] = {}  # of every request, oldest first
        self._usage = usage
        self._find_eligible = find_eligible
        self._is_priority_global = is_priority_global
        self._lines: dict[Tenant, dict[tuple[int, Eligible], _Line]] = {}  # by priority
        self.tenants = self._lines.keys()  # that have new requests waiting
        self._waiting: dict[Eligible, _Waiting] = {}
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self.eligible)

    def in_turn(self, kinds: Container[Kind]) -> Iterator[Request]:
        """Yields the requests that these kinds of worker can run, the interrupted ones first."""
        yield from (each for each in self.interrupted if self.eligible[each].has_any(kinds))
        yield from self.new_in_turn(kinds)

    def first_interrupted(self) -> Collection[Request]:
        """Returns each tenant's first interrupted request that some worker can run."""
        able = (each for each in reversed(self.interrupted) if self.eligible[each].kinds)
        return {each.call.tenant: each for each in able}.values()

    def without_worker(self) -> list[Request]:
        """Returns the requests that no worker can be given."""
        are_new_placeable = all(each.kinds for each in self._waiting)
        candidates = self.interrupted if are_new_placeable else self.eligible
        return [each for each in candidates if not self.eligible[each].kinds]

    def new_in_turn(self, kinds: Container[Kind]) -> Iterator[Request]:
        """Yields the new requests that these kinds of worker can run, of the first few tenants."""
        open_lines: dict[Tenant, list[tuple[int, _Line]]] = {}
        for eligible, waiting in self._waiting.items():
            for tenant in waiting.lightest(self._rank) if eligible.has_any(kinds) else ():
                lines = self._lines[tenant].items()
                open_lines[tenant] = [
                    (priority, line) for (priority, e), line in lines if e.has_any(kinds)
                ]
        if len(open_lines) == 1:
            yield from _in_order(*open_lines.values())
            return
        weight = -1 if self._is_priority_global else 0
        first = heapq.nsmallest(_TENANTS_COMPARED, open_lines, key=self._rank)
        turns = [enumerate(_in_order(open_lines[tenant])) for tenant in first]
        merged = heapq.merge(*turns, key=lambda t: (weight * t[1].call.options.priority, t[0]))
        yield from (request for _, request in merged)

    def add(self, request: Request) -> None:
        """Puts a request at the end of its line."""
        eligible = self.eligible[request] = self._find_eligible(request)
        if request.attempt:
            self.interrupted[request] = None
            return
        lines = self._lines.setdefault(request.call.tenant, {})
        line = lines.setdefault((request.call.options.priority, eligible), _Line())
        line[request] = next(self._arrivals)
        self._waiting.setdefault(eligible, _Waiting()).add(request.call.tenant)

    def remove(self, request: Request) -> None:
        """Takes a request out."""
        key = request.call.options.priority, (eligible := self.eligible.pop(request))
        if request.attempt:
            del self.interrupted[request]
            return
        lines = self._lines[request.call.tenant]
        del lines[key][request]
        if not lines[key]:
            del lines[key]
        if not lines:
            del self._lines[request.call.tenant]
        self._waiting[eligible].remove(request.call.tenant)
        if not self._waiting[eligible].counts:
            del self._waiting[eligible]

    def regroup(self, have_kinds_changed: bool) -> None:
        """Works out again where the requests may go, after a change among the workers."""
        for request in list(self.eligible if have_kinds_changed else self.interrupted):
            self.remove(request)
            self.add(request)

    def _rank(self, tenant: Tenant) -> _Rank:
        highest = max([key[0] for key in self._lines[tenant]]) if self._is_priority_global else 0
        return -highest, self._usage.rank(tenant)


def _in_order(lines: list[tuple[int, _Line]]) -> Iterator[Request]:
    """Yields one tenant's requests, by priority and then by arrival."""
    if len(lines) == 1:
        return iter(lines[0][1])
    each = [zip(itertools.repeat(-priority), line.values(), line) for priority, line in lines]
    return (request for _, _, request in heapq.merge(*each))
