"""Who is in the cluster: the workers, and the vocabulary that they share."""

import logging
from collections import Counter

from tokenloom.models.tokenizer import GgufVocabulary, vocabulary_hash
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.handshake import ReadyResponse
from tokenloom.protocol.requests import MessageType
from tokenloom.router.effects import Effects
from tokenloom.router.placement import Placer
from tokenloom.router.records import Worker, WorkerKey

log = logging.getLogger(__name__)


class Members:
    def __init__(
        self, effects: Effects, fixed_vocabulary: Vocabulary | None, placer: Placer
    ) -> None:
        """Without `fixed_vocabulary`, the first worker of an empty cluster supplies it."""
        self._effects = effects
        self._placer = placer
        self._contexts = Counter[int]()  # how many workers have each length
        self._fixed = fixed_vocabulary is not None
        self._hash = vocabulary_hash(fixed_vocabulary.pieces) if fixed_vocabulary else None
        self._source = b""
        self.vocabulary = fixed_vocabulary
        self.workers: dict[WorkerKey, Worker] = {}
        self._stalled: dict[Worker, None] = {}

    @property
    def needs_vocabulary(self) -> bool:
        return not self._fixed and not (self.workers and self._source)

    @property
    def longest_context(self) -> int:
        return max(self._contexts)

    def missing(self) -> str | None:
        """What keeps the cluster from serving, with the fix."""
        if not self.workers:
            return "the router has no worker; start one with `tokenloom worker MODEL`"
        if len(self._stalled) == len(self.workers):
            return "every worker is stuck; see their logs, and restart them"
        if self.vocabulary is None:
            return "no worker has supplied a vocabulary; start the router with --model"
        return None

    def add_worker(self, key: WorkerKey, ready: ReadyResponse) -> None:
        worker = Worker(key, ready)
        if facts := ready.tokenloom:
            source, facts.vocabulary = facts.vocabulary, b""
            if source and self.needs_vocabulary and source != self._source:
                self._source, self._hash, self.vocabulary = source, facts.vocabulary_hash, None
                self._effects.load_tokenizer(GgufVocabulary(source))
            elif self._hash not in (None, facts.vocabulary_hash):
                owner = "the router's --model" if self._fixed else "the other workers"
                self._refuse(worker, f"its vocabulary is not that of {owner}; use the same model")
                return
        self.workers[key] = worker
        self._contexts[ready.max_model_len] += 1
        self._placer.add_worker(worker)
        log.info("worker %r joined", worker.name[:80])

    def remove_worker(self, worker: Worker) -> None:
        del self.workers[worker.key]
        self._contexts -= Counter([worker.ready.max_model_len])
        self._stalled.pop(worker, None)
        self._placer.remove_worker(worker)

    def set_stalled(self, worker: Worker, is_stalled: bool) -> None:
        worker.is_stalled = is_stalled
        if is_stalled:
            self._stalled[worker] = None
        else:
            del self._stalled[worker]
        self._placer.refresh(worker)

    def reject_vocabulary(self, reason: str) -> None:
        """No request has been placed, since there was no vocabulary."""
        for worker in [worker for worker in self.workers.values() if worker.ready.tokenloom]:
            self.remove_worker(worker)
            self._refuse(worker, f"the vocabulary does not load: {reason}")
        self._source, self._hash = b"", None

    def _refuse(self, worker: Worker, reason: str) -> None:
        log.warning("refused worker %r: %s", worker.name[:80], reason)
        self._effects.send_worker(worker.key, MessageType.REFUSE, encode(reason))
