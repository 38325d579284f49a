"""Fetching the prefixes that a router names into the host tier, before any request wants them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom.protocol import limits
from tokenloom.protocol.engine.transfers import LEAST_FETCHED, Prefix, Source
from tokenloom.runtime.prefix_tree import common_length
from tokenloom.worker.cache.reusing import ReusingCache
from tokenloom.worker.sequence import Sequence
from tokenloom.worker.transfer.copying import Allowance
from tokenloom.worker.transfer.fetcher import Fetcher

_HOST_SHARE = 0.5  # that one warm-up may fill, so that this worker's own entries stay
_AT_ONCE = 8  # prefixes, since each waits for a step of its source's and one of ours
_SOURCES_STEP_SECONDS = 1.0
_KEY_BYTES_PER_TURN = 128 << 10  # that are looked at, while streams wait


@dataclass(slots=True)
class _WarmUp:
    prefixes: deque[Prefix]
    on_done: Callable[[], None]
    has_begun: bool = False


class WarmUps:
    """The warm-ups that are waiting, of which the oldest is under way."""

    def __init__(self, cache: ReusingCache, fetcher: Fetcher) -> None:
        self._cache = cache
        self._fetcher = fetcher
        self._waiting = deque[_WarmUp]()
        self._fetching: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, prefixes: list[Prefix], on_done: Callable[[], None]) -> None:
        """Queues a warm-up. `on_done` is called when it has ended, however it did."""
        if len(self._waiting) < limits.MAX_WARM_UPS:
            self._waiting.append(_WarmUp(deque(prefixes), on_done))
        else:
            on_done()

    def cancel(self) -> None:
        """Ends them all."""
        for sequence in self._fetching:
            sequence.is_fetching = False
        while self._waiting:
            self._waiting.popleft().on_done()

    def take_turn(self, allowance: Allowance) -> None:
        """Starts to fetch the next prefixes, for as long as there is room for them."""
        self._fetching = [each for each in self._fetching if each.is_fetching]
        if not self._waiting:
            return
        current = self._waiting[0]
        if not current.has_begun:
            current.has_begun = True
            self._fetcher.room_in_store = int(_HOST_SHARE * self._cache.host_bytes)
        if self._fetcher.room_in_store <= 0:
            current.prefixes.clear()
            for sequence in self._fetching:
                sequence.is_fetching = False
        looked_at = 0
        while current.prefixes and looked_at < _KEY_BYTES_PER_TURN and self._has_room_for_more():
            if not self._start(current.prefixes[0], allowance):
                break
            looked_at += len(current.prefixes.popleft().key)
        if not (current.prefixes or self._fetching):
            self._waiting.popleft().on_done()

    def _has_room_for_more(self) -> bool:
        """Says whether the prefixes that are on their way, which are used more, leave any room."""
        if len(self._fetching) >= _AT_ONCE:
            return False
        tokens = sum([each.pending for each in self._fetching])
        return not tokens or tokens * self._fetcher.token_bytes < self._fetcher.room_in_store

    def _start(self, prefix: Prefix, allowance: Allowance) -> bool:
        """Fetches what is lacking of a prefix, unless some of that is on its way for another."""
        wanted = Sequence.wanting(prefix.namespace, prefix.key)
        wanted.computed = self._cache.reusable(prefix.namespace, prefix.key)
        if any(_overlap(wanted, each) for each in self._fetching):
            return False
        source = Source(prefix.address, wanted.first_output, wait_seconds=_SOURCES_STEP_SECONDS)
        self._fetcher.begin(wanted, source, allowance, is_running=False)
        self._fetching += [wanted] * wanted.is_fetching
        return True


def _overlap(wanted: Sequence, other: Sequence) -> bool:
    """Says whether another sequence has the tokens that one lacks, or at least the first few."""
    shared = common_length(wanted.packed, other.packed)
    return wanted.namespace == other.namespace and shared >= wanted.computed + LEAST_FETCHED
