"""One model's name, the revisions that have it, and which of them answers a call."""

from collections.abc import Collection

from tokenloom.protocol.status import ModelStatus
from tokenloom.router.core.pool import Counters, Pool
from tokenloom.router.records.calls import Call

_FULL_TURN = 2  # requests for each slot, at which a new one would wait for a whole answer


class Model:
    """The pools under one name. There are several only during a rollout."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pools: list[Pool] = []  # newest first
        self.counters = Counters()
        self.aliases: set[str] = set()  # they outlast its workers, so that those can restart

    @property
    def has_workers(self) -> bool:
        """Whether any revision has a worker."""
        return any(pool.workers for pool in self.pools)

    @property
    def is_served(self) -> bool:
        """Whether it has workers, and a vocabulary at least on the way."""
        return any(pool.workers and pool.vocabulary_hash for pool in self.pools)

    @property
    def claimed_aliases(self) -> set[str]:
        """The aliases that its workers have now, in any revision."""
        facts = (worker.ready.tokenloom for pool in self.pools for worker in pool.workers)
        return {alias for each in facts if each for alias in each.aliases} - {self.name}

    def has_adapter(self, name: str) -> bool:
        """Says whether any revision has, or has had, an adapter of this name."""
        return any(name in pool.offers.adapters for pool in self.pools)

    @property
    def current(self) -> Pool:
        """The newest revision that is ready, or failing that, the one that will be soonest."""
        return max(self.pools, key=lambda pool: (pool.is_ready, bool(pool.workers)))

    def put_in_order(self) -> None:
        """Sorts the revisions by when they started, which is the same on every router."""
        self.pools.sort(key=lambda pool: (pool.started, pool.number), reverse=True)

    def choose(
        self, call: Call, vocabulary: str, revision: str, avoided: Collection[Pool]
    ) -> Pool | None:
        """Returns the pool for a call that needs this vocabulary and revision, if there is one.

        That is the newest that takes it. While most slots are still on older revisions, those take
        what would otherwise have to wait for long.
        """
        suitable = [p for p in self.pools if p.has(vocabulary, revision) and p not in avoided]
        if len(self.pools) == 1:
            return next(iter(suitable), None)
        if self.has_adapter(call.options.model):
            suitable = [pool for pool in suitable if call.options.model in pool.offers.adapters]
        if taking := [pool for pool in suitable if pool.takes(call)]:
            newest, *older = (pool.placer for pool in taking)
            if newest.crowding >= _FULL_TURN and newest.slots < sum(each.slots for each in older):
                return min(taking, key=lambda pool: pool.placer.crowding)
            return taking[0]
        if self.current.is_ready and not call.is_resumed:  # what it needs has been replaced
            suitable = [pool for pool in suitable if len(pool.workers) > len(pool.leaving)]
        return max(suitable, key=lambda pool: len(pool.workers) > len(pool.leaving), default=None)

    def status(self, unqueued: int) -> ModelStatus:
        """Describes the model. `unqueued` requests wait for its vocabulary or its tokenizer."""
        offers = self.current.offers
        return ModelStatus(
            name=self.name,
            ready=self.current.is_ready,
            workers=sum(len(pool.workers) for pool in self.pools),
            max_model_len=self.current.longest_context,
            queued_requests=unqueued + sum(len(pool.placer.queue) for pool in self.pools),
            generated_tokens=self.counters.generated_tokens,
            latencies=self.counters.latencies,
            sampling_defaults=self.current.sampling_defaults,
            aliases=tuple(sorted(self.aliases)),
            task=offers.task,
            dimensions=offers.dimensions,
            embedded_inputs=self.counters.embedded_inputs,
            embedded_tokens=self.counters.embedded_tokens,
            takes_images=bool(offers.projector),
            adapters=offers.adapter_status(self.counters.adapter_requests),
        )
