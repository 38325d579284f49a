"""What a worker's connections need of an engine, whether its model generates or embeds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from typing import Any, Generic, Protocol, TypeVar

from tokenloom.protocol import limits
from tokenloom.protocol.engine.embeddings import EmbedRequest
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.protocol.engine.requests import TokenizedGenerateReqInput
from tokenloom.protocol.engine.transfers import WarmUp
from tokenloom.protocol.errors import InvalidRequest, Overloaded

LONG_STEP_SECONDS = 3.0  # at worst, beyond which the routers are warned of a step


class Attached(Protocol):
    """What an engine keeps for one router or gateway."""

    is_closing: bool  # so that it is to start nothing new here

    @property
    def requests(self) -> dict[str, Any]:
        """Its open requests, by id."""


G = TypeVar("G", bound=Attached)


class BaseEngine(ABC, Generic[G]):
    """Runs the requests of all a worker's gateways. It refuses a task that is not its model's."""

    starts_requests = True
    decodes = True

    @property
    @abstractmethod
    def has_work(self) -> bool:
        """Whether a step would do anything."""

    @property
    def awaits_thread(self) -> bool:
        """Whether a request will go on as soon as another thread is done with its part."""
        return False

    @property
    def rest_seconds(self) -> float:
        """How long it may go without a step if it has no work, and no message comes."""
        return math.inf

    @property
    @abstractmethod
    def is_drained(self) -> bool:
        """Whether no request that has started is left."""

    @abstractmethod
    def warn_of_long_steps(self, warn: Callable[[float], None]) -> None:
        """Has `warn` told how long a step might take, before one that could seem to hang."""

    @abstractmethod
    def attach(self, takes_reports: bool) -> G:
        """Adds a gateway. Only our own router takes reports."""

    @abstractmethod
    def detach(self, gateway: G) -> None:
        """Removes a gateway, and aborts its requests."""

    @abstractmethod
    def add(self, gateway: G, rid: str, message: TokenizedGenerateReqInput) -> None:
        """Takes a request to generate, or puts the reason why not in the gateway's next frame."""

    @abstractmethod
    def embed(self, gateway: G, message: EmbedRequest) -> None:
        """Takes a request for vectors, or puts the reason why not in the gateway's next frame."""

    def lay_out(self, size: MeasureImage) -> list[int]:
        """Returns the pieces of an `ImageLayout` for this size."""
        return []

    @abstractmethod
    def abort(self, gateway: G, rids: list[str]) -> None:
        """Ends those of a gateway's requests that have these ids."""

    def hand_over(self, gateway: G, rids: list[str]) -> None:
        """Gives those of a router's requests back, and keeps their state for peers to fetch."""

    def has_handed_over(self, gateway: G) -> bool:
        """Says whether the next report would give requests back."""
        return False

    def warm_up(self, gateway: G, order: WarmUp) -> None:
        """Fetches prefixes from peers, and tells the router when that is over."""

    @abstractmethod
    def abort_all(self, reason: str) -> None:
        """Ends every request of every gateway."""

    def flush_caches(self) -> None:
        """Forgets all that earlier requests have left behind."""

    def close(self) -> None:
        """Saves what is to survive a restart."""

    @abstractmethod
    def step(self) -> None:
        """Runs one step."""

    @abstractmethod
    def take_report(self, gateway: G, force: bool = False) -> WorkerReport | None:
        """Returns a report, if one is due."""

    @abstractmethod
    def take_frame(self, gateway: G, only_if_urgent: bool = False) -> BatchTokenIDOutSlim | None:
        """Returns the tokens and the endings since the last frame, if there are any."""

    def take_vectors(self, gateway: G) -> list[tuple[str, bytes]]:
        """Returns the requests whose vectors have been made since the last call."""
        return []

    @abstractmethod
    def counters(self) -> dict[str, Any]:
        """Returns the load and the totals, as the `get_internal_state` call gives them."""


def check_room(gateway: Attached, rid: str, all_requests: Sized) -> None:
    """Refuses a request that an engine cannot take, whatever it asks for."""
    if rid in gateway.requests:
        raise InvalidRequest("duplicate id: a request with this rid is running")
    if len(all_requests) >= limits.MAX_WORKER_REQUESTS:
        raise Overloaded(f"the worker is full, with {len(all_requests)} requests")
    if gateway.is_closing:
        raise Overloaded("the worker is stopping")


def share_of_slots(slots: int, taken_by_others: int, gateways: int) -> int:
    """Returns the slots that a router may fill: those that are free, or else an equal share."""
    return max(slots - taken_by_others, slots // gateways, 1)
