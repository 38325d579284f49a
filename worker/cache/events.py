"""What the cache holds, in any tier, and the changes that each router has yet to hear of."""

import itertools
from collections import Counter

from tokenloom.protocol.engine.reports import Stored

_REPORT_BYTES = 4 << 20


class Subscription:
    """The cache events that one router has yet to be sent. It is true while there are any."""

    def __init__(self, entries: dict[int, Stored]) -> None:
        self.untold = dict(entries)
        self.evicted: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.untold or self.evicted)

    def take(self) -> tuple[list[Stored], list[int]]:
        """Removes and returns as many new entries as suit one report, and all evictions."""
        stored, size = [], 0
        while self.untold and size < _REPORT_BYTES:
            stored.append(self.untold.pop(next(iter(self.untold))))
            size += len(stored[-1].key)
        evicted, self.evicted = self.evicted, []
        return stored, evicted


class CacheEvents:
    """The cache's entries in all tiers, whose changes it passes on to each subscription."""

    def __init__(self) -> None:
        self.hits = Counter[str]()  # tokens reused, by tier
        self._numbers = itertools.count()
        self._entries: dict[int, Stored] = {}
        self._readers: list[Subscription] = []

    def subscribe(self) -> Subscription:
        """Returns a new subscription, which starts with every entry that is cached now."""
        self._readers.append(Subscription(self._entries))
        return self._readers[-1]

    def unsubscribe(self, subscription: Subscription) -> None:
        """Stops passing events to `subscription`."""
        self._readers.remove(subscription)

    def add(self, namespace: bytes, key: bytes, start: int = 0) -> int:
        """Records that `key` is cached from `start` on, and returns the new entry's number."""
        number = next(self._numbers)
        entry = self._entries[number] = Stored(number, namespace, key, start)
        for subscription in self._readers:
            subscription.untold[number] = entry
        return number

    def remove(self, number: int) -> None:
        """Records an entry's eviction. A subscriber not yet sent the entry is sent neither."""
        del self._entries[number]
        for subscription in self._readers:
            if subscription.untold.pop(number, None) is None:
                subscription.evicted.append(number)
