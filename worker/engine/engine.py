"""The worker's requests, from their arrival to their last frame."""

from collections.abc import Callable
from typing import Any

import msgspec

from tokenloom.protocol.engine.adapter import PROGRESS, asks_for_progress
from tokenloom.protocol.engine.embeddings import EmbedRequest
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.reports import Prefilled, Totals, WorkerReport
from tokenloom.protocol.engine.requests import TokenizedGenerateReqInput
from tokenloom.protocol.errors import ABANDONED_STATUS, InvalidRequest, TokenloomError
from tokenloom.protocol.request_ids import log_request
from tokenloom.protocol.tasks import wrong_task
from tokenloom.worker.cache.events import CacheEvents, Subscription
from tokenloom.worker.engine.base import BaseEngine, check_room, share_of_slots
from tokenloom.worker.engine.request_factory import RequestFactory
from tokenloom.worker.engine.step import Stepper
from tokenloom.worker.grammar.masks import BackgroundMasks
from tokenloom.worker.scheduling.request import Request


class Gateway:
    """One router's or gateway's requests, and what it has yet to be told."""

    def __init__(self, subscription: Subscription | None) -> None:
        self.subscription = subscription  # None for one that takes no reports
        self.requests: dict[str, Request] = {}
        self.frame = BatchTokenIDOutSlim.empty()
        self.due: dict[Request, None] = {}  # running, with tokens for the next frame
        self.is_urgent = False
        self.is_closing = False  # so that it is to start nothing new here
        self.reported: object = None  # what its last report said of our room and our pace
        self.watched: dict[Request, int] = {}  # for their progress, with the last that it was told

    def take_progress(self) -> list[Prefilled]:
        """Returns the watched prompts that have got further than it has been told."""
        rows = []
        for request, told in list(self.watched.items()):
            done = min(request.computed, request.prompt_length)
            if request.cached is not None and done > told:
                rows.append(Prefilled(request.rid, min(request.cached, done), done))
                self.watched[request] = done
                if done == request.prompt_length:
                    del self.watched[request]
        return rows


