"""One model: its workers, the vocabulary that they share, and the requests that wait for them."""

import logging
from collections import Counter
from zlib import crc32

from msgspec import structs

from tokenloom.models.tokenizer import GgufVocabulary, vocabulary_hash
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.status import Latencies, ModelStatus
from tokenloom.router.core.effects import Effects
from tokenloom.router.placement.fair_queue import FairQueue
from tokenloom.router.placement.placer import Placer
from tokenloom.router.records import Policy, Worker
from tokenloom.router.tokenizer.tools import tool_format

log = logging.getLogger(__name__)


class Pool:
    def __init__(
        self, effects: Effects, name: str, policy: Policy, fixed: Vocabulary | None = None
    ) -> None:
        """Without a `fixed` vocabulary, the first worker of an empty pool supplies it."""
        self.name = name
        self.is_fixed = fixed is not None
        self.vocabulary = fixed and structs.replace(fixed, model=name)
        self._workers_template: str | None = None  # instead of the vocabulary's
        self.workers: dict[Worker, None] = {}
        self.queue = FairQueue()
        self.placer = Placer(policy)
        self.latencies = Latencies()
        self.generated_tokens = 0
        self.down_since: float | None = None
        self._effects = effects
        self._contexts = Counter[int]()  # how many workers have each length
        self._hash = vocabulary_hash(fixed.pieces) if fixed else None
        self._source = b""
        self._stalled: dict[Worker, None] = {}

    @property
    def needs_vocabulary(self) -> bool:
        return not self.is_fixed and not (self.workers and self._source)

    @property
    def has_workers(self) -> bool:
        """It has workers, and a vocabulary at least on the way."""
        return bool(self.workers) and self._hash is not None

    @property
    def longest_context(self) -> int:
        return max(self._contexts, default=0)

    @property
    def fingerprint(self) -> str:
        return f"{self._hash}-{self.longest_context}-{crc32((self.template or '').encode()):x}"

    @property
    def template(self) -> str | None:
        return self._workers_template or (
            self.vocabulary.chat_template if self.vocabulary else None
        )

    def missing(self) -> str | None:
        """What keeps it from serving, with the fix."""
        if not self.workers:
            return f"the router has no worker for {self.name!r}; start one with `tokenloom worker`"
        if len(self._stalled) == len(self.workers):
            return "every worker is stuck; see their logs, and restart them"
        if self.vocabulary is None:
            return "no worker has supplied a vocabulary; start the router with --model"
        return None

    def add_worker(self, worker: Worker) -> str | None:
        """Or say why not."""
        if facts := worker.ready.tokenloom:
            source, facts.vocabulary = facts.vocabulary, b""
            if source and self.needs_vocabulary and source != self._source:
                self._source, self._hash, self.vocabulary = source, facts.vocabulary_hash, None
                self._effects.load_tokenizer(self.name, GgufVocabulary(source))
            elif self._hash not in (None, facts.vocabulary_hash):
                owner = "the router's --model" if self.is_fixed else f"{self.name!r}"
                return f"its vocabulary is not that of {owner}; use that model, or another --name"
            self._workers_template = facts.chat_template  # the newest, so that an update rolls out
        self.workers[worker] = None
        self._contexts[worker.ready.max_model_len] += 1
        self.placer.add_worker(worker)
        log.info("worker %r joined, for %r", worker.name[:80], self.name)
        return None

    def remove_worker(self, worker: Worker) -> None:
        del self.workers[worker]
        self._contexts -= Counter([worker.ready.max_model_len])
        self._stalled.pop(worker, None)
        self.placer.remove_worker(worker)

    def set_stalled(self, worker: Worker, is_stalled: bool) -> None:
        worker.is_stalled = is_stalled
        if is_stalled:
            self._stalled[worker] = None
        else:
            del self._stalled[worker]
        self.placer.refresh(worker)

    def forget_vocabulary(self) -> None:
        self._source, self._hash = b"", None

    def describe(self, vocabulary: Vocabulary) -> ModelInfo:
        return ModelInfo(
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

    def status(self) -> ModelStatus:
        return ModelStatus(
            name=self.name,
            ready=self.missing() is None,
            workers=len(self.workers),
            max_model_len=self.longest_context,
            queued_requests=len(self.queue),
            generated_tokens=self.generated_tokens,
            latencies=self.latencies,
        )
