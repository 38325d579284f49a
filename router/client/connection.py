"""One socket to the router, shared by all calls, and the watch on whether it still answers."""

import asyncio
from collections import deque

import zmq

from tokenloom.protocol import sockets
from tokenloom.protocol.client_wire import (
    Cancel,
    Chunk,
    Chunks,
    ClusterStatus,
    Failure,
    Ping,
    Pong,
    Status,
    ToClient,
)
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import (
    MalformedFrame,
    Overloaded,
    RequestFailed,
    RouterUnavailable,
    TokenloomError,
)

_PINGS_PER_TIMEOUT = 4
_MESSAGES_PER_TURN = 64  # then the event loop's other tasks get theirs

_decode = Decoder[ToClient](ToClient)

Reply = Chunk | ClusterStatus | TokenloomError


class Inbox:
    """One call's replies. A slow reader holds up nobody: at most its own answer piles up here."""

    __slots__ = ("_waiter", "replies", "unfinished")

    def __init__(self, answers: int) -> None:
        self.unfinished = answers
        self.replies: deque[Reply] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, reply: Reply) -> None:
        self.replies.append(reply)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def filled(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        self._waiter = loop.create_future()
        return self._waiter


class Connection:
    def __init__(self, address: str, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed = False
        self._address = address
        self._timeout = timeout
        self._inboxes: dict[int, Inbox] = {}
        self._dropped = DroppedFrames()
        self._watchdog: asyncio.TimerHandle | None = None
        self._silent_checks = 0
        self._read_scheduled = False
        self._socket = sockets.open_socket(zmq.DEALER)
        try:
            sockets.connect(self._socket, address)
        except TokenloomError as error:
            self._socket.close()
            raise RouterUnavailable(str(error)) from None
        self.loop.add_reader(self._socket.fileno(), self._read)

    def open(self, call_id: int, payload: bytes, answers: int = 1) -> Inbox:
        if not self._send(payload):
            raise Overloaded(f"too many requests are waiting to be sent to {self._address}")
        inbox = self._inboxes[call_id] = Inbox(answers)
        if self._watchdog is None:
            self._silent_checks = 0
            self._schedule_check()
        return inbox

    def cancel(self, call_id: int) -> None:
        """Abort a call, unless it has ended."""
        if self._inboxes.pop(call_id, None) and not self.loop.is_closed():
            self._send(encode(Cancel(call_id)))

    def close(self, error: type[TokenloomError], reason: str) -> None:
        """Closing also discards unsent requests, which a later router would run for nobody."""
        if self.closed:
            return
        self.closed = True
        if self._watchdog:
            self._watchdog.cancel()
        if not self.loop.is_closed():
            self.loop.remove_reader(self._socket.fileno())
            for call_id in list(self._inboxes):
                self._end(call_id, error(reason))
        self._inboxes.clear()
        self._socket.close()

    def _send(self, payload: bytes) -> bool:
        # The socket's descriptor signals only changes, and a send can swallow the signal.
        self._schedule_read()
        return sockets.try_send(self._socket, payload)

    def _schedule_read(self) -> None:
        if not self._read_scheduled:
            self._read_scheduled = True
            self.loop.call_soon(self._read)

    def _read(self) -> None:
        self._read_scheduled = False
        for _ in range(_MESSAGES_PER_TURN):
            if self.closed or not sockets.has_message(self._socket):
                return
            try:
                self._handle(_decode(self._socket.recv()))
                self._silent_checks = 0
            except MalformedFrame as error:
                self._dropped.record(self._address, error)
        self._schedule_read()

    def _handle(self, message: ToClient) -> None:
        match message:
            case Chunks():
                for call_id, chunk in message.rows:
                    if inbox := self._inboxes.get(call_id):
                        inbox.put(chunk)
                        if chunk.finish_reason:
                            inbox.unfinished -= 1
                            if not inbox.unfinished:
                                del self._inboxes[call_id]
            case Failure():
                self._end(message.call_id, message.exception())
            case Status():
                self._end(message.call_id, message.cluster)
            case Pong():
                for call_id in message.unknown_calls:
                    reason = (
                        f"the router at {self._address} lost the request: it restarted, or the "
                        "connection broke or fell too far behind; send the request again"
                    )
                    self._end(call_id, RequestFailed(reason))

    def _end(self, call_id: int, reply: Reply) -> None:
        if inbox := self._inboxes.pop(call_id, None):
            inbox.unfinished = 0
            inbox.put(reply)

    def _schedule_check(self) -> None:
        self._watchdog = self.loop.call_later(self._timeout / _PINGS_PER_TIMEOUT, self._check)

    def _check(self) -> None:
        # Checks are counted, not seconds, so that a pause of this process is not blamed on the
        # router.
        self._watchdog = None
        if not self._inboxes:
            return
        self._silent_checks += 1
        if self._silent_checks > _PINGS_PER_TIMEOUT:
            self.close(
                RouterUnavailable,
                f"no router answers at {self._address}; start one with `tokenloom serve`, "
                "or check the address",
            )
            return
        self._send(encode(Ping(list(self._inboxes))))
        self._schedule_check()
