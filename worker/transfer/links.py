"""What a worker has measured of its link to each source, and which sources it avoids."""

import math
from collections import OrderedDict
from dataclasses import dataclass

_MOST_REMEMBERED = 4096
# Of a speed. One that was too slow may have been a hiccup, and so is soon timed again at first.
_FRESH_SECONDS, _FRESH_AFTER_SLOW = 60.0, {1: 5.0, 2: 15.0}
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 5.0, 300.0


@dataclass(slots=True)
class Link:
    """The link to one source."""

    bytes_per_second: float = math.inf
    timed_at: float = -math.inf
    times_too_slow: int = 0  # in a row
    rest_seconds: float = 0.0  # after its latest fault, doubled by each in a row
    rests_until: float = -math.inf

    def is_timed(self, now: float) -> bool:
        """Says whether its speed has been measured lately."""
        return now - self.timed_at < _FRESH_AFTER_SLOW.get(self.times_too_slow, _FRESH_SECONDS)

    def seconds_for(self, size: float, now: float) -> float:
        """Returns how long so many bytes would take, or 0 if it has not been timed lately."""
        return size / self.bytes_per_second if self.is_timed(now) else 0.0

    def rest(self, now: float) -> bool:
        """Has it avoided for a while after a fault. Returns False if it is being avoided."""
        if now < self.rests_until:
            return False
        doubled = max(2 * self.rest_seconds, _FIRST_REST_SECONDS)
        self.rest_seconds = min(doubled, _LONGEST_REST_SECONDS)
        self.rests_until = now + self.rest_seconds
        return True


class Links:
    """The links that were used last, by address."""

    def __init__(self) -> None:
        self._links = OrderedDict[str, Link]()

    def to(self, address: str) -> Link:
        """Returns what is known of the link to an address."""
        link = self._links.setdefault(address, Link())
        self._links.move_to_end(address)
        if len(self._links) > _MOST_REMEMBERED:
            self._links.popitem(last=False)
        return link
