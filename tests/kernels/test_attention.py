"""Attention on every instruction set, against NumPy."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.kernels.host import tensor


class Step:
    """`sees[slice, token, column]`, where a column is a cell or an entry of the slice's list."""

    def __init__(self, sees, lists=None, heads=(4, 2), sizes=(32, 32), kind=Type.F16, streams=1):
        rng = np.random.RandomState(sees.size)
        slices, tokens, columns = sees.shape
        cells = columns if lists is None else lists.max() + 1
        # As llama.cpp has them: a token's or a cell's heads lie side by side.
        self.q = tensor(rng.randn(slices, tokens, heads[0], sizes[0]) * 2).swapped(1, 2)
        self.k, self.v = (
            tensor(rng.randn(streams, cells, heads[1], size), kind).swapped(1, 2) for size in sizes
        )
        self.mask = np.where(sees, 0, -np.inf)[:, None]
        self.lists, self.sinks, self.cap, self.alibi = lists, None, 0, 0

    def run(self, host, threads=3):
        slices, heads, tokens, size = self.q.values.shape
        return host.compute(
            *("flash_attn_ext", (slices, tokens, heads, self.v.values.shape[3])),
            *(self.q, self.k, self.v, tensor(self.mask, Type.F16)),
            None if self.sinks is None else tensor(self.sinks),
            None if self.lists is None else tensor(self.lists, Type.I32),
            parameters=(size**-0.5, self.alibi, self.cap),
            threads=threads,
        )

    def expected(self):
        q = self.q.values.astype(float)
        k, v = (t.values.repeat(q.shape[1] // t.values.shape[1], axis=1) for t in (self.k, self.v))
        if self.lists is not None:
            k, v = (each[0][:, self.lists].swapaxes(0, 1) for each in (k, v))
        scores = q @ k.swapaxes(2, 3) * q.shape[3] ** -0.5
        if self.cap:
            scores = np.tanh(scores / self.cap) * self.cap
        weights = np.exp(scores + self.mask)
        total = weights.sum(axis=3, keepdims=True)
        if self.sinks is not None:
            total += np.exp(self.sinks)[:, None, None]
        return (weights @ v / np.where(total, total, 1)).swapaxes(1, 2)

    def check(self, host, threads=3):
        np.testing.assert_allclose(self.run(host, threads), self.expected(), rtol=0, atol=2e-5)


def causal(tokens, before):
    return np.tri(tokens, before + tokens + 3, before, dtype=bool)[None]


def prefix_tree(rng, sequences):
    """Each sequence's cells. It branches off an earlier one anywhere, and the pool is shuffled."""
    free, paths = iter(rng.permutation(90 * sequences).tolist()), [[]]
    for _ in range(sequences):
        parent = paths[rng.randint(len(paths))]
        own = [next(free) for _ in range(rng.randint(3, 90))]
        paths.append(parent[: rng.randint(len(parent) + 1)] + own)
    return paths[1:]


@pytest.mark.parametrize(
    ("heads", "sizes", "kind"),
    [
        *[((2, 1), (size, size), Type.F16) for size in (16, 64, 80, 96, 112, 128, 256)],
        *[((2, 1), (size, size), Type.Q8_0) for size in (32, 96, 128)],
        *[((n, m), (32, 32), Type.F16) for n, m in [(3, 3), (9, 3), (5, 1), (14, 2), (16, 1)]],
        ((2, 1), (192, 128), Type.F16),
        ((2, 1), (576, 512), Type.F16),
    ],
    ids=str,
)
def test_head_sizes_groups_and_caches(host, heads, sizes, kind):
    for tokens, before in [(1, 0), (1, 70), (2, 17), (9, 60)]:
        Step(causal(tokens, before), heads=heads, sizes=sizes, kind=kind).check(host)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_long_prompts_and_contexts_on_any_number_of_threads(host, threads):
    Step(causal(131, 5), heads=(2, 1), sizes=(16, 16)).check(host, threads)
    Step(causal(1, 700), heads=(3, 3), sizes=(16, 16)).check(host, threads)


@pytest.mark.parametrize(("sequences", "tokens"), [(2, 1), (7, 3), (67, 1)])
def test_a_tree_of_prefixes_as_lists_and_as_one_mask(host, sequences, tokens):
    paths = prefix_tree(np.random.RandomState(sequences), sequences)
    lists = np.full((sequences, max(map(len, paths)) + 2), -1)
    listed = np.zeros((sequences, tokens, lists.shape[1]), bool)
    pooled = np.zeros((sequences, tokens, 90 * sequences), bool)
    for number, path in enumerate(paths):
        lists[number, : len(path)] = sorted(path)
        for token in range(tokens):
            seen = path[: len(path) - tokens + token + 1]
            listed[number, token], pooled[number, token, seen] = np.isin(lists[number], seen), True
    Step(listed, lists, sizes=(16, 16)).check(host)
    Step(pooled.reshape(1, sequences * tokens, -1), sizes=(16, 16)).check(host)


def test_a_window_separate_streams_and_any_mask_at_all(host):
    Step(causal(40, 50) & ~np.tri(40, 93, 30, dtype=bool)).check(host)
    anything = np.random.RandomState(0).rand(3, 5, 77) < 0.4
    anything[1, 2] = False
    Step(anything, streams=3).check(host)


@pytest.mark.parametrize("tokens", [1, 12])
def test_sinks_and_a_soft_cap(host, tokens):
    step = Step(causal(tokens, 300))
    step.sinks = np.array([-3.0, 0.0, 4.0, 40.0])
    step.check(host)
    step.cap = 3.0
    step.check(host)


@pytest.mark.parametrize("tokens", [2, 8])
def test_one_sequences_infinity_does_not_reach_another(host, tokens):
    step = Step(causal(tokens, 20))
    expected = step.expected()
    for name in ("k", "v"):
        values = getattr(step, name).values.swapaxes(1, 2).copy()
        values[:, 20 + tokens - 1 :] = np.inf
        setattr(step, name, tensor(values, Type.F16).swapped(1, 2))
    np.testing.assert_allclose(step.run(host)[:, :-1], expected[:, :-1], atol=2e-5)


def test_what_it_does_not_handle_is_left_to_ggml(host):
    biased, alibi, per_head = (Step(causal(3, 9)) for _ in range(3))
    biased.mask[0, 0, 1, 2] = -0.5
    alibi.alibi = 8
    per_head.mask = per_head.mask.repeat(4, axis=1)
    others = Step(causal(3, 9), sizes=(40, 40)), Step(causal(3, 9), kind=Type.Q4_0)
    assert [step.run(host) for step in (biased, alibi, per_head, *others)] == [None] * 5
