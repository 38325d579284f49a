"""One model: its workers, the vocabulary that they share, and the requests that wait for them."""

import logging
from collections import Counter
from zlib import crc32

from msgspec import structs

from tokenloom.models.tokenizer import GgufVocabulary, vocabulary_hash
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.engine.adapter import PROMPT_LENGTH
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.errors import ContextExceeded, InvalidRequest, RequestFailed, TokenloomError
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.status import Latencies, ModelStatus
from tokenloom.router.core.effects import Effects
from tokenloom.router.placement.placer import Placer, Policy
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Capabilities, Worker
from tokenloom.router.tokenizer.tools import tool_format

log = logging.getLogger(__name__)


class Pool:
    """The workers of one model. Without a `fixed` vocabulary, the first of them supplies it."""

    def __init__(
        self, effects: Effects, name: str, policy: Policy, fixed: Vocabulary | None = None
    ) -> None:
        self.name = name
        self.is_fixed = fixed is not None
        self.vocabulary = fixed and structs.replace(fixed, model=name)
        self.placer = Placer(policy)
        self.workers = self.placer.loads.keys()
        self.latencies = Latencies()
        self._effects = effects
        self._generated_tokens = 0
        self._workers_template: str | None = None  # instead of the vocabulary's
        self._capabilities = Counter[Capabilities]()  # how many workers have each
        self._hash = vocabulary_hash(fixed.pieces) if fixed else None
        self._source = b""
        self._stalled: dict[Worker, None] = {}
        self._description: ModelInfo | None = None

    @property
    def needs_vocabulary(self) -> bool:
        """Whether the next worker to join should send its vocabulary."""
        return not self.is_fixed and not (self.workers and self._source)

    @property
    def is_served(self) -> bool:
        """Whether it has workers, and a vocabulary at least on the way."""
        return bool(self.workers) and self._hash is not None

    @property
    def longest_context(self) -> int:
        """The longest context of any of its workers, or 0."""
        return max((each.context for each in self._capabilities), default=0)

    @property
    def fingerprint(self) -> str:
        """A short text that changes with its description. `vocabulary_of` reads its first part."""
        return f"{self._hash}-{self.longest_context}-{crc32((self.template or '').encode()):x}"

    @property
    def template(self) -> str | None:
        """The chat template: the newest worker's --chat-template, or else the model's own."""
        return self._workers_template or (
            self.vocabulary.chat_template if self.vocabulary else None
        )

    def missing(self) -> str | None:
        """Says what keeps it from serving, with the fix, or returns None if nothing does."""
        if not self.workers:
            return f"the router has no worker for {self.name!r}; start one with `tokenloom worker`"
        if len(self._stalled) == len(self.workers):
            return "every worker is stuck; see their logs, and restart them"
        if self.vocabulary is None:
            return "no worker has supplied a vocabulary; start the router with --model"
        return None

    def refusal(self, request: Request) -> TokenloomError | None:
        """Says why none of its workers can run a request. Without workers, it cannot tell."""
        needs, offers = request.needs, self._capabilities
        if not offers or any(offer.cover(needs) for offer in offers):
            return None
        if contexts := [offer.context for offer in offers if needs.features <= offer.features]:
            tokens = len(request.source.tokens) + len(request.output)
            return ContextExceeded(max(contexts), tokens, needs.context - tokens)
        lacking = min((needs.features - offer.features for offer in offers), key=len)
        if PROMPT_LENGTH in lacking:
            return RequestFailed(
                "its worker was lost, and only a tokenloom worker can carry on a grammar or a "
                "penalty; send the request again"
            )
        return InvalidRequest(
            f"no worker of {self.name!r} supports {min(lacking)}; leave it out, or add a "
            "tokenloom worker as new as the router"
        )

    def add_worker(self, worker: Worker) -> str | None:
        """Adds a worker, or returns the reason why it cannot serve this model."""
        if facts := worker.ready.tokenloom:
            source, facts.vocabulary = facts.vocabulary, b""
            if source and self.needs_vocabulary and source != self._source:
                self._source, self._hash, self.vocabulary = source, facts.vocabulary_hash, None
                self._effects.load_tokenizer(self.name, GgufVocabulary(source))
            elif self._hash not in (None, facts.vocabulary_hash):
                owner = "the router's --model" if self.is_fixed else f"{self.name!r}"
                return f"its vocabulary is not that of {owner}; use that model, or another --name"
            self._workers_template = facts.chat_template  # the newest, so that an update rolls out
        self._capabilities[worker.capabilities] += 1
        self.placer.add_worker(worker)
        self._description = None
        log.info("worker %r joined, for %r", worker.name[:80], self.name)
        return None

    def remove_worker(self, worker: Worker) -> bool:
        """Removes a worker that has no requests. Returns whether it was the last of its kind."""
        self._capabilities -= Counter([worker.capabilities])
        self._stalled.pop(worker, None)
        self.placer.remove_worker(worker)
        self._description = None
        return worker.capabilities not in self._capabilities

    def set_stalled(self, worker: Worker, is_stalled: bool) -> None:
        """Sets a stuck worker aside, or takes it back."""
        worker.is_stalled = is_stalled
        if is_stalled:
            self._stalled[worker] = None
        else:
            del self._stalled[worker]
        self.placer.refresh(self.placer.loads[worker])

    def count_frame(self, worker: Worker, frame: BatchTokenIDOutSlim) -> None:
        """Counts the tokens of a frame, for the model and for the worker."""
        tokens = sum(map(len, frame.output_ids))
        self._generated_tokens += tokens
        worker.record_frame(frame, tokens)

    def set_vocabulary(self, vocabulary: Vocabulary) -> Vocabulary:
        """Takes the vocabulary that its tokenizer has loaded, and returns it with its name."""
        self.vocabulary, self._description = structs.replace(vocabulary, model=self.name), None
        return self.vocabulary

    def forget_vocabulary(self) -> None:
        """Drops a vocabulary that did not load, so that the next worker supplies another."""
        self._source, self._hash = b"", None

    def describe(self) -> ModelInfo:
        """Returns what a client has to know of the model, which must have a vocabulary."""
        vocabulary = self.vocabulary
        assert vocabulary
        self._description = self._description or ModelInfo(
            name=self.name,
            fingerprint=self.fingerprint,
            max_model_len=self.longest_context,
            tool_format=tool_format(self.template) or "hermes",
            pieces=vocabulary.pieces,
            control_ids=frozenset(vocabulary.control_ids),
            adds_space=vocabulary.adds_space,
            bos_id=vocabulary.bos_id,
            eos_id=vocabulary.eos_id,
            chat_template=self.template,
        )
        return self._description

    def status(self) -> ModelStatus:
        """Returns the model's part of the cluster's status."""
        return ModelStatus(
            name=self.name,
            ready=self.missing() is None,
            workers=len(self.workers),
            max_model_len=self.longest_context,
            queued_requests=len(self.placer.queue),
            generated_tokens=self._generated_tokens,
            latencies=self.latencies,
        )
