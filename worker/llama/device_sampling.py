"""llama.cpp's on-device sampling, used only to pick each row's likeliest tokens."""

from typing import Any

import llama_cpp
import numpy as np

from tokenloom.worker.llama.context import Context
from tokenloom.worker.sampling.sampler import MAX_CANDIDATES, Candidates, NoTokenAllowed


class TopTokensOnDevice:
    """The draw itself stays on the host, so a seed gives the same text either way."""

    def __init__(self, context: Context) -> None:
        self._handle = context.handle
        self._count = min(MAX_CANDIDATES, context.vocabulary_size)
        self._chains: dict[int, Any] = {}

    def use_for(self, slot: int, wanted: bool) -> bool:
        """Each change rebuilds the graph, so a slot stays as it is until a request differs."""
        if wanted and slot not in self._chains:
            chain = llama_cpp.llama_sampler_chain_init(
                llama_cpp.llama_sampler_chain_default_params()
            )
            llama_cpp.llama_sampler_chain_add(
                chain, llama_cpp.llama_sampler_init_top_k(self._count)
            )
            if llama_cpp.llama_set_sampler(self._handle, slot, chain):
                self._chains[slot] = chain
            else:
                llama_cpp.llama_sampler_free(chain)
        elif not wanted and slot in self._chains:
            nothing: Any = None
            llama_cpp.llama_set_sampler(self._handle, slot, nothing)
            llama_cpp.llama_sampler_free(self._chains.pop(slot))  # one cannot be attached twice
        return slot in self._chains

    def candidates(self, batch_row: int) -> Candidates:
        logits: Any = llama_cpp.llama_get_sampled_logits_ith(self._handle, batch_row)
        if not logits:
            raise NoTokenAllowed
        ids: Any = llama_cpp.llama_get_sampled_candidates_ith(self._handle, batch_row)
        # It is the whole row on a device that has no top-k.
        shape = (llama_cpp.llama_get_sampled_logits_count_ith(self._handle, batch_row),)
        return np.ctypeslib.as_array(ids, shape), np.ctypeslib.as_array(logits, shape)
