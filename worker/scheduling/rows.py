"""How a step's rows are shared out among the running sequences and their tenants."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from tokenloom.runtime.tenants import CROWD, Tally, Tenant, Usage
from tokenloom.worker.sequence import Sequence

S = TypeVar("S", bound=Sequence)

LEAST_CHUNK_ROWS = 24  # below this, a prompt mostly waits for the weights to be read
_MANY_STREAMS = 8  # of heavy tenants, which are worth leaving out of a light tenant's step
_MOST_ROWS_APART = 256  # of light tenants' prompts, before those streams have a step again
_UNWATCHED_PAUSE = 0.5  # of the allowed one, since a newcomer then waits for its own steps too


class Span(NamedTuple, Generic[S]):
    """`sequence.tokens[start:end]`, to be computed now, with logits for the last `outputs`."""

    sequence: S
    start: int
    end: int
    outputs: int


class Chunking(NamedTuple):
    """How prompts are fed in while somebody may be waiting for the step to end."""

    rows: int  # in a step
    # The next two are for llama.cpp's attention, which takes rows in tiles and reads every cell of
    # a tile's sequences. Ours has neither cost.
    tile_rows: int = 1
    mixed_cells: float = math.inf  # if the generating ones hold more, the two kinds take turns
    cells_per_row: float = math.inf  # attending to so many costs as much as a row's other work
    pauses: Callable[[list[Span[Any]]], float] | None = None  # that such spans' rows would fill


class RowPlanner(Generic[S]):
    """Gives each generating sequence a row, and the rest to the lightest tenants' prompts."""

    def __init__(self, usage: Usage, present: Tally, batch_tokens: int, scored_rows: int) -> None:
        self._usage = usage
        self._present = present
        self._batch_tokens = batch_tokens
        self._scored_rows = scored_rows
        self._prompts_went_last = False
        self._rows_apart = 0

    def plan(
        self, running: list[S], claimed: int, chunking: Chunking | None, is_shared: bool
    ) -> list[Span[S]]:
        """Returns the next step's spans. `running` have a claim on `claimed` cells."""
        spans = []
        prefilling = []
        for sequence in running:
            if sequence.is_held or sequence.is_fetching:
                continue
            if len(sequence.tokens) == sequence.computed + 1:
                spans.append(Span(sequence, sequence.computed, sequence.computed + 1, 1))
            else:
                prefilling.append(sequence)
        rows_apart, self._rows_apart = self._rows_apart, 0
        if not prefilling:
            return spans
        if chunking is None:
            return spans + self._chunks(prefilling, self._batch_tokens - len(spans))
        if len(self._present) > 1 and chunking.rows < self._batch_tokens:
            lightest = min([each.tenant for each in prefilling], key=self._usage.rank)
            heavy = {t for t in {each.tenant for each in running} if self._crowds(t, lightest)}
            prefilling = [each for each in prefilling if each.tenant not in heavy]
            light = [span for span in spans if span.sequence.tenant not in heavy]
            if len(spans) - len(light) >= _MANY_STREAMS and rows_apart < _MOST_ROWS_APART:
                apart = self._mix(light, prefilling, claimed, chunking, is_shared)
                self._rows_apart = rows_apart + count_rows(apart)
                return apart
        return self._mix(spans, prefilling, claimed, chunking, is_shared)

    def _crowds(self, tenant: Tenant, light: Tenant) -> bool:
        """Says whether a tenant has so much more than a light one that it should wait for that."""
        theirs, own = self._usage.compare(tenant, light)
        many, few = self._present.compare(tenant, light)
        has_more = theirs > max(own, self._batch_tokens / 2)
        return has_more and (many >= CROWD * few or theirs >= 2 * own)

    def _mix(
        self,
        spans: list[Span[S]],
        prefilling: list[S],
        claimed: int,
        chunking: Chunking,
        is_shared: bool,
    ) -> list[Span[S]]:
        rows, tile_rows = self._batch_tokens, chunking.tile_rows
        if spans:
            if _mixing_is_dear(len(spans), prefilling, claimed, chunking):
                self._prompts_went_last ^= True
                if not self._prompts_went_last:
                    return spans
                spans = []
            room_for_prompts = (len(spans) * 3 // 2 // tile_rows + 1) * tile_rows
            most = self._rows_within(1, spans, prefilling, chunking) if is_shared else chunking.rows
            rows = min(rows, max(most, room_for_prompts))
        elif is_shared:  # another tenant may come, and wait for this step
            rows = min(rows, self._rows_within(_UNWATCHED_PAUSE, [], prefilling, chunking))
        budget, tile = rows - len(spans), tile_rows - len(spans)
        if len(prefilling) == 1 and prefilling[0].pending > budget >= tile > tile_rows // 2:
            # Less than a tile takes a slower kernel. Have that now, while the context is short.
            budget -= (budget - prefilling[0].pending) % tile
        return spans + self._chunks(prefilling, budget)

    def _rows_within(
        self, pauses: float, spans: list[Span[S]], prefilling: list[S], chunking: Chunking
    ) -> int:
        """Returns how many rows, with `spans`, take no more than so much of the allowed pause.

        Tenants take turns, so the last step's speed may be that of a very different prompt.
        """
        chunks = self._chunks(prefilling, min(chunking.rows, self._batch_tokens))
        if not (chunking.pauses and chunks):
            return chunking.rows
        per_row, tile = chunking.pauses(chunks) / count_rows(chunks), chunking.tile_rows
        rows = len(spans) + int((pauses - chunking.pauses(spans)) / per_row)
        return min(chunking.rows, max(rows // tile * tile, tile, LEAST_CHUNK_ROWS))

    def _chunks(self, prefilling: list[S], budget: int) -> list[Span[S]]:
        by_tenant: dict[Tenant, list[S]] = {}
        for sequence in prefilling:
            by_tenant.setdefault(sequence.tenant, []).append(sequence)
        spans = []
        spare_rows = self._scored_rows
        for tenant in sorted(by_tenant, key=self._usage.rank):
            for sequence, share in _share_budget(by_tenant[tenant], budget):
                start = sequence.computed
                first_output = max(start, sequence.first_output)
                end = min(start + share, first_output + 1 + spare_rows, *sequence.checkpoints[:1])
                if sequence.image_edges and share:
                    end = min(max(end, start + sequence.least_rows), sequence.next_edge)
                outputs = max(0, end - first_output)
                spare_rows -= max(0, outputs - 1)
                budget -= end - start
                if end > start:
                    spans.append(Span(sequence, start, end, outputs))
        return spans


def count_rows(spans: Iterable[Span[S]]) -> int:
    """Returns how many rows the spans take in a step."""
    return sum([span.end - span.start for span in spans])


def _mixing_is_dear(generating: int, prefilling: list[S], claimed: int, chunking: Chunking) -> bool:
    if generating + sum([sequence.pending for sequence in prefilling]) < chunking.tile_rows:
        return False
    return claimed - sum([len(sequence.tokens) for sequence in prefilling]) > chunking.mixed_cells


def _share_budget(prefilling: list[S], budget: int) -> list[tuple[S, int]]:
    """Gives half to the oldest prompt, so it cannot starve, and the rest to the shortest first."""
    oldest = prefilling[0]
    shares = dict.fromkeys(prefilling, 0)
    shares[oldest] = min(oldest.pending, (budget + 1) // 2)
    budget -= shares[oldest]
    for sequence in sorted(prefilling, key=lambda s: s.pending - shares[s]):
        extra = min(sequence.pending - shares[sequence], budget)
        shares[sequence] += extra
        budget -= extra
    return list(shares.items())
