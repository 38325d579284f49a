"""Drafting with a second context, one token for all requests at a time."""

import time

from tokenloom.worker.backend import Batch
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.sampler import open_sampler
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.speculation.proposer import Drafts, Proposer

_MEMORY = 0.8


class ContextProposer(Proposer):
    """The base of the proposers that draft by decoding in a context of their own."""

    most_tokens = 7

    def __init__(self, context: Context, vocabulary_size: int, token_seconds: float) -> None:
        """Sets up sampling over the `vocabulary_size` tokens that both models know.

        One of the models may be padded beyond that.
        """
        self.token_seconds = token_seconds
        self._context = context
        self._vocabulary_size = vocabulary_size
        self._sampler = open_sampler(context, vocabulary_size)

    def _roll_out(self, batch: Batch, lengths: dict[Request, int]) -> Drafts:
        """Decodes `batch`, then each sampled token in turn, until the drafts have their `lengths`.

        `batch` has one output for each request of `lengths`, in that order.
        """
        started, rows = time.perf_counter(), len(batch.tokens)
        drafts: Drafts = {request: [] for request in lengths}
        active = list(lengths)
        while batch.tokens:
            logits, batch = self._context.decode(batch), Batch()
            going_on = []
            known = logits[:, : self._vocabulary_size]
            draws = [each.draw(known[row], len(drafts[each])) for row, each in enumerate(active)]
            for row, token in enumerate(self._sampler.sample_batch(draws)):
                if token is None:
                    continue
                request = active[row]
                draft = drafts[request]
                draft.append(token)
                if len(draft) < lengths[request]:
                    batch.add(request.slot, len(request.tokens) + len(draft) - 1, draft[-1:], 1)
                    going_on.append(row)
            self._carry_over(batch, going_on)
            active = [active[row] for row in going_on]
        drafted = sum(map(len, drafts.values()))
        if drafted and rows <= 2 * len(lengths):  # otherwise it was catching up
            seconds = (time.perf_counter() - started) / drafted
            self.token_seconds += (seconds - self.token_seconds) * (1 - _MEMORY)
        return drafts

    def _carry_over(self, batch: Batch, rows: list[int]) -> None:
        """Gives the next batch what else it needs from these outputs of the last."""
