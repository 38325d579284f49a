"""The warm-ups that workers have been sent: for a new one, and from one that is leaving."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.engine.transfers import Prefix, WarmUp
from tokenloom.router.core.effects import Effects
from tokenloom.router.placement.placer import Placer
from tokenloom.router.placement.warming import for_heirs, for_newcomer
from tokenloom.router.records.workers import Worker


class _Bequest(NamedTuple):
    leaver: Worker
    heir: Worker


class WarmUps:
    """Sends warm-ups, and knows for which of them a leaving worker has to stay."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._numbers = itertools.count()
        self._open: dict[int, _Bequest] = {}
        self._leavers: set[Worker] = set()  # whose prefixes have been shared out

    def welcome(self, worker: Worker, placer: Placer) -> None:
        """Has a worker that has just joined fetch the prefixes that are used most."""
        if worker.kv_address:
            loads = placer.loads
            if prefixes := for_newcomer(placer.index, loads[worker], loads.values()):
                self._send(worker, prefixes)

    def pass_on(self, worker: Worker, placer: Placer) -> bool:
        """Has others fetch a leaving worker's prefixes, once. Returns whether they are done."""
        if worker not in self._leavers:
            self._leavers.add(worker)
            loads = placer.loads
            for heir, prefixes in for_heirs(placer.index, loads[worker], loads.values()).items():
                self._open[self._send(heir.worker, prefixes)] = _Bequest(worker, heir.worker)
        return not any(
            each.leaver is worker and each.heir.leaving_since is None and not each.heir.ailment
            for each in self._open.values()
        )

    def finish(self, worker: Worker, numbers: Iterable[int]) -> None:
        """Takes a worker's word that these of its warm-ups are over."""
        for number in numbers:
            if number in self._open and self._open[number].heir is worker:
                del self._open[number]

    def forget(self, worker: Worker) -> None:
        """Forgets a worker that has gone."""
        self._leavers.discard(worker)
        self._open = {number: each for number, each in self._open.items() if worker not in each}

    def _send(self, worker: Worker, prefixes: list[Prefix]) -> int:
        order = WarmUp(next(self._numbers), prefixes)
        self._effects.send_worker(worker.key, MessageType.WARM_UP, encode(order))
        return order.number
