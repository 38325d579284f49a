"""How much the router holds, and whom it turns away."""

import math

from tokenloom.protocol import limits
from tokenloom.protocol.errors import Overloaded
from tokenloom.router.records import Call, Client

_OPEN_TO_ALL = 0.75  # the rest of the room is for clients that have less than an equal share
_RATE_SECONDS = 10.0
_RETRY_SECONDS = (0.5, 30.0)


class Admission:
    def __init__(self, max_requests: int) -> None:
        self.clients: dict[bytes, Client] = {}  # those with open calls
        self.open_requests = 0
        self.refusals = 0
        self._max_requests = max_requests
        self._open_bytes = 0
        self._recent_endings, self._last_ending = 0.0, 0.0

    def client(self, peer: bytes) -> Client:
        return self.clients.get(peer) or Client(peer)

    def admit(self, call: Call) -> None:
        """Raises `Overloaded`."""
        client, requests = call.client, call.message.answer_count
        sharers = len(self.clients) + (client.peer not in self.clients) + 1  # one is yet to come
        uses = (
            (self.open_requests, client.open_requests, requests, self._max_requests),
            (self._open_bytes, client.open_bytes, call.size, limits.MAX_OPEN_REQUEST_BYTES),
        )
        for total, own, more, limit in uses:
            is_greedy = own and total + more > limit * _OPEN_TO_ALL and own + more > limit / sharers
            if is_greedy or total + more > limit:
                self.refusals += 1
                whose = (
                    "this client has its share of the router" if is_greedy else "the router is full"
                )
                raise Overloaded(
                    f"{whose}, with {self.open_requests} requests in {self._open_bytes:,} bytes "
                    "open; retry later or add workers",
                    self._retry_after(call.arrived),
                )
        self.clients[client.peer] = client
        client.calls[call.message.call_id] = call
        self._count(call, 1)

    def release(self, call: Call, now: float) -> None:
        client = call.client
        del client.calls[call.message.call_id]
        if not client.calls:
            del self.clients[client.peer]
        self._count(call, -1)
        self._recent_endings = self._endings_at(now) + call.message.answer_count
        self._last_ending = now

    def all_calls(self) -> list[Call]:
        return [call for client in self.clients.values() for call in client.calls.values()]

    def _count(self, call: Call, sign: int) -> None:
        requests, size = sign * call.message.answer_count, sign * call.size
        self.open_requests += requests
        self._open_bytes += size
        call.client.open_requests += requests
        call.client.open_bytes += size

    def _endings_at(self, now: float) -> float:
        return self._recent_endings * math.exp(min(0, self._last_ending - now) / _RATE_SECONDS)

    def _retry_after(self, now: float) -> float:
        """The time in which, at the recent rate, a tenth of the open requests will have ended."""
        rate = max(self._endings_at(now), 1) / _RATE_SECONDS
        return round(
            min(max(self.open_requests / 10 / rate, _RETRY_SECONDS[0]), _RETRY_SECONDS[1]), 1
        )
