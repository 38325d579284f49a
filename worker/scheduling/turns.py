"""Turns among the running sequences that cannot share a step.

An image's cells are a batch of their own, and where llama.cpp applies the adapters, a batch has one
set of them. A change of those is dear, so a group keeps its turn for as long as others can wait.
"""

from collections.abc import Hashable
from typing import Generic

from tokenloom.runtime.tenants import Tenant
from tokenloom.worker.scheduling.rows import S


class Turns(Generic[S]):
    """Chooses each step's group: that of the tenant who has waited longest, and so none starves."""

    def __init__(self, pause_seconds: float, by_adapters: bool) -> None:
        self._by_adapters = by_adapters
        self.groups = 0  # that could have run in the last step
        self.has_changed = False  # the group, for the last step
        self._pause_seconds = pause_seconds
        self._current: Hashable = None
        self._seconds_left = self._last_step = 0.0
        self._last_turns: dict[Hashable, int] = {}  # of groups and of tenants
        self._turn = 0

    def choose(self, running: list[S]) -> list[S]:
        """Returns the sequences that the next step may take."""
        groups: dict[Hashable, list[S]] = {}
        for each in running:
            if not (each.is_held or each.is_fetching or each.awaits_encoder):
                adapters = each.adapters if self._by_adapters else ()
                groups.setdefault(each if each.is_at_image else adapters, []).append(each)
        self.groups, before = len(groups), self._current
        if not groups:
            return []
        is_over = self._seconds_left <= self._last_step  # since another like it would not fit
        if self._current not in groups or (is_over and len(groups) > 1):
            self._begin_turn(groups)
        self.has_changed = self._current != before
        return groups[self._current]

    def spend(self, seconds: float) -> None:
        """Counts a step against the present turn."""
        self._seconds_left -= seconds
        self._last_step = seconds

    def _begin_turn(self, groups: dict[Hashable, list[S]]) -> None:
        # A tenant has no more turns for having more groups.
        tenants = {key: {each.tenant for each in members} for key, members in groups.items()}
        present: set[Hashable] = {*groups, *set[Tenant]().union(*tenants.values())}
        # A newcomer goes before the group that has just run, and behind all that are waiting.
        last = self._last_turns = {
            key: self._last_turns.get(key, self._turn - 1) for key in present
        }
        chosen = min(groups, key=lambda key: (min(last[t] for t in tenants[key]), last[key]))
        self._turn += 2
        last |= dict.fromkeys([chosen, *tenants[chosen]], self._turn)
        self._current = chosen
        self._seconds_left = self._pause_seconds / max(len(groups) - 1, 2)
