"""The stages that change a row of logits before a token is drawn from it.

To add a sampler, give `GenerationOptions` its field, and put its class in `_STAGES`. A stage may
depend only on the options and the tokens, so that another worker can carry the answer on.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tokenloom.protocol.options import GenerationOptions
from tokenloom.worker.sampling.sampler import Logits

_BINS, _BINS_PER_NAT = 1024, 32


class Setup(NamedTuple):
    """What a request's stages are made from."""

    options: GenerationOptions
    prompt: list[int]
    stop_ids: Collection[int] = ()
    banned_ids: Collection[int] = ()  # by the model's makers


class Stage:
    """One change to each of a request's rows of logits."""

    def __init__(self, setup: Setup) -> None:
        self._options = setup.options

    @staticmethod
    def is_needed(setup: Setup) -> bool:
        """Says whether the request asks for this stage. One that it does not costs nothing."""
        raise NotImplementedError

    def apply(self, logits: Logits) -> None:
        """Changes the row in place. A token at minus infinity is banned, and must stay so."""
        raise NotImplementedError

    def record(self, token: int) -> None:
        """Takes note of the answer's next token."""


class _Penalties(Stage):
    """Lowers tokens that have occurred. Only the repetition penalty counts the prompt's."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._places: dict[int, int] = {}
        self._table = np.zeros((2, 64), np.intp)  # of ids and counts; it grows by doubling
        if setup.options.repetition_penalty != 1:
            for token in set(setup.prompt):
                self.record(token, count=0)

    @staticmethod
    def is_needed(setup: Setup) -> bool:
        options = setup.options
        return bool(
            options.frequency_penalty or options.presence_penalty or options.repetition_penalty != 1
        )

    def apply(self, logits: Logits) -> None:
        options = self._options
        ids, counts = self._table[:, : len(self._places)]
        values = logits[ids].astype(np.float64)
        if options.repetition_penalty != 1:
            # A tiny penalty must favour a token without making it infinite.
            factor = max(options.repetition_penalty, 1e-20)
            values = np.where(values > 0, values / factor, values * factor)
        values -= options.frequency_penalty * counts + options.presence_penalty * (counts > 0)
        logits[ids] = values

    def record(self, token: int, count: int = 1) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == self._table.shape[1]:
            self._table = np.hstack([self._table, np.zeros_like(self._table)])
        self._table[0, place] = token
        self._table[1, place] += count


class _Bias(Stage):
    """Adds `logit_bias`, and bans the tokens that the model must never generate."""

    def __init__(self, setup: Setup) -> None:
        biases = {int(key): bias for key, bias in (setup.options.logit_bias or {}).items()}
        biases |= dict.fromkeys(setup.banned_ids, -np.inf)
        self._ids = np.fromiter(biases, np.intp)
        self._biases = np.fromiter(biases.values(), np.float32)

    @staticmethod
    def is_needed(setup: Setup) -> bool:
        return bool(setup.options.logit_bias or setup.banned_ids)

    def apply(self, logits: Logits) -> None:
        logits[self._ids] += self._biases


class _MinLength(Stage):
    """Bans the stop tokens until the answer has `min_new_tokens`."""

    def __init__(self, setup: Setup) -> None:
        self._stop_ids = np.fromiter(setup.stop_ids, np.intp)
        self._left = setup.options.min_new_tokens

    @staticmethod
    def is_needed(setup: Setup) -> bool:
        return setup.options.min_new_tokens > 0

    def apply(self, logits: Logits) -> None:
        if self._left > 0:
            logits[self._stop_ids] = -np.inf

    def record(self, token: int) -> None:
        self._left -= 1


class _Typical(Stage):
    """Keeps the tokens whose surprise is nearest the entropy, until they weigh over `typical_p`.

    As in llama.cpp, it chooses among the `top_k` likeliest, and before the temperature.
    """

    @staticmethod
    def is_needed(setup: Setup) -> bool:
        return setup.options.typical_p < 1

    def apply(self, logits: Logits) -> None:
        best, k = logits.max(), self._options.top_k
        if not np.isfinite(best):
            return  # the sampler reports it
        least = np.partition(logits, -k)[-k] if 0 < k < len(logits) else -np.inf
        (ids,) = (logits >= least if least > -np.inf else logits > least).nonzero()
        values = logits[ids]
        surprise = best - values  # less the log of the total, which the entropy has in it too
        weights = np.exp(-surprise)
        total = float(weights.sum())
        distances = np.abs(surprise - (weights * surprise).sum() / total)
        is_kept = distances <= _quantile(distances, weights, self._options.typical_p * total)
        logits.fill(-np.inf)
        logits[ids[is_kept]] = values[is_kept]


def _quantile(values: Logits, weights: Logits, mass: float) -> float:
    """Returns the least value up to which the weights are over `mass`. It sorts only one bin."""
    bins = np.minimum(values * _BINS_PER_NAT, _BINS).astype(np.intp)
    below = np.bincount(bins, weights).cumsum()
    crossing = below.searchsorted(min(mass, below[-1] * (1 - 1e-9)), "right")
    (inside,) = (bins == crossing).nonzero()
    inside = inside[values[inside].argsort()]
    sums = weights[inside].cumsum(dtype=float) + (below[crossing - 1] if crossing else 0)
    return float(values[inside[min(sums.searchsorted(mass, "right"), len(inside) - 1)]])


_STAGES = (_Penalties, _Bias, _MinLength, _Typical)


def make_stages(setup: Setup) -> list[Stage]:
    """Returns the stages that a request needs, in the order in which they apply."""
    return [stage(setup) for stage in _STAGES if stage.is_needed(setup)]
