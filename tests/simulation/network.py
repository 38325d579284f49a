"""Simulated time, and connections that are ordered, slow, and can be cut or closed."""

import heapq
import itertools
import zlib
from collections import deque


class Clock:
    def __init__(self, rng, is_jittery=True):
        self.is_jittery = is_jittery  # so that now and then a message is late
        self.now = 0.0
        self.rng = rng
        self.trace = 0  # a checksum of every message and its time
        self._events = []
        self._order = itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run_until(self, is_done):
        while not is_done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: not self._events or self._events[0][0] > end)


class Process:
    """While frozen, all that it would do is put off, in order."""

    def __init__(self, clock):
        self.clock = clock
        self.is_alive = True
        self.is_going = False  # and its replacement is on the way
        self.ends = {}
        self._put_off = None

    @property
    def is_frozen(self):
        return self._put_off is not None

    def do(self, action, *arguments):
        if self._put_off is not None:
            self._put_off.append((action, arguments))
        elif self.is_alive:
            action(*arguments)

    def later(self, seconds, action, *arguments):
        self.clock.after(seconds, self.do, action, *arguments)

    def freeze(self, seconds, answers_heartbeats=False):
        if self._put_off is None:
            self._put_off = deque()
            self.clock.after(seconds, self._thaw)
            for end in [] if answers_heartbeats else list(self.ends):
                end.other.expect_silence(seconds)

    def kill(self):
        self.is_alive = False
        for end in list(self.ends):
            end.close()

    def _thaw(self):
        waiting, self._put_off = self._put_off, None
        for action, arguments in waiting:
            self.do(action, *arguments)


class End:
    """One side of a connection. `patience` is its heartbeat timeout."""

    def __init__(self, owner, patience, on_message, on_close):
        self.is_open = True
        self.other = None
        self._owner, self._clock = owner, owner.clock
        self._patience = patience
        self._on_message, self._on_close = on_message, on_close
        self._busy_until = 0.0
        owner.ends[self] = None

    def send(self, *frames):
        if self.is_open:
            clock = self._clock
            clock.trace = zlib.crc32(frames[-1], clock.trace ^ int(clock.now * 1e6) & 0xFFFF)
            self._in_order(self.other._arrive, frames)

    def close(self):
        """The other side hears of it, but may do so before the last messages, as in ZeroMQ."""
        if self.is_open:
            self.is_open = False
            del self._owner.ends[self]
            if self._clock.rng.random() < 0.5:
                self._in_order(self.other._break)
            else:
                self._clock.after(0.001, self.other._break)

    def cut(self, seconds):
        for end in (self, self.other):
            end._busy_until = max(end._busy_until, self._clock.now + seconds)
            end.expect_silence(seconds)

    def expect_silence(self, seconds):
        if seconds > self._patience:
            self._clock.after(self._patience, self._break)

    def _in_order(self, action, *arguments):
        clock = self._clock
        delay = (
            clock.rng.random() * 0.3 if clock.is_jittery and clock.rng.random() >= 0.97 else 0.001
        )
        self._busy_until = max(self._busy_until + 1e-7, clock.now + delay)
        clock.after(self._busy_until - clock.now, action, *arguments)

    def _arrive(self, frames):
        self._owner.do(self._deliver, frames)

    def _deliver(self, frames):
        if self.is_open:
            self._on_message(*frames)

    def _break(self):
        self._owner.do(self._notice_break)

    def _notice_break(self):
        if self.is_open:
            self.close()
            self._on_close()


def connect(one, other):
    one.other, other.other = other, one
    return one
