"""A request on the worker: from its rows of logits to its next tokens."""

from collections import deque

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol import limits
from tokenloom.protocol.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.requests import TokenizedGenerateReqInput
from tokenloom.worker.grammar.compiler import Compilation
from tokenloom.worker.grammar.constraint import GrammarConstraint
from tokenloom.worker.sampling.adjustments import Adjustments
from tokenloom.worker.sampling.logprobs import LogprobRecord, score
from tokenloom.worker.sampling.noise import seed_from
from tokenloom.worker.sampling.sampler import Logits, Sampler
from tokenloom.worker.scheduler import Sequence
from tokenloom.worker.thinking import ThinkingBudget

# Nobody is watching an unstreamed answer, but a frontend still has stop strings to look for.
_UNSTREAMED_INTERVAL = 16


class Request(Sequence):
    def __init__(
        self, rid: str, message: TokenizedGenerateReqInput, max_model_len: int, model: Tokenizer
    ) -> None:
        super().__init__(message.input_ids)
        self.params = params = message.sampling_params
        self.rid = rid
        self.finish: FinishDetails | None = None
        self.prompt_length = self._sent = len(self.tokens)
        self._seed = seed_from(rid) if params.seed is None else params.seed
        interval = params.stream_interval or (1 if message.stream else _UNSTREAMED_INTERVAL)
        self._send_interval = min(interval, limits.MAX_STREAM_INTERVAL)
        room, asked = max_model_len - self.prompt_length, params.max_new_tokens
        self._max_new_tokens = room if asked is None else min(asked, room)
        self._end_ids = model.end_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            self._stop_ids |= frozenset(model.end_ids)

        self._adjustments: Adjustments | None = None
        if Adjustments.needed_for(params) or model.suppressed_ids:
            self._adjustments = Adjustments(
                params, self.tokens, self._stop_ids, model.suppressed_ids
            )
        self._logprobs = self._plan_logprobs(message)
        self.thinking: ThinkingBudget | None = None
        self.compilation: Compilation | None = None
        self._grammar: GrammarConstraint | None = None
        self._forced: deque[int] = deque()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_due(self) -> bool:
        return len(self.tokens) - self._sent >= self._send_interval

    def start(self) -> bool:
        """False while its grammar compiles. It may finish here, without needing the model."""
        if self.compilation:
            matcher = self.compilation.take_matcher()
            if matcher is None:
                return False
            self._grammar = GrammarConstraint(matcher, self._stop_ids, self._end_ids)
            self.compilation = None
        if self.wanted_from is None:
            self._check_finished()
            self._take_forced()
        return True

    def advance(self, rows: Logits, position: int, sampler: Sampler) -> None:
        """Take the logits of `position` and those after it. Raises `TokenloomError`."""
        for row in rows:
            position += 1
            if position < len(self.tokens):
                self._score_prompt(row, position)
                continue
            if self.wanted_from is not None:  # this is where `start` left off
                self.wanted_from = None
                self._check_finished()
                self._take_forced()
            if not self.finish:
                self._generate(row, sampler)
                self._take_forced()

    def report(self, frame: BatchTokenIDOutSlim) -> None:
        unsent, self._sent = self.tokens[self._sent :], len(self.tokens)
        frame.add_row(self.rid, unsent, self.finish, self.prompt_length, self.generated)
        if self._logprobs:
            self._logprobs.fill_last_row(frame, prompt_is_scored=self.wanted_from is None)

    def _plan_logprobs(self, message: TokenizedGenerateReqInput) -> LogprobRecord | None:
        start, also = message.logprob_start_len, self.params.logprobs
        top = max(message.top_logprobs_num, also or 0)
        if not (message.return_logprob or top or start >= 0 or also is not None):
            return None
        if start < 0:
            return LogprobRecord(top, None)
        self.wanted_from = start
        return LogprobRecord(top, self.tokens[start])

    def _score_prompt(self, logits: Logits, position: int) -> None:
        assert self._logprobs, "only a request that scores its prompt asks for these rows"
        self._logprobs.prompt.append(score(logits, self.tokens[position], self._logprobs.top))
        self.wanted_from = position

    def _generate(self, logits: Logits, sampler: Sampler) -> None:
        if self._forced:
            token = self._forced.popleft()
        else:
            changed = logits
            if self._adjustments or self._grammar:
                changed = logits.copy() if self._logprobs else logits
                if self._adjustments:
                    self._adjustments.apply(changed)
                if self._grammar:
                    self._grammar.mask(changed)
            token = sampler.sample(changed, self.params, self._seed, self.generated)
        if self._logprobs:
            self._logprobs.output.append(score(logits, token, self._logprobs.top))
        self._append(token)

    def _take_forced(self) -> None:
        """Forced tokens go in as one chunk, unless each needs a step for its logprob."""
        source = self._grammar or self.thinking
        if source is None or self.finish:
            return
        if not self._forced:
            self._forced.extend(source.forced()[: self._max_new_tokens - self.generated])
        while self._forced and not self._logprobs and not self.finish:
            self._append(self._forced.popleft())

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._stop_ids:
            self.finish = FinishDetails("stop", matched=token)
            return
        for follower in (self._adjustments, self._grammar, self.thinking):
            if follower:
                follower.record(token)
        self._check_finished()

    def _check_finished(self) -> None:
        if self._grammar and self._grammar.is_complete:
            self.finish = FinishDetails("stop")
        elif self.generated >= self._max_new_tokens:
            self.finish = FinishDetails("length", length=self.generated)
