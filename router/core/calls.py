"""Calls, from their arrival until they are answered or are requests in a queue, and their endings.

A call waits until its model is known and has a vocabulary. Then it is tokenized, if need be.
It is postponed while it needs a word from a worker, or a kind of worker that may be yet to join.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from tokenloom.protocol import limits, request_ids, validation
from tokenloom.protocol.client_wire import (
    Accepted,
    Describe,
    Description,
    Embed,
    Failure,
    Generate,
    ToClient,
    Tokens,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.images import AttachedImage
from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    RequestFailed,
    TokenloomError,
    UnknownModel,
)
from tokenloom.protocol.model_info import vocabulary_of
from tokenloom.protocol.sampling_defaults import with_defaults
from tokenloom.router.core import accounts, endings, tasks
from tokenloom.router.core.admission import Admission, memory_of
from tokenloom.router.core.dispatcher import Dispatcher
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.fitting import FlexibleRequest, fit_or_refuse
from tokenloom.router.core.layouts import with_cells
from tokenloom.router.core.model import Model
from tokenloom.router.core.models import ModelRegistry
from tokenloom.router.core.pool import Pool
from tokenloom.router.records.calls import (
    Call,
    CallMessage,
    EmbedTask,
    GenerateTask,
    Identify,
    Sender,
    read_call,
)
from tokenloom.router.records.parts import Part, split_inputs
from tokenloom.router.records.requests import Queued, Request, TokenizedCall
from tokenloom.router.tokenizer.jobs import ChatSetup, PromptParts

MODEL_CHANGED = "the cluster's model changed during the request"
_NO_WORKER = "the router has no worker; start one with `tokenloom worker MODEL`"
_INSTALMENT_SECONDS = 1.0


@dataclass(slots=True)
class _Route:
    """Where a call is, and what it carries from one revision to another."""

    model: Model | None = None
    pool: Pool | None = None  # None while it waits for its model
    job: int | None = None  # while it is with the tokenizer
    vocabulary: str = ""  # that its token ids are of
    losses: int = 0
    failed_in: tuple[Pool, ...] = ()

    def move_to(self, model: Model | None, now: float) -> None:
        """Counts the call among another model's open ones."""
        if self.model:
            self.model.open_calls -= 1
            self.model.last_used = now
        self.model = model
        if model:
            model.open_calls += 1


