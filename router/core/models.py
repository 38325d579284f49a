"""The cluster's models by name and alias, and which model and revision each worker belongs to."""

import itertools
import logging
import math
from collections.abc import Callable, Collection, Mapping
from typing import get_args

from msgspec import UnsetType

from tokenloom.models.tokenizer import GgufVocabulary, short_hash, vocabulary_hash
from tokenloom.protocol import limits
from tokenloom.protocol.aliases import ANY_NAME, alias_problem
from tokenloom.protocol.chat_format import FormatName
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import InvalidRequest, StartupError, UnknownModel
from tokenloom.protocol.rules import ModelRule
from tokenloom.protocol.template_args import read_template_args
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.layouts import Layouts
from tokenloom.router.core.model import Model
from tokenloom.router.core.pool import Pool
from tokenloom.router.placement.placer import Placer
from tokenloom.router.records.revisions import Revision
from tokenloom.router.records.workers import Worker, WorkerKey

log = logging.getLogger(__name__)

_NAMELESS = "default"


class _Refused(Exception):
    pass


class ModelRegistry:
    """Each model with its pools, and every worker that is in one."""

    def __init__(
        self,
        effects: Effects,
        new_placer: Callable[[], Placer],
        fixed: Vocabulary | None,
        expected: Collection[str],
    ) -> None:
        """Starts with the expected models.

        `fixed` is the vocabulary of the router's own --model, which takes each worker that has no
        --name.
        """
        self.by_name: dict[str, Model] = {}
        self.pools: dict[str, Pool] = {}  # by key
        self.workers: dict[WorkerKey, Worker] = {}
        self.fixed_name = (fixed.model or _NAMELESS) if fixed else ""
        self._effects = effects
        self._new_placer = new_placer
        self._fixed, self._fixed_hash = fixed, vocabulary_hash(fixed.pieces) if fixed else ""
        self._expected = expected
        self._numbers = itertools.count(1)
        self._sources: dict[Pool, tuple[str, bytes]] = {}  # each with its hash
        for name in dict.fromkeys(filter(None, [self.fixed_name, *expected])):
            self._add_pool(name)

    @property
    def vocabularies(self) -> list[Vocabulary]:
        """The vocabularies that have loaded."""
        return [pool.vocabulary for pool in self.pools.values() if pool.vocabulary]

    def pool_of(self, worker: Worker) -> Pool:
        """Returns the pool that a worker is in."""
        return self.pools[worker.pool]

    def declare(self, rules: Mapping[str, ModelRule]) -> None:
        """Takes the models of the cluster file, in place of those that it had before."""
        for name, model in self.by_name.items():
            model.was_declared |= bool(model.rule)
            model.rule = rules.get(name)
        for name in rules.keys() - self.by_name.keys():
            self.by_name[name] = Model(name)
            self.by_name[name].rule = rules[name]
            self._add_pool(name)
        in_order = [*rules, *(name for name in self.by_name if name not in rules)]
        self.by_name = {name: self.by_name[name] for name in in_order}

    def lifetime(self, pool: Pool) -> float:
        """Returns the seconds for which a pool is kept when it cannot serve."""
        model = self.by_name[pool.name]
        if pool.workers:
            return math.inf
        if pool is not model.current:
            return limits.CLUSTER_WAIT_SECONDS
        if pool.name == self.fixed_name or pool.name in self._expected:
            return math.inf
        if model.rule:  # it keeps its name, and gives up its tokenizer
            is_unused = pool.vocabulary_hash and not model.open_calls
            return limits.CLUSTER_WAIT_SECONDS if is_unused else math.inf
        if model.was_declared:
            return limits.CLUSTER_WAIT_SECONDS
        is_renamed = any(each.has_workers for each in _with_alias(self.by_name.values(), pool.name))
        return limits.CLUSTER_WAIT_SECONDS if is_renamed else limits.RETIRE_SECONDS

    def needs_vocabulary(self, facts: WorkerFacts | UnsetType) -> bool:
        """Says whether a worker that says this of itself should send its vocabulary."""
        known = {header for pool, (header, _) in self._sources.items() if pool.workers}
        is_known = bool(facts and facts.header_hash in known)
        return not is_known and self._name_for(facts) != self.fixed_name

    def choose(
        self, name: str, is_patient: bool, allowed: Collection[str] | None = None
    ) -> Model | None:
        """Returns the model for a call, or None if it is to wait for more workers.

        A real name beats an adapter's, that beats an alias, and that beats `*`. The models that
        are not `allowed` might as well not exist. Raises `InvalidRequest`.
        """

        def is_open(model: Model) -> bool:
            return (allowed is None or model.name in allowed) and not model.is_withdrawn

        if (model := self.by_name.get(name)) and is_open(model):
            return model
        models = list(filter(is_open, self.by_name.values()))
        aliased = [each for each in models if name and each.has_adapter(name)]
        aliased = aliased or _with_alias(models, name)
        if not aliased and not (name and is_patient):  # its own model may be yet to rejoin
            aliased = _with_alias(models, ANY_NAME)
        if len(aliased) == 1:
            return aliased[0]
        if aliased and name:
            raise InvalidRequest(
                f"{name[:80]!r} could mean any of {_listed(aliased)}; name one of those, or take "
                "the --alias or the --lora from the others"
            )
        served = [model for model in models if model.is_served or model.name in self._expected]
        if not name and len(candidates := served or models) == 1:
            return candidates[0]
        if (name and is_patient) or not (served or len(models) < len(self.by_name)):
            return None
        if name or not served:
            names = ((model.name, *model.current.offers.adapters) for model in served)
            raise UnknownModel.among(name, itertools.chain.from_iterable(names))
        raise InvalidRequest(f"this cluster serves several models; name one of {_listed(served)}")

    def add_worker(self, key: WorkerKey, ready: ReadyResponse, now: float) -> Pool | None:
        """Adds a worker to the pool of its revision and returns that, or refuses the worker."""
        name, facts = self._name_for(ready.tokenloom), ready.tokenloom
        try:
            pool = self._pool_for(name, facts) if facts else self._current_pool(name)
        except _Refused as reason:
            self._refuse(Worker(key, ready, name, ""), str(reason))
            return None
        worker = self.workers[key] = Worker(key, ready, name, pool.key)
        age = facts.age_seconds if facts and 0 < facts.age_seconds < math.inf else 0
        pool.add_worker(worker, now - age)
        self.by_name[name].put_in_order()
        log.info("worker %r joined, for %r", worker.name[:80], name)
        self._take_aliases(self.by_name[name])
        return pool

    def remove_worker(self, worker: Worker) -> bool:
        """Removes a worker that has no requests. Returns whether it was the last of its kind."""
        del self.workers[worker.key]
        was_last = self.pool_of(worker).remove_worker(worker)
        self._hand_over_aliases()
        return was_last

    def reject_vocabulary(self, pool: Pool, reason: str) -> list[Worker]:
        """Forgets a vocabulary that did not load, and refuses and returns the workers with it."""
        workers = [worker for worker in pool.workers if worker.is_ours]
        for worker in workers:
            self._refuse(worker, f"the vocabulary does not load: {reason}")
        del self._sources[pool]
        pool.revision, pool.vocabulary_hash = None, ""
        return workers

    def retire(self, pool: Pool) -> None:
        """Forgets a pool that has had no worker for long, and its model if that has no other."""
        model = self.by_name[pool.name]
        model.pools.remove(pool)
        del self.pools[pool.key]
        self._sources.pop(pool, None)
        if not model.pools and model.rule:
            offers = self._add_pool(pool.name).offers
            offers.task, offers.dimensions = pool.offers.task, pool.offers.dimensions
        elif not model.pools:
            del self.by_name[pool.name]
        if pool.name != self.fixed_name:
            self._effects.unload_tokenizer(pool.tokenizer)

    def _take_aliases(self, model: Model) -> None:
        """Gives a model that a worker has joined the aliases of the workers that it has now."""
        before, model.aliases = model.aliases, model.claimed_aliases
        self._hand_over_aliases()
        for alias in sorted(model.aliases - before):
            if alias in self.by_name:
                log.warning("%r is a model's own name, which beats %r's alias", alias, model.name)
            elif len(rivals := _with_alias(self.by_name.values(), alias)) > 1:
                log.warning("calls to %r fail while it is an alias of %s", alias, _listed(rivals))

    def _hand_over_aliases(self) -> None:
        """Takes from each model the aliases that only another model's workers still have."""
        claims = {model: model.claimed_aliases for model in self.by_name.values() if model.aliases}
        claimed = set[str]().union(*claims.values())
        for model, own in claims.items():
            model.aliases -= claimed - own

    def _current_pool(self, name: str) -> Pool:
        return self.by_name[name].current if name in self.by_name else self._add_pool(name)

    def _pool_for(self, name: str, facts: WorkerFacts) -> Pool:
        source, facts.vocabulary = facts.vocabulary, b""
        header = facts.header_hash or (short_hash(source) if source else "")
        if name == self.fixed_name:
            header = ""
            if facts.vocabulary_hash != self._fixed_hash:
                raise _Refused(
                    "its vocabulary is not that of the router's --model; use that model, or "
                    "another --name"
                )
        _check_settings(facts)
        revision = Revision.of(facts, header)
        pools = self.by_name[name].pools if name in self.by_name else []
        matching = [pool for pool in pools if pool.revision and pool.revision.may_be(revision)]
        pool = next(iter(matching + [each for each in pools if not each.revision]), None)
        if pool is None:
            pool = self._add_pool(name)
            if len(pools) > 1:
                log.warning(
                    "%r has a new revision, %s, which takes over from its other workers; if they "
                    "are to share the work, give them all one --revision",
                    *(name, revision),
                )
        if revision.weights or not pool.revision:
            pool.set_revision(revision, facts)
        if not pool.vocabulary_hash:
            known = (each for its_header, each in self._sources.values() if its_header == header)
            if source := source or next(known, b""):
                self._sources[pool], pool.vocabulary_hash = (header, source), facts.vocabulary_hash
                self._effects.load_tokenizer(pool.tokenizer, GgufVocabulary(source))
        return pool

    def _add_pool(self, name: str) -> Pool:
        model, number = self.by_name.get(name) or Model(name), next(self._numbers)
        if name not in self.by_name and len(self.by_name) >= limits.MAX_MODELS:
            raise _Refused(f"the cluster has its limit of {limits.MAX_MODELS} models")
        if len(model.pools) >= limits.MAX_REVISIONS:
            raise _Refused(
                f"{name!r} has its limit of {limits.MAX_REVISIONS} revisions; stop the workers of "
                f"the older ones, and wait {limits.CLUSTER_WAIT_SECONDS:g} seconds"
            )
        key = f"{name} {number}" if model.pools else name
        while key in self.pools:
            key += "+"
        parts = self._new_placer(), model.counters, Layouts(self._effects)
        pool = self.pools[key] = Pool(name, key, number, *parts)
        if self._fixed and name == self.fixed_name:
            pool.tokenizer, pool.vocabulary_hash = name, self._fixed_hash
            pool.set_vocabulary(self._fixed)
        self.by_name[name] = model
        model.pools.append(pool)
        return pool

    def _name_for(self, facts: WorkerFacts | UnsetType) -> str:
        given, own = (facts.name, facts.model) if facts else ("", "")
        return (given or self.fixed_name or own or _NAMELESS)[: limits.MAX_NAME_LENGTH]

    def _refuse(self, worker: Worker, reason: str) -> None:
        log.warning("refused worker %r: %s", worker.name[:80], reason)
        if worker.is_ours:
            self._effects.send_worker(worker.key, MessageType.REFUSE, encode(reason))


def _with_alias(models: Collection[Model], alias: str) -> list[Model]:
    """Returns the models that have an alias. The cluster file's word beats the workers'."""
    declared = [model for model in models if model.rule and alias in model.rule.aliases]
    return declared or [model for model in models if alias in model.aliases]


def _check_settings(facts: WorkerFacts) -> None:
    if facts.chat_format not in ("", *get_args(FormatName)):
        raise _Refused("the router does not know its --chat-format; upgrade the router")
    if problem := alias_problem(facts.aliases):
        raise _Refused(problem)
    try:
        read_template_args(facts.template_args)
    except StartupError as error:
        raise _Refused(str(error)) from None


def _listed(models: Collection[Model]) -> str:
    return ", ".join(map(repr, sorted(model.name for model in models)))
