"""Which tokens go into the next step. No model and no I/O: the engine carries the plan out.

There are no prefill and decode phases. A sequence has tokens that are not in the KV cache yet:
one while it generates, many when it is new or was preempted. Each step spends a token budget on
them. A running sequence holds a slot, and a claim on one KV cell for each of its tokens.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    computed: int = field(default=0, init=False)
    slot: int = field(default=0, init=False)  # meaningful only while it runs
    # The first position whose logits are still wanted. None means only the last.
    wanted_from: int | None = field(default=None, init=False)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


S = TypeVar("S", bound=Sequence)


class Span(NamedTuple, Generic[S]):
    """`sequence.tokens[start:end]`, to be computed now, with logits for the last `outputs`."""

    sequence: S
    start: int
    end: int
    outputs: int


class Plan(NamedTuple, Generic[S]):
    wipe_slots: list[int]  # before the spans run
    spans: list[Span[S]]


class Scheduler(Generic[S]):
    def __init__(self, slots: int, kv_tokens: int, batch_tokens: int, scored_rows: int = 1) -> None:
        """`scored_rows` bounds a step's rows of logits, beyond one for each sequence."""
        self._scored_rows = scored_rows
        self.kv_tokens = kv_tokens
        self.batch_tokens = batch_tokens
        self.running: list[S] = []  # oldest first
        self.waiting: deque[S] = deque()
        self.preemptions = 0
        self._free_slots = list(range(slots))
        self._dirty_slots: list[int] = []
        self._admitting = True

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self._dirty_slots)

    @property
    def kv_used(self) -> int:
        return sum([sequence.computed for sequence in self.running])

    def add(self, sequence: S) -> None:
        """The caller ends a sequence before it outgrows the whole cache."""
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self._release(sequence)
            self._admitting = True
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> Plan[S]:
        claimed = sum([len(sequence.tokens) for sequence in self.running])
        while claimed > self.kv_tokens:
            claimed -= len(self.running[-1].tokens)
            self._preempt_newest()
        if self.waiting and self._admitting:
            self._admit(self.kv_tokens - claimed)
        wipe_slots, self._dirty_slots = self._dirty_slots, []
        return Plan(wipe_slots, self._spend_budget())

    def record(self, plan: Plan[S]) -> None:
        for sequence, _, end, _ in plan.spans:
            sequence.computed = end

    def make_room(self) -> bool:
        """The cache refused a batch that should have fitted. False if nothing can be done."""
        if len(self.running) > 1:
            self._preempt_newest()
            self._admitting = False  # or the same batch would come straight back
            return True
        return False

    def _admit(self, free: int) -> None:
        while self.waiting and self._free_slots:
            sequence = self.waiting[0]
            # Leave the others room to grow, or the newcomer's prefill is soon thrown away.
            headroom = len(self.running) * min(16, self.kv_tokens // 256)
            if len(sequence.tokens) + headroom > free:
                return  # and nobody overtakes it, so a long prompt cannot starve
            free -= len(sequence.tokens)
            sequence.slot = heapq.heappop(self._free_slots)
            self.running.append(self.waiting.popleft())

    def _spend_budget(self) -> list[Span[S]]:
        spans = []
        prefilling = []
        for sequence in self.running:
            if len(sequence.tokens) == sequence.computed + 1:
                spans.append(Span(sequence, sequence.computed, sequence.computed + 1, 1))
            else:
                prefilling.append(sequence)
        if not prefilling:
            return spans
        spare_rows = self._scored_rows
        for sequence, share in _share_budget(prefilling, self.batch_tokens - len(spans)):
            start, wanted = sequence.computed, sequence.wanted_from
            first_output = max(start, len(sequence.tokens) - 1 if wanted is None else wanted)
            end = min(start + share, first_output + 1 + spare_rows)
            outputs = max(0, end - first_output)
            spare_rows -= max(0, outputs - 1)
            if end > start:
                spans.append(Span(sequence, start, end, outputs))
        return spans

    def _preempt_newest(self) -> None:
        sequence = self.running[-1]
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: S) -> None:
        self.running.remove(sequence)
        heapq.heappush(self._free_slots, sequence.slot)
        self._dirty_slots.append(sequence.slot)
        sequence.computed = 0


def _share_budget(prefilling: list[S], budget: int) -> list[tuple[S, int]]:
    """Half is the oldest prompt's, so it cannot starve. The shortest go first for the rest."""
    oldest = prefilling[0]
    shares = dict.fromkeys(prefilling, 0)
    shares[oldest] = min(oldest.pending, (budget + 1) // 2)
    budget -= shares[oldest]
    for sequence in sorted(prefilling, key=lambda s: s.pending - shares[s]):
        extra = min(sequence.pending - shares[sequence], budget)
        shares[sequence] += extra
        budget -= extra
    return list(shares.items())
