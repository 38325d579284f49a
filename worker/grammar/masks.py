"""Computing dear grammars' masks beside the decode loop, so that other tenants do not wait."""

import threading
from collections.abc import Callable, Container
from contextlib import suppress
from functools import cached_property

from tokenloom.protocol.errors import InvalidRequest
from tokenloom.runtime.helpers import lower_thread_priority
from tokenloom.runtime.lanes import Lane
from tokenloom.runtime.tenants import Tenant
from tokenloom.worker.grammar.constraint import GrammarConstraint
from tokenloom.worker.grammar.translation import STACK_BYTES

_STEP_SECONDS = 0.02  # that one step's masks may take in the loop
_THREADS = 2


class BackgroundMasks:
    """Takes the dearest masks of each step off the loop. Their requests sit out until then."""

    def offload(self, grammars: dict[GrammarConstraint, Tenant], dear: Container[Tenant]) -> None:
        """Starts on those of the next masks that would take the loop too long.

        One mask can be ten times the last, so none of the `dear` tenants' is left to the loop.
        """
        seconds = 0.0
        for grammar in sorted(grammars, key=lambda each: each.mask_seconds):
            seconds += grammar.mask_seconds
            if seconds > _STEP_SECONDS or grammars[grammar] in dear:
                grammar.is_busy = True
                self._lane.put(grammar, grammars[grammar])

    def cancel(self, grammar: GrammarConstraint) -> None:
        """Drops the mask of a request that has ended."""
        if grammar.is_busy:
            self._lane.cancel(grammar)

    @cached_property
    def _lane(self) -> Lane[GrammarConstraint]:
        usual_stack = threading.stack_size(STACK_BYTES)
        lane = Lane[GrammarConstraint]("masks", [_Masker() for _ in range(_THREADS)])
        threading.stack_size(usual_stack)
        return lane


class _Masker:
    def open(self) -> None:
        lower_thread_priority()

    def run(self, job: GrammarConstraint, is_wanted: Callable[[], bool]) -> None:
        with suppress(InvalidRequest):  # which it raises again in the loop
            job.banned()
        job.is_busy = False

    def close(self) -> None:
        pass