class CallTable:
    """The open calls of every client. Each ends exactly once, in `close`."""

    def __init__(
        self,
        effects: Effects,
        name: str,
        models: ModelRegistry,
        admission: Admission,
        dispatcher: Dispatcher,
        identify: Identify,
    ) -> None:
        self.by_peer: dict[bytes, dict[int, Call]] = {}  # of the clients that have any
        self._effects = effects
        self._name = name
        self._models = models
        self._admission = admission
        self._dispatcher = dispatcher
        self._identify = identify
        self._next_instalment = 0.0
        self._serial = itertools.count(1)
        self._routes: dict[Call, _Route] = {}  # oldest first
        self._unrouted: dict[Call, None] = {}
        self._tokenizing: dict[int, Call] = {}  # by job
        self._deadlines: dict[Call, float] = {}
        self._postponed: dict[Call, Callable[[float], None]] = {}  # each with its next step

    @property
    def oldest(self) -> Call | None:
        """The open call that arrived first."""
        return next(iter(self._routes), None)

    def open(self, sender: Sender, message: CallMessage, size: int, now: float) -> None:
        """Checks and admits a new call and sets it going, or refuses it."""
        call = None
        try:
            if message.call_id in self.by_peer.get(sender.peer, ()):
                raise InvalidRequest(f"call id {message.call_id} is already open")
            call = read_call(sender, message, size, self._identify, now)
            if call.is_for_workers:
                call.account.check_open(call.answer_count, call.is_resumed, now)
            self._admit(call, memory_of(call), now)
        except TokenloomError as error:
            failure = Failure.of(message.call_id, error)
            failure.is_logged = isinstance(message, Generate | Embed)
            if call:
                endings.record(call, "", error, now)
            elif isinstance(message, Generate | Embed):
                endings.record_unread(message, error)
            self._effects.send_peer(sender.peer, encode(failure))
            return
        call.account.open_requests += call.answer_count * call.is_for_workers
        self.by_peer.setdefault(call.peer, {})[call.call_id] = call
        self._routes[call] = _Route(vocabulary=_vocabulary_asked(call))
        if call.options.deadline is not None:
            self._deadlines[call] = now + call.options.deadline
        self._route(call, now)

    def calls_of(self, pool: Pool) -> list[Call]:
        """Returns the open calls that are in one pool."""
        return [call for call, route in self._routes.items() if route.pool is pool]

    def count_unqueued(self) -> Counter[str]:
        """Returns, by model, the requests that wait for a first worker or for the tokenizer."""
        counts = Counter[str]()
        for call, route in self._routes.items():
            if not self._dispatcher.requests_of(call):
                counts[route.model.name if route.model else call.options.model] += call.answer_count
        return counts

    def reroute(self, now: float) -> None:
        """Routes those calls again that have not begun, and that their pools cannot take.

        They may go to another revision or, if they name no model, to another model.
        """
        for call, route in list(self._routes.items()):
            if call not in self._routes or (route.pool and route.pool.takes(call)):
                continue
            try:
                if not self._has_begun(call) and self._choose(call, now) is not route.pool:
                    self._route(call, now)
            except TokenloomError as error:
                self.fail({call: error}, now)

    def try_other_revision(self, call: Call, now: float) -> None:
        """Starts a call afresh that its pool has failed, if it can be and another takes it."""
        route = self._routes.get(call)
        if route and route.pool and not self._has_begun(call):
            model, failed_in = self._models.by_name[route.pool.name], (*route.failed_in, route.pool)
            if (other := model.choose(call, route.vocabulary, "", failed_in)) and other.takes(call):
                route.failed_in = failed_in
                self._route(call, now)

    def vocabulary_loaded(self, pool: Pool, now: float) -> None:
        """Starts the calls that have been waiting for a pool's vocabulary."""
        for call in self.calls_of(pool):
            if call in self._routes:  # unless it has just given way to another
                self._route(call, now)

    def prompt_encoded(
        self, job: int, result: bytes | str, setup: ChatSetup | None, parts: PromptParts, now: float
    ) -> None:
        """Carries on a call with its packed token ids, or with what the tokenizer found wrong."""
        if call := self._tokenizing.pop(job, None):
            route = self._routes[call]
            route.job = None
            try:
                if isinstance(result, str):
                    raise InvalidRequest(result)
                assert route.pool
                if isinstance(call.task, EmbedTask):
                    self._add_parts(call, route.pool, result, parts.lengths, now)
                elif parts.images:
                    self._place_images(call, route.pool, result, setup, parts, now)
                else:
                    self._use_tokens(call, route.pool, result, setup, now)
            except TokenloomError as error:
                self.fail({call: error}, now)

    def retry_postponed(self, now: float) -> None:
        """Tries the next step of each postponed call, which may postpone it again."""
        for call in list(self._postponed):
            try:
                if step := self._postponed.pop(call, None):  # unless it has just given way
                    step(now)
            except TokenloomError as error:
                self.fail({call: error}, now)

    def tick(self, now: float) -> None:
        """Ends the calls that are past their deadlines, or have waited too long for a model."""
        late = [call for call, deadline in self._deadlines.items() if now >= deadline]
        self.fail(
            dict.fromkeys(late, DeadlineExceeded("the request did not finish by its deadline")), now
        )
        if self._unrouted or len(self._models.pools) > len(self._models.by_name):
            self.reroute(now)
        for call in list(self._unrouted):
            model = self._routes[call].model
            seconds = model.wait_seconds if model else limits.CLUSTER_WAIT_SECONDS
            if now - call.arrived >= seconds:
                reason = model.lateness if model and model.rule else _NO_WORKER
                self.fail({call: RequestFailed(reason)}, now)
        self.retry_postponed(now)
        if now >= self._next_instalment:
            self._next_instalment = now + _INSTALMENT_SECONDS
            for call in self._routes:
                if call.account.rule.tokens_per_minute:
                    accounts.charge_so_far(call, self._dispatcher.requests_of(call), now)

    def fail_if_waited_long(self, pool: Pool, seconds: float, reason: str, now: float) -> None:
        """Fails those of a pool's calls that arrived at least `seconds` ago."""
        late = [call for call in self.calls_of(pool) if now - call.arrived >= seconds]
        self.fail(dict.fromkeys(late, RequestFailed(reason)), now)

    def fail(self, failures: Mapping[Call, TokenloomError], now: float) -> None:
        """Ends each call with its error."""
        for call, error in failures.items():
            for request in self._dispatcher.requests_of(call):
                request_ids.log_request("failed", request.rid, error=type(error).__name__)
            failure = Failure.of(call.call_id, error)
            failure.is_logged = call.is_for_workers
            self._effects.send_peer(call.peer, encode(failure))
            self.close(call, now, error)

    def close(self, call: Call, now: float, outcome: TokenloomError | str = "finished") -> None:
        """Stops all work on a call, counts it and forgets it, without a word to its client."""
        self._withdraw(call)
        route = self._routes.pop(call)
        call.account.open_requests -= call.answer_count * call.is_for_workers
        endings.record(call, route.model.name if route.model else "", outcome, now)
        route.move_to(None, now)
        self._deadlines.pop(call, None)
        self._admission.release(call, now)
        del self.by_peer[call.peer][call.call_id]
        if not self.by_peer[call.peer]:
            del self.by_peer[call.peer]

    def _answer(self, call: Call, reply: ToClient, now: float) -> None:
        self._effects.send_peer(call.peer, encode(reply))
        self.close(call, now)

    def _has_begun(self, call: Call) -> bool:
        if isinstance(call.task, EmbedTask):  # it can always begin again
            return False
        requests = self._dispatcher.requests_of(call)
        return 0 < len(requests) < call.answer_count or any(each.has_begun for each in requests)

    def _admit(self, call: Call, size: int, now: float) -> None:
        """Has a call counted at this size, if need be in place of a heavier tenant's calls."""
        while (others := self._admission.find_room(call, size, now)) is not None:
            waiting = next(filter(self._is_waiting, others), None)
            if waiting is None:
                raise self._admission.refusal("the router is full", now)
            reason = "the router is full, and this tenant has more of it than others"
            self.fail({waiting: self._admission.refusal(reason, now)}, now)
        self._admission.admit(call, size)

    def _is_waiting(self, call: Call) -> bool:
        is_queued = (isinstance(e.state, Queued) for e in self._dispatcher.requests_of(call))
        return all(is_queued) and not (self._has_begun(call) or call.is_resumed)

    def _route(self, call: Call, now: float) -> None:
        route = self._routes[call]
        suspicions = (request.suspicion for request in self._dispatcher.requests_of(call))
        route.losses = max([route.losses, *(each.losses for each in suspicions if each)])
        self._withdraw(call)
        try:
            route.pool = pool = self._choose(call, now)
            if pool is None:
                self._unrouted[call] = None
            elif pool.vocabulary:
                self._start(call, pool, now)
        except TokenloomError as error:
            self.fail({call: error}, now)

    def _choose(self, call: Call, now: float) -> Pool | None:
        """Returns the pool for a call, or None if it is to wait. Raises `TokenloomError`."""
        is_patient = _is_patient(call, now)
        route, task = self._routes[call], call.task
        model = self._models.by_name[route.pool.name] if route.pool else None
        if not (model and model.has_workers):
            model = self._models.choose(call.options.model, is_patient, call.account.rule.models)
        if model is not route.model:
            route.move_to(model, now)
        if model is None:
            return None
        if model.holds(call) and not (isinstance(task, Describe) and task.fingerprint):
            if failure := model.failure:
                raise failure
            return None
        if route.pool and route.pool.name != model.name:  # its caller meant whichever there is
            route.vocabulary = _vocabulary_asked(call)
        if isinstance(task, Describe):
            return _described(model, task.fingerprint)
        revision = task.revision if isinstance(task, GenerateTask) else ""
        if pool := model.choose(call, route.vocabulary, revision, route.failed_in):
            return pool
        if route.failed_in:  # and the one that was to take it has gone since
            route.failed_in = ()
            return self._choose(call, now)
        if model.has_adapter(call.options.model) and not (route.vocabulary or revision):
            raise UnknownModel.among(call.options.model, [model.name])  # a rollout has dropped it
        if not call.is_resumed:
            raise InvalidRequest(
                f"{model.name!r} no longer has the vocabulary that these token ids are of; "
                "tokenize the prompt again"
            )
        may_come = model.name != self._models.fixed_name or model.current.has(route.vocabulary, "")
        if not (is_patient and may_come):
            raise RequestFailed(MODEL_CHANGED)
        return None

    def _start(self, call: Call, pool: Pool, now: float) -> None:
        route, task = self._routes[call], call.task
        if isinstance(task, Describe):
            info = structs.replace(pool.describe(), name=pool.name_for(call))
            self._answer(call, Description(call.call_id, info), now)
        elif not _can_start(call, task, pool, now):
            self._postponed[call] = partial(self._start, call, pool)
        elif isinstance(task.prompt, bytes):
            route.vocabulary = pool.vocabulary_hash  # the ids would be nonsense in another
            self._use_tokens(call, pool, task.prompt, None, now)
        else:
            job = route.job = next(self._serial)
            self._tokenizing[job], prompt = call, task.prompt.payload
            settings = tasks.prompt_settings(task, task.prompt.is_chat, pool)
            self._effects.tokenize(pool.tokenizer, job, call.tenant, prompt, settings)

    def _add_parts(
        self, call: Call, pool: Pool, tokens: bytes, lengths: list[int], now: float
    ) -> None:
        if not lengths:
            raise InvalidRequest("the call has no inputs; give at least one")
        self._admit(call, memory_of(call, tokens), now)
        accounts.reserve(call, sum(lengths), 0, now)
        cuts = split_inputs(call, pool.key, tokens, lengths, len(pool.workers), now)
        run = next(self._serial)
        for source, inputs in cuts:
            self._dispatcher.suspects.check(source, now)
            part = Part(self._new_name(call), source, inputs, lengths, run)
            if error := pool.refusal(part):
                raise error
            self._dispatcher.add(part, self._routes[call].losses)

    def _place_images(
        self,
        call: Call,
        pool: Pool,
        text: bytes,
        setup: ChatSetup | None,
        parts: PromptParts,
        now: float,
    ) -> None:
        assert not isinstance(call.task, Describe)
        projector, layouts = pool.offers.projector, None
        if projector:  # or else its worker has been lost since the call began, and may come back
            layouts = pool.layouts.find(parts.images, projector, pool.workers, now)
        if layouts is None:
            if now - call.arrived >= 2 * limits.CLUSTER_WAIT_SECONDS:
                raise RequestFailed("no worker that takes images answers; see their logs")
            self._postponed[call] = partial(self._place_images, call, pool, text, setup, parts)
            return
        files, context = call.task.images, pool.longest_context
        prompt, images = with_cells(text, parts.images, layouts, files, projector, context)
        self._use_tokens(call, pool, prompt, setup, now, images)

    def _use_tokens(
        self,
        call: Call,
        pool: Pool,
        prompt: bytes,
        setup: ChatSetup | None,
        now: float,
        images: tuple[AttachedImage, ...] = (),
    ) -> None:
        task, tokens, name = call.task, memoryview(prompt).cast("i"), pool.name_for(call)
        if not isinstance(task, GenerateTask):
            self._answer(call, Tokens(call.call_id, list(tokens), name, pool.fingerprint), now)
            return
        model, options = pool.describe(), setup.options if setup else task.options
        if len(tokens) >= model.max_model_len > 0:  # before any more work is spent on it
            validation.check_fits(len(tokens), options.max_new_tokens, model.max_model_len)
        is_flexible = task.fit_to_context or options.max_new_tokens is None  # as a default is
        options = with_defaults(options, task.left_to_model, pool.sampling_defaults)
        options = call.account.isolate(tasks.with_adapters(options, call, pool))
        self._admit(call, memory_of(call, prompt, options), now)
        projector = pool.offers.projector if images else ""
        source = TokenizedCall(call, pool.key, prompt, options, task.stream, now, images, projector)
        self._dispatcher.suspects.check(source, now)
        kind = FlexibleRequest if is_flexible else Request
        requests = [
            kind(self._new_name(call), source, index, list(so_far))
            for index, so_far in task.answers.items()
        ]
        for request in requests:
            if (error := fit_or_refuse(request, pool)) and not pool.lacks_files(request):
                raise error
            validation.check_in_vocabulary("resume", request.output, len(model.pieces))
        validation.check_prompt(tokens, options, len(model.pieces), bool(images))
        accounts.reserve(call, len(tokens), options.max_new_tokens, now)
        pool.count_adapters(options, len(requests))
        for request in requests:
            self._dispatcher.add(request, self._routes[call].losses)
        if task.wants_acceptance:
            accepted = Accepted(call.call_id, name, model.fingerprint)
            accepted.revision = str(pool.revision or "")
            if setup:
                accepted.open_reasoning = setup.open_reasoning
                accepted.chat_format = setup.chat_format
            self._effects.send_peer(call.peer, encode(accepted))

    def _new_name(self, call: Call) -> str:
        unique = f"{self._name}-{next(self._serial):x}"
        return request_ids.request_name(call.options.request_id, unique)

    def _withdraw(self, call: Call) -> None:
        route = self._routes[call]
        self._unrouted.pop(call, None)
        self._postponed.pop(call, None)
        if route.pool and route.job is not None:
            del self._tokenizing[route.job]
            self._effects.cancel_tokenize(route.pool.tokenizer, route.job)
            route.job = None
        for request in list(self._dispatcher.requests_of(call)):
            self._dispatcher.forget(request)


