"""Fetching prefixes from peers, for as long as that is quicker than computing them.

However a fetch ends, its sequence keeps the pieces that have come, and computes the rest.
"""

import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom.protocol.engine.transfers import LEAST_FETCHED, Source
from tokenloom.protocol.peer_wire import Close, Done, Took, Want
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, whole_chunks
from tokenloom.worker.cache.pieces import Piece
from tokenloom.worker.cache.reusing import ReusingCache
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.sequence import Sequence
from tokenloom.worker.transfer.chunks import Arrived, Arriving, News, digest_of
from tokenloom.worker.transfer.copying import Allowance, CopySpeed
from tokenloom.worker.transfer.links import Link, Links
from tokenloom.worker.transfer.network import Network

log = logging.getLogger(__name__)

# A fetch must take less than this part of the time to compute, which is only an estimate.
_MARGIN = 0.6
_LEAST_PATIENCE_SECONDS, _MOST_SILENCE_SECONDS = 1.0, 5.0  # beyond twice the expected wait
_SOURCES_REASONS = ("missing", "too_large", "mismatch")
_FAULTS = {  # after which a source is avoided for a while
    "unreachable": "it is gone, or cannot be reached; see its --kv-listen",
    "late": "it did not answer in time",
    "damaged": "what it sent was damaged",
    "mismatch": "its state is of another model or format",
}


@dataclass(eq=False, slots=True)
class _Fetch:
    number: int
    sequence: Sequence
    key: bytes
    address: str
    link: Link
    is_running: bool  # in a slot, and otherwise the pieces are for the store
    token_seconds: float  # that computing would take
    patience: float  # with silence
    deadline: float
    heard_at: float
    reached: int  # by the pieces that have arrived
    arriving_bytes: int = 0
    pieces: deque[Piece] = field(default_factory=deque)  # checked, and not yet loaded
    outcome: str = ""  # once no more are to come


