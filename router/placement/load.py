"""What placement knows of a worker. Only the placer changes it."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from tokenloom.protocol.engine.reports import Speed
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Capabilities, Worker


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

    @classmethod
    def of(cls, worker: Worker) -> "Kind":
        """Returns the kind that a worker is of now."""
        standing = Standing[worker.ailment.upper() or "WELL"]
        is_leaving = worker.leaving_since is not None
        return cls(worker.capabilities, max(standing, Standing.LEAVING) if is_leaving else standing)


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

    def has_any(self, kinds: Container[Kind]) -> bool:
        """Says whether any of these kinds is among them."""
        return any(kind in kinds for kind in self.kinds)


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

    def can_run(self, request: Request, eligible: Eligible) -> bool:
        """Says whether the worker may run a request, whether or not it has room now."""
        return (
            self.kind in eligible.kinds
            and self.worker not in eligible.shunned
            and self.worker.takes(request.call)
        )
