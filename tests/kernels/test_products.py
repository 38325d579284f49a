"""Matrix products on every instruction set, against NumPy."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.kernels.host import from_bytes, tensor
from tokenloom.worker.kernels.extension import WEIGHT_TYPES

each_type = pytest.mark.parametrize("kind", [Type[name] for name in WEIGHT_TYPES], ids=WEIGHT_TYPES)


def noise(*shape):
    return np.random.RandomState(sum(shape)).randn(*shape)


def block_of(kind):
    return gguf.GGML_QUANT_SIZES[kind][0]


def width_for(kind):
    return {1: 37, 32: 96, 256: 512}[block_of(kind)]


def rounded(x, kind):
    """Activations as bytes, with a scale for each block of the weights."""
    if block_of(kind) == 1:
        return x.astype(float)
    blocks = x.reshape(-1, block_of(kind))
    top = np.abs(blocks).max(axis=1, keepdims=True)
    integers = np.rint(blocks * (np.float32(127) / np.where(top, top, 1)))
    return (integers.astype(float) * top / 127).reshape(x.shape)


def product(host, weights, x, **options):
    shape = (*x.values.shape[:3], weights.values.shape[2])
    return host.compute("mul_mat", shape, weights, x, **options)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def assert_product(host, weights, x, **options):
    expected = rounded(x.values, weights.kind) @ weights.values[0, 0].T
    assert_close(product(host, weights, x, **options), expected)


@each_type
def test_odd_shapes(host, kind):
    for outputs, rows, threads in [(1, 1, 1), (33, 2, 2), (7, 3, 5), (47, 11, 3), (64, 31, 2)]:
        weights, x = tensor(noise(outputs, width_for(kind)), kind), noise(rows, width_for(kind))
        x[-1, :32] = 0
        assert_product(host, weights, tensor(x), threads=threads)


@each_type
def test_the_largest_weights_and_activations_do_not_overflow(host, kind):
    """Every byte of a row is the same, so each code meets every sign at its full size."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    patterns = [0x00, 0x11, 0x77, 0x7F, 0x80, 0x88, 0xFF] if block > 1 else [0x11, 0x77, 0x88]
    rows = np.repeat(np.array(patterns, np.uint8), 256 // block * size).reshape(-1, size)
    scales = {Type.Q4_K: [0, 2], Type.Q5_K: [0, 2], Type.Q6_K: [size - 2]}.get(kind, [0])
    if kind == Type.MXFP4:
        rows[:, 0] = 127
    elif block > 1:
        for at in scales:
            rows[:, at : at + 2] = np.array([0.5], np.float16).view(np.uint8)
    if kind == Type.Q6_K:
        rows[:, size - 18 : size - 2] = 0x80
    weights = from_bytes(rows.reshape(1, 1, len(patterns), -1), kind)
    signs = np.array([np.ones(256), -np.ones(256), np.resize([1, 1, -1, -1], 256)])
    for count in (1, 12):  # with many rows, some types are unpacked first
        assert_product(host, weights, tensor(np.tile(signs, (count, 1))))


@each_type
def test_a_row_does_not_depend_on_its_neighbours(host, kind):
    weights, x = tensor(noise(19, width_for(kind)), kind), noise(37, width_for(kind))
    x[5] = np.inf
    whole = product(host, weights, tensor(x))[0, 0]
    for count in range(1, 8):
        some = product(host, weights, tensor(x[-count:]), threads=count)[0, 0]
        np.testing.assert_array_equal(some, whole[-count:])
        assert np.isfinite(some).all()


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.F16])
def test_strided_rows_and_more_than_fit_the_cache(host, kind):
    assert_product(host, tensor(noise(5, 64), kind), tensor(noise(2, 3, 5, 64)).swapped(1, 2))
    assert_product(host, tensor(noise(3, 4096), kind), tensor(noise(131, 4096)))
    assert_product(host, tensor(noise(700, 32), kind), tensor(noise(259, 32)))


@each_type
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 1), (23, 1), (9, 3)])
def test_experts(host, kind, tokens, inputs):
    weights = tensor(noise(6, 21, width_for(kind)), kind)
    x = tensor(noise(tokens, inputs, width_for(kind)))
    chosen = np.random.RandomState(0).choice([-1, 0, 0, 0, 0, 1, 3, 5], (tokens, 3))  # -1 is none
    got = host.compute("mul_mat_id", (tokens, 3, 21), weights, x, tensor(chosen, Type.I32))
    matrices = weights.values[0][chosen] * (chosen >= 0)[..., None, None]
    assert_close(got, (matrices @ rounded(x.values, kind)[0, ..., None])[..., 0])


@each_type
def test_embeddings_come_back_from_our_layout(host, kind):
    weights, ids = tensor(noise(35, width_for(kind)), kind), [34, 0, 17, 17, 8]
    got = host.compute("get_rows", (5, width_for(kind)), weights, tensor(ids, Type.I32))
    assert_close(got, weights.values[0, 0, ids])
