"""The bytes that clients have been sent, and have left in the router's memory by not reading."""

from collections import deque

import zmq

from tokenloom.protocol import limits

_MARK_BYTES = 1 << 20


class Backlog:
    """Counts unsent bytes for each connection, which ZeroMQ counts only as messages.

    Messages leave in order, so it is enough to track one in each megabyte.
    """

    def __init__(self) -> None:
        self._unmarked: dict[bytes, int] = {}
        self._marks: dict[bytes, deque[tuple[zmq.MessageTracker, int]]] = {}
        self._total = 0

    def has_room(self, identity: bytes) -> bool:
        """Says whether a connection may be sent more, as any may that has less than its share."""
        if self._total < limits.MAX_UNSENT_BYTES or identity not in self._marks:
            return True
        self._forget_sent()
        own = sum(size for _, size in self._marks.get(identity, ()))
        return own * len(self._marks) < limits.MAX_UNSENT_BYTES

    def count(self, identity: bytes, payload: bytes) -> bytes | zmq.Frame:
        """Counts a message, and returns it in the form in which it must be sent."""
        size = self._unmarked.pop(identity, 0) + len(payload)
        if size < _MARK_BYTES:
            self._unmarked[identity] = size
            return payload
        self._forget_sent()
        frame = zmq.Frame(payload, track=True, copy=False)
        assert frame.tracker
        self._marks.setdefault(identity, deque()).append((frame.tracker, size))
        self._total += size
        return frame

    def forget(self, identity: bytes) -> None:
        """Forgets a peer. What is queued for it counts until that is sent or thrown away."""
        self._unmarked.pop(identity, None)

    def _forget_sent(self) -> None:
        for identity, marks in list(self._marks.items()):
            while marks and marks[0][0].done:
                self._total -= marks.popleft()[1]
            if not marks:
                del self._marks[identity]
