"""Which tokens go into the next step. No model and no I/O: the engine carries the plan out.

There are no prefill and decode phases. A sequence has tokens that are not in the KV cache yet:
one while it generates, many when it is new or was preempted. Each step spends a token budget on
them. A running sequence holds a slot, and a claim on one KV cell for each of its tokens.

The tenant that has had the fewest tokens lately goes first, and may take slots and cells from one
that has had more.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Generic

from tokenloom.runtime.tenants import Tally, Tenant, Usage
from tokenloom.worker.cache.base import KvCache
from tokenloom.worker.scheduling.rows import Chunking, RowPlanner, S, Span, count_rows
from tokenloom.worker.scheduling.turns import Turns

_MEMORY_STEPS = 8  # full ones, after which a tenant's tokens count for half
_COMPANY_STEPS = 64  # full ones, for which a tenant that has gone is expected back
_MOST_PASSED = 32  # sequences that cannot start, in one step's search for one that can


class Scheduler(Generic[S]):
    """Admits sequences to slots and KV cells, and shares out each step's rows among them."""

    def __init__(
        self, cache: KvCache, slots: int, kv_tokens: int, batch_tokens: int, scored_rows: int = 1
    ) -> None:
        """Starts empty.

        `scored_rows` bounds a step's rows of logits, beyond one for each sequence.
        """
        self.cache = cache
        self.slots = slots
        self.kv_tokens = kv_tokens
        self.running: list[S] = []  # oldest first
        self.waiting: deque[S] = deque()
        self.preemptions = 0
        self.out_of_kv = False
        self.turns: Turns[S] | None = None  # for a worker with adapters or a projector
        self.fetch: Callable[[S], None] | None = None  # told when one that has a source starts
        self.batch_tokens = batch_tokens
        self._scored_rows = scored_rows
        self._free_slots = list(range(slots))
        self._finished: list[S] = []  # they still hold their slots
        self._usage = Usage(_MEMORY_STEPS * batch_tokens)
        self._present = Tally()  # sequences, running or waiting
        self._latest: Tenant | None = None
        self._shared_for = 0  # more rows
        self._cells_per_row = math.inf
        self._admitting = True
        self._planner = RowPlanner[S](self._usage, self._present, batch_tokens, scored_rows)

    @property
    def has_work(self) -> bool:
        """Whether any sequence is running, is waiting, or has a slot to give back."""
        return bool(self.running or self.waiting or self._finished)

    @property
    def is_shared(self) -> bool:
        """Whether more than one tenant is here, or has been lately."""
        return len(self._present) > 1 or self._shared_for > 0

    @property
    def kv_used(self) -> int:
        """How many KV cells its sequences have filled."""
        return self._claimed() - sum([each.pending for each in self.running + self._finished])

    def add(self, sequence: S) -> None:
        """Queues a sequence, which the caller must end before it outgrows the whole cache."""
        self.waiting.append(sequence)
        self._present.add(sequence.tenant, 1)
        if self._latest not in (None, sequence.tenant):
            self._shared_for = _COMPANY_STEPS * self.batch_tokens
        self._latest = sequence.tenant

    def remove(self, sequence: S, intact: bool = True) -> None:
        """Drops a sequence, running or waiting. `intact` is False after a step that failed."""
        self._present.add(sequence.tenant, -1)
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence, intact)
            self._admitting = True
        else:
            self.waiting.remove(sequence)
        self.out_of_kv &= bool(self.waiting)

    def finish(self, sequence: S) -> None:
        """Drops a running sequence, but leaves the cache's part of that to `release_finished`."""
        self._present.add(sequence.tenant, -1)
        self.running.remove(sequence)
        self._finished.append(sequence)
        if not self.running:
            self.release_finished()

    def release_finished(self) -> None:
        """Gives the slots and cells of finished sequences back to the cache."""
        while self._finished:
            self._release(self._finished.pop(0), intact=True)
            self._admitting = True

    def schedule(self, chunking: Chunking | None = None) -> list[Span[S]]:
        """Preempts and admits as the cache allows, and returns the next step's spans."""
        if self.waiting or not self.running:
            self.release_finished()
        while (claimed := self._claimed()) > self.kv_tokens:
            if self._finished:
                self.release_finished()
            else:
                self._preempt_for_cells()
        if self.waiting and (self._admitting or not self.running):
            self._admit()
            claimed = self._claimed()
        able, is_awaited = self.running, self.is_shared
        if self.turns:
            able = self.turns.choose(able)
            is_awaited |= self.turns.groups > 1
        spans = self._planner.plan(able, claimed, chunking, is_awaited)
        self._cells_per_row = chunking.cells_per_row if chunking else math.inf
        self.cache.reserve(count_rows(spans))
        return spans

    def spare_rows(self, spans: list[Span[S]]) -> int:
        """Returns how many more rows, each with logits, the step could take."""
        return min(
            self.batch_tokens - count_rows(spans),
            self._scored_rows + len(spans) - sum([span.outputs or 1 for span in spans]),
            self.kv_tokens - self._claimed(),
        )

    def reserve_extra(self, spans: list[Span[S]], rows: int) -> None:
        """Has the cache make room for the spans and for `rows` drafted tokens."""
        self.cache.reserve(count_rows(spans) + rows)

    def record(self, spans: list[Span[S]]) -> None:
        """Marks the spans as computed, and saves the state at any checkpoint that they reach."""
        self._charge(spans)
        for sequence, _, end, _ in spans:
            sequence.computed = end
            if sequence.checkpoints and sequence.checkpoints[0] == end:
                del sequence.checkpoints[0]
                self.cache.checkpoint(sequence)

    def make_room(self) -> bool:
        """Frees cells after the cache refused a batch. Returns False if nothing can be done."""
        self.release_finished()
        if self.cache.evict_idle():
            return True
        if len(self.running) > 1:
            self._preempt_for_cells()
            self._admitting = False  # or the same batch would come straight back
            return True
        return False

    def preempt(self, sequence: S, intact: bool = True) -> None:
        """Takes a running sequence's slot and cells, and puts it first in the queue."""
        self.running.remove(sequence)
        sequence.charged = max(sequence.charged, sequence.computed)
        self._release(sequence, intact)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _claimed(self) -> int:
        return self.cache.claimed(self.running + self._finished)

    def _charge(self, spans: list[Span[S]]) -> None:
        """Counts a step's rows against their tenants, except those that a preemption wasted.

        A row counts for more with a long context. What nobody else wanted is soon forgotten.
        """
        rows: dict[Tenant, float] = {}
        for sequence, start, end, _ in spans:
            if end > sequence.charged:
                cost = (end - start) * (1 + end / self._cells_per_row)
                rows[sequence.tenant] = rows.get(sequence.tenant, 0) + cost
        self._usage.memory = self.batch_tokens * (_MEMORY_STEPS if len(self._present) > 1 else 1)
        for tenant, cost in rows.items():
            self._usage.charge(tenant, cost)
        if self._shared_for > 0:
            self._shared_for -= count_rows(spans)

    def _admit(self) -> None:
        self.out_of_kv, self._admitting = False, True
        is_contended = len(self._present) > 1
        if not (self._free_slots or is_contended):
            return
        queue = list(self.waiting)
        if is_contended:
            queue.sort(key=lambda sequence: self._usage.rank(sequence.tenant))
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        following = 0  # each keeps its place, and a slot
        passed: list[S] = []  # for want of cells
        slotless: set[Tenant] = set()
        for sequence in queue:
            if sequence.tenant in slotless or not all(
                self._may_overtake(sequence, e) for e in passed
            ):
                continue
            if following >= len(self._free_slots) and not self._take_slot_for(sequence):
                slotless.add(sequence.tenant)
                if len(slotless) >= min(len(self._present), _MOST_PASSED):
                    return
                continue
            if self.cache.should_wait(sequence, prefilling):
                following += 1
            elif self._find_cells_for(sequence):
                self._start(sequence, passed)
                prefilling.append(sequence)
            else:
                self.out_of_kv = True
                passed.append(sequence)
                if len(passed) >= _MOST_PASSED:
                    return

    def _start(self, sequence: S, passed: list[S]) -> None:
        self.waiting.remove(sequence)
        self.cache.attach(sequence, self._free_slots)
        self._free_slots.remove(sequence.slot)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        if sequence.cells_ahead and not self.running:
            self.cache.reserve(sequence.cells_ahead)
        self.running.append(sequence)
        if sequence.source and self.fetch:
            self.fetch(sequence)
        for each in passed:
            each.overtaken += len(sequence.tokens)

    def _may_overtake(self, sequence: S, passed: S) -> bool:
        """Says whether a sequence may start before one that does not fit, and not starve that."""
        is_patient = passed.cached is None and passed.overtaken < self.kv_tokens
        return is_patient or self._usage.is_lighter(sequence.tenant, passed.tenant)

    def _take_slot_for(self, sequence: S) -> bool:
        held = Tally((each.tenant, 1) for each in self.running)
        heavy = self._usage.may_take_slot(sequence.tenant, held)
        return heavy is not None and self._preempt_newest(heavy)

    def _find_cells_for(self, sequence: S) -> bool:
        if self._fits(sequence):
            return True
        heavy = self._usage.may_displace(sequence.tenant, self._cells_held(), len(sequence.tokens))
        while heavy is not None and self._preempt_newest(heavy):
            if self._fits(sequence):
                return True
        return False

    def _fits(self, sequence: S) -> bool:
        # Leave the others room to grow, or the newcomer's prefill is soon thrown away.
        headroom = len(self.running) * min(16, self.kv_tokens // 256)
        needed = self.cache.cells_needed(sequence) + headroom
        return self._claimed() + needed <= self.kv_tokens

    def _cells_held(self) -> Tally:
        return Tally((each.tenant, len(each.tokens)) for each in self.running)

    def _preempt_for_cells(self) -> None:
        self._preempt_newest(self._cells_held().heaviest())

    def _preempt_newest(self, tenant: Tenant) -> bool:
        newest = next((each for each in reversed(self.running) if each.tenant == tenant), None)
        if newest:
            self.preempt(newest)
        return newest is not None

    def _release(self, sequence: S, intact: bool) -> None:
        kept = sequence.whole_chunks(sequence.computed)
        intact, sequence.computed = intact and kept == sequence.computed, kept
        self.cache.release(sequence, intact)
        self._free_slots.append(sequence.slot)
        sequence.computed = 0
        sequence.source, sequence.is_fetching = None, False
        sequence.checkpoints.clear()
