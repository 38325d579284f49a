"""What placement knows of a worker. Only the placer changes it."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from tokenloom.protocol.engine.reports import Speed
from tokenloom.protocol.engine.transfers import Source
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Capabilities, Worker

_RANKS_FOR_LONG = {"prefill": 0, "both": 1, "decode": 2}
_RANKS_FOR_SHORT = {"decode": 0, "both": 0, "prefill": 1}


class Standing(IntEnum):
    """How fit a worker is for work. It gets only what no worker of a better standing can run."""

    WELL = 0
    SLOW = 1
    LEAVING = 2
    FAILING = 3
    STALLED = 4  # which gets nothing


class Kind(NamedTuple):
    """All that decides whether a worker may be given a request, apart from its load."""

    capabilities: Capabilities
    standing: Standing
    role: str = "both"
    kv_fingerprint: str = ""

    @classmethod
    def of(cls, worker: Worker) -> "Kind":
        """Returns the kind that a worker is of now."""
        standing = Standing[worker.ailment.upper() or "WELL"]
        is_leaving = worker.leaving_since is not None
        standing = max(standing, Standing.LEAVING) if is_leaving else standing
        return cls(worker.capabilities, standing, worker.role, worker.kv_fingerprint)


class Eligible(NamedTuple):
    """The workers that a request may go to: those of some kinds, less a few that have failed it."""

    kinds: frozenset[Kind]
    shunned: frozenset[Worker]

    @classmethod
    def among(
        cls, kinds: Counter[Kind], needs: Capabilities, shunned: frozenset[Worker] = frozenset()
    ) -> "Eligible":
        """Picks, of the kinds that have what is needed, those of the best standing."""
        if shunned:
            kinds = kinds - Counter(map(Kind.of, shunned))
        able = [k for k in kinds if k.standing < Standing.STALLED and k.capabilities.cover(needs)]
        best = min([kind.standing for kind in able], default=None)
        return cls(frozenset([kind for kind in able if kind.standing == best]), shunned)

    def suited(self, request: Request, is_long: bool) -> "Eligible":
        """Keeps those whose role suits a prompt best, and of those any that can load its state."""
        if any(kind.standing != Standing.WELL for kind in self.kinds):
            return self  # one that is leaving may be the only one that still takes it
        ranks = _RANKS_FOR_LONG if is_long else _RANKS_FOR_SHORT
        theirs = request.handed_over_by

        def rank(kind: Kind) -> tuple[int, bool]:
            return ranks[kind.role], bool(theirs) and kind.kv_fingerprint != theirs

        best = min(map(rank, self.kinds), default=None)
        return self._replace(kinds=frozenset([e for e in self.kinds if rank(e) == best]))

    def has_any(self, kinds: Container[Kind]) -> bool:
        """Says whether any of these kinds is among them."""
        return any(kind in kinds for kind in self.kinds)


class Supply(NamedTuple):
    """The worker from which a request's prefix is to be fetched, and what the fetcher is told."""

    peer: "Load"
    source: Source


@dataclass(eq=False, slots=True)
class Load:
    """A worker's slots, the requests in them, and how fast it says that it is."""

    worker: Worker
    kind: Kind
    slots: int
    # Each with the tokens that the worker is expected to compute before its first one comes.
    requests: dict[Request, int] = field(default_factory=dict)
    unprefilled: int = 0  # the sum of those
    # Its requests by their adapters. Each set is costed as a step, which it is in llama.cpp.
    adapter_sets: Counter[frozenset[tuple[str, float]]] = field(default_factory=Counter)
    last_placed: int = 0
    out_of_kv: bool = False
    speed: Speed = field(default_factory=Speed)
    trial: Request | None = None  # a suspect, beside which nothing new may start
    supplies: dict[Request, Supply] = field(default_factory=dict)  # of those that are to fetch
    supplying: set[Request] = field(default_factory=set)  # others' that are to fetch from it

    def can_fetch_from(self, peer: "Load") -> bool:
        """Says whether the worker could reach another that is sound, and load its state."""
        own, other = self.worker, peer.worker
        return (
            bool(own.kv_address)
            and own.kv_fingerprint == other.kv_fingerprint
            and own is not other
            and other.is_sound
            and (own.is_kv_local or not other.is_kv_local)
        )

    def can_run(self, request: Request, eligible: Eligible) -> bool:
        """Says whether the worker may run a request, whether or not it has room now."""
        return (
            self.kind in eligible.kinds
            and self.worker not in eligible.shunned
            and self.worker.takes(request.call)
        )
