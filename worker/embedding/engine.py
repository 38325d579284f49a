"""Requests for vectors, from their arrival to their one reply. Many share each step."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tokenloom.protocol.engine.embeddings import EmbedRequest
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.reports import Totals, WorkerReport
from tokenloom.protocol.engine.requests import TokenizedGenerateReqInput
from tokenloom.protocol.errors import ABANDONED_STATUS, RequestFailed, TokenloomError
from tokenloom.protocol.request_ids import log_request
from tokenloom.protocol.tasks import ModelTask, wrong_task
from tokenloom.runtime.tenants import Usage
from tokenloom.worker.backend import Vectors
from tokenloom.worker.embedding.jobs import Job, pack_step, shaped
from tokenloom.worker.engine.base import LONG_STEP_SECONDS, BaseEngine, check_room, share_of_slots
from tokenloom.worker.errors import DecodeError
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.pace import Pace

log = logging.getLogger(__name__)

_MEMORY_STEPS = 8  # full ones, after which a tenant's tokens count for half
_STEPS_PER_REPORT = 32  # while it stays busy


class Pooler(Protocol):
    """Runs the model on several whole inputs at a time."""

    def pool(self, tokens: bytes, lengths: list[int]) -> Vectors:
        """Returns a row for each input. A failure raises `DecodeError`."""


class EmbedderShape(NamedTuple):
    """What an embedding model takes."""

    task: ModelTask
    vocabulary_size: int
    context: int  # the tokens of the longest input
    batch_tokens: int  # in a step, unless one input has more
    slots: int  # inputs in a step, and requests that routers may send ahead


class Gateway:
    """One router's or gateway's requests, and what it has yet to be told."""

    def __init__(self, takes_reports: bool) -> None:
        self.takes_reports = takes_reports
        self.requests: dict[str, Job] = {}
        self.vectors: list[tuple[str, bytes]] = []
        self.frame = BatchTokenIDOutSlim.empty()  # which only ever has failures
        self.is_closing = False
        self.reported: object = None  # what its last report said of our room and our pace
        self.reported_steps = 0


class EmbeddingEngine(BaseEngine[Gateway]):
    """Packs the inputs of all a worker's requests into steps, and keeps nothing between them."""

    def __init__(
        self,
        pooler: Pooler,
        shape: EmbedderShape,
        costs: CostModel,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._pooler, self._shape, self._costs, self._clock = pooler, shape, costs, clock
        self._gateways: list[Gateway] = []
        self._owners: dict[Job, Gateway] = {}  # oldest first
        self._usage = Usage(_MEMORY_STEPS * shape.batch_tokens)
        self._pace = Pace()
        self._steps = self._tokens = 0
        self._warn: Callable[[float], None] = lambda _: None

    @property
    def has_work(self) -> bool:
        """Whether a step would do anything."""
        return self.decodes and bool(self._runnable())

    @property
    def is_drained(self) -> bool:
        """Whether no request that has started is left."""
        return not any(job.done for job in self._owners)

    def warn_of_long_steps(self, warn: Callable[[float], None]) -> None:
        """Has `warn` told how long a step might take, before one that could seem to hang."""
        self._warn = warn

    def attach(self, takes_reports: bool) -> Gateway:
        """Adds a gateway. Only our own router takes reports."""
        self._gateways.append(Gateway(takes_reports))
        return self._gateways[-1]

    def detach(self, gateway: Gateway) -> None:
        """Removes a gateway, and aborts its requests."""
        self.abort(gateway, list(gateway.requests))
        self._gateways.remove(gateway)

    def add(self, gateway: Gateway, rid: str, message: TokenizedGenerateReqInput) -> None:
        """Refuses a request to generate."""
        refusal = wrong_task("this model", self._shape.task, "generate")
        gateway.frame.add_row(rid, [], FinishDetails.of_error(refusal))

    def embed(self, gateway: Gateway, message: EmbedRequest) -> None:
        """Takes a new request, or puts the reason why not in the gateway's next frame."""
        try:
            check_room(gateway, message.rid, self._owners)
            job = Job(message, self._shape.vocabulary_size, self._shape.context)
            gateway.requests[job.rid], self._owners[job] = job, gateway
        except TokenloomError as error:
            gateway.frame.add_row(message.rid, [], FinishDetails.of_error(error))

    def abort(self, gateway: Gateway, rids: list[str]) -> None:
        """Ends those of a gateway's requests that have these ids."""
        for rid in rids:
            if job := gateway.requests.get(rid):
                self._fail(job, FinishDetails.aborted("aborted by the gateway", ABANDONED_STATUS))

    def abort_all(self, reason: str) -> None:
        """Ends every request of every gateway."""
        for job in list(self._owners):
            self._fail(job, FinishDetails.aborted(reason, ABANDONED_STATUS))

    def step(self) -> None:
        """Makes the vectors of as many inputs as a step holds."""
        if not self.has_work:
            return
        shape = self._shape
        counts = pack_step(self._runnable(), self._usage, shape.batch_tokens, shape.slots)
        try:
            vectors = self._run(counts)
        except DecodeError as error:
            log.error("ending the %d requests of a step: %s", len(counts), error)
            for job in counts:
                self._fail(job, FinishDetails.of_error(error))
            return
        is_finite, first = np.isfinite(vectors), 0
        for job, count in counts.items():
            rows = slice(first, first := first + count)
            if is_finite[rows].all():
                self._take(job, vectors[rows])
            else:
                problem = "the model's output is not a number; try another file of the model"
                self._fail(job, FinishDetails.of_error(RequestFailed(problem)))

    def take_report(self, gateway: Gateway, force: bool = False) -> WorkerReport | None:
        """Returns a report when its room or its pace changes, now and then, and once it is idle."""
        others, is_slow = len(self._owners) - len(gateway.requests), self._pace.is_slow
        slots = share_of_slots(self._shape.slots, others, len(self._gateways))
        is_stale = self._steps - gateway.reported_steps >= (
            _STEPS_PER_REPORT if self._owners else 1
        )
        if not (
            gateway.takes_reports and (force or is_stale or (slots, is_slow) != gateway.reported)
        ):
            return None
        gateway.reported, gateway.reported_steps = (slots, is_slow), self._steps
        totals = Totals(self._tokens)
        return WorkerReport(0, [], [], self._costs.speed, totals, slots=slots, is_slow=is_slow)

    def take_frame(
        self, gateway: Gateway, only_if_urgent: bool = False
    ) -> BatchTokenIDOutSlim | None:
        """Returns the requests that have failed since the last frame, if any have."""
        if not gateway.frame.rids:
            return None
        frame, gateway.frame = gateway.frame, BatchTokenIDOutSlim.empty()
        return frame

    def take_vectors(self, gateway: Gateway) -> list[tuple[str, bytes]]:
        """Returns the requests whose vectors have been made since the last call."""
        rows, gateway.vectors = gateway.vectors, []
        return rows

    def counters(self) -> dict[str, Any]:
        """Returns the load and the totals, as the `get_internal_state` call gives them."""
        running = sum(bool(job.done) for job in self._owners)
        load = {"num_running": running, "num_waiting": len(self._owners) - running}
        return load | {"steps": self._steps, "prefilled_tokens": self._tokens}

    def _runnable(self) -> list[Job]:
        return [job for job in self._owners if self.starts_requests or job.done]

    def _run(self, counts: dict[Job, int]) -> Vectors:
        tokens = {job: job.next_tokens(count) for job, count in counts.items()}
        lengths = [n for job, count in counts.items() for n in job.lengths[job.done :][:count]]
        size = sum(lengths), max(lengths)
        if (at_worst := self._costs.longest_plausible(*size)) > LONG_STEP_SECONDS:
            self._warn(at_worst)
        started = self._clock()
        vectors = self._pooler.pool(b"".join(tokens.values()), lengths)
        seconds = self._clock() - started
        self._pace.record(seconds, self._costs.expected_when_well(*size))
        self._costs.record(size[0], True, seconds)
        self._steps, self._tokens = self._steps + 1, self._tokens + size[0]
        for job, own in tokens.items():
            self._usage.charge(job.tenant, len(own))
        return vectors

    def _take(self, job: Job, vectors: Vectors) -> None:
        is_score = self._shape.task == "rerank"
        job.vectors.append((vectors if is_score else shaped(vectors, job.options)).tobytes())
        job.done += len(vectors)
        if job.done == len(job.lengths):
            self._forget(job).vectors.append((job.rid, b"".join(job.vectors)))
            log_request("embedded", job.rid, inputs=job.done, tokens=sum(job.lengths))

    def _fail(self, job: Job, details: FinishDetails) -> None:
        self._forget(job).frame.add_row(job.rid, [], details)

    def _forget(self, job: Job) -> Gateway:
        gateway = self._owners.pop(job)
        del gateway.requests[job.rid]
        return gateway
