"""Keeping a child process running: restarts with back-off, and knowing when to give up."""

import logging
import time
from collections.abc import Callable

from tokenloom.children import Child

log = logging.getLogger(__name__)

MOST_FAILED_STARTS = 5
_FIRST_DELAY_SECONDS = 0.25
_STEADY_SECONDS = 10.0  # of running, after which a death is a new matter
_LONGEST_DELAY_SECONDS = 10.0
_ABSENT_SECONDS = 30.0


class Keeper:
    def __init__(self, start: Callable[[], Child]) -> None:
        self._start = start
        self.child = start()
        self.has_worked = False  # this process, not an earlier one
        self.has_given_up = False
        self._started = time.monotonic()
        self._restart_at: float | None = None
        self._failed_starts = self._quick_deaths = 0
        self._absent_seconds = 0.0

    def note(self, is_working: bool, seconds: float) -> None:
        """What was seen of it just now, `seconds` after the last look."""
        if self._restart_at is not None:
            return
        self._absent_seconds = 0 if is_working else self._absent_seconds + seconds
        if is_working:
            self.has_worked, self._failed_starts = True, 0
        elif self.has_worked and self._absent_seconds > _ABSENT_SECONDS:
            log.warning("%s has not answered for %g seconds", self.child.name, _ABSENT_SECONDS)
            self.child.process.kill()

    def check(self) -> None:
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
            log.warning("%s; %s", self.child.describe_exit(), outcome)
        if now >= self._restart_at and not self.has_given_up:
            self.child.stop()
            self.child = self._start()
            self.has_worked, self._started, self._restart_at = False, now, None
            self._absent_seconds = 0
