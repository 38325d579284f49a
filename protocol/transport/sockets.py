"""ZeroMQ sockets with our limits set, and thin fast paths over them."""

import itertools
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

import zmq

from tokenloom.protocol import limits
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport.addresses import ipc_path, is_listening
from tokenloom.protocol.transport.keys import Key

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

MEMBERS, EVERYONE = b"members", b"everyone"  # whose keys a bound socket accepts
HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
HANDSHAKE_ENDED = HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED  # if it has not succeeded before
_HEARTBEAT_MS = 500

# Plain ints: arithmetic on pyzmq's enums costs more than the calls that they go to.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_NOW = int(zmq.DONTWAIT)
_NOW_WITH_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_get_option = zmq.backend.Socket.get
_send = zmq.backend.Socket.send


def open_socket(kind: int, context: Context | None = None) -> Socket:
    """Creates a socket that has our limits on frames and queues, and does not linger on closing."""
    socket: Socket = (context or zmq.Context.instance()).socket(kind)
    socket.linger = 0
    socket.maxmsgsize = limits.MAX_FRAME_BYTES
    socket.sndhwm = limits.MAX_UNSENT_MESSAGES
    if kind == zmq.ROUTER:
        socket.router_mandatory = True  # otherwise it drops messages silently
    else:  # a full queue holds heartbeats up too, and a busy reader would lose a healthy peer
        socket.rcvhwm = limits.MAX_UNSENT_MESSAGES
    return socket


def expect_heartbeats(socket: Socket, seconds: float) -> None:
    """Makes the socket close a connection whose peer has been frozen or cut off for `seconds`.

    A peer that is only busy still answers.
    """
    socket.heartbeat_ivl = _HEARTBEAT_MS
    socket.heartbeat_timeout = int(seconds * 1000)


def bind(socket: Socket, address: str, key: Key | None = None, domain: bytes = MEMBERS) -> str:
    """Binds the socket, and returns the address with any wildcard port filled in."""
    if key:
        socket.curve_server, socket.curve_secretkey = True, key.secret.encode()
        socket.zap_domain = domain
    advice = "stop what is using it or choose another address"
    path = ipc_path(address)
    # libzmq would delete whatever is at the path, a live socket or a user's file.
    if path and path.exists() and (not path.is_socket() or is_listening(path)):
        raise StartupError(f"cannot listen on {address}: already in use; {advice}")
    socket.ipv6 = "[" in address
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        if error.errno != zmq.EADDRINUSE:
            advice = "choose an address of this machine, or a path in a folder that exists"
        reason = zmq.strerror(error.errno or 0).lower()
        raise StartupError(f"cannot listen on {address}: {reason}; {advice}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def close(socket: Socket, bound_address: str) -> None:
    """Closes a bound socket, and deletes the ipc file that libzmq would leave behind."""
    socket.close()
    if path := ipc_path(bound_address):
        path.unlink(missing_ok=True)


def connect(socket: Socket, address: str, key: Key | None = None) -> None:
    """Starts to connect without waiting for the peer, using CurveZMQ if there is a key."""
    if key:
        socket.curve_serverkey = key.router.encode()
        socket.curve_publickey, socket.curve_secretkey = key.public.encode(), key.secret.encode()
    socket.ipv6 = "[" in address
    try:
        socket.connect(address)
    except zmq.ZMQError as error:
        raise StartupError(
            f"cannot dial {address!r}: {zmq.strerror(error.errno or 0).lower()}; "
            "write tcp://HOST:PORT or ipc://PATH"
        ) from None


def has_message(socket: Socket) -> bool:
    """Returns whether a message can be received without blocking."""
    return bool(_get_option(socket, _EVENTS) & _POLLIN)  # type: ignore[operator]


def try_send(socket: Socket, *frames: bytes | zmq.Frame) -> bool:
    """Sends a message without waiting. Returns False if the peer is gone or its queue is full."""
    try:
        for frame in frames[:-1]:
            _send(socket, frame, _NOW_WITH_MORE)
        _send(socket, frames[-1], _NOW)
    except zmq.ZMQError as error:
        if error.errno in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            return False
        raise
    return True


def receive(socket: Socket) -> list[zmq.Frame]:
    """Waits for the next message, and returns all its frames without copying them."""
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames


def connection_of(frame: zmq.Frame) -> int:
    """Returns the file descriptor that a frame came in on, as `Monitor` names connections."""
    return int(frame.get(zmq.SRCFD))


class Waiter:
    """A leaner `zmq.Poller`, which sleeps until a socket or file descriptor can be read."""

    def __init__(self, *sources: Socket | int) -> None:
        self._items = [(source, _POLLIN) for source in sources]

    def add(self, *sources: Socket | int) -> None:
        """Watches more sockets or file descriptors, after those that it has."""
        self._items += [(source, _POLLIN) for source in sources]

    def wait(self, timeout_ms: int = -1) -> list[Socket | int]:
        """Waits for readable sources, and returns them in the order in which they were added."""
        return [source for source, _ in zmq.zmq_poll(self._items, timeout_ms)]


class Monitor:
    """Reports a socket's connections as they open or close."""

    _serial = itertools.count()

    def __init__(self, watched: Socket, events: int = zmq.EVENT_DISCONNECTED) -> None:
        self._watched = watched
        address = f"inproc://monitor-{next(self._serial)}"
        watched.monitor(address, events)
        self.socket: Socket = watched.context.socket(zmq.PAIR)
        self.socket.rcvhwm = 0  # a full monitor would block the thread that does all I/O
        self.socket.connect(address)

    def events(self) -> Iterator[tuple[int, int]]:
        """Yields each pending event with its connection's file descriptor."""
        while has_message(self.socket):
            event, connection = struct.unpack("=HI", self.socket.recv_multipart()[0])
            yield event, connection

    def take_events(self) -> int:
        """Returns all the pending events as one mask."""
        return sum({event for event, _ in self.events()})

    def close(self) -> None:
        """Stops monitoring, and leaves the watched socket open."""
        self._watched.disable_monitor()
        self.socket.close(linger=0)


class Wake:
    """A file descriptor that another thread can make readable."""

    def __init__(self) -> None:
        self.fd, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)

    def signal(self) -> None:
        """Makes `fd` readable, without blocking."""
        with suppress(BlockingIOError):  # full, so readable already
            os.write(self._write_end, b"!")

    def clear(self) -> None:
        """Consumes the pending signals. It blocks if there are none."""
        os.read(self.fd, 1 << 16)
