"""A worker's part in transfers: what it does about them between one step and the next."""

import math
import time
from collections.abc import Callable
from typing import Any

from tokenloom.protocol.engine.reports import Totals
from tokenloom.protocol.peer_wire import Want
from tokenloom.worker.cache.reusing import ReusingCache
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.scheduler import Scheduler
from tokenloom.worker.sequence import Sequence
from tokenloom.worker.transfer.copying import Allowance
from tokenloom.worker.transfer.fetcher import Fetcher
from tokenloom.worker.transfer.network import Asked, Event, Heard, Network, SourceLost
from tokenloom.worker.transfer.supplier import Supplier
from tokenloom.worker.transfer.warm_ups import WarmUps

_LOOK_SECONDS = 0.02  # between looks at the deadlines
# For a peer to ask for a request that has been handed over. A long step would keep it waiting.
_LINGER_SECONDS = 0.05


class Transfers:
    """Fetches for the scheduler's sequences and for warm-ups, and supplies peers."""

    def __init__(
        self,
        fingerprint: str,
        scheduler: Scheduler[Any],
        costs: CostModel,
        network: Network,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        cache = scheduler.cache
        assert isinstance(cache, ReusingCache)
        self._fetcher = Fetcher(fingerprint, cache, costs, network, clock)
        self._supplier = Supplier(fingerprint, cache, scheduler, network, clock)
        self.warm_ups = WarmUps(cache, self._fetcher)
        self._scheduler = scheduler
        self._costs = costs
        self._clock = clock
        self._lingers_until = -math.inf
        scheduler.fetch = self._fetch

    @property
    def is_active(self) -> bool:
        """Whether any transfer is under way."""
        return bool(self._fetcher or self._supplier or self.warm_ups)

    @property
    def is_lingering(self) -> bool:
        """Whether the next step should wait a moment for a peer."""
        return self._clock() < self._lingers_until

    @property
    def rest_seconds(self) -> float:
        """How long it can do without a turn, unless an event comes."""
        if self._fetcher.has_work or self._supplier.has_work:
            return 0.0
        return _LOOK_SECONDS if self.is_active or self._lingers_until > -math.inf else math.inf

    def hear(self, event: Event) -> None:
        """Takes what the network has brought."""
        match event:
            case Asked(fetcher, message):
                self._supplier.hear(fetcher, message)
                if isinstance(message, Want):
                    self._lingers_until = -math.inf
            case Heard(address, news):
                self._fetcher.hear(address, news)
            case SourceLost(address, is_damaged):
                self._fetcher.lose(address, is_damaged)

    def expect_fetcher(self) -> None:
        """Says that a request has been handed over, so that a peer is about to ask for it."""
        full_step = self._scheduler.batch_tokens * self._costs.speed.prefill_row
        if full_step > 4 * _LINGER_SECONDS and not self._count_streams():
            self._lingers_until = self._clock() + _LINGER_SECONDS

    def take_turn(self) -> None:
        """Copies what the streams allow, and has the next step be shorter by that time."""
        started, self._costs.copying_seconds = self._clock(), 0.0
        if started >= self._lingers_until:
            self._lingers_until = -math.inf
        if not (self.is_active or self._supplier.has_work):
            return
        allowance = self._allowance()
        self._fetcher.take_turn(allowance)
        self.warm_ups.take_turn(allowance)
        self._supplier.take_turn(allowance._replace(spent=self._clock() - started))
        self._costs.copying_seconds = min(self._clock() - started, self._costs.pause_seconds / 2)

    def add_to(self, totals: Totals) -> None:
        """Puts its counters among a worker's."""
        totals.fetches = dict(self._fetcher.outcomes)
        totals.fetched_bytes, totals.supplied_bytes = self._fetcher.bytes, self._supplier.bytes

    def _fetch(self, sequence: Sequence) -> None:
        if source := sequence.source:
            self._fetcher.begin(sequence, source, self._allowance(), is_running=True)
        sequence.source = source if sequence.is_fetching else None

    def _allowance(self) -> Allowance:
        return Allowance.beside(self._count_streams(), self._costs)

    def _count_streams(self) -> int:
        return sum([each.pending == 1 for each in self._scheduler.running])
