"""One tenant's limits, and what it has used."""

import hashlib
import operator
from collections import Counter

from msgspec import structs

from tokenloom.protocol.errors import Allowance, Overloaded
from tokenloom.protocol.options import GenerationOptions
from tokenloom.protocol.rules import ANONYMOUS, TenantRule
from tokenloom.protocol.status import TenantStatus, TenantUsage

_MINUTE = 60.0
_SALT_PREFIX = "tenant:"
_RETRY_SECONDS = 1.0  # when one of its open requests will end is not known
_UNLIMITED = TenantRule(operator=True, share_cache=True)


class Account:
    """A tenant's rule, open requests and usage, and its tokens as a bucket that holds a minute's.

    It outlasts a reload. A resumed call was accepted once, so it may overdraw each limit as much
    again.
    """

    def __init__(self, name: str = ANONYMOUS, rule: TenantRule = _UNLIMITED) -> None:
        self.name = name
        self.is_anonymous = name == ANONYMOUS
        self.rule = rule
        self.open_requests = 0
        self.refusals = Counter[str]()
        self.usage: dict[str, TenantUsage] = {}  # by model
        self._spent = self._spent_at = 0.0  # the tokens that the bucket lacked, and when

    def check_open(self, requests: int, is_resumed: bool, now: float) -> None:
        """Raises `Overloaded` unless it may open so many more requests."""
        most = self.rule.max_open_requests
        if most is not None and self.open_requests + requests > most * (1 + is_resumed):
            advice = "ask for fewer answers" if requests > most else "retry when one has ended"
            reason = f"may have {most:,} requests open, and has {self.open_requests:,}; {advice}"
            raise self._refusal("requests", reason, _RETRY_SECONDS, now)
        self.check_tokens(1, 0, is_resumed, now)  # before a model is loaded for it

    def check_tokens(self, prompt: int, answer: int, is_resumed: bool, now: float) -> None:
        """Raises `Overloaded` unless it has the tokens for a prompt and so much of an answer."""
        limit = self.rule.tokens_per_minute
        if limit is None:
            return
        may_use = f"may use {limit:,} tokens a minute"
        if prompt > limit and not is_resumed:
            reason = f"{may_use}, and this prompt alone has {prompt:,}; shorten it"
            raise self._refusal("tokens", reason, _MINUTE, now)
        lacking = self._spent_by(now) + min(prompt + answer, limit) - limit * (1 + is_resumed)
        if lacking > 0:
            seconds = max(round(lacking / limit * _MINUTE, 1), 0.1)
            reason = f"{may_use}, and has too few left; retry in {seconds:g} seconds"
            raise self._refusal("tokens", reason, seconds, now)

    def spend(self, tokens: int, now: float) -> None:
        """Takes tokens from the bucket, even if that leaves a debt, or gives some back."""
        if self.rule.tokens_per_minute is not None:
            self._spent, self._spent_at = max(self._spent_by(now) + tokens, 0), now

    def add_usage(self, more: TenantUsage) -> None:
        """Adds to what it has had of a model."""
        had = self.usage.get(more.model, TenantUsage(more.model))
        sums = map(operator.add, structs.astuple(had)[1:], structs.astuple(more)[1:])
        self.usage[more.model] = TenantUsage(more.model, *sums)

    def isolate(self, options: GenerationOptions) -> GenerationOptions:
        """Returns the options with a `cache_salt` that no other tenant's can equal."""
        salt = options.cache_salt
        if self.rule.share_cache and not (salt and salt.startswith(_SALT_PREFIX)):
            return options
        owner = "" if self.rule.share_cache else self.name
        digest = hashlib.sha256(repr((owner, salt)).encode()).hexdigest()[:32]
        return structs.replace(options, cache_salt=_SALT_PREFIX + digest)

    def status(self, now: float) -> TenantStatus:
        """Describes its limits and its usage."""
        rule, tokens = self.rule, self._token_allowance(now)
        return TenantStatus(
            name=self.name,
            weight=rule.weight,
            open_requests=self.open_requests,
            max_open_requests=rule.max_open_requests,
            tokens_per_minute=rule.tokens_per_minute,
            remaining_tokens=tokens.remaining if tokens else None,
            models=None if rule.models is None else list(rule.models),
            refusals=dict(self.refusals),
            usage=list(self.usage.values()),
        )

    def _spent_by(self, now: float) -> float:
        rate = (self.rule.tokens_per_minute or 0) / _MINUTE
        return max(self._spent - (now - self._spent_at) * rate, 0)

    def _token_allowance(self, now: float) -> Allowance | None:
        limit, spent = self.rule.tokens_per_minute, self._spent_by(now)
        if limit is None:
            return None
        return Allowance("tokens", limit, max(int(limit - spent), 0), spent / limit * _MINUTE)

    def _refusal(self, unit: str, reason: str, seconds: float, now: float) -> Overloaded:
        error = Overloaded(f"the tenant {self.name!r} {reason}", seconds)
        allowances = [self._token_allowance(now)]
        if (most := self.rule.max_open_requests) is not None:
            left = max(most - self.open_requests, 0)
            allowances.append(Allowance("requests", most, left, 0 if left else _RETRY_SECONDS))
        error.exceeded, error.allowances = unit, tuple(filter(None, allowances))
        return error
