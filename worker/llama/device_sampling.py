"""llama.cpp's on-device sampling, used only to pick each row's likeliest tokens."""

from collections.abc import Container
from typing import Any

import llama_cpp
import numpy as np

from tokenloom.worker.llama.context import Context
from tokenloom.worker.sampling.sampler import MAX_CANDIDATES, Candidates, NoTokenAllowed

_PATIENCE_STEPS = 32


class TopTokensOnDevice:
    """A `DeviceSampler` that attaches one of llama.cpp's top-k samplers to each slot that asks.

    The draw itself stays on the host, so a seed gives the same text either way.
    """

    def __init__(self, context: Context) -> None:
        self._handle = context.handle
        self._count = min(MAX_CANDIDATES, context.vocabulary_size)
        self._chains: dict[int, Any] = {}
        self._wasteful_steps = 0

    def use_for(self, wishes: dict[int, bool]) -> Container[int]:
        """Attaches or detaches each slot's sampler as wished, and returns the slots that have one.

        Each change rebuilds the graph, but an idle slot's sampler still runs in every step. So idle
        slots keep theirs until they have been the majority for a while.
        """
        for slot, is_wanted in wishes.items():
            if is_wanted and slot not in self._chains:
                self._attach(slot)
            elif not is_wanted and slot in self._chains:
                self._detach(slot)
        idle = self._chains.keys() - wishes.keys()
        self._wasteful_steps = self._wasteful_steps + 1 if len(idle) > len(wishes) else 0
        if self._wasteful_steps >= _PATIENCE_STEPS:
            for slot in idle:
                self._detach(slot)
        return self._chains

    def candidates(self, batch_row: int) -> Candidates:
        """Returns views of a row's top ids and logits. Raises `NoTokenAllowed` if it has none."""
        logits: Any = llama_cpp.llama_get_sampled_logits_ith(self._handle, batch_row)
        if not logits:
            raise NoTokenAllowed
        ids: Any = llama_cpp.llama_get_sampled_candidates_ith(self._handle, batch_row)
        # It is the whole row on a device that has no top-k.
        shape = (llama_cpp.llama_get_sampled_logits_count_ith(self._handle, batch_row),)
        return np.ctypeslib.as_array(ids, shape), np.ctypeslib.as_array(logits, shape)

    def _attach(self, slot: int) -> None:
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(self._count))
        if llama_cpp.llama_set_sampler(self._handle, slot, chain):
            self._chains[slot] = chain
        else:
            llama_cpp.llama_sampler_free(chain)

    def _detach(self, slot: int) -> None:
        nothing: Any = None
        llama_cpp.llama_set_sampler(self._handle, slot, nothing)
        llama_cpp.llama_sampler_free(self._chains.pop(slot))  # one cannot be attached twice
