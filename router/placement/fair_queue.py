"""The order in which waiting requests are offered a slot.

First come those that have lost their worker, then higher priorities. Within a priority, the turn
is that of the client with the fewest requests running.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from tokenloom.router.records import Client, Request

_CLIENTS_COMPARED = 32  # the others' turn comes as these are served

_Line = OrderedDict[Request, None]


class FairQueue:
    def __init__(self) -> None:
        self.interrupted = _Line()
        self._levels: dict[int, OrderedDict[Client, _Line]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Request]:
        """Not all of them, if very many clients are waiting: see `everything`."""
        yield from self.interrupted
        for priority in sorted(self._levels, reverse=True):
            lines = itertools.islice(self._levels[priority].items(), _CLIENTS_COMPARED)
            turns = [enumerate(line, client.running) for client, line in lines]
            for _, request in heapq.merge(*turns, key=lambda turn: turn[0]):
                yield request

    def everything(self) -> list[Request]:
        lines = [line for level in self._levels.values() for line in level.values()]
        return list(itertools.chain(self.interrupted, *lines))

    def add(self, request: Request) -> None:
        self._size += 1
        if request.attempt:
            self.interrupted[request] = None
            return
        level = self._levels.setdefault(request.call.message.priority, OrderedDict())
        level.setdefault(request.call.client, _Line())[request] = None

    def discard(self, request: Request) -> None:
        priority, client = request.call.message.priority, request.call.client
        level = self._levels.get(priority)
        if request in self.interrupted:
            del self.interrupted[request]
        elif level and request in level.get(client, ()):
            del level[client][request]
            level.move_to_end(client)
            if not level[client]:
                del level[client]
            if not level:
                del self._levels[priority]
        else:
            return
        self._size -= 1
