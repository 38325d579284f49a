"""A request on the worker: from its rows of logits to its next tokens."""

import os
from collections import deque

from msgspec import structs

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol import limits
from tokenloom.protocol.engine.adapter import EngineRequest
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.reports import cache_namespace
from tokenloom.protocol.engine.requests import seed_from
from tokenloom.protocol.engine.transfers import TransferPlan
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.runtime.tenants import Tenant
from tokenloom.worker.backend import ImageRows
from tokenloom.worker.grammar.compiler import Compilation
from tokenloom.worker.grammar.constraint import GrammarConstraint
from tokenloom.worker.sampling.logprobs import LogprobRecord, score, score_certain, score_draw
from tokenloom.worker.sampling.sampler import (
    MAX_CANDIDATES,
    Candidates,
    Draw,
    Logits,
    NoTokenAllowed,
    PlannedDraw,
    Sampler,
)
from tokenloom.worker.sampling.stages import Setup, make_stages
from tokenloom.worker.scheduling.images import PromptImages
from tokenloom.worker.scheduling.thinking import ThinkingBudget
from tokenloom.worker.sequence import Sequence

# Nobody is watching an unstreamed answer, but a gateway still has stop strings to look for.
_UNSTREAMED_INTERVAL = 16
_DEAR_MASK_SECONDS = 0.01
_MOST_CELLS_AHEAD = 4096  # or an answer with no limit would empty the cache


