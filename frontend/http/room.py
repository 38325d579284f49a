"""A frontend's memory and its time for large bodies, shared out among the tenants."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom.protocol import limits
from tokenloom.protocol.errors import Overloaded
from tokenloom.runtime.tenants import Quota, Tenant

_REQUEST_BYTES = 32 << 10  # its connection, its tasks and its call, as measured
_COMPANY_SECONDS = 30.0  # after another tenant's request, in which one's bodies are paced
_PACED_BYTES_PER_SECOND = 50e6  # of memory once parsed, which takes a fifth of the time or less
_UNPACED_SECONDS = 0.1


class Room:
    """What the open requests of one app hold."""

    def __init__(self) -> None:
        self.memory = Quota(limits.MAX_HTTP_MEMORY_BYTES, "bytes")
        self._last_seen: dict[Tenant, float] = {}  # there are only as many as keys
        self._paced_until: dict[Tenant, float] = {}

    @contextmanager
    def claim(self, name: str) -> Iterator["Claim"]:
        """Counts a request of the tenant with this name while it is open. Raises `Overloaded`."""
        claim = Claim(self, Tenant(name))
        self._last_seen[claim.tenant] = time.monotonic()
        try:
            claim.grow(_REQUEST_BYTES)
            yield claim
        finally:
            claim.grow(-claim.size)
            claim.is_over = True

    async def wait_for_turn(self, tenant: Tenant, size: int) -> None:
        """Spaces out a tenant's large bodies while others are about, since parsing stops all."""
        now = time.monotonic()
        since = now - _COMPANY_SECONDS
        if any(seen > since for other, seen in self._last_seen.items() if other != tenant):
            start = max(now - _UNPACED_SECONDS, self._paced_until.get(tenant, 0.0))
            self._paced_until[tenant] = start + size / _PACED_BYTES_PER_SECOND
            if start > now:
                await asyncio.sleep(start - now)


class Claim:
    """One request's part of the room."""

    def __init__(self, room: Room, tenant: Tenant) -> None:
        self.room = room
        self.tenant = tenant
        self.size = 0
        self.is_over = False

    def grow(self, more: int) -> None:
        """Counts more bytes, or fewer. Raises `Overloaded` if there is no room for them."""
        memory = self.room.memory
        if self.is_over:  # a cancelled task may run once more
            return
        if more > 0 and (memory.is_full(more) or memory.is_over_share(self.tenant, more)):
            raise Overloaded(
                f"this server's open requests take {memory}, and this tenant has its share of "
                "them; retry later"
            )
        memory.add(self.tenant, more)
        self.size += more
