"""Threads that run tenants' jobs in fair turns, beside a process's main loop."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from tokenloom.runtime.tenants import Tenant, Usage

_MEMORY_MS = 5000

_Job = TypeVar("_Job", bound=Hashable)
_Taken = TypeVar("_Taken", contravariant=True)


class Runner(Protocol[_Taken]):
    """What one thread of a lane does. All its methods are called on that thread."""

    def open(self) -> None:
        """Gets ready, before any job."""

    def run(self, job: _Taken, is_wanted: Callable[[], bool]) -> None:
        """Does a job and delivers its result, or gives it up once it is not wanted."""

    def close(self) -> None:
        """Cleans up, after the last job."""


class Lane(Generic[_Job]):
    """A queue of jobs, with a thread for each runner.

    The tenant that has had the least time goes next, and none has two threads at once.
    """

    def __init__(self, name: str, runners: Sequence[Runner[_Job]]) -> None:
        self._changed = threading.Condition()
        self._lines: dict[Tenant, dict[_Job, None]] = {}
        self._tenants: dict[_Job, Tenant] = {}  # of each wanted job, waiting or running
        self._busy: set[Tenant] = set()
        self._usage = Usage(_MEMORY_MS)
        self._is_closed = False
        for runner in runners:
            threading.Thread(target=self._work, args=[runner], name=name, daemon=True).start()

    def put(self, job: _Job, tenant: Tenant) -> None:
        """Queues a job behind the tenant's others."""
        with self._changed:
            self._tenants[job] = tenant
            self._lines.setdefault(tenant, {})[job] = None
            self._changed.notify_all()

    def cancel(self, job: _Job) -> None:
        """Drops a job if it is waiting, and has its runner give it up if it has begun."""
        with self._changed:
            tenant = self._tenants.pop(job, None)
            if tenant and job in self._lines.get(tenant, ()):
                self._take(tenant, job)

    def close(self) -> None:
        """Cancels every job, and has the threads end without waiting for them."""
        with self._changed:
            self._is_closed = True
            self._tenants.clear()
            self._changed.notify_all()

    def _work(self, runner: Runner[_Job]) -> None:
        runner.open()
        while self._run_next(runner):
            pass
        runner.close()

    def _run_next(self, runner: Runner[_Job]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._lines.keys() - self._busy)
            if self._is_closed:
                return False
            ready = (tenant for tenant in self._lines if tenant not in self._busy)
            tenant = min(ready, key=self._usage.rank)
            job = next(iter(self._lines[tenant]))
            self._take(tenant, job)
            self._busy.add(tenant)
        started = time.monotonic()
        runner.run(job, lambda: job in self._tenants)
        with self._changed:
            self._tenants.pop(job, None)
            self._busy.remove(tenant)
            self._usage.charge(tenant, 1000 * (time.monotonic() - started))
            self._changed.notify_all()
        return True

    def _take(self, tenant: Tenant, job: _Job) -> None:
        del self._lines[tenant][job]
        if not self._lines[tenant]:
            del self._lines[tenant]
