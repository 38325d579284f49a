"""The cluster's models by name, and which of them each worker and each call belongs to."""

import logging
from collections.abc import Collection

from msgspec import UnsetType

from tokenloom.protocol import limits
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import InvalidRequest, UnknownModel
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.pool import Pool
from tokenloom.router.placement.placer import Policy
from tokenloom.router.records.workers import Worker, WorkerKey

log = logging.getLogger(__name__)

_NAMELESS = "default"


class ModelRegistry:
    """The pool of each model, and every worker that is in one."""

    def __init__(
        self, effects: Effects, policy: Policy, fixed: Vocabulary | None, expected: Collection[str]
    ) -> None:
        """Starts with the expected models.

        `fixed` is the vocabulary of the router's own --model, which takes each worker that has no
        --name.
        """
        self.pools = {name: Pool(effects, name, policy) for name in expected}
        self._expected = expected
        self.workers: dict[WorkerKey, Worker] = {}
        self._effects = effects
        self._policy = policy
        self._fixed_name = (fixed.model or _NAMELESS) if fixed else ""
        if fixed:
            self.pools[self._fixed_name] = Pool(effects, self._fixed_name, policy, fixed)

    @property
    def vocabularies(self) -> list[Vocabulary]:
        """The vocabularies that have loaded."""
        return [pool.vocabulary for pool in self.pools.values() if pool.vocabulary]

    @property
    def abandoned(self) -> list[Pool]:
        """The pools that have no worker, and that no flag of the router's keeps."""
        empty = (pool for pool in self.pools.values() if not pool.workers)
        return [pool for pool in empty if not (pool.is_fixed or pool.name in self._expected)]

    def needs_vocabulary(self, facts: WorkerFacts | UnsetType) -> bool:
        """Says whether a worker that says this of itself should send its vocabulary."""
        pool = self.pools.get(self._name_for(facts))
        return pool is None or pool.needs_vocabulary

    def choose(self, name: str, is_patient: bool) -> Pool | None:
        """Returns the pool for a call, or None if it is to wait for more workers.

        Raises `InvalidRequest`.
        """
        if pool := self.pools.get(name):
            return pool
        served = [
            pool for pool in self.pools.values() if pool.is_served or pool.name in self._expected
        ]
        if not name and len(candidates := served or list(self.pools.values())) == 1:
            return candidates[0]
        if not served or (name and is_patient):
            return None
        names = sorted(pool.name for pool in served)
        if name:
            raise UnknownModel.among(name, names)
        listed = ", ".join(map(repr, names))
        raise InvalidRequest(f"this cluster serves several models; name one of {listed}")

    def add_worker(self, key: WorkerKey, ready: ReadyResponse) -> Pool | None:
        """Adds a worker to the pool of its model and returns that, or refuses the worker."""
        name = self._name_for(ready.tokenloom)
        pool = self.pools.get(name) or Pool(self._effects, name, self._policy)
        worker = Worker(key, ready, name)
        if name not in self.pools and len(self.pools) >= limits.MAX_MODELS:
            reason: str | None = f"the cluster has its limit of {limits.MAX_MODELS} models"
        else:
            reason = pool.add_worker(worker)
        if reason:
            self._refuse(worker, reason)
            return None
        self.pools[name], self.workers[key] = pool, worker
        return pool

    def remove_worker(self, worker: Worker) -> bool:
        """Removes a worker that has no requests. Returns whether it was the last of its kind."""
        del self.workers[worker.key]
        return self.pools[worker.model].remove_worker(worker)

    def reject_vocabulary(self, pool: Pool, reason: str) -> None:
        """Refuses the workers of a vocabulary that did not load. They have no requests yet."""
        for worker in [worker for worker in pool.workers if worker.is_ours]:
            self.remove_worker(worker)
            self._refuse(worker, f"the vocabulary does not load: {reason}")
        pool.forget_vocabulary()

    def retire(self, pool: Pool) -> None:
        """Forgets a model that has had no worker for long, and stops its tokenizer."""
        del self.pools[pool.name]
        self._effects.unload_tokenizer(pool.name)

    def _name_for(self, facts: WorkerFacts | UnsetType) -> str:
        given, own = (facts.name, facts.model) if facts else ("", "")
        return (given or self._fixed_name or own or _NAMELESS)[: limits.MAX_NAME_LENGTH]

    def _refuse(self, worker: Worker, reason: str) -> None:
        log.warning("refused worker %r: %s", worker.name[:80], reason)
        if worker.is_ours:
            self._effects.send_worker(worker.key, MessageType.REFUSE, encode(reason))
