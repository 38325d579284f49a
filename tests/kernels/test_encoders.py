"""What an encoder needs of the kernels, on every instruction set, against NumPy."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.kernels.host import tensor
from tests.kernels.test_attention import Step
from tests.kernels.test_products import noise, product

GELU, SILU = (np.int32(number).view(np.float32) for number in (8, 10))  # in ggml's numbering
SHAPES = [(1, 1, 1, 1), (1, 1, 5, 37), (1, 3, 2, 64)]


def test_halves_are_multiplied_about_as_exactly_as_they_are_stored(host):
    host.round_halves()
    for outputs, rows, width in [(1, 1, 1), (33, 2, 37), (7, 13, 384), (64, 31, 130)]:
        weights, x = noise(outputs, width), noise(rows, width) * 1000
        weights[0], x[-1, 0] = 0, 1e5  # a dead row, and an outlier
        weights, x = tensor(weights, Type.F16), tensor(x)
        lengths = [np.linalg.norm(each.values[0, 0], axis=1) for each in (x, weights)]
        error = product(host, weights, x) - x.values @ weights.values[0, 0].T
        assert (np.abs(error) <= 1e-4 * np.outer(*lengths)).all()


def test_rows_that_point_the_same_way_do_not_overflow(host):
    host.round_halves()
    for width in (1, 2, 3, 4096):
        x = np.array([[1.0], [-1.0]]) * np.ones(width)
        got = product(host, tensor(x, Type.F16), tensor(x))
        np.testing.assert_allclose(got[0, 0], x @ x.T, rtol=2e-3)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gelu_and_layer_norm(host, shape):
    x = noise(*shape) * 3 + 1
    x.flat[-1], x.flat[0] = 300, -300
    gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    got = host.compute("unary", shape, tensor(x), parameters=(GELU, 0, 0))
    np.testing.assert_allclose(got, gelu, rtol=1e-5, atol=1e-5)
    assert host.compute("unary", shape, tensor(x), parameters=(SILU, 0, 0)) is None

    norm = (x - x.mean(3, keepdims=True)) / np.sqrt(x.var(3, keepdims=True) + 1e-3)
    got = host.compute("norm", shape, tensor(x), parameters=(1e-3, 0, 0))
    np.testing.assert_allclose(got, norm, atol=1e-5)


@pytest.mark.parametrize(("tokens", "cells"), [(1, 1), (9, 9), (70, 133)])
def test_attention_without_a_mask_sees_every_cell(host, tokens, cells):
    step = Step(np.ones((1, tokens, cells), bool))
    sources, shape = (step.q, step.k, step.v), (1, tokens, 4, 32)
    got = host.compute("flash_attn_ext", shape, *sources, parameters=(32**-0.5, 0, 0))
    np.testing.assert_allclose(got, step.expected(), atol=2e-5)
