"""The worker's requests, from their arrival to their last frame."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from tokenloom.protocol.engine.adapter import PROGRESS, TRANSFER, asks_for_progress, names_a_peer
from tokenloom.protocol.engine.embeddings import EmbedRequest
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.reports import Totals, WorkerReport
from tokenloom.protocol.engine.requests import TokenizedGenerateReqInput
from tokenloom.protocol.engine.transfers import WarmUp
from tokenloom.protocol.errors import ABANDONED_STATUS, InvalidRequest, TokenloomError
from tokenloom.protocol.request_ids import log_request
from tokenloom.protocol.tasks import wrong_task
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.engine.base import BaseEngine, check_room, share_of_slots
from tokenloom.worker.engine.gateway import Gateway
from tokenloom.worker.engine.request_factory import RequestFactory
from tokenloom.worker.engine.step import Stepper
from tokenloom.worker.grammar.masks import BackgroundMasks
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.transfer.transfers import Transfers


class Engine(BaseEngine[Gateway]):
    """Generates the answers of all a worker's gateways, and gathers their frames and reports."""

    def __init__(self, stepper: Stepper, factory: RequestFactory, events: CacheEvents) -> None:
        self.stepper = stepper
        self.transfers: Transfers | None = None
        self._scheduler = stepper.scheduler
        self._factory = factory
        self._events = events
        self._gateways: list[Gateway] = []
        self._owners: dict[Request, Gateway] = {}
        self._unstarted: dict[Request, None] = {}  # held by a pause, or by their grammar
        self._masks = BackgroundMasks()
        self._held: dict[Request, None] = {}  # while their masks are computed
        self._are_all_held = False
        self._awaits_peers = False  # with nothing to compute meanwhile
        self._stepped: dict[Request, None] = {}  # since the last frame, which is when it matters

    @property
    def has_work(self) -> bool:
        """Whether a step would do anything."""
        is_waiting = self._are_all_held or self._awaits_peers
        return self.decodes and self._scheduler.has_work and not is_waiting

    @property
    def awaits_thread(self) -> bool:
        """Whether a request will go on as soon as another thread is done with its grammar."""
        return self._are_all_held or (self.starts_requests and bool(self._unstarted))

    @property
    def rest_seconds(self) -> float:
        """How long its transfers can go without a step, unless a peer sends something."""
        return self.transfers.rest_seconds if self.transfers else math.inf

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
            if gateway.subscription is None and (is_watched or names_a_peer(message)):
                name = PROGRESS if is_watched else TRANSFER
                raise InvalidRequest(f"only a tokenloom router takes {name}; leave it out")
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

    def hand_over(self, gateway: Gateway, rids: list[str]) -> None:
        """Gives requests back because this worker is leaving, which also ends its warm-ups."""
        if self.transfers:
            self.transfers.warm_ups.cancel()
        for rid in rids:
            if request := gateway.requests.get(rid):
                self._hand_over(request)

    def has_handed_over(self, gateway: Gateway) -> bool:
        """Says whether the next report would give requests back."""
        return bool(gateway.handed_over)

    def warm_up(self, gateway: Gateway, order: WarmUp) -> None:
        """Fetches prefixes from peers, and tells the router when that is over."""
        if self.transfers:
            self.transfers.warm_ups.add(order.prefixes, lambda: gateway.warmed.append(order.number))

    def abort_all(self, reason: str) -> None:
        """Ends every request of every gateway."""
        for request in list(self._owners):
            self._abort(request, reason)

    def flush_caches(self) -> None:
        """Empties the prefix cache and forgets the compiled grammars and encoded images."""
        if self.stepper.images:
            self.stepper.images.clear()
        if self.transfers:
            self.transfers.warm_ups.cancel()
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
        """Starts the requests that are ready, gives transfers their turn, and runs one step."""
        if self._unstarted and self.starts_requests:
            self._start_requests()
        if self.transfers:
            self.transfers.take_turn()
            self._awaits_peers = self.transfers.is_lingering
        if self.decodes and not self._awaits_peers:
            self._decode()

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
        has_news = progress or gateway.subscription or gateway.handed_over or gateway.warmed
        if not (force or has_news or (room, is_slow) != gateway.reported):
            return None
        gateway.reported = room, is_slow
        changes = gateway.subscription.take()
        report = WorkerReport(0, *changes, speed, self._totals(), *room, is_slow=is_slow)
        report.progress = progress
        report.handed_over, gateway.handed_over = gateway.handed_over, []
        report.warmed, gateway.warmed = gateway.warmed, []
        return report

    def take_frame(
        self, gateway: Gateway, only_if_urgent: bool = False
    ) -> BatchTokenIDOutSlim | None:
        """Returns all that has happened since the last frame, if anything has.

        Urgent are an ending, a first token, and the tokens of a request with a `stream_interval`.
        """
        for request in self._stepped:
            self._note_progress(request)
        self._stepped.clear()
        gateway.handed_over += gateway.handing_over
        gateway.handing_over.clear()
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
        if self.transfers:
            self.transfers.add_to(totals)
        if speculator := stepper.speculator:
            totals.spec_verify_ct = speculator.rounds
            totals.drafted_tokens, totals.accepted_tokens = speculator.drafted, speculator.accepted
        return totals

    def _decode(self) -> None:
        for request in [r for r in self._held if not (r.grammar and r.grammar.is_busy)]:
            request.is_held = False
            del self._held[request]
        stepped, running = self.stepper.step(), self._scheduler.running
        self._are_all_held = bool(self._held) and not stepped
        if running and not stepped:
            self._awaits_peers = all(each.is_fetching for each in running)
        if self._scheduler.is_shared:
            self._hold_dear_grammars([each for each in stepped if not each.transfer.hands_over])
        # Tokens that a grammar has forced wait for the prompt, as any first token does.
        self._stepped.update({r: None for r in stepped if r.computed >= r.prompt_length})
        for request in [each for each in stepped if each.finish or each.transfer.hands_over]:
            if request.finish:
                self._note_progress(request)
            elif request.has_unsent:
                self._hand_over(request)

    def _hand_over(self, request: Request) -> None:
        gateway = self._owners[request]
        if request.has_unsent:
            request.report(gateway.frame)
        if request not in self._unstarted:
            self._scheduler.remove(request)
        self._forget(request)
        gateway.handing_over.append(request.rid)
        if self.transfers:
            self.transfers.expect_fetcher()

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

    def _forget(self, request: Request) -> Gateway:
        gateway = self._owners.pop(request)
        del gateway.requests[request.rid]
        gateway.due.pop(request, None)
        gateway.watched.pop(request, None)
        gateway.reported = None
        self._stop_holding(request)
        self._stepped.pop(request, None)
        return gateway

    def _note_progress(self, request: Request) -> None:
        if request.finish:
            request.report(self._forget(request).frame)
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
