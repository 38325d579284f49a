"""The typical-p stage, against llama.cpp's own sampler."""

import ctypes

import llama_cpp
import numpy as np
import pytest

from tokenloom.protocol.options import GenerationOptions
from tokenloom.worker.sampling.stages import Setup, make_stages


def staged(logits, **options):
    (stage,) = make_stages(Setup(GenerationOptions(**options), prompt=[]))
    stage.apply(changed := logits.copy())
    return changed


def kept_by_llama_cpp(logits, typical_p, top_k):
    rows = [(token, logit, 0) for token, logit in enumerate(logits) if logit > -np.inf]
    data = (llama_cpp.llama_token_data * len(rows))(*rows)
    candidates = llama_cpp.llama_token_data_array(data, len(rows), -1, False)
    for sampler in (
        llama_cpp.llama_sampler_init_top_k(top_k),
        llama_cpp.llama_sampler_init_typical(typical_p, 0),
    ):
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(candidates))
        llama_cpp.llama_sampler_free(sampler)
    return sorted(each.id for each in candidates.data[: candidates.size])


@pytest.mark.parametrize("top_k", [-1, 1, 40, 2500, 10**6])
@pytest.mark.parametrize("typical_p", [1e-9, 0.2, 0.9])
@pytest.mark.parametrize("spread", [1.5, 3, 8])
def test_it_keeps_the_tokens_that_llama_cpp_does(spread, typical_p, top_k):
    logits = (np.random.RandomState(1).randn(3001) * spread).astype(np.float32)
    logits[::3] = -np.inf
    changed = staged(logits, typical_p=typical_p, top_k=top_k)
    (kept,) = np.isfinite(changed).nonzero()
    assert kept.tolist() == kept_by_llama_cpp(logits, typical_p, top_k)
    assert (changed[kept] == logits[kept]).all()


@pytest.mark.parametrize(
    ("row", "kept"),
    [([1, 1, 1], [0, 1, 2]), ([0, 1e22, -1e22], [1]), ([-np.inf, -200], [1])],
    ids=str,
)
@pytest.mark.parametrize("typical_p", [1e-300, 0.5, 1 - 1e-16])
def test_ties_stay_together_and_some_token_is_always_left(row, kept, typical_p):
    changed = staged(np.array(row, np.float32), typical_p=typical_p)
    assert np.isfinite(changed).nonzero()[0].tolist() == kept


@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]], ids=str)
def test_a_broken_row_is_left_for_the_sampler_to_refuse(row):
    np.testing.assert_array_equal(staged(np.array(row, np.float32), typical_p=0.5), row)
