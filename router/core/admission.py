"""How much the router holds for each tenant, and whom it turns away."""

import math
from collections import Counter

from tokenloom.protocol import limits
from tokenloom.protocol.errors import Overloaded
from tokenloom.router.records.calls import Call, Tenant

_OPEN_TO_ALL = 0.75  # the rest of the room is for tenants that have less than an equal share
_RATE_SECONDS = 10.0
_RETRY_SECONDS = (0.5, 30.0)


class Admission:
    """Counts the open requests and their bytes, in all and by tenant."""

    def __init__(self, max_requests: int) -> None:
        self.open_requests = 0
        self.refusals = 0
        self._max_requests = max_requests
        self._open_bytes = 0
        self._requests_of, self._bytes_of = Counter[Tenant](), Counter[Tenant]()
        self._recent_endings, self._last_ending = 0.0, 0.0

    def admit(self, call: Call) -> None:
        """Counts a new call, or raises `Overloaded` if there is no room for it."""
        tenant, tenants = call.tenant, self._requests_of
        sharers = len(tenants) + (tenant not in tenants) + 1  # one is yet to come
        uses = (
            (self.open_requests, tenants[tenant], call.answer_count, self._max_requests),
            (self._open_bytes, self._bytes_of[tenant], call.size, limits.MAX_OPEN_REQUEST_BYTES),
        )
        for total, own, more, limit in uses:
            is_greedy = own and total + more > limit * _OPEN_TO_ALL and own + more > limit / sharers
            if is_greedy or total + more > limit:
                self.refusals += 1
                whose = (
                    "this tenant has its share of the router" if is_greedy else "the router is full"
                )
                raise Overloaded(
                    f"{whose}, with {self.open_requests} requests in {self._open_bytes:,} bytes "
                    "open; retry later or add workers",
                    self._retry_after(call.arrived),
                )
        self._count(call, 1)

    def release(self, call: Call, now: float) -> None:
        """Stops counting a call that has ended."""
        self._count(call, -1)
        if not self._requests_of[call.tenant]:
            del self._requests_of[call.tenant], self._bytes_of[call.tenant]
        self._recent_endings = self._endings_at(now) + call.answer_count
        self._last_ending = now

    def _count(self, call: Call, sign: int) -> None:
        requests, size = sign * call.answer_count, sign * call.size
        self.open_requests += requests
        self._open_bytes += size
        self._requests_of[call.tenant] += requests
        self._bytes_of[call.tenant] += size

    def _endings_at(self, now: float) -> float:
        return self._recent_endings * math.exp(min(0, self._last_ending - now) / _RATE_SECONDS)

    def _retry_after(self, now: float) -> float:
        """Returns how long a tenth of the open requests will take to end, at the recent rate."""
        rate = max(self._endings_at(now), 1) / _RATE_SECONDS
        return round(
            min(max(self.open_requests / 10 / rate, _RETRY_SECONDS[0]), _RETRY_SECONDS[1]), 1
        )
