"""Giving peers the prefixes that they ask for, a few pieces between each step and the next."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.protocol import limits
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.transfers import LEAST_FETCHED
from tokenloom.protocol.peer_wire import Close, Done, Took, ToSource, Want
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, common_length
from tokenloom.worker.cache.pieces import Offer
from tokenloom.worker.cache.reusing import ReusingCache
from tokenloom.worker.scheduling.scheduler import Scheduler
from tokenloom.worker.sequence import Sequence
from tokenloom.worker.transfer.chunks import digest_of, split
from tokenloom.worker.transfer.copying import Allowance, CopySpeed
from tokenloom.worker.transfer.network import Network

_WINDOW_BYTES = 128 << 20  # that one fetch may have been sent, and not have loaded
_DISK_BYTES_PER_SECOND = 300e6
_ROUTER_SECONDS = 0.1  # by which a peer may overtake the request that it is waiting for


@dataclass(eq=False, slots=True)
class _Order:
    fetcher: bytes
    want: Want
    wanted: Sequence  # whose `computed` is how far the pieces have got
    heard_at: float
    unloaded: deque[int] = field(default_factory=deque)  # the sizes of its pieces
    is_done: bool = False


class Supplier:
    """The fetches that peers have open on this worker."""

    def __init__(
        self,
        fingerprint: str,
        cache: ReusingCache,
        scheduler: Scheduler[Any],
        network: Network,
        clock: Callable[[], float],
    ) -> None:
        self.bytes = 0
        self.has_work = False  # that it had no time for, or has not looked at
        self._fingerprint = fingerprint
        self._cache = cache
        self._scheduler = scheduler
        self._network = network
        self._clock = clock
        self._orders: dict[tuple[bytes, int], _Order] = {}
        self._unloaded_bytes = 0
        self._saving = CopySpeed()

    def __len__(self) -> int:
        return len(self._orders)

    def hear(self, fetcher: bytes, message: ToSource | None) -> None:
        """Takes a fetcher's message, or for None, forgets that fetcher."""
        self.has_work = True
        order = self._orders.get((fetcher, message.number)) if message else None
        match message:
            case Want() if order is None:
                self._open(fetcher, message)
            case Took() if order and order.unloaded:
                self._unloaded_bytes -= order.unloaded.popleft()
                order.want.is_probe, order.heard_at = False, self._clock()
            case Close() if order:
                self._close(order)
            case None:
                for each in [each for each in self._orders.values() if each.fetcher == fetcher]:
                    self._close(each)

    def take_turn(self, allowance: Allowance) -> None:
        """Sends the pieces that there is time for. The fetches take turns."""
        started, self.has_work = self._clock(), False
        for order in list(self._orders.values()):
            if started - order.heard_at > order.want.seconds:
                self._close(order)
        turns, spent = deque(self._orders.items()), 0.0
        while turns and not self.has_work:
            key, order = turns.popleft()
            before = self.bytes
            self._serve(order, allowance, spent)
            if self.bytes > before:
                spent = self._clock() - started
                turns.append((key, order))
                self._orders[key] = self._orders.pop(key)

    def _open(self, fetcher: bytes, want: Want) -> None:
        length = min(len(want.key) // TOKEN_BYTES, self._scheduler.kv_tokens)
        if want.fingerprint != self._fingerprint:
            self._say(fetcher, Done(want.number, "mismatch"))
        elif want.start >= length or len(self._orders) >= limits.MAX_SUPPLIED_FETCHES:
            self._say(fetcher, Done(want.number, "missing"))
        else:
            wanted = Sequence.wanting(want.namespace, want.key[: length * TOKEN_BYTES])
            wanted.computed = want.start
            self._orders[fetcher, want.number] = _Order(fetcher, want, wanted, self._clock())

    def _serve(self, order: _Order, allowance: Allowance, spent: float) -> None:
        """Sends an order's next piece if it can, or says that there is none."""
        window = 1 if order.want.is_probe else _WINDOW_BYTES
        if order.is_done or sum(order.unloaded) >= window:
            return
        is_coming = order.want.may_wait and self._is_coming(order)
        if is_coming and not self._cache.has_stretches:
            return
        size = min(order.want.piece_bytes, self._saving.piece_bytes(allowance))
        if (offer := self._cache.offer(order.wanted, size)) is None:
            if not is_coming:
                self._finish(order, "missing" * (order.wanted.computed == order.want.start))
            return
        seconds = self._saving.seconds_for(offer.device_bytes)
        seconds += offer.disk_bytes / _DISK_BYTES_PER_SECOND
        size, most = offer.device_bytes + offer.disk_bytes, self._cache.transit_bytes
        if seconds > allowance.longest or size > most:
            self._finish(order, "too_large")
        elif self._unloaded_bytes + size > most:
            pass  # until a peer has loaded something
        elif not allowance.has_time(spent, seconds):
            self.has_work = True
        else:
            self._send(order, offer)

    def _is_coming(self, order: _Order) -> bool:
        """Says whether a request here is going to compute more of what a peer wants."""
        wanted, scheduler = order.wanted, self._scheduler
        # Never one that waits for a peer itself, or two workers could wait for each other.
        prefilling = [each for each in scheduler.running if each.pending > 1 and _leads(each)]
        if self._cache.should_wait(wanted, prefilling):
            return True
        is_untouched = wanted.computed == order.want.start
        return (is_untouched and self._clock() - order.heard_at < _ROUTER_SECONDS) or any(
            common_length(each.packed, order.want.key) >= wanted.computed + LEAST_FETCHED
            for each in scheduler.waiting
            if each.namespace == wanted.namespace and _leads(each) and not each.follows
        )

    def _send(self, order: _Order, offer: Offer) -> None:
        want, started = order.want, self._clock()
        piece = offer.make()
        if piece is None or piece.size > self._cache.transit_bytes:
            self._finish(order, "missing" if piece is None else "too_large")
            return
        self._saving.record(offer.device_bytes, self._clock() - started)
        digest = digest_of(self._fingerprint, want.namespace, want.key, piece)
        self._network.answer(order.fetcher, want.number, split(want.number, digest, piece))
        order.wanted.computed = piece.end
        order.unloaded.append(piece.size)
        self._unloaded_bytes += piece.size
        self.bytes += piece.size
        if order.wanted.pending == 1:
            self._finish(order, "")

    def _finish(self, order: _Order, reason: str) -> None:
        order.is_done = True
        self._say(order.fetcher, Done(order.want.number, reason))

    def _say(self, fetcher: bytes, done: Done) -> None:
        self._network.answer(fetcher, done.number, iter([encode(done)]))

    def _close(self, order: _Order) -> None:
        del self._orders[order.fetcher, order.want.number]
        self._unloaded_bytes -= sum(order.unloaded)
        self._network.withdraw(order.fetcher, order.want.number)


def _leads(sequence: Sequence) -> bool:
    return not (sequence.source and sequence.source.is_computing)
