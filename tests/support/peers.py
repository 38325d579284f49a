"""Engines that transfer state to each other, over links with no sockets and a clock set by hand."""

from collections import deque

from msgspec import to_builtins

from tokenloom.protocol.engine.adapter import TRANSFER
from tokenloom.protocol.engine.transfers import Source, TransferPlan
from tokenloom.protocol.errors import MalformedFrame
from tokenloom.worker.transfer.chunks import Assembler
from tokenloom.worker.transfer.network import Asked, Heard, SourceLost
from tokenloom.worker.transfer.transfers import Transfers

TURN_SECONDS = 0.01


def planned(source=None, tokens=0, is_computing=False, **plan):
    """The options of a request that our router has told where to fetch."""
    plan = TransferPlan(source and Source(source, tokens, is_computing), **plan)
    return {"custom_params": {TRANSFER: to_builtins(plan)}}


class Peers:
    """`tamper` is given each message to a fetcher, and returns those that are to arrive."""

    def __init__(self):
        self.now = 0.0
        self.drivers = {}
        self.bytes_per_second = 1e12
        self.tamper = lambda payload: [payload]
        self.frozen = set()
        self._ends = {}

    def join(self, name, driver, fingerprint=None):
        end = self._ends[name] = _End(self, name)
        stepper = driver.engine.stepper
        fingerprint = fingerprint or getattr(driver, "kv_fingerprint", "the same")
        driver.engine.transfers = Transfers(
            fingerprint, stepper.scheduler, stepper.costs, end, lambda: self.now
        )
        self.drivers[name] = driver
        return driver

    def kill(self, name):
        del self.drivers[name], self._ends[name]
        for driver in self.drivers.values():
            driver.engine.transfers.hear(SourceLost(name))
            driver.engine.transfers.hear(Asked(name.encode(), None))

    def turn(self):
        self.now += TURN_SECONDS
        for name, driver in list(self.drivers.items()):
            if name not in self.frozen:
                self._ends[name].deliver(driver.engine.transfers)
                driver.step()

    def run(self, until=lambda: False):
        for _ in range(10_000):
            self.turn()
            awake = [each.engine for name, each in self.drivers.items() if name not in self.frozen]
            if until() or all(e.is_drained and not e.transfers.is_active for e in awake):
                return self
        raise AssertionError("a transfer never ended")

    def answer(self, name, prompt, **options):
        driver = self.drivers[name]
        driver.add(rid := f"{name}-{len(driver.rows)}", prompt, **options)
        self.run()
        return rid


class _End:
    def __init__(self, peers, name):
        self._peers, self._name = peers, name
        self._events, self._arriving = deque(), deque()
        self._assemblers = {}
        self._busy_until = 0.0

    def ask(self, address, message):
        self._assemblers.setdefault(address, Assembler()).note_sent(message)
        if source := self._peers._ends.get(address):
            source._events.append(Asked(self._name.encode(), message))
        else:
            self._events.append(SourceLost(address))

    def answer(self, fetcher, number, messages):
        peers = self._peers
        if end := peers._ends.get(fetcher.decode()):
            for payload in (each for sent in messages for each in peers.tamper(sent)):
                seconds = len(payload) / peers.bytes_per_second
                end._busy_until = max(end._busy_until, peers.now) + seconds
                end._arriving.append((end._busy_until, self._name, number, payload))

    def withdraw(self, fetcher, number):
        if end := self._peers._ends.get(fetcher.decode()):
            end._arriving = deque(e for e in end._arriving if e[1:3] != (self._name, number))

    def deliver(self, transfers):
        while self._arriving and self._arriving[0][0] <= self._peers.now:
            at, address, _, payload = self._arriving.popleft()
            try:
                news = self._assemblers.setdefault(address, Assembler()).read(payload, at)
                self._events.extend(Heard(address, each) for each in news)
            except MalformedFrame:
                del self._assemblers[address]
                self._events.append(SourceLost(address, is_damaged=True))
        while self._events:
            transfers.hear(self._events.popleft())
