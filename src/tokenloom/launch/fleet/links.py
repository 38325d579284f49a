"""A launcher's connections to its routers."""

import time
from collections.abc import Sequence
from contextlib import suppress

import zmq

from tokenloom.protocol import limits
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import MalformedFrame
from tokenloom.protocol.launcher_wire import Demand, ModelDemand, Orders
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.keys import Key

_decode = Decoder[Demand](Demand)


class Links:
    """Sends every router the same orders, and adds up what they want."""

    def __init__(self, addresses: Sequence[str], key: Key | None) -> None:
        self._sockets = [sockets.open_socket(zmq.DEALER) for _ in addresses]
        for socket, address in zip(self._sockets, addresses, strict=True):
            socket.immediate = True  # old orders must not pile up for a router that is away
            sockets.expect_heartbeats(socket, limits.SILENT_PEER_SECONDS)
            sockets.connect(socket, address, key)
        self._waiter = sockets.Waiter(*self._sockets)
        self._heard: dict[sockets.Socket, tuple[Demand, float]] = {}

    @property
    def tickets(self) -> set[str]:
        """The tickets of the reloads that somebody waits for."""
        return {demand.ticket for demand, _ in self._heard.values()} - {""}

    def send(self, orders: Orders) -> None:
        """Sends orders to each router that is there."""
        for socket in self._sockets:
            sockets.try_send(socket, encode(orders))

    def receive(self, seconds: float) -> Demand | None:
        """Waits for so long for any router to speak, and then returns the demand of them all."""
        if not self._waiter.wait(int(seconds * 1000)):
            return None
        now = time.monotonic()
        for socket in self._sockets:
            while sockets.has_message(socket):
                with suppress(MalformedFrame):  # from a router that is too old to take orders
                    self._heard[socket] = _decode(socket.recv()), now
        since = now - limits.SILENT_PEER_SECONDS
        self._heard = {socket: heard for socket, heard in self._heard.items() if heard[1] > since}
        return _sum([demand for demand, _ in self._heard.values()]) if self._heard else None

    def close(self) -> None:
        """Hangs up."""
        for socket in self._sockets:
            socket.close()


def _sum(demands: list[Demand]) -> Demand:
    whole = Demand({}, {})
    for demand in demands:
        for name, own in demand.models.items():
            model = whole.models.setdefault(name, ModelDemand(0, own.idle_seconds))
            model.open_calls += own.open_calls
            model.idle_seconds = min(model.idle_seconds, own.idle_seconds)
        for name, is_working in demand.workers.items():
            whole.workers[name] = is_working and whole.workers.get(name, True)
    return whole
