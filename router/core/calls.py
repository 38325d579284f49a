"""Calls, from their arrival until they are requests in a queue, and their endings.

A call is parked until its model has a vocabulary, then tokenized, then queued or answered.
"""

import itertools

from tokenloom.protocol import limits, request_ids, validation
from tokenloom.protocol.client_wire import (
    Describe,
    Description,
    Failure,
    Generate,
    ToClient,
    Tokenize,
    TokenPrompt,
    Tokens,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    RequestFailed,
    TokenloomError,
)
from tokenloom.router.core.admission import Admission
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.core.dispatcher import Dispatcher
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.models import ModelRegistry
from tokenloom.router.core.pool import Pool
from tokenloom.router.records import Call, Request, TokenizedPrompt


class CallTable:
    def __init__(
        self,
        effects: Effects,
        name: str,
        models: ModelRegistry,
        detokenizers: DetokenizerPool,
        max_requests: int,
    ) -> None:
        self.now = 0.0
        self.admission = Admission(max_requests)
        self.dispatcher = Dispatcher(effects, detokenizers, self.fail)
        self._effects = effects
        self._name = name
        self._models = models
        self._serial = itertools.count(1)
        self._without_model: dict[Call, None] = {}
        self._tokenizing: dict[int, Call] = {}
        self._deadlines: dict[Call, float] = {}

    def open(self, peer: bytes, asked: Generate | Tokenize | Describe, size: int) -> None:
        if isinstance(asked, Generate):
            message = asked
        else:  # it goes the way of a `Generate`, as far as the queue
            prompt = asked.prompt if isinstance(asked, Tokenize) else TokenPrompt([])
            message = Generate(asked.call_id, prompt, SamplingParams(), model=asked.model)
        call = Call(self.admission.client(peer), message, size, self.now, type(asked))
        try:
            if message.call_id in call.client.calls:
                raise InvalidRequest(f"call id {message.call_id} is already open")
            validation.check_call(message, size)
            self.admission.admit(call)
        except TokenloomError as error:
            self._effects.send_peer(peer, encode(Failure.of(message.call_id, error)))
            return
        if message.deadline is not None:
            self._deadlines[call] = self.now + message.deadline
        self._route(call)

    def calls_of(self, pool: Pool) -> list[Call]:
        return [call for call in self.admission.all_calls() if call.pool is pool]

    def models_changed(self) -> None:
        """A call without a name that has not begun may go to the model that replaces its own."""
        for call in self.admission.all_calls():
            is_free = not (call.message.model or call.has_begun)
            if call.pool is None or (is_free and not call.pool.workers):
                self._route(call)

    def vocabulary_changed(self, pool: Pool) -> None:
        for call in self.calls_of(pool):
            if call.has_begun:
                self.fail(call, RequestFailed("the cluster's model changed during the request"))
            else:  # parked, or tokenized for the model that came before
                self._route(call)

    def prompt_encoded(self, job: int, result: list[int] | str) -> None:
        if call := self._tokenizing.pop(job, None):
            call.job = None
            if isinstance(result, str):
                self.fail(call, InvalidRequest(result))
            elif call.pool:
                self._accept_tokens(call, call.pool, result)

    def tick(self) -> None:
        for call in [call for call, deadline in self._deadlines.items() if self.now >= deadline]:
            self.fail(call, DeadlineExceeded("the request did not finish by its deadline"))
        for call in list(self._without_model):
            self._route(call)
        self.give_up(
            list(self._without_model),
            "the router has no worker; start one with `tokenloom worker MODEL`",
        )

    def give_up(self, calls: list[Call], reason: str) -> None:
        """On those that have waited long enough."""
        for call in calls:
            if self.now - call.arrived >= limits.CLUSTER_WAIT_SECONDS:
                self.fail(call, RequestFailed(reason))

    def fail(self, call: Call, error: TokenloomError) -> None:
        for request in call.requests:
            request_ids.log_request("failed", request.rid, error=type(error).__name__)
        self._answer(call, Failure.of(call.message.call_id, error))

    def close(self, call: Call) -> None:
        self._withdraw(call)
        self._deadlines.pop(call, None)
        self.admission.release(call, self.now)

    def _answer(self, call: Call, reply: ToClient) -> None:
        self._effects.send_peer(call.client.peer, encode(reply))
        self.close(call)

    def _route(self, call: Call) -> None:
        self._withdraw(call)
        message = call.message
        # When a router starts, one model's workers may be back before another's.
        wait = limits.CLUSTER_WAIT_SECONDS if message.resume else 0
        is_patient = self.now < max(call.arrived + wait, limits.REJOIN_SECONDS)
        try:
            call.pool = pool = self._models.choose(message.model, is_patient)
        except InvalidRequest as error:
            self.fail(call, error)
            return
        if pool is None:
            self._without_model[call] = None
        elif isinstance(message.prompt, TokenPrompt):
            self._accept_tokens(call, pool, message.prompt.ids)
        elif pool.vocabulary:
            call.job = next(self._serial)
            self._tokenizing[call.job] = call
            self._effects.tokenize(pool.name, call.job, message.prompt, pool.template)

    def _accept_tokens(self, call: Call, pool: Pool, tokens: list[int]) -> None:
        if pool.vocabulary is None:
            return
        call_id = call.message.call_id
        if call.kind is Tokenize:
            self._answer(call, Tokens(call_id, tokens, pool.name, pool.fingerprint))
        elif call.kind is Describe:
            self._answer(call, Description(call_id, pool.describe(pool.vocabulary)))
        else:
            self._enqueue(call, pool, tokens, len(pool.vocabulary.pieces))

    def _enqueue(self, call: Call, pool: Pool, prompt: list[int], vocabulary_size: int) -> None:
        message = call.message
        sampling, answers = message.sampling, message.answers
        try:
            if pool.workers:
                validation.check_fits(len(prompt), sampling.max_new_tokens, pool.longest_context)
                if so_far := max(map(len, answers.values())):
                    validation.check_fits(len(prompt) + so_far, None, pool.longest_context)
            for tokens in (prompt, *filter(None, answers.values())):
                validation.check_token_ids(tokens, sampling, vocabulary_size)
            start, top = message.logprob_start_len, message.top_logprobs_num
            validation.check_logprobs(len(prompt), start, top, sampling)
        except InvalidRequest as error:
            self.fail(call, error)
            return
        shared = TokenizedPrompt.of(prompt, sampling)
        for index, tokens in answers.items():
            unique = f"{self._name}-{next(self._serial):x}"
            name = request_ids.request_name(message.request_id, unique)
            self.dispatcher.add(Request(name, call, pool, index, shared, list(tokens)))

    def _withdraw(self, call: Call) -> None:
        """Stop all work on a call."""
        self._without_model.pop(call, None)
        if call.job is not None and call.pool:
            del self._tokenizing[call.job]
            self._effects.cancel_tokenize(call.pool.name, call.job)
            call.job = None
        for request in list(call.requests):
            self.dispatcher.forget(request)