class Fetcher:
    """A worker's fetches. A sequence `is_fetching` until its own has ended, or to cancel that."""

    def __init__(
        self,
        fingerprint: str,
        cache: ReusingCache,
        costs: CostModel,
        network: Network,
        clock: Callable[[], float],
    ) -> None:
        self.outcomes = Counter[str]()
        self.bytes = 0
        self.room_in_store = 0  # bytes that may still be put there for a warm-up
        self.token_bytes = math.inf  # the fewest for a token that any piece has had
        self._fingerprint = fingerprint
        self._cache = cache
        self._costs = costs
        self._network = network
        self._clock = clock
        self._fetches: dict[int, _Fetch] = {}
        self._numbers = itertools.count()
        self._links = Links()
        self._loading = CopySpeed()
        self._last_turn = 0.0

    def __len__(self) -> int:
        return len(self._fetches)

    @property
    def has_work(self) -> bool:
        """Whether a piece waits to be loaded, or a fetch to be closed."""
        return any(each.pieces or each.outcome for each in self._fetches.values())

    def begin(
        self, sequence: Sequence, source: Source, allowance: Allowance, is_running: bool
    ) -> None:
        """Starts to fetch what a sequence lacks, if the link is not known to be of no use."""
        start, now, link = sequence.computed, self._clock(), self._links.to(source.address)
        end = whole_chunks(sequence.packed, min(source.tokens, sequence.first_output))
        if end - start < LEAST_FETCHED:
            return
        seconds = self._costs.prompt_seconds(start, end)
        least_bytes = self.token_bytes * (end - start) if self.token_bytes < math.inf else 0
        if now < link.rests_until or link.seconds_for(least_bytes, now) > _MARGIN * seconds:
            self.outcomes["avoided" if now < link.rests_until else "slow_link"] += 1
            return
        wait, patience = 2 * source.wait_seconds, max(seconds, _LEAST_PATIENCE_SECONDS)
        fetch = _Fetch(
            *(next(self._numbers), sequence, sequence.packed[: end * TOKEN_BYTES]),
            *(source.address, link, is_running),
            token_seconds=seconds / (end - start),
            patience=wait + min(patience, _MOST_SILENCE_SECONDS),
            deadline=now + wait + patience,
            heard_at=now,
            reached=start,
        )
        self._last_turn = self._last_turn if self._fetches else now
        self._fetches[fetch.number], sequence.is_fetching = fetch, True
        what = self._fingerprint, sequence.namespace, fetch.key, start
        how = self._loading.piece_bytes(allowance), min(wait + patience, 1e9), source.is_computing
        want = Want(fetch.number, *what, *how, is_probe=not link.is_timed(now))
        self._network.ask(source.address, want)

    def hear(self, address: str, news: News) -> None:
        """Takes a source's news of a fetch."""
        fetch = self._fetches.get(news.number)
        if fetch is None or fetch.outcome or fetch.address != address:
            return
        fetch.heard_at = self._clock()
        match news:
            case Arriving():
                fetch.outcome = self._judge(fetch, news)
            case Arrived() if self._is_next(fetch, news):
                fetch.pieces.append(news.piece)
                fetch.reached, fetch.arriving_bytes = news.piece.end, 0
            case Arrived():
                fetch.outcome = "damaged"
            case Done(reason=reason):
                fetch.outcome = reason if reason in _SOURCES_REASONS else "done"

    def lose(self, address: str, is_damaged: bool) -> None:
        """Gives up on all that was still to come from a source."""
        for fetch in self._fetches.values():
            if fetch.address == address and not fetch.outcome:
                fetch.outcome = "damaged" if is_damaged else "unreachable"

    def take_turn(self, allowance: Allowance) -> None:
        """Loads the pieces that there is time for, and ends the fetches that are over."""
        spent, away = 0.0, self._clock() - self._last_turn
        for fetch in list(self._fetches.values()):
            fetch.deadline += away * bool(fetch.pieces)  # it may have waited for our own step
            while fetch.sequence.is_fetching and fetch.pieces:
                seconds = self._loading.seconds_for(fetch.pieces[0].size) * fetch.is_running
                if seconds > allowance.longest:
                    self._abandon(fetch, "too_large")
                elif not allowance.has_time(spent, seconds):
                    break
                else:
                    spent += self._load(fetch, fetch.pieces.popleft())
            if not fetch.sequence.is_fetching:
                self._close(fetch, "cancelled")
            elif not fetch.pieces and (outcome := fetch.outcome or self._lateness(fetch)):
                self._close(fetch, outcome)
        self._last_turn = self._clock()

    def _lateness(self, fetch: _Fetch) -> str:
        now = self._clock()
        if now <= min(fetch.deadline, fetch.heard_at + fetch.patience):
            return ""
        # A peer that keeps sending is not at fault, as when several fetches share its link.
        return "slow_link" if now - fetch.heard_at < fetch.patience / 2 else "late"

    def _judge(self, fetch: _Fetch, news: Arriving) -> str:
        """Returns why a piece that is on its way is not worth waiting for, if it is not."""
        head, link, now = news.head, fetch.link, self._clock()
        if head.end <= max(fetch.reached, head.start):
            return "damaged"
        if news.bytes_per_second:
            link.bytes_per_second, link.timed_at = news.bytes_per_second, now
        self.token_bytes = min(self.token_bytes, head.size / (head.end - head.start))
        seconds = link.seconds_for(head.size, now) + self._loading.seconds_for(head.size)
        self._costs.speed.fetch_row = seconds / (head.end - head.start)
        is_new, fetch.arriving_bytes = not fetch.arriving_bytes, head.size
        if is_new and self._held_bytes() > self._cache.transit_bytes:
            return "too_large"
        to_compute = (head.end - fetch.reached) * fetch.token_seconds
        return "slow_link" if link.seconds_for(news.bytes_left, now) > _MARGIN * to_compute else ""

    def _held_bytes(self) -> int:
        fetches = self._fetches.values()
        return sum(each.arriving_bytes + sum(p.size for p in each.pieces) for each in fetches)

    def _is_next(self, fetch: _Fetch, news: Arrived) -> bool:
        """Says whether a piece is of the tokens that were asked for, and leaves no gap."""
        piece, namespace = news.piece, fetch.sequence.namespace
        return (
            piece.start <= fetch.reached < piece.end <= len(fetch.key) // TOKEN_BYTES
            and piece.end == whole_chunks(fetch.key, piece.end)
            and news.digest == digest_of(self._fingerprint, namespace, fetch.key, piece)
        )

    def _load(self, fetch: _Fetch, piece: Piece) -> float:
        """Gives a piece to the cache, and returns the seconds that this took."""
        sequence, started = fetch.sequence, self._clock()
        if not fetch.is_running:
            self.room_in_store -= piece.size
            sequence.is_fetching = self.room_in_store >= 0
            if sequence.is_fetching:
                self._cache.keep(sequence, piece)
        elif self._cache.take(sequence, piece):
            self._loading.record(piece.size, self._clock() - started)
        else:
            self._abandon(fetch, "not_loaded")
        sequence.cached = sequence.computed
        self.bytes += piece.size
        fetch.heard_at = self._clock()  # the source may have been waiting for us
        self._network.ask(fetch.address, Took(fetch.number))
        return fetch.heard_at - started

    def _abandon(self, fetch: _Fetch, outcome: str) -> None:
        fetch.pieces.clear()
        fetch.outcome = outcome

    def _close(self, fetch: _Fetch, outcome: str) -> None:
        del self._fetches[fetch.number]
        fetch.sequence.is_fetching, fetch.sequence.source = False, None
        self._network.ask(fetch.address, Close(fetch.number))
        self.outcomes[outcome] += 1
        if outcome == "done":
            fetch.link.rest_seconds = fetch.link.times_too_slow = 0
        elif outcome == "slow_link":
            fetch.link.times_too_slow += 1
        elif outcome in _FAULTS and fetch.link.rest(self._clock()):
            log.warning(
                "computing what the worker at %r has, for %g seconds: %s",
                *(fetch.address[:200], fetch.link.rest_seconds, _FAULTS[outcome]),
            )
