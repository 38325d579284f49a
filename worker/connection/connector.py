"""Joining gateways on threads, so that one that is away does not hold up the others' requests."""

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tokenloom.protocol import limits
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.addresses import DNS_SCHEME
from tokenloom.worker.connection.link import Link, LinkLost

log = logging.getLogger(__name__)

_REJOIN_PAUSE_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_LOOKUP_SECONDS = 2.0

Dial = Callable[[str, Callable[[], bool]], Link]


class Connector:
    """Dials gateways on background threads, and hands their links to the worker's loop."""

    def __init__(self, dial: Dial) -> None:
        self.wake = sockets.Wake()  # for each arrival
        self._dial = dial
        self._arrivals = queue.SimpleQueue[tuple[str, Link | StartupError]]()
        self._lock = threading.Lock()
        self._wanted: dict[str, set[str]] = {}  # by what was given to --connect
        self._busy_with: set[str] = set()  # joined, or being joined

    def start(self, addresses: Sequence[str]) -> None:
        """Starts joining each address, and every address that a DNS name has now or later."""
        for address in addresses:
            if address.startswith(DNS_SCHEME):
                _on_thread(self._follow, address)
            else:
                self._want(address, {address})

    def rejoin(self, address: str) -> None:
        """Starts joining an address again after its link was lost, if it is still wanted."""
        _on_thread(self._join, address, _REJOIN_PAUSE_SECONDS)

    def arrivals(self) -> Iterator[tuple[str, Link]]:
        """Yields each newly joined address with its link, or raises a dial's `StartupError`."""
        while not self._arrivals.empty():
            address, link = self._arrivals.get()
            if isinstance(link, StartupError):
                raise link
            yield address, link

    def _follow(self, name: str) -> None:
        """Looks `name` up over and over, and makes its addresses the wanted ones.

        A failed lookup changes nothing: it says more of the name server than of the routers.
        """
        has_complained = False
        while True:
            try:
                self._want(name, _look_up(name))
                has_complained = False
            except (OSError, UnicodeError) as error:
                if not has_complained:
                    log.warning("cannot look up %s: %s; trying again", name, error)
                has_complained = True
            time.sleep(_LOOKUP_SECONDS)

    def _want(self, source: str, addresses: set[str]) -> None:
        with self._lock:
            self._wanted[source] = addresses
            for address in addresses - self._busy_with:
                self._busy_with.add(address)
                _on_thread(self._join, address, 0)

    def _is_wanted(self, address: str) -> bool:
        return any(address in addresses for addresses in list(self._wanted.values()))

    def _join(self, address: str, delay: float) -> None:
        complaint = ""
        result: Link | StartupError | None = None
        while result is None:
            time.sleep(delay)
            with self._lock:
                if not self._is_wanted(address):
                    self._busy_with.remove(address)
                    return
            try:
                result = self._dial(address, partial(self._is_wanted, address))
            except StartupError as error:
                result = error
            except LinkLost as reason:
                if str(reason) != complaint:
                    log.warning("cannot join the router at %s: %s", address, reason)
                complaint, delay = str(reason), _RETRY_SECONDS
        self._arrivals.put((address, result))
        self.wake.signal()


def _look_up(name: str) -> set[str]:
    """Resolves a DNS name to TCP addresses, preferring IPv4.

    They are of one family only, or a router with two addresses would be joined twice.
    """
    host, _, port = name.removeprefix(DNS_SCHEME).rpartition(":")
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    hosts = {str(entry[4][0]) for entry in found if entry[0] == socket.AF_INET}
    hosts = hosts or {f"[{entry[4][0]}]" for entry in found}
    return {f"tcp://{host}:{port}" for host in sorted(hosts)[: limits.MAX_ROUTERS_PER_NAME]}


def _on_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="join", daemon=True).start()
