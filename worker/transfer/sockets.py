"""The sockets between workers, on a thread and a ZeroMQ context of their own.

So neither a step nor a frame to a router waits for checksums, encryption or a slow link.
"""

import logging
import os
import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import zmq

from tokenloom.protocol import limits
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.protocol.peer_wire import ToSource, Want
from tokenloom.protocol.transport import addresses, sockets
from tokenloom.protocol.transport.authentication import Authenticator
from tokenloom.protocol.transport.keys import Key
from tokenloom.worker.transfer.chunks import Assembler
from tokenloom.worker.transfer.network import Asked, Event, Heard, SourceLost

log = logging.getLogger(__name__)

_QUEUED_CHUNKS = 16  # for one fetcher, which are still sent after it has given up
_CONNECT_MS = 1000
_RETRY_MS = 1
_MESSAGES_PER_TURN = 16
_LOSS_EVENTS = sockets.HANDSHAKE_ENDED | zmq.EVENT_CLOSED

_decode = Decoder[ToSource](ToSource)


@dataclass(slots=True)
class _Source:
    socket: sockets.Socket
    monitor: sockets.Monitor
    assembler: Assembler = field(default_factory=Assembler)


@dataclass(slots=True)
class _Unsent:
    runs: deque[Iterator[bytes]] = field(default_factory=deque)
    refused: bytes | None = None  # by a full socket, and so the next to go

    def take(self) -> bytes | None:
        message, self.refused = self.refused, None
        while message is None and self.runs:
            if (message := next(self.runs[0], None)) is None:
                self.runs.popleft()
        return message


