"""Batches that llama.cpp rejects or would abort on, against the real library."""

import pytest

from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.errors import NoKvCacheSlot, NTokensZero, Unknown
from tokenloom.worker.llama import sizing
from tokenloom.worker.llama.model import Model


@pytest.fixture(scope="module")
def model(tiny_model):
    return Model(tiny_model, None)


@pytest.fixture
def context(model):
    opened = sizing.open_context(model, WorkerConfig(kv_tokens=256, max_seqs=2, batch_tokens=200))
    yield opened
    opened.close()


def batch_of(slot=0, start=0, tokens=(1,), outputs=1):
    batch = Batch()
    batch.add(slot, start, list(tokens), outputs)
    return batch


def test_an_empty_batch(context):
    with pytest.raises(NTokensZero):
        context.decode(Batch())


def test_a_full_cache_refuses_until_a_slot_is_wiped(context):
    context.decode(batch_of(0, tokens=[1] * 200))
    with pytest.raises(NoKvCacheSlot):
        context.decode(batch_of(1, tokens=[1] * 200))
    context.memory.remove(0)
    assert context.decode(batch_of(1, tokens=[1] * 200)).shape == (1, 260)


@pytest.mark.parametrize(
    "bad",
    [
        {"tokens": [260]},
        {"tokens": [-2]},
        {"slot": 300},
        {"slot": -1},
        {"start": -1},
        {"tokens": [1] * 201},
        {"tokens": [1] * 200, "outputs": 200},
    ],
    ids=lambda bad: str(bad)[:30],
)
def test_an_invalid_batch_raises_and_leaves_the_context_usable(context, bad):
    expected = context.decode(batch_of(1)).copy()
    with pytest.raises(Unknown) as caught:
        context.decode(batch_of(**bad))
    assert caught.value.code == -1
    assert context.decode(batch_of(0)) == pytest.approx(expected, abs=1e-4)


def test_wiping_an_unknown_slot_is_refused(context):
    with pytest.raises(ValueError, match="sequence id"):
        context.memory.remove(999)
