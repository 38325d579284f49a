"""Tenants, and the counts by which each process shares itself out among them."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

CROWD = 4  # times another tenant's amount, which no history can justify
OPEN_TO_ALL = 0.75  # the rest of a quota is for tenants that have less than an equal share
LEAST_WEIGHT, MOST_WEIGHT = 0.001, 1000.0

_WEIGHTED = re.compile(r"tenant \S+ x([0-9]{1,4}(?:\.[0-9]{1,12})?)")


class Tenant(NamedTuple):
    """Whose share a piece of work takes.

    A client's key is one group, whatever names its calls give, so more names get it no more. Any
    other tenant is a group by itself.
    """

    group: str = ""
    name: str = ""


def weighted_group(name: str, weight: float) -> str:
    """Returns the group of a cluster file's tenant. Its name takes the weight to every worker."""
    return f"tenant {name} x{weight:g}"


@functools.lru_cache(maxsize=1 << 14)
def _weight_of(group: str) -> float:
    found = _WEIGHTED.fullmatch(group)
    return min(max(float(found[1]), LEAST_WEIGHT), MOST_WEIGHT) if found else 1


class Tally:
    """An amount for each tenant that has any, and the sum for each group.

    Groups are compared by their sums over their weights.
    """

    def __init__(self, amounts: Iterable[tuple[Tenant, float]] = ()) -> None:
        self.groups: dict[str, dict[str, float]] = {}
        self._sums: dict[str, float] = {}
        self._size = 0
        for tenant, amount in amounts:
            self.add(tenant, amount)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, tenant: Tenant) -> float:
        names = self.groups.get(tenant.group)
        return names.get(tenant.name, 0) if names else 0

    def add(self, tenant: Tenant, amount: float) -> None:
        """Adds to a tenant's amount, and forgets the tenant if that leaves nothing."""
        group, name = tenant
        names = self.groups.setdefault(group, {})
        self._size += name not in names
        self._sums[group] = self._sums.get(group, 0) + amount
        names[name] = names.get(name, 0) + amount
        if names[name] <= 0:
            del names[name]
            self._size -= 1
            if not names:
                del self.groups[group], self._sums[group]

    def amounts(self, tenant: Tenant) -> tuple[float, float]:
        """Returns the sum of a tenant's group, and its own amount."""
        return self._sums.get(tenant.group, 0), self[tenant]

    def rank(self, tenant: Tenant, more: float = 0) -> tuple[float, float]:
        """Returns a key that sorts the lightest group first, and in it the lightest tenant."""
        group = tenant.group
        return (self._sums.get(group, 0) + more) / _weight_of(group), self[tenant] + more

    def heaviest(self) -> Tenant:
        """Returns the tenant that has most in the group that has most. There must be one."""
        group = max(self._sums, key=self._weighted_sum)
        names = self.groups[group]
        return Tenant(group, max(names, key=names.__getitem__))

    def heavier_than(self, tenant: Tenant, margin: float) -> Iterator[Tenant]:
        """Yields the tenants that have more than `tenant` by over `margin`, heaviest first."""
        for group in sorted(self._sums, key=self._weighted_sum, reverse=True):
            names = self.groups[group]
            for name in sorted(names, key=names.__getitem__, reverse=True):
                own, theirs = self.compare(tenant, Tenant(group, name), margin)
                if own >= theirs:
                    return
                yield Tenant(group, name)

    def compare(self, one: Tenant, other: Tenant, more: float = 0) -> tuple[float, float]:
        """Returns the ranks of two tenants' groups, or their own if they are in one group.

        `one` is taken to have `more` than it has.
        """
        level = one.group == other.group
        return self.rank(one, more)[level], self.rank(other)[level]

    def _weighted_sum(self, group: str) -> float:
        return self._sums[group] / _weight_of(group)


class Usage(Tally):
    """What each tenant has had lately. All of it is halved whenever `memory` more has been had."""

    def __init__(self, memory: float) -> None:
        super().__init__()
        self.memory = memory
        self._since_halving = 0.0

    def charge(self, tenant: Tenant, amount: float) -> None:
        """Counts what a tenant has been given. One that is left with less than 1 is forgotten."""
        self._since_halving += amount
        if self._since_halving > self.memory:
            self._since_halving = 0
            for group, names in list(self.groups.items()):
                for name, had in list(names.items()):
                    self.add(Tenant(group, name), -had if had < 2 else -had / 2)
        self.add(tenant, amount)

    def is_lighter(self, one: Tenant, other: Tenant) -> bool:
        """Says whether `one` has had less than `other`."""
        own, theirs = self.compare(one, other)
        return own < theirs

    def may_displace(self, tenant: Tenant, held: Tally, needed: float) -> Tenant | None:
        """Returns the tenant that must give up some of what is `held`, so that `tenant` can run.

        That is the one that holds most, if it has had more and would still not hold less.
        """
        heaviest = held.heaviest() if held else tenant
        own, theirs = held.compare(tenant, heaviest, needed)
        return heaviest if own < theirs and self.is_lighter(tenant, heaviest) else None

    def may_take_slot(self, tenant: Tenant, slots: Tally) -> Tenant | None:
        """Returns the tenant that must give up one of the `slots`, so that `tenant` can run."""
        heaviest = slots.heaviest() if slots else tenant
        own, theirs = slots.compare(tenant, heaviest, 1)
        return heaviest if CROWD * own <= theirs else self.may_displace(tenant, slots, 1)


class Quota:
    """Something that a process has only so much of, and how much of it each tenant holds."""

    def __init__(self, limit: int, unit: str) -> None:
        self.limit = limit
        self.unit = unit
        self.used = 0
        self.held = Tally()

    def __str__(self) -> str:
        return f"{self.used:,} of {self.limit:,} {self.unit}"

    def add(self, tenant: Tenant, amount: int) -> None:
        """Counts more for a tenant, or less."""
        self.used += amount
        self.held.add(tenant, amount)

    def is_full(self, more: int) -> bool:
        """Says whether this much more would pass the limit."""
        return self.used + more > self.limit

    def is_over_share(self, tenant: Tenant, more: int) -> bool:
        """Says whether this much more would take a tenant into what is kept for lighter ones."""
        (of_group, own), used = self.held.amounts(tenant), (self.used + more) / self.limit
        if not of_group or used <= OPEN_TO_ALL:
            return False
        share = self.limit / (len(self.held.groups) + 1)  # one is yet to come
        if own and own + more > share / len(self.held.groups[tenant.group]):
            return True
        # A key's light tenants may have half of what is kept. The other half is for other keys.
        return used > (1 + OPEN_TO_ALL) / 2 and of_group + more > share
