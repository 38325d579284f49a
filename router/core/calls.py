"""Calls, from their arrival until they are answered or are requests in a queue, and their endings.

A call waits until its model is known and has a vocabulary. Then it is tokenized, if need be.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tokenloom.protocol import limits, request_ids, validation
from tokenloom.protocol.client_wire import (
    Accepted,
    Chat,
    ChatPrompt,
    Describe,
    Description,
    Failure,
    Generate,
    TextPrompt,
    ToClient,
    Tokenize,
    TokenPrompt,
    Tokens,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    RequestFailed,
    TokenloomError,
)
from tokenloom.protocol.model_info import vocabulary_of
from tokenloom.router.chat.plan import ChatPlan, find_open_reasoning
from tokenloom.router.core.admission import Admission
from tokenloom.router.core.dispatcher import Dispatcher
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.models import ModelRegistry
from tokenloom.router.core.pool import Pool
from tokenloom.router.records.calls import Call, GenerateTask, read_call
from tokenloom.router.records.requests import Request, TokenizedCall


class _Routed(NamedTuple):
    pool: Pool
    job: int | None = None  # while it is with the tokenizer


class CallTable:
    """The open calls of every client. Each ends exactly once, in `close`."""

    def __init__(
        self,
        effects: Effects,
        name: str,
        models: ModelRegistry,
        admission: Admission,
        dispatcher: Dispatcher,
    ) -> None:
        self.by_peer: dict[bytes, dict[int, Call]] = {}  # of the clients that have any
        self._effects = effects
        self._name = name
        self._models = models
        self._admission = admission
        self._dispatcher = dispatcher
        self._serial = itertools.count(1)
        self._unrouted: dict[Call, None] = {}  # each open call is either here or in `_routed`
        self._routed: dict[Call, _Routed] = {}
        self._tokenizing: dict[int, Call] = {}  # by job
        self._deadlines: dict[Call, float] = {}

    def open(
        self, peer: bytes, message: Generate | Tokenize | Describe, size: int, now: float
    ) -> None:
        """Checks and admits a new call and sets it going, or refuses it."""
        try:
            if message.call_id in self.by_peer.get(peer, ()):
                raise InvalidRequest(f"call id {message.call_id} is already open")
            call = read_call(peer, message, size, now)
            self._admission.admit(call)
        except TokenloomError as error:
            self._effects.send_peer(peer, encode(Failure.of(message.call_id, error)))
            return
        self.by_peer.setdefault(peer, {})[call.call_id] = call
        if call.options.deadline is not None:
            self._deadlines[call] = now + call.options.deadline
        self._route(call, now)

    def calls_of(self, pool: Pool) -> list[Call]:
        """Returns the open calls for one model."""
        return [call for call, routed in self._routed.items() if routed.pool is pool]

    def models_changed(self, now: float) -> None:
        """Routes the waiting calls again. One that names no model may go to a new model."""
        orphaned = [
            call
            for call, routed in self._routed.items()
            if not (routed.pool.workers or call.options.model or self._has_begun(call))
        ]
        for call in [*orphaned, *self._unrouted]:
            self._route(call, now)

    def vocabulary_changed(self, pool: Pool, now: float) -> None:
        """Starts a model's calls afresh, and fails those whose answers have begun."""
        for call in self.calls_of(pool):
            if self._has_begun(call):
                self.fail(
                    {call: RequestFailed("the cluster's model changed during the request")}, now
                )
            else:
                self._route(call, now)

    def prompt_encoded(self, job: int, result: bytes | str, now: float) -> None:
        """Carries on a call with its packed token ids, or with what the tokenizer found wrong."""
        if call := self._tokenizing.pop(job, None):
            pool = self._routed[call].pool
            self._routed[call] = _Routed(pool)
            try:
                if isinstance(result, str):
                    raise InvalidRequest(result)
                if pool.vocabulary:  # otherwise a new one is loading, and the call starts afresh
                    self._use_tokens(call, pool, result, now)
            except TokenloomError as error:
                self.fail({call: error}, now)

    def tick(self, now: float) -> None:
        """Ends the calls that are past their deadlines, or have waited too long for a model."""
        late = [call for call, deadline in self._deadlines.items() if now >= deadline]
        self.fail(
            dict.fromkeys(late, DeadlineExceeded("the request did not finish by its deadline")), now
        )
        for call in list(self._unrouted):
            self._route(call, now)
        reason = "the router has no worker; start one with `tokenloom worker MODEL`"
        self.fail_if_waited_long(self._unrouted, reason, now)

    def fail_if_waited_long(self, calls: Collection[Call], reason: str, now: float) -> None:
        """Fails those of `calls` that arrived longer ago than a call waits for the cluster."""
        late = [call for call in calls if now - call.arrived >= limits.CLUSTER_WAIT_SECONDS]
        self.fail(dict.fromkeys(late, RequestFailed(reason)), now)

    def fail(self, failures: Mapping[Call, TokenloomError], now: float) -> None:
        """Ends each call with its error."""
        for call, error in failures.items():
            for request in self._dispatcher.requests_of(call):
                request_ids.log_request("failed", request.rid, error=type(error).__name__)
            self._answer(call, Failure.of(call.call_id, error), now)

    def close(self, call: Call, now: float) -> None:
        """Stops all work on a call and forgets it, without a word to its client."""
        self._withdraw(call)
        self._deadlines.pop(call, None)
        self._admission.release(call, now)
        del self.by_peer[call.peer][call.call_id]
        if not self.by_peer[call.peer]:
            del self.by_peer[call.peer]

    def _answer(self, call: Call, reply: ToClient, now: float) -> None:
        self._effects.send_peer(call.peer, encode(reply))
        self.close(call, now)

    def _has_begun(self, call: Call) -> bool:
        requests = self._dispatcher.requests_of(call)
        return 0 < len(requests) < call.answer_count or any(each.has_begun for each in requests)

    def _route(self, call: Call, now: float) -> None:
        self._withdraw(call)
        # When a router starts, one model's workers may be back before another's.
        is_resumed = isinstance(call.task, GenerateTask) and call.task.resume
        wait = limits.CLUSTER_WAIT_SECONDS if is_resumed else 0
        is_patient = now < max(call.arrived + wait, limits.REJOIN_SECONDS)
        try:
            pool = self._models.choose(call.options.model, is_patient)
            if pool is None:
                self._unrouted[call] = None
                return
            self._routed[call] = _Routed(pool)
            if pool.vocabulary:
                self._start(call, pool, now)
        except TokenloomError as error:
            self.fail({call: error}, now)

    def _start(self, call: Call, pool: Pool, now: float) -> None:
        match call.task:
            case Describe():
                self._answer(call, Description(call.call_id, pool.describe()), now)
            case Tokenize(prompt=TokenPrompt(ids)):
                self._answer(call, Tokens(call.call_id, ids, pool.name, pool.fingerprint), now)
            case GenerateTask(vocabulary=given) if given not in (
                "",
                vocabulary_of(pool.fingerprint),
            ):
                if call.task.resume:
                    raise RequestFailed("the cluster's model changed during the request")
                raise InvalidRequest(
                    f"{pool.name!r} no longer has the vocabulary that these token ids are of; "
                    "tokenize the prompt again"
                )
            case GenerateTask(bytes(tokens)):
                self._use_tokens(call, pool, tokens, now)
            case (
                GenerateTask(Chat(prompt) | (TextPrompt() | ChatPrompt() as prompt))
                | Tokenize(prompt=TextPrompt() | ChatPrompt() as prompt)
            ):
                job = next(self._serial)
                self._routed[call], self._tokenizing[job] = _Routed(pool, job), call
                self._effects.tokenize(pool.name, job, prompt, pool.template)

    def _use_tokens(self, call: Call, pool: Pool, prompt: bytes, now: float) -> None:
        task, tokens = call.task, memoryview(prompt).cast("i")
        if not isinstance(task, GenerateTask):
            self._answer(call, Tokens(call.call_id, list(tokens), pool.name, pool.fingerprint), now)
            return
        model, options, open_reasoning = pool.describe(), task.options, None
        if isinstance(task.prompt, Chat):
            open_reasoning = find_open_reasoning(model, tokens)
            options = ChatPlan(task.prompt, options, model, open_reasoning).final_options()
        source = TokenizedCall(call, pool.name, prompt, options, task.stream, now)
        requests = [
            Request(self._new_name(call), source, index, list(so_far))
            for index, so_far in task.answers.items()
        ]
        for request in requests:
            if error := pool.refusal(request):
                raise error
            validation.check_in_vocabulary("resume", request.output, len(model.pieces))
        validation.check_prompt(tokens, options, len(model.pieces))
        for request in requests:
            self._dispatcher.add(request)
        if task.wants_acceptance:
            accepted = Accepted(call.call_id, pool.name, model.fingerprint, open_reasoning)
            self._effects.send_peer(call.peer, encode(accepted))

    def _new_name(self, call: Call) -> str:
        unique = f"{self._name}-{next(self._serial):x}"
        return request_ids.request_name(call.options.request_id, unique)

    def _withdraw(self, call: Call) -> None:
        self._unrouted.pop(call, None)
        routed = self._routed.pop(call, None)
        if routed and routed.job is not None:
            del self._tokenizing[routed.job]
            self._effects.cancel_tokenize(routed.pool.name, routed.job)
        for request in list(self._dispatcher.requests_of(call)):
            self._dispatcher.forget(request)
