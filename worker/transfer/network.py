"""What transfers need of the network, and what it tells them. Nothing here waits."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from tokenloom.protocol.peer_wire import ToSource
from tokenloom.worker.transfer.chunks import News


class Network(Protocol):
    """A worker's links to its peers. It dials sources by address, and fetchers dial it."""

    def ask(self, address: str, message: ToSource) -> None:
        """Sends a message to a source. `Heard` or `SourceLost` follows."""

    def answer(self, fetcher: bytes, number: int, messages: Iterator[bytes]) -> None:
        """Sends messages for one fetch, after its earlier ones, as fast as the link takes them."""

    def withdraw(self, fetcher: bytes, number: int) -> None:
        """Drops what has not been sent yet for one fetch."""


class Asked(NamedTuple):
    """A fetcher's message, or None if its connection has closed."""

    fetcher: bytes
    message: ToSource | None


class Heard(NamedTuple):
    """News of a fetch from the source at `address`."""

    address: str
    news: News


class SourceLost(NamedTuple):
    """The link to a source has closed, with every fetch on it."""

    address: str
    is_damaged: bool = False


Event = Asked | Heard | SourceLost
