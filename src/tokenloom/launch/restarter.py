"""Keeping a child process running: restarts with back-off, and knowing when to give up."""

import logging
import socket
import time
from collections.abc import Callable, Sequence

from tokenloom.protocol.limits import RESTART_SECONDS
from tokenloom.runtime.children import Child

log = logging.getLogger(__name__)

MOST_FAILED_STARTS = 5
_FIRST_DELAY_SECONDS = 0.25
_STEADY_SECONDS = 10.0  # of running, after which a death is a new matter
_LONGEST_DELAY_SECONDS = 10.0
_PROBE_SECONDS, _PROBE_GAP_SECONDS = 0.5, 2.0


class Restarter:
    """Restarts a child that dies or stops answering, and gives up after repeated failed starts."""

    def __init__(self, start: Callable[[], Child], needs: Sequence[str] = ()) -> None:
        """Starts the child. A restart waits for a listener at each HOST:PORT in `needs`."""
        self._needs = needs
        self._awaited: str | None = None
        self._start = start
        self.child = start()
        self.has_worked = False  # this process, not an earlier one
        self.has_given_up = False
        self._started = time.monotonic()
        self._restart_at: float | None = None
        self._failed_starts = self._quick_deaths = 0
        self._absent_seconds = 0.0
        self._was_put_down = False

    def note(self, is_working: bool, seconds: float) -> None:
        """Records a health check's result, `seconds` after the previous one.

        A child that has worked, and then fails its checks for too long, is killed.
        """
        if self._restart_at is not None:
            return
        self._absent_seconds = 0 if is_working else self._absent_seconds + seconds
        if is_working:
            self.has_worked, self._failed_starts = True, 0
        elif self.has_worked and self._absent_seconds > RESTART_SECONDS:
            log.warning("%s has not worked for %g seconds", self.child.name, RESTART_SECONDS)
            self.child.process.kill()
            self._was_put_down = True

    def check(self) -> None:
        """Restarts a dead child once its back-off has passed, or sets `has_given_up`."""
        now = time.monotonic()
        if self.has_given_up or self.child.process.poll() is None:
            return
        if self._restart_at is None:
            self._failed_starts += not self.has_worked
            self.has_given_up = self._failed_starts >= MOST_FAILED_STARTS
            self._quick_deaths = (
                self._quick_deaths + 1 if now - self._started < _STEADY_SECONDS else 0
            )
            delay = _FIRST_DELAY_SECONDS * (2 ** min(self._quick_deaths, 8) - 1)
            self._restart_at = now + min(delay, _LONGEST_DELAY_SECONDS)
            outcome = "giving up on it" if self.has_given_up else "starting it again"
            ending = f"{self.child.name} was stopped" if self._was_put_down else None
            log.warning("%s; %s", ending or self.child.describe_exit(), outcome)
        if now >= self._restart_at and not self.has_given_up:
            if self._must_wait():
                self._restart_at = time.monotonic() + _PROBE_GAP_SECONDS
                return
            self.child.stop()
            self.child = self._start()
            self.has_worked, self._started, self._restart_at = False, now, None
            self._absent_seconds, self._was_put_down = 0, False

    def _must_wait(self) -> bool:
        missing = next((address for address in self._needs if not _is_listening(address)), None)
        if missing and missing != self._awaited:
            log.warning("%s waits for its device at %s to come back", self.child.name, missing)
        self._awaited = missing
        return bool(missing)


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True
