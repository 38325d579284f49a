"""Which worker takes a request."""

from collections.abc import Iterable

from tokenloom.router.records import Worker


def least_loaded(workers: Iterable[Worker], context_needed: int) -> Worker | None:
    """None if all are full: the request then waits in the router, for whichever frees up first."""
    candidates = [
        worker
        for worker in workers
        if worker.ready.max_model_len >= context_needed and len(worker.requests) < _capacity(worker)
    ]
    return min(
        candidates,
        key=lambda worker: (len(worker.requests) / worker.slots, worker.last_placed),
        default=None,
    )


def _capacity(worker: Worker) -> int:
    # A few beyond its slots, so that a freed slot is filled without a round trip.
    return worker.slots + 1 + worker.slots // 4
