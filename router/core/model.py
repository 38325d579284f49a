"""One model's name, the revisions that have it, and which of them answers a call."""

from collections.abc import Collection

from tokenloom.protocol import limits
from tokenloom.protocol.errors import RequestFailed
from tokenloom.protocol.launcher_wire import ModelReport
from tokenloom.protocol.rules import ModelRule
from tokenloom.protocol.status import AdapterStatus, ModelState, ModelStatus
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
        self.rule: ModelRule | None = None  # if the cluster file has it
        self.was_declared = False  # by an earlier version of that file
        self.report: ModelReport | None = None  # if a launcher looks after it
        self.open_calls = 0
        self.last_used = 0.0

    @property
    def has_workers(self) -> bool:
        """Whether any revision has a worker."""
        return any(pool.workers for pool in self.pools)

    @property
    def has_staying_workers(self) -> bool:
        """Whether any revision has a worker that is not leaving."""
        return any(len(pool.workers) > len(pool.leaving) for pool in self.pools)

    @property
    def is_served(self) -> bool:
        """Whether the cluster file has it, or it has workers and a vocabulary on the way."""
        return bool(self.rule) or any(pool.workers and pool.vocabulary_hash for pool in self.pools)

    @property
    def is_withdrawn(self) -> bool:
        """Whether it has been taken out of the cluster file, and only finishes what it has."""
        return self.was_declared and not (self.rule or self.has_staying_workers)

    @property
    def wait_seconds(self) -> float:
        """How long its calls wait for a worker."""
        return self.rule.load_seconds if self.rule else limits.CLUSTER_WAIT_SECONDS

    @property
    def lateness(self) -> str:
        """What a call is told that has waited for that long."""
        return (
            f"the model {self.name!r} had no worker within {self.wait_seconds:g} seconds; see "
            "`tokenloom status`, or raise its load_seconds"
        )

    @property
    def failure(self) -> RequestFailed | None:
        """The error for its calls, if its launcher could not load it."""
        if not (self.report and self.report.has_failed):
            return None
        return RequestFailed(f"the model {self.name!r} cannot load: {self.report.problem}")

    @property
    def state(self) -> ModelState:
        """Whether it can answer, or else whether it will."""
        if self.current.is_ready:
            return "ready"
        if self.failure:
            return "failed"
        is_on_demand = bool(self.rule and self.rule.is_on_demand)
        is_starting = self.has_staying_workers and self.current.vocabulary is None
        is_starting |= bool(self.report and self.report.is_loading)
        if is_starting or (is_on_demand and self.open_calls):
            return "loading"
        return "cold" if is_on_demand else "down"

    @property
    def claimed_aliases(self) -> set[str]:
        """The aliases that its workers have now, in any revision."""
        facts = (worker.ready.tokenloom for pool in self.pools for worker in pool.workers)
        return {alias for each in facts if each for alias in each.aliases} - {self.name}

    def has_adapter(self, name: str) -> bool:
        """Says whether it is to have an adapter of this name, or any revision has had one."""
        is_declared = bool(self.rule and name in self.rule.adapters)
        return is_declared or any(name in pool.offers.adapters for pool in self.pools)

    def holds(self, call: Call) -> bool:
        """Says whether a call is to wait for the worker that the cluster file promises."""
        if self.rule is None:
            return False
        name, pools = call.options.model, self.pools
        if name in self.rule.adapters and not any(name in each.offers.adapters for each in pools):
            return True  # or the base model would answer
        return not (self.has_staying_workers or any(pool.takes(call) for pool in pools))

    def idle_seconds(self, now: float) -> float:
        """Returns the time since its last call ended, or 0 while any is open."""
        return 0.0 if self.open_calls else now - self.last_used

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

    def status(self, unqueued: int, now: float) -> ModelStatus:
        """Describes the model. `unqueued` requests wait for its vocabulary or its tokenizer."""
        offers, rule, report = self.current.offers, self.rule or ModelRule(), self.report
        adapters = offers.adapter_status(self.counters.adapter_requests)
        foreseen = None if self.has_workers else report
        if not self.has_workers and self.rule:
            adapters = [AdapterStatus(name, 0, 0, 0) for name in rule.adapters]
        return ModelStatus(
            name=self.name,
            ready=self.current.is_ready,
            workers=sum(len(pool.workers) for pool in self.pools),
            max_model_len=self.current.longest_context,
            queued_requests=unqueued + sum(len(pool.placer.queue) for pool in self.pools),
            generated_tokens=self.counters.generated_tokens,
            latencies=self.counters.latencies,
            sampling_defaults=self.current.sampling_defaults,
            aliases=tuple(sorted(self.aliases.union(rule.aliases))),
            task=foreseen.task if foreseen else offers.task,
            dimensions=offers.dimensions,
            embedded_inputs=self.counters.embedded_inputs,
            embedded_tokens=self.counters.embedded_tokens,
            takes_images=foreseen.takes_images if foreseen else bool(offers.projector),
            adapters=adapters,
            state=self.state,
            problem=report.problem if report else "",
            is_on_demand=rule.is_on_demand,
            open_calls=self.open_calls,
            idle_seconds=self.idle_seconds(now),
        )
