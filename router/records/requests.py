"""A request, which is one answer of a call, and the states that it goes through.

    Queued ──▶ Confirming ──▶ Prefilling ──▶ Decoding ──▶ Finishing
      ▲            └──────────────┴─────────────┘
      └──────────── when its worker is lost, sick or leaving, or has only read its prompt

`Confirming` is only for a suspect (see core/suspects.py). The dispatcher makes every transition.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from tokenloom.protocol.engine.adapter import FEATURES, PROMPT_LENGTH, TENANT, EngineRequest
from tokenloom.protocol.engine.images import AttachedImage
from tokenloom.protocol.engine.reports import cache_namespace
from tokenloom.protocol.engine.requests import seed_from
from tokenloom.protocol.options import GenerationOptions
from tokenloom.protocol.request_ids import attempt_id
from tokenloom.protocol.validation import tokens_needed
from tokenloom.router.records.calls import Call
from tokenloom.router.records.workers import Capabilities, Worker, files_as_features
from tokenloom.runtime.prefix_tree import pack

_SEED_RANGE = 2**63


@dataclass(frozen=True, slots=True)
class Queued:
    """It waits in its model's queue."""

    since: float


@dataclass(frozen=True, slots=True)
class Confirming:
    """It has a slot, and is sent once that worker has answered a liveness check."""

    worker: Worker
    is_checking: bool = True  # and not still waiting for the worker to be fit for its trial


@dataclass(frozen=True, slots=True)
class Prefilling:
    """Its worker has it, and has sent nothing for it yet."""

    worker: Worker


@dataclass(frozen=True, slots=True)
class Decoding:
    """Its worker is sending its tokens."""

    worker: Worker
    since: float
    tokens: int  # that its answer had then


@dataclass(frozen=True, slots=True)
class Finishing:
    """It has all its tokens, and waits for the last of its text."""


OnWorker = Confirming | Prefilling | Decoding
State = Queued | OnWorker | Finishing


@dataclass(eq=False, slots=True)
class Incident:
    """A failed step, which is the worker's own fault if all its requests are cleared."""

    worker: Worker
    suspects: int


@dataclass(slots=True)
class Suspicion:
    """What has gone wrong around a request since it was last known to be harmless."""

    losses: int = 0  # of workers, or of steps with others in them
    was_decoding: bool = False
    is_on_trial: bool = False
    failed_on: list[Worker] = field(default_factory=list)  # where no other request was to blame
    shunned: frozenset[Worker] = frozenset()  # by its next attempt
    incidents: list[Incident] = field(default_factory=list)


class TokenizedCall(NamedTuple):
    """What the requests of one call share."""

    call: Call
    pool: str  # its key
    prompt: bytes  # packed token ids
    options: GenerationOptions  # for a chat, with the grammar that suits its model
    stream: bool = True
    tokenized_at: float = 0.0
    images: tuple[AttachedImage, ...] = ()
    projector: str = ""  # that their cells are laid out for

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt's token ids, as a view that copies nothing."""
        return memoryview(self.prompt).cast("i")


class Request:
    """One answer, from the queue to its last text, over any number of workers."""

    def __init__(self, name: str, source: TokenizedCall, index: int, output: list[int]) -> None:
        self.name = name
        self.source = source
        self.call = source.call
        self.index = index
        self.namespace = cache_namespace(source.options)
        self.adapters = frozenset((source.options.lora or {}).items())
        self.output = output  # the journal: every token so far
        self.resumed_tokens = len(output)
        self.state: State = Queued(source.call.arrived)
        self.last_token_at: float | None = None
        self.suspicion: Suspicion | None = None
        self.watched_until = 0  # tokens of its answer, before which a loss puts it on trial
        self.paid_for = len(output)  # tokens of its answer that count against its tenant
        self.cached_tokens: int | None = None  # as its latest worker counted them
        self.is_recalled = False  # its worker has been told to give it back
        self.handed_over_by = ""  # the `kv_fingerprint` of the last worker that gave it back
        self.attempt = -1
        self.begin_attempt()

    @property
    def has_begun(self) -> bool:
        """Whether any of its answer has been made, so that it must keep to its revision."""
        return bool(self.output) or isinstance(self.state, Decoding | Finishing)

    @property
    def is_on_trial(self) -> bool:
        """Whether it may run only beside requests that are known to be harmless."""
        return self.suspicion is not None and self.suspicion.is_on_trial

    @property
    def may_transfer(self) -> bool:
        """Whether its state may come from a peer, or go to one. A trial's could be what kills."""
        return self.source.options.cache_prompt and not self.is_on_trial

    @property
    def has_passed_prefill(self) -> bool:
        """Whether a worker has read its prompt and handed it over, so that it only decodes."""
        return bool(self.handed_over_by and self.output)

    @property
    def queued_since(self) -> float:
        """When it began to wait. It must be `Queued`."""
        assert isinstance(self.state, Queued), self.state
        return self.state.since

    def begin_attempt(self) -> None:
        """Takes a new id, and works out what its next worker has to read and be able to do."""
        options, length = self.source.options, len(self.source.tokens)
        self.attempt += 1
        self.rid = attempt_id(self.name, self.attempt)
        self.key = self.source.prompt  # the packed prompt, and then the answer so far
        context = tokens_needed(length, options.max_new_tokens)
        features = FEATURES.intersection(options.given())
        if options.lora or self.source.projector:
            features |= files_as_features(options.lora or (), self.source.projector)
        if self.output:
            with suppress(struct.error):  # a faulty engine's token, which the detokenizer refuses
                self.key += pack(self.output)
            context = max(context, length + len(self.output) + 1)
            counts_answer = options.frequency_penalty or options.presence_penalty
            if options.grammars or counts_answer or options.xtc_probability:
                features |= {PROMPT_LENGTH}  # these must know where the answer starts
        self.needs = Capabilities(context, features)

    def for_worker(self, worker: Worker) -> EngineRequest:
        """Returns what `worker` has to be asked, to go on from the last token."""
        options, done = self.source.options, len(self.output)
        tokens = [*self.source.tokens, *self.output]
        prompt_length, most = len(tokens) - done, options.max_new_tokens
        # Without a seed, a worker would take one from the id, which each attempt changes.
        seed = seed_from(self.name) if options.seed is None else options.seed + self.index
        asked = structs.replace(
            options,
            n=1,
            seed=seed % _SEED_RANGE,
            stop=None,
            logprobs=None,
            return_logprob=options.top_logprobs is not None,
            top_logprobs_num=options.top_logprobs or 0,
            logprob_start_len=-1 if done else options.logprob_start_len,  # sent with the first
        )
        features = worker.capabilities.features
        if done and PROMPT_LENGTH not in features:
            prompt_length = len(tokens)  # to this one, the answer so far is part of the prompt
            asked = structs.replace(
                asked,
                min_new_tokens=max(0, options.min_new_tokens - done),
                max_new_tokens=None if most is None else max(0, most - done),
            )
        # Stop strings are found in the text, so the sooner it comes the less is wasted.
        stream = self.source.stream or bool(options.stop)
        sent = EngineRequest(tokens, prompt_length, asked, stream, images=self.source.images)
        return sent._replace(tenant=self.call.tenant) if TENANT in features else sent
