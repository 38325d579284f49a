"""Drafts from a smaller model. It reads a request's text only once a draft is wanted."""

from dataclasses import dataclass, field

from tokenloom.protocol.engine.reports import Speed
from tokenloom.runtime.prefix_tree import common_length, pack
from tokenloom.worker.backend import Batch
from tokenloom.worker.llama.context import Context
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.speculation.drafting import ContextProposer
from tokenloom.worker.speculation.proposer import Drafts, Offer

_CATCH_UP_ROWS = 128  # in a step, so that streams do not stall behind a long prompt


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)  # in the draft's KV cache
    request: Request | None = None
    agreed: int = 0  # how many are known to be that request's


class DraftModelProposer(ContextProposer):
    """A proposer that drafts with a smaller model, which has a KV cache of its own."""

    name = "draft"

    def __init__(self, context: Context, vocabulary_size: int, speed: Speed) -> None:
        super().__init__(context, vocabulary_size, speed.step + speed.row)
        self._row_seconds = speed.prefill_row
        self._slots = [_Slot() for _ in range(context.shape.slots)]

    def offer(self, request: Request, most: int) -> Offer:
        """Offers `most` tokens, with the time needed to catch up on the request's text."""
        behind = len(request.tokens) - 1 - self._agreed(request)
        return Offer([0] * most, behind * self._row_seconds)

    def propose(self, lengths: dict[Request, int]) -> Drafts:
        """Feeds the draft model the tokens it lacks, and drafts for the requests now caught up."""
        batch, ready = Batch(), {}
        rows = min(self._context.shape.batch_tokens, _CATCH_UP_ROWS + 2 * len(lengths))
        cells = self._free_cells(lengths)
        for request, length in sorted(lengths.items(), key=lambda item: item[0].slot):
            slot, start = self._slots[request.slot], self._agreed(request)
            self._context.memory.remove(request.slot, start)
            cells += len(slot.tokens) - start
            del slot.tokens[start:]
            fed = request.tokens[start : start + rows]
            if not fed or len(fed) + length > cells:
                continue
            rows, cells = rows - len(fed), cells - len(fed) - length
            slot.tokens += fed
            slot.agreed = len(slot.tokens)
            if is_ready := slot.agreed == len(request.tokens):
                ready[request] = length
            known = [token if token < self._vocabulary_size else 0 for token in fed]
            batch.add(request.slot, start, known, outputs=int(is_ready))
        drafts = self._roll_out(batch, ready)
        for request, draft in drafts.items():
            self._slots[request.slot].tokens += draft[: ready[request] - 1]
        return drafts

    def _agreed(self, request: Request) -> int:
        """Returns how many of the request's tokens the draft's slot holds and can keep.

        A slot's last request may have begun like this one, as a chat's last turn does.
        """
        slot = self._slots[request.slot]
        if slot.request is not request:
            if slot.request and slot.request.namespace != request.namespace:
                self._wipe(request.slot)
            slot.request, slot.agreed = request, 0
        ours, theirs = slot.tokens[slot.agreed :], request.tokens[slot.agreed : len(slot.tokens)]
        agreed = slot.agreed + common_length(pack(ours), pack(theirs))
        slot.agreed = min(agreed, len(request.tokens) - 1)
        return slot.agreed

    def _free_cells(self, lengths: dict[Request, int]) -> int:
        """Returns the draft's free cells, after emptying the other slots if these need the room."""
        wanted = {request.slot: len(request.tokens) + n for request, n in lengths.items()}
        others = [number for number in range(len(self._slots)) if number not in wanted]
        kv_tokens = self._context.shape.kv_tokens
        if sum(wanted.values()) + sum(len(self._slots[n].tokens) for n in others) > kv_tokens:
            for number in others:
                self._wipe(number)
        return kv_tokens - sum(len(slot.tokens) for slot in self._slots)

    def _wipe(self, number: int) -> None:
        self._context.memory.remove(number)
        self._slots[number].tokens, self._slots[number].agreed = [], 0
