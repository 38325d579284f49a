"""Drafts from a head that reads the target's hidden states: MTP and EAGLE-3.

A head's cell at position P comes from token P and the hidden state of P - 1. So it depends on
just the tokens that the target's cell does, and the prefix cache can treat the two as one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tokenloom.worker.backend import Batch, Hidden
from tokenloom.worker.errors import DecodeError, Eagle3SessionError, MtpSessionError, SessionError
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.hidden import HiddenStates
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.scheduling.rows import Span
from tokenloom.worker.speculation.drafting import ContextProposer
from tokenloom.worker.speculation.proposer import Drafts, Offer


class _Session(ContextProposer):
    _error: type[SessionError]
    _first_position: int

    def __init__(self, target: Context, head: Context, token_seconds: float) -> None:
        super().__init__(head, target.vocabulary_size, token_seconds)
        self._target = HiddenStates(target)
        self._head = HiddenStates(head)
        self._head.keep_final(outputs_only=True)
        # By slot: the request, how far it has been followed, and the hidden state there.
        self._latest: dict[int, tuple[Request, int, Hidden]] = {}

    def offer(self, request: Request, most: int) -> Offer | None:
        return None if self._state_before(request, request.computed) is None else Offer([0] * most)

    def propose(self, lengths: dict[Request, int]) -> Drafts:
        batch = Batch()
        for request in lengths:
            batch.add(request.slot, request.computed, request.tokens[-1:], outputs=1)
        batch.hidden = np.stack([self._latest[request.slot][2] for request in lengths])
        with self._wrapping_errors("draft"):
            drafts = self._roll_out(batch, lengths)
        for request in lengths:  # `follow` writes these again, from the target's own states
            self._context.memory.remove(request.slot, request.computed)
        return drafts

    def follow(self, spans: list[Span[Request]], drafts: Drafts) -> None:
        sizes = [end - start + len(drafts.get(request, ())) for request, start, end, _ in spans]
        with self._wrapping_errors("follow the target"):
            states = self._read_target(sum(sizes))
            batch, inputs, row = Batch(), [], 0
            for (request, start, _, _), size in zip(spans, sizes, strict=True):
                own = states[row : row + request.computed - start]
                row += size
                before = self._state_before(request, start)
                if before is None:  # at the very start, or just after a cached prefix
                    before = np.zeros_like(own[0])
                    if self._context.memory.length(request.slot) != start:
                        self._context.memory.remove(request.slot)
                first = max(start, self._first_position)
                batch.add(request.slot, first, request.tokens[first : request.computed], outputs=0)
                inputs.append(np.vstack([before, own[:-1]])[first - start :])
                self._latest[request.slot] = request, request.computed, own[-1].copy()
            if batch.tokens:
                batch.hidden = np.concatenate(inputs)
                self._context.decode(batch)

    def _read_target(self, rows: int) -> Hidden:
        raise NotImplementedError

    def _carry_over(self, batch: Batch, rows: list[int]) -> None:
        if rows:
            batch.hidden = self._head.final(rows[-1] + 1)[rows]

    def _state_before(self, request: Request, position: int) -> Hidden | None:
        owner, followed, state = self._latest.get(request.slot, (None, 0, None))
        return state if owner is request and followed == position else None

    @contextmanager
    def _wrapping_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except DecodeError as error:
            raise self._error(action, error) from error


class MtpSession(_Session):
    """A proposer that drafts with the model's own multi-token prediction (MTP) layer."""

    name = "MTP"
    _error = MtpSessionError
    _first_position = 0  # it is trained with zeros for the state before the first token

    def __init__(self, target: Context, head: Context, token_seconds: float) -> None:
        super().__init__(target, head, token_seconds)
        self._target.keep_final(outputs_only=False)

    def _read_target(self, rows: int) -> Hidden:
        return self._target.final(rows)


class Eagle3Session(_Session):
    """A proposer that drafts with an EAGLE-3 head, which fuses three target layers' inputs."""

    name = "EAGLE-3"
    _error = Eagle3SessionError
    _first_position = 1  # its positions are ours less one, which rotary encoding does not see

    def __init__(self, target: Context, head: Context, token_seconds: float) -> None:
        super().__init__(target, head, token_seconds)
        self._layers = head.model.target_layers
        for layer in self._layers:
            self._target.keep_input_of(layer)

    def _read_target(self, rows: int) -> Hidden:
        features = np.hstack([self._target.input_of(layer, rows) for layer in self._layers])
        return self._head.encode(features)