class PeerSockets:
    """The `Network` of a worker. It does nothing until it has been given an address."""

    def __init__(self, key: Key | None, wake: Callable[[], None]) -> None:
        """`wake` is called, on another thread, when there are events."""
        self._key = key
        self._wake_loop = wake
        self._context: sockets.Context = zmq.Context()
        self._authenticator = key and Authenticator(key, context=self._context)
        self._socket = sockets.open_socket(zmq.ROUTER, self._context)
        self._socket.sndhwm = _QUEUED_CHUNKS
        sockets.expect_heartbeats(self._socket, limits.FROZEN_SECONDS)
        self._monitor = sockets.Monitor(self._socket)
        self._bound = ""
        self._binding = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="kv-transfer", daemon=True)
        self._wake = sockets.Wake()
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        self._events = deque[Event]()
        self._dropped = DroppedFrames()
        self._fetchers: dict[int, bytes] = {}  # by connection
        self._sources = OrderedDict[str, _Source]()  # least recently used first
        self._unsent: dict[tuple[bytes, int], _Unsent] = {}

    def listen(self, address: str) -> None:
        """Starts to answer peers at an address. Raises `StartupError`."""
        self._bound = sockets.bind(self._socket, address, self._key)
        self._thread.start()

    def address_beside(self, router: str) -> str:
        """Returns the address to give to a router, which is at `router`, or else an empty one.

        Unless it is listening already, it starts to, where only that router's network reaches it.
        """
        with self._binding:
            try:
                if addresses.ipc_path(router):
                    host, anew = "127.0.0.1", f"{router}.kv{os.getpid()}"
                else:
                    anew = f"tcp://{(host := addresses.host_facing(router))}:*"
                if not self._bound:
                    addresses.remove_stale_socket(anew)
                    self.listen(anew)
            except (OSError, StartupError) as error:
                log.warning("taking no part in transfers: %s, with --kv-listen", error)
                return ""
        if addresses.is_wildcard(self._bound):
            return f"tcp://{host}:{self._bound.rpartition(':')[2]}"
        return self._bound

    def events(self) -> Iterator[Event]:
        """Yields the events that had come when it was called."""
        for _ in range(len(self._events)):
            yield self._events.popleft()

    def ask(self, address: str, message: ToSource) -> None:
        """Sends a message to a source, which it dials if the message is a `Want`."""
        self._submit(partial(self._ask, address, message))

    def answer(self, fetcher: bytes, number: int, messages: Iterator[bytes]) -> None:
        """Queues messages for one fetch."""
        self._submit(partial(self._queue, fetcher, number, messages))

    def withdraw(self, fetcher: bytes, number: int) -> None:
        """Drops what has not been sent yet for one fetch."""
        self._submit(partial(self._withdraw, fetcher, number))

    def close(self) -> None:
        """Stops the thread, and closes every socket."""
        with self._binding:
            if self._thread.is_alive():
                self._submit(None)
                self._thread.join()
            for address in list(self._sources):
                self._hang_up(address)
            self._monitor.close()
            sockets.close(self._socket, self._bound)
            self._bound = self._bound or "closed"
            self._context.destroy(linger=0)

    def _submit(self, job: Callable[[], None] | None) -> None:
        self._jobs.put(job)
        self._wake.signal()

    def _run(self) -> None:
        wait_ms = -1
        while True:
            readers = self._readers()
            for each in sockets.Waiter(*readers).wait(wait_ms):
                readers[each]()
            while not self._jobs.empty():
                if (job := self._jobs.get()) is None:
                    return
                job()
            has_sent = self._send_some()
            wait_ms = -1 if not self._unsent else 0 if has_sent else _RETRY_MS
            if self._events:
                self._wake_loop()

    def _readers(self) -> dict[sockets.Socket | int, Callable[[], None]]:
        readers: dict[sockets.Socket | int, Callable[[], None]] = {
            self._wake.fd: self._wake.clear,
            self._monitor.socket: self._forget_fetchers,
            self._socket: self._read_fetcher,
        }
        if self._authenticator:
            readers[self._authenticator.socket] = self._authenticator.answer
        for address, source in self._sources.items():
            readers[source.socket] = partial(self._read_source, address)
            readers[source.monitor.socket] = partial(self._lose, address)
        return readers

    def _read_fetcher(self) -> None:
        identity, payload, *_ = sockets.receive(self._socket)
        self._forget_fetchers()  # first, because a closed connection's number is reused
        try:
            self._events.append(Asked(identity.bytes, _decode(payload.bytes)))
            self._fetchers[sockets.connection_of(payload)] = identity.bytes
        except MalformedFrame as error:
            self._dropped.record("a peer", error)

    def _forget_fetchers(self) -> None:
        for _, connection in self._monitor.events():
            if fetcher := self._fetchers.pop(connection, None):
                self._events.append(Asked(fetcher, None))

    def _queue(self, fetcher: bytes, number: int, messages: Iterator[bytes]) -> None:
        # Refusals too wait here, for a peer that may ask for ever and read nothing.
        if (fetcher, number) in self._unsent or len(self._unsent) < 2 * limits.MAX_SUPPLIED_FETCHES:
            self._unsent.setdefault((fetcher, number), _Unsent()).runs.append(messages)

    def _withdraw(self, fetcher: bytes, number: int) -> None:
        self._unsent.pop((fetcher, number), None)

    def _send_some(self) -> bool:
        """Sends a message for each fetch, so that a short one does not wait for a long one."""
        has_sent = False
        for key, unsent in list(self._unsent.items()):
            if (message := unsent.take()) is None:
                del self._unsent[key]
            elif sockets.try_send(self._socket, key[0], message):
                has_sent, self._unsent[key] = True, self._unsent.pop(key)
            elif key[0] in self._fetchers.values():
                unsent.refused = message
            else:
                del self._unsent[key]
        return has_sent

    def _ask(self, address: str, message: ToSource) -> None:
        if isinstance(message, Want) and address not in self._sources:
            self._dial(address)
        if source := self._sources.get(address):
            self._sources.move_to_end(address)
            source.assembler.note_sent(message)
            if not sockets.try_send(source.socket, encode(message)):
                self._lose(address)

    def _dial(self, address: str) -> None:
        if len(self._sources) >= limits.MAX_PEER_LINKS:
            self._lose(next(iter(self._sources)))
        try:
            socket = sockets.open_socket(zmq.DEALER, self._context)
            socket.reconnect_ivl = -1  # what was in flight would be lost without a word
            socket.connect_timeout, socket.handshake_ivl = _CONNECT_MS, 2 * _CONNECT_MS
            sockets.expect_heartbeats(socket, limits.FROZEN_SECONDS)
            self._sources[address] = _Source(socket, sockets.Monitor(socket, _LOSS_EVENTS))
            sockets.connect(socket, address, self._key)
        except (StartupError, zmq.ZMQError):  # a bad address, or no descriptor left
            self._lose(address)

    def _read_source(self, address: str) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            source = self._sources.get(address)
            if source is None or not sockets.has_message(source.socket):
                return
            try:
                all_news = source.assembler.read(source.socket.recv(), time.monotonic())
            except (MalformedFrame, MemoryError):
                self._lose(address, is_damaged=True)
            else:
                self._events.extend(Heard(address, news) for news in all_news)

    def _lose(self, address: str, is_damaged: bool = False) -> None:
        self._hang_up(address)
        self._events.append(SourceLost(address, is_damaged))

    def _hang_up(self, address: str) -> None:
        if source := self._sources.pop(address, None):
            source.monitor.close()
            source.socket.close()
