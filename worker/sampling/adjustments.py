"""Bias, penalties and banned tokens. Each touches only the entries that it concerns."""

from collections.abc import Collection

import numpy as np

from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.worker.sampling.sampler import Logits


class _TokenCounts:
    """Distinct tokens and how often each came, as arrays that grow by doubling."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._table = np.zeros((2, 64), np.intp)

    def add(self, token: int, count: int) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == self._table.shape[1]:
            self._table = np.hstack([self._table, np.zeros_like(self._table)])
        self._table[0, place] = token
        self._table[1, place] += count

    @property
    def table(self) -> np.ndarray:
        return self._table[:, : len(self._places)]


class Adjustments:
    """The repetition penalty covers prompt and output; the other two cover the output."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        stop_ids: Collection[int],
        banned_ids: Collection[int] = (),
    ) -> None:
        self._params = params
        biases = {int(key): bias for key, bias in (params.logit_bias or {}).items()}
        biases |= dict.fromkeys(banned_ids, -np.inf)
        self._bias_ids = np.fromiter(biases, np.intp)
        self._biases = np.fromiter(biases.values(), np.float32)
        self._stop_ids = np.fromiter(stop_ids, np.intp)
        self._generated = 0
        self._seen = _TokenCounts()
        if params.repetition_penalty != 1:
            for token in set(prompt):
                self._seen.add(token, 0)

    @staticmethod
    def needed_for(params: SamplingParams) -> bool:
        return bool(params.logit_bias or params.min_new_tokens or _has_penalty(params))

    def record(self, token: int) -> None:
        self._generated += 1
        if _has_penalty(self._params):
            self._seen.add(token, 1)

    def apply(self, logits: Logits) -> None:
        params = self._params
        if _has_penalty(params):
            ids, counts = self._seen.table
            values = logits[ids].astype(np.float64)
            if params.repetition_penalty != 1:
                # A tiny penalty must favour a token without making it infinite.
                factor = max(params.repetition_penalty, 1e-20)
                values = np.where(values > 0, values / factor, values * factor)
            values -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
            logits[ids] = values
        if len(self._bias_ids):
            logits[self._bias_ids] += self._biases
        if self._generated < params.min_new_tokens:
            logits[self._stop_ids] = -np.inf


def _has_penalty(params: SamplingParams) -> bool:
    return bool(
        params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
    )
