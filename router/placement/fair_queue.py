"""The order in which waiting requests are offered a slot.

First come those that have lost their worker, then higher priorities. Within a priority, the turn
is that of the tenant with the fewest requests running.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping

from tokenloom.router.records.calls import Tenant
from tokenloom.router.records.requests import Request

_TENANTS_COMPARED = 32  # the others' turn comes as these are served

_Line = OrderedDict[Request, None]


class FairQueue:
    """One model's waiting requests. `running` says how many each tenant has on its workers."""

    def __init__(self, running: Mapping[Tenant, int]) -> None:
        self.interrupted = _Line()
        self._running = running
        self._levels: dict[int, OrderedDict[Tenant, _Line]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Request]:
        """Yields the requests in turn, though not all of them if very many tenants are waiting."""
        yield from self.interrupted
        for priority in sorted(self._levels, reverse=True):
            lines = itertools.islice(self._levels[priority].items(), _TENANTS_COMPARED)
            turns = [enumerate(line, self._running.get(tenant, 0)) for tenant, line in lines]
            for _, request in heapq.merge(*turns, key=lambda turn: turn[0]):
                yield request

    def everything(self) -> list[Request]:
        """Returns every waiting request, in no useful order."""
        lines = [line for level in self._levels.values() for line in level.values()]
        return list(itertools.chain(self.interrupted, *lines))

    def add(self, request: Request) -> None:
        """Puts a request at the end of its line."""
        self._size += 1
        if request.attempt:
            self.interrupted[request] = None
            return
        level = self._levels.setdefault(request.call.options.priority, OrderedDict())
        level.setdefault(request.call.tenant, _Line())[request] = None

    def remove(self, request: Request) -> None:
        """Takes a request out, and sends its tenant to the back among equals."""
        self._size -= 1
        if request.attempt:
            del self.interrupted[request]
            return
        priority, tenant = request.call.options.priority, request.call.tenant
        level = self._levels[priority]
        del level[tenant][request]
        level.move_to_end(tenant)
        if not level[tenant]:
            del level[tenant]
        if not level:
            del self._levels[priority]