def _is_patient(call: Call, now: float) -> bool:
    """Says whether a call waits for what is missing, since workers rejoin a new router in turn."""
    wait = limits.CLUSTER_WAIT_SECONDS if call.is_resumed else 0
    return now < max(call.arrived + wait, limits.REJOIN_SECONDS)


def _can_start(call: Call, task: tasks.Prompted, pool: Pool, now: float) -> bool:
    """Says whether a pool has all that a call needs, or else may yet. Raises `TokenloomError`."""
    if not pool.workers and (isinstance(task, EmbedTask) or task.images):
        return False
    tasks.check_task(task, pool)
    try:
        tasks.check_files(call, task, pool)
    except TokenloomError:
        if pool.workers and not _is_patient(call, now):
            raise
        return False
    return True


def _vocabulary_asked(call: Call) -> str:
    return call.task.vocabulary if isinstance(call.task, GenerateTask) else ""


def _described(model: Model, fingerprint: str) -> Pool:
    """Returns the revision that is most like a fingerprint, or else the current one."""
    wanted = vocabulary_of(fingerprint)
    alike = [pool for pool in model.pools if pool.vocabulary and pool.vocabulary_hash == wanted]
    return max(alike, key=lambda pool: pool.fingerprint == fingerprint, default=model.current)
