"""What placement knows of a worker. Only the placer changes it."""

from dataclasses import dataclass, field

from tokenloom.protocol.engine.reports import Speed
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Worker


@dataclass(eq=False, slots=True)
class Load:
    """A worker's slots, the requests in them, and how fast it says that it is."""

    worker: Worker
    slots: int
    # Each with the tokens that the worker is expected to compute before its first one comes.
    requests: dict[Request, int] = field(default_factory=dict)
    unprefilled: int = 0  # the sum of those
    last_placed: int = 0
    out_of_kv: bool = False
    speed: Speed = field(default_factory=Speed)

    def can_run(self, request: Request) -> bool:
        """Says whether the worker is able to run a request, whether or not it has room now."""
        return self.worker.capabilities.cover(request.needs) and not self.worker.is_stalled
