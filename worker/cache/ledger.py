"""What the cache holds, in any tier, and the changes that the router has yet to hear of."""

import itertools
from collections import Counter

from tokenloom.protocol.reports import Stored

_REPORT_BYTES = 4 << 20


class Ledger:
    def __init__(self) -> None:
        self.hits = Counter[str]()  # tokens reused, by tier
        self._numbers = itertools.count()
        self._entries: dict[int, Stored] = {}
        self._untold: dict[int, Stored] = {}
        self._evicted: list[int] = []

    @property
    def has_news(self) -> bool:
        return bool(self._untold or self._evicted)

    def add(self, salt: bytes, key: bytes, start: int = 0) -> int:
        number = next(self._numbers)
        self._entries[number] = self._untold[number] = Stored(number, salt, key, start)
        return number

    def remove(self, number: int) -> None:
        del self._entries[number]
        if self._untold.pop(number, None) is None:
            self._evicted.append(number)

    def start_over(self) -> None:
        """For a new frontend, which has been told nothing."""
        self._untold, self._evicted = dict(self._entries), []

    def take_news(self) -> tuple[list[Stored], list[int]]:
        """As much as suits one message."""
        stored, size = [], 0
        while self._untold and size < _REPORT_BYTES:
            stored.append(self._untold.pop(next(iter(self._untold))))
            size += len(stored[-1].key)
        evicted, self._evicted = self._evicted, []
        return stored, evicted