class Engine(BaseEngine[Gateway]):
    """Generates the answers of all a worker's gateways, and gathers their frames and reports."""

    def __init__(self, stepper: Stepper, factory: RequestFactory, events: CacheEvents) -> None:
        self.stepper = stepper
        self._scheduler = stepper.scheduler
        self._factory = factory
        self._events = events
        self._gateways: list[Gateway] = []
        self._owners: dict[Request, Gateway] = {}
        self._unstarted: dict[Request, None] = {}  # held by a pause, or by their grammar
        self._masks = BackgroundMasks()
        self._held: dict[Request, None] = {}  # while their masks are computed
        self._are_all_held = False
        self._stepped: dict[Request, None] = {}  # since the last frame, which is when it matters

    @property
    def has_work(self) -> bool:
        """Whether a step would do anything."""
        return self.decodes and self._scheduler.has_work and not self._are_all_held

    @property
    def awaits_thread(self) -> bool:
        """Whether a request will go on as soon as another thread is done with its grammar."""
        return self._are_all_held or (self.starts_requests and bool(self._unstarted))

    @property
    def is_drained(self) -> bool:
        """Whether no request that has started is left."""
        return not self._scheduler.has_work

    def warn_of_long_steps(self, warn: Callable[[float], None]) -> None:
        """Has `warn` told how long a step, or a read from the disk tier, might take."""
        self.stepper.before_long_step = warn
        self._scheduler.cache.warn_of_long_reads(warn)

    def attach(self, takes_reports: bool) -> Gateway:
        """Adds a gateway. Only our own router takes reports."""
        self._gateways.append(Gateway(self._events.subscribe() if takes_reports else None))
        return self._gateways[-1]

    def detach(self, gateway: Gateway) -> None:
        """Removes a gateway, and aborts its requests."""
        self.abort(gateway, list(gateway.requests))
        self._gateways.remove(gateway)
        if gateway.subscription is not None:
            self._events.unsubscribe(gateway.subscription)

    def add(self, gateway: Gateway, rid: str, message: TokenizedGenerateReqInput) -> None:
        """Takes a new request, or puts the reason why not in the gateway's next frame."""
        try:
            check_room(gateway, rid, self._owners)
            is_watched = asks_for_progress(message)
            if is_watched and gateway.subscription is None:
                raise InvalidRequest(f"only a tokenloom router takes {PROGRESS}; leave it out")
            request = gateway.requests[rid] = self._factory.accept(rid, message)
            if is_watched:
                gateway.watched[request] = -1
            self._owners[request] = gateway
            self._unstarted[request] = None
        except TokenloomError as error:
            gateway.frame.add_row(rid, [], FinishDetails.of_error(error), len(message.input_ids))

    def embed(self, gateway: Gateway, message: EmbedRequest) -> None:
        """Refuses a request for vectors."""
        refusal = wrong_task("this model", "generate", "embed")
        gateway.frame.add_row(message.rid, [], FinishDetails.of_error(refusal))

    def lay_out(self, size: MeasureImage) -> list[int]:
        """Returns the pieces of an `ImageLayout` for this size, or none without a projector."""
        return self.stepper.images.lay_out(size) if self.stepper.images else []

    def abort(self, gateway: Gateway, rids: list[str]) -> None:
        """Ends those of a gateway's requests that have these ids."""
        for rid in rids:
            if request := gateway.requests.get(rid):
                self._abort(request, "aborted by the gateway")

    def abort_all(self, reason: str) -> None:
        """Ends every request of every gateway."""
        for request in list(self._owners):
            self._abort(request, reason)

    def flush_caches(self) -> None:
        """Empties the prefix cache and forgets the compiled grammars and encoded images."""
        if self.stepper.images:
            self.stepper.images.clear()
        self._factory.grammars.clear()
        self._scheduler.release_finished()
        self._scheduler.cache.clear()

    def close(self) -> None:
        """Closes the prefix cache, which saves what it is to keep."""
        if self.stepper.images:
            self.stepper.images.cancel()
        self._scheduler.release_finished()
        self._scheduler.cache.close()

    def step(self) -> None:
        """Starts the requests that are ready, and runs one step."""
        if self._unstarted and self.starts_requests:
            self._start_requests()
        if self.decodes:
            for request in [r for r in self._held if not (r.grammar and r.grammar.is_busy)]:
                request.is_held = False
                del self._held[request]
            stepped = self.stepper.step()
            self._are_all_held = bool(self._held) and not stepped
            if self._scheduler.is_shared:
                self._hold_dear_grammars(stepped)
            # Tokens that a grammar has forced wait for the prompt, as any first token does.
            self._stepped.update({r: None for r in stepped if r.computed >= r.prompt_length})
            for request in [request for request in stepped if request.finish]:
                self._note_progress(request)

    def take_report(self, gateway: Gateway, force: bool = False) -> WorkerReport | None:
        """Returns a report, if one is due.

        One follows every ending, and every change in the cache, our room, our pace or a watched
        prompt's progress.
        """
        if gateway.subscription is None:
            return None
        slots, others = self._scheduler.slots, len(self._owners) - len(gateway.requests)
        room = self._scheduler.out_of_kv, share_of_slots(slots, others, len(self._gateways))
        speed, is_slow = self.stepper.costs.speed, self.stepper.pace.is_slow
        progress = gateway.take_progress() if gateway.watched else []
        if not (force or progress or gateway.subscription or (room, is_slow) != gateway.reported):
            return None
        gateway.reported = room, is_slow
        changes = gateway.subscription.take()
        totals = self._totals()
        return WorkerReport(0, *changes, speed, totals, *room, is_slow=is_slow, progress=progress)

    def take_frame(
        self, gateway: Gateway, only_if_urgent: bool = False
    ) -> BatchTokenIDOutSlim | None:
        """Returns all that has happened since the last frame, if anything has.

        Urgent are an ending, a first token, and the tokens of a request with a `stream_interval`.
        """
        for request in self._stepped:
            self._note_progress(request)
        self._stepped.clear()
        frame = gateway.frame
        if not frame.rids and (not gateway.due or (only_if_urgent and not gateway.is_urgent)):
            return None
        for request in gateway.due:
            request.report(frame)
        gateway.due.clear()
        gateway.is_urgent = False
        gateway.frame = BatchTokenIDOutSlim.empty()
        frame.num_running = len(self._scheduler.running)
        frame.num_waiting = len(self._owners) - frame.num_running
        frame.kv_active_pages = self._scheduler.kv_used
        frame.kv_total_pages = self._scheduler.kv_tokens
        return frame

    def counters(self) -> dict[str, Any]:
        """Returns the load and the totals, as the `get_internal_state` call gives them."""
        scheduler = self._scheduler
        return {
            "num_running": len(scheduler.running),
            "num_waiting": len(self._owners) - len(scheduler.running),
            "kv_active_pages": scheduler.kv_used,
            "kv_total_pages": scheduler.kv_tokens,
            "steps": self.stepper.steps,
            "grammars_compiled": self._factory.grammars.compiled,
            **msgspec.to_builtins(self._totals()),
        }

    def _totals(self) -> Totals:
        stepper = self.stepper
        totals = Totals(
            stepper.prefilled_tokens, dict(self._events.hits), self._scheduler.preemptions
        )
        totals.encoded_images = stepper.images.count if stepper.images else 0
        if speculator := stepper.speculator:
            totals.spec_verify_ct = speculator.rounds
            totals.drafted_tokens, totals.accepted_tokens = speculator.drafted, speculator.accepted
        return totals

    def _abort(self, request: Request, reason: str) -> None:
        if request not in self._unstarted:
            self._scheduler.remove(request)
        request.finish = FinishDetails.aborted(reason, ABANDONED_STATUS)
        self._note_progress(request)

    def _start_requests(self) -> None:
        for request in list(self._unstarted):
            try:
                if not request.start():
                    continue
            except TokenloomError as error:
                request.finish = FinishDetails.of_error(error)
            if not request.finish:
                self._stop_holding(request)
                self._scheduler.add(request)
                if self._held:
                    self._hold_dear_grammars([request])
            else:
                self._note_progress(request)

    def _hold_dear_grammars(self, requests: list[Request]) -> None:
        going_on = {each.grammar: each for each in requests if each.grammar and not each.finish}
        dear = {each.tenant for each in self._held if each.has_dear_grammar}
        self._masks.offload({grammar: each.tenant for grammar, each in going_on.items()}, dear)
        for grammar, request in going_on.items():
            if grammar.is_busy:
                request.is_held, self._held[request] = True, None

    def _stop_holding(self, request: Request) -> None:
        self._unstarted.pop(request, None)
        if request.grammar and request in self._held:
            del self._held[request]
            self._masks.cancel(request.grammar)
        if request.compilation:
            self._factory.grammars.release(request.compilation)
            request.compilation = None

    def _note_progress(self, request: Request) -> None:
        if request.finish:
            gateway = self._owners.pop(request)
            del gateway.requests[request.rid]
            gateway.due.pop(request, None)
            gateway.watched.pop(request, None)
            gateway.reported = None
            self._stop_holding(request)
            self._stepped.pop(request, None)
            request.report(gateway.frame)
            log_request(
                "generated",
                request.rid,
                reason=request.finish.type,
                tokens=request.generated,
                cached_tokens=request.cached or 0,
            )
        elif request.is_due:
            gateway = self._owners[request]
            gateway.due[request] = None
            gateway.is_urgent |= request.is_urgent
