import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.protocol.options import GenerationOptions
from tokenloom.worker.sampling.sampler import NoTokenAllowed, Sampler, top_ids
from tokenloom.worker.sampling.stages import Setup, make_stages

SIZE = 3001
SAMPLER = Sampler(SIZE)
LOGITS = (np.random.RandomState(1).randn(SIZE) * 2.5).astype(np.float32)
MODES = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.5, "top_k": 20},
    {"top_k": 400},
    {"top_p": 0.6},
    {"top_p": 0.05, "temperature": 3.0},
    {"min_p": 0.1},
    {"top_p": 0.5, "min_p": 0.02},
    {"top_k": 50, "top_p": 0.7, "min_p": 0.05, "temperature": 1.2},
    {"top_k": 300, "top_p": 0.8, "temperature": 2.0},
]


def by_sorting(params):
    order = np.argsort(-LOGITS)
    weights = np.exp((LOGITS[order] - LOGITS.max()).astype(float) / params.temperature)
    if params.top_k > 0:
        weights[params.top_k :] = 0
    weights *= (weights.cumsum() - weights < params.top_p * weights.sum()) & (
        weights >= params.min_p
    )
    return (weights / weights.sum())[np.argsort(order)]


def draws(params, count, logits=LOGITS, seed=7):
    return [SAMPLER.sample(logits, params, seed, position) for position in range(count)]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_draws_follow_the_distribution_that_sorting_gives(mode):
    params = GenerationOptions(**mode)
    count = 4000
    expected = by_sorting(params) * count
    observed = np.bincount(draws(params, count), minlength=SIZE)
    assert not observed[expected == 0].any()
    # Chi-squared, with the rare tokens pooled.
    common = expected >= 5
    expected, observed = (np.append(x[common], x[~common].sum()) for x in (expected, observed))
    chi_squared = ((observed - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert chi_squared < len(expected) + 4 * np.sqrt(2 * len(expected))


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_draw_depends_on_seed_and_position_and_not_on_rounding(mode):
    params = GenerationOptions(**mode)
    rounded = LOGITS + np.random.RandomState(2).randn(SIZE).astype(np.float32) * 1e-5
    first = draws(params, 200)
    assert draws(params, 200, rounded) == first != draws(params, 200, seed=8)
    assert Sampler(SIZE).sample(LOGITS, params, 7, 123) == first[123]


@pytest.mark.parametrize(
    "mode",
    [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 2e-6}],
    ids=str,
)
def test_extremes_are_greedy(mode):
    assert set(draws(GenerationOptions(**mode), 20)) == {LOGITS.argmax()}


@pytest.mark.parametrize("mode", [*MODES, {"temperature": 0}], ids=str)
def test_banned_tokens_are_never_drawn_and_broken_logits_are_an_error(mode):
    params = GenerationOptions(**mode)
    logits = np.full(SIZE, -np.inf, np.float32)
    with pytest.raises(NoTokenAllowed):
        draws(params, 1, logits)
    logits[[5, SIZE - 1]] = 0
    assert set(draws(params, 30, logits)) <= {5, SIZE - 1}
    for broken in (np.nan, np.inf):
        logits[9] = broken
        with pytest.raises(NoTokenAllowed):
            draws(params, 1, logits)


@given(st.integers(1, 5000), st.integers(1, 256), st.integers(1, 10**6), st.integers(0, 99))
def test_top_ids_agree_with_sorting(size, k, levels, seed):
    logits = np.random.RandomState(seed).randint(levels, size=size).astype(np.float32)
    ids = top_ids(logits, k)
    assert logits[ids].tolist() == sorted(logits.tolist(), reverse=True)[:k]
    assert len(set(ids.tolist())) == len(ids)


def adjusted(generated, **mode):
    logits = np.array([2, -2, 4, 4, 1] + [0] * 200, np.float32)
    for stage in make_stages(Setup(GenerationOptions(**mode), prompt=[0, 1, 1], stop_ids=[4])):
        for token in generated:
            stage.record(token)
        stage.apply(logits)
    return logits.tolist()


def test_penalties_and_bias():
    assert adjusted([2, 2], repetition_penalty=2)[:5] == [1, -4, 2, 4, 1]
    assert adjusted([2, 2, 3], frequency_penalty=0.5)[:5] == [2, -2, 3, 3.5, 1]
    assert adjusted([2, 2, 3], presence_penalty=0.5)[:5] == [2, -2, 3.5, 3.5, 1]
    assert adjusted([], logit_bias={"3": -1.5})[:5] == [2, -2, 4, 2.5, 1]
    assert adjusted(range(5, 205), presence_penalty=1)[5:] == [-1] * 200
    assert np.isfinite(adjusted([2], repetition_penalty=1e-300)).all()


def test_stop_tokens_are_banned_until_min_new_tokens():
    assert [adjusted([2] * n, min_new_tokens=2)[4] for n in range(3)] == [-np.inf, -np.inf, 1]