class Request(Sequence):
    """One answer that is being generated, with its stages, its grammar and its logprobs."""

    def __init__(
        self, rid: str, asked: EngineRequest, max_model_len: int, model: Tokenizer
    ) -> None:
        self.options = options = asked.options
        self.prompt_length = asked.prompt_length
        prompt = asked.tokens[: self.prompt_length]
        super().__init__(prompt, cache_namespace(options), Tenant(*asked.tenant))
        self.rid = rid
        self.transfer = asked.transfer or TransferPlan()
        self.source = self.transfer.source if options.cache_prompt else None
        self.adapters = tuple(sorted((options.lora or {}).items()))
        self.images = PromptImages(prompt, asked.images) if asked.images else None
        self.image_edges = self.images.edges if self.images else []
        self.finish: FinishDetails | None = None
        self._sent = self._received = len(asked.tokens)
        # An answer that another worker began is read again, as if it were being generated here.
        self._begun = asked.tokens[self.prompt_length :]
        self._seed = seed_from(rid) if options.seed is None else options.seed
        interval = options.stream_interval or (1 if asked.stream else _UNSTREAMED_INTERVAL)
        self._send_interval = min(interval, limits.MAX_STREAM_INTERVAL)
        room, most = max_model_len - self.prompt_length, options.max_new_tokens
        self._max_new_tokens = room if most is None else min(most, room)
        if not options.cache_prompt:
            # Rounding follows the shapes of its steps and the order of its cells. So it shares no
            # cells, takes no drafts, and has room made first: cells freed later would come earlier.
            self.namespace = os.urandom(len(self.namespace))
            self.cells_ahead = len(asked.tokens) + min(self._max_new_tokens, _MOST_CELLS_AHEAD)
        self._end_ids = model.end_ids
        self._stop_ids = frozenset(options.stop_token_ids or ())
        if not options.ignore_eos:
            self._stop_ids |= frozenset(model.end_ids)

        self._stages = make_stages(
            Setup(
                options, self.text_tokens, self._stop_ids, model.suppressed_ids, self._seed, model
            )
        )
        self._draw_options = options
        for stage in self._stages:
            self._draw_options = stage.left_to_do(self._draw_options)
        # A draft's rows pass through no stage, so nothing would set their temperature.
        is_dynamic = options.dynatemp_range > 0
        self._draft_options = (
            structs.replace(options, dynatemp_range=0.0) if is_dynamic else options
        )
        self._logprobs = self._plan_logprobs()
        self.thinking: ThinkingBudget | None = None
        self.compilation: Compilation | None = None
        self.grammar: GrammarConstraint | None = None
        self._forced: deque[int] = deque()
        self._drawn: dict[int, int | None] = {}  # by position, from the step's one batch of draws
        self.verify_rounds = 0
        self.accepted_drafts = 0

    @property
    def generated(self) -> int:
        """How many tokens its answer has."""
        return len(self.tokens) - self.prompt_length

    @property
    def text_tokens(self) -> list[int]:
        """Its tokens, without the cells of images."""
        return [token for token in self.tokens if token >= 0] if self.images else self.tokens

    @property
    def awaits_encoder(self) -> bool:
        """Whether it is at an image that the projector has yet to encode."""
        images = self.images
        return bool(images and self.is_at_image and not images.is_encoded_at(self.computed))

    @property
    def image_rows(self) -> ImageRows | None:
        """The embeddings of its next cells, if it is at an image. That must have been encoded."""
        return self.images.rows_at(self.computed) if self.images and self.is_at_image else None

    @property
    def least_rows(self) -> int:
        """How many of its next tokens have to be in one step."""
        rows = self.image_rows
        return len(rows.chunk.embeddings) if rows and not rows.chunk.is_causal else 1

    @property
    def tokens_left(self) -> int:
        """How many more tokens its answer may have."""
        return self._max_new_tokens - self.generated

    @property
    def is_due(self) -> bool:
        """Whether it has tokens to send.

        Even an unstreamed answer's first token is due, because the router times it.
        """
        is_first = self._sent == self._received and self.options.stream_interval is None
        return len(self.tokens) - self._sent >= (1 if is_first else self._send_interval)

    @property
    def has_unsent(self) -> bool:
        """Whether it has any token that may be sent. Forced ones wait until the prompt is read."""
        return len(self.tokens) > self._sent and (
            self._sent > self._received or self.computed >= self.prompt_length
        )

    @property
    def is_urgent(self) -> bool:
        """Whether its tokens should be sent at once, and not wait for a fuller frame."""
        return self._sent == self._received or self.options.stream_interval is not None

    @property
    def needs_only_candidates(self) -> bool:
        """Whether the few likeliest tokens of a row are all that it ever looks at."""
        is_narrow = self.options.is_greedy or 0 < self.options.top_k <= MAX_CANDIDATES
        return is_narrow and not (self.is_constrained or self._logprobs)

    def start(self) -> bool:
        """Gets ready to run, or returns False while its grammar compiles.

        It may finish here, without needing the model.
        """
        if self.compilation:
            matcher = self.compilation.take_matcher()
            if matcher is None:
                return False
            self.grammar = GrammarConstraint(matcher, self._stop_ids, self._end_ids)
        self._replay()
        if self.wanted_from is None and not self.finish:
            self._check_finished()
            self._take_forced()
        return True

    @property
    def is_constrained(self) -> bool:
        """Whether a row of logits must pass through `constrain` before a token is drawn."""
        return bool(self._stages or self.grammar)

    @property
    def has_dear_grammar(self) -> bool:
        """Whether its latest mask took longer than a row of the model should."""
        return self.grammar is not None and self.grammar.mask_seconds > _DEAR_MASK_SECONDS

    @property
    def takes_drafts(self) -> bool:
        """Whether a step may guess at its next tokens."""
        return self.options.cache_prompt and not (self.has_dear_grammar or self.images)

    @property
    def is_plain(self) -> bool:
        """Whether a drawn token can go straight to `take`, with nothing else to be done."""
        return not (self.is_constrained or self._logprobs or self.thinking)

    def plan_draws(self, first_row: int, rows: int) -> list[PlannedDraw]:
        """Returns the draws that can be made from a step's rows before any is taken.

        They are made in one batch, and `take_drawn` must be given their tokens before the rows are
        taken. Raises `TokenloomError`.
        """
        if self.wanted_from is not None or self._forced or not rows:
            return []
        if self.grammar:
            self.grammar.banned()
        if self.is_constrained:  # that changes with each token, and logprobs need the raw row
            rows = 0 if self._logprobs else 1
        position = self.generated
        return [(first_row + n, self._draw_options, self._seed, position + n) for n in range(rows)]

    def take_drawn(self, tokens: list[int | None]) -> None:
        """Keeps the tokens of its planned draws, for when it takes their rows."""
        self._drawn = dict(enumerate(tokens, self.generated))

    def take(self, token: int | None) -> None:
        """Appends the token of a plain request's one draw."""
        if token is None:
            self.finish = FinishDetails.of_error(NoTokenAllowed())
        else:
            self._append(token)

    def advance(self, rows: Logits, position: int, sampler: Sampler) -> None:
        """Takes the logits of `position` and those after it. Raises `TokenloomError`."""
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

    def advance_among(self, candidates: Candidates, sampler: Sampler) -> None:
        """Draws its next token from the few that the device has picked out."""
        self._append(sampler.sample_among(candidates, self.options, self._seed, self.generated))
        self._take_forced()

    def verify(self, rows: Logits, draft: list[int], sampler: Sampler) -> int:
        """Generates from `rows` for as long as that gives `draft`, and says how much of it did.

        Every token is sampled just as it would be without a draft, which so can change nothing.
        """
        start = len(self.tokens)
        self.verify_rounds += 1
        for kept, row in enumerate(rows):
            if start + kept == len(self.tokens):  # otherwise it was forced, and is there already
                self.advance(row[None], start + kept - 1, sampler)
            if self.finish or kept == len(draft) or self.tokens[start + kept] != draft[kept]:
                break
        self.accepted_drafts += kept
        return kept

    def draw(self, logits: Logits, ahead: int = 0) -> Draw:
        """Returns a draft model's draw of a coming token, which has the real draw's noise."""
        return Draw(logits, self._draft_options, self._seed, self.generated + ahead)

    def report(self, frame: BatchTokenIDOutSlim) -> None:
        """Adds a row to a frame, with all that it has not sent yet."""
        unsent, self._sent = self.tokens[self._sent :], len(self.tokens)
        earlier = self.transfer.cached_tokens
        cached = min((self.cached or 0) if earlier is None else earlier, self.prompt_length)
        frame.add_row(self.rid, unsent, self.finish, self.prompt_length, self.generated, cached)
        if rounds := self.verify_rounds:
            frame.set_last_speculation(
                rounds, self.accepted_drafts / rounds if self.finish else None
            )
        if self._logprobs:
            self._logprobs.fill_last_row(frame, prompt_is_scored=self.wanted_from is None)

    def _replay(self) -> None:
        source = self.grammar or self.thinking
        for token in self._begun:
            if self.finish:
                raise InvalidRequest("the answer after prompt_length has ended already")
            if source and not self._forced:
                self._forced.extend(source.forced())
            if self._forced and self._forced.popleft() != token:
                self._forced.clear()
            self._append(token)
        self._begun = []

    def _plan_logprobs(self) -> LogprobRecord | None:
        start, top = self.options.logprob_start_len, self.options.top_logprobs
        if top is None:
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
        staged, is_forced = logits, bool(self._forced)
        if is_forced:
            token = self._forced.popleft()
        elif self.generated not in self._drawn:
            staged = self.constrain(logits)
            token = sampler.sample(staged, self._draw_options, self._seed, self.generated)
        elif (drawn := self._drawn[self.generated]) is not None:
            token = drawn
        else:
            raise NoTokenAllowed
        if record := self._logprobs:
            if not self.options.post_sampling_probs:
                record.output.append(score(logits, token, record.top))
            elif is_forced:
                record.output.append(score_certain(token, record.top))
            else:
                record.output.append(score_draw(staged, self._draw_options, token, record.top))
        self._append(token)

    def constrain(self, logits: Logits) -> Logits:
        """Applies the grammar and the stages, in place unless the raw row is still needed."""
        if self._logprobs and self.is_constrained:
            logits = logits.copy()
        if self.grammar:  # first, so that a stage chooses among the tokens that are allowed
            self.grammar.mask(logits)
        for stage in self._stages:
            stage.apply(logits)
        return logits

    def _take_forced(self) -> None:
        """Appends forced tokens as one chunk, unless each needs a step for its logprob."""
        source = self.grammar or self.thinking
        if source is None or self.finish:
            return
        if not self._forced:
            self._forced.extend(source.forced()[: self.tokens_left])
        while self._forced and not self._logprobs and not self.finish:
            self._append(self._forced.popleft())

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._stop_ids:
            self.finish = FinishDetails("stop", matched=token)
            return
        for follower in (*self._stages, self.grammar, self.thinking):
            if follower:
                follower.record(token)
        self._check_finished()

    def _check_finished(self) -> None:
        if self.grammar and self.grammar.is_complete:
            self.finish = FinishDetails("stop")
        elif self.generated >= self._max_new_tokens:
            self.finish = FinishDetails("length", length=self.generated)
