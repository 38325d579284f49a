"""Holding one request's tokens to its grammar."""

import time
from collections.abc import Collection

import llguidance
import numpy as np
from numpy.typing import NDArray

from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.worker.sampling.sampler import Logits


class GrammarConstraint:
    """Tracks one request's place in its grammar, and says which tokens may come next.

    Its methods raise `InvalidRequest` when the grammar cannot go on.
    """

    def __init__(
        self, matcher: llguidance.LLMatcher, stop_ids: Collection[int], end_ids: Collection[int]
    ) -> None:
        self.mask_seconds = 0.0  # that the latest mask took
        self.is_busy = False  # another thread has it
        self._failure: InvalidRequest | None = None
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._stops = np.fromiter(stop_ids, np.intp)
        self._ignored_ends = [token for token in end_ids if token not in stop_ids]
        self._banned: NDArray[np.bool_] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the text so far satisfies the grammar, and nothing more may follow."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def mask(self, logits: Logits) -> None:
        """Sets the logits of the banned tokens to minus infinity, in place."""
        np.putmask(logits, self.banned(), -np.inf)

    def banned(self) -> NDArray[np.bool_]:
        """Returns a mask of the tokens that may not come next, which is cached until `record`."""
        if self._banned is not None:
            return self._banned
        if self._failure:
            raise self._failure
        started = time.thread_time()
        matcher = self._matcher
        banned: NDArray[np.bool_] = np.frombuffer(matcher.compute_logit_bias(), np.uint8) == 0
        self.mask_seconds = time.thread_time() - started
        try:
            self._check(started)
        except InvalidRequest as error:
            self._failure = error
            raise
        banned[self._stops] = not matcher.is_accepting()  # so that whatever stops is valid
        banned[self._ignored_ends] = True
        if banned.all():
            raise InvalidRequest("the grammar reached a state where no token is allowed")
        self._banned = banned
        return banned

    def record(self, token: int) -> None:
        """Advances the grammar past `token`."""
        self._banned, started = None, time.thread_time()
        self._matcher.consume_token(token)
        self._check(started)

    def forced(self) -> list[int]:
        """Returns the tokens that the grammar forces next, up to the first stop token."""
        started = time.thread_time()
        tokens = self._matcher.compute_ff_tokens()
        self._check(started)
        stop = next((i for i, token in enumerate(tokens) if token in self._stop_ids), len(tokens))
        return tokens[:stop]

    def _check(self, started: float) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0][:200]
            raise InvalidRequest(f"the grammar cannot go on: {reason}")
        if time.thread_time() - started > limits.GRAMMAR_STEP_SECONDS:
            raise InvalidRequest("the grammar takes too long for one token; simplify it")
