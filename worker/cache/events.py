"""What the cache holds, in any tier, and the changes that each router has yet to hear of."""

import itertools
from collections import Counter

from tokenloom.protocol.engine.reports import Stored

_REPORT_BYTES = 4 << 20


class Subscription:
    def __init__(self, entries: dict[int, Stored]) -> None:
        self.untold = dict(entries)
        self.evicted: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.untold or self.evicted)

    def take(self) -> tuple[list[Stored], list[int]]:
        """As much as suits one message."""
        stored, size = [], 0
        while self.untold and size < _REPORT_BYTES:
            stored.append(self.untold.pop(next(iter(self.untold))))
            size += len(stored[-1].key)
        evicted, self.evicted = self.evicted, []
        return stored, evicted


class CacheEvents:
    def __init__(self) -> None:
        self.hits = Counter[str]()  # tokens reused, by tier
        self._numbers = itertools.count()
        self._entries: dict[int, Stored] = {}
        self._readers: list[Subscription] = []

    def subscribe(self) -> Subscription:
        self._readers.append(Subscription(self._entries))
        return self._readers[-1]

    def unsubscribe(self, subscription: Subscription) -> None:
        self._readers.remove(subscription)

    def add(self, namespace: bytes, key: bytes, start: int = 0) -> int:
        number = next(self._numbers)
        entry = self._entries[number] = Stored(number, namespace, key, start)
        for subscription in self._readers:
            subscription.untold[number] = entry
        return number

    def remove(self, number: int) -> None:
        del self._entries[number]
        for subscription in self._readers:
            if subscription.untold.pop(number, None) is None:
                subscription.evicted.append(number)
