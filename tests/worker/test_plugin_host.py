"""Hooks and tensor callbacks around the real `llama_decode`."""

import numpy as np
import pytest

from tests.support import plugins
from tests.support.tiny_models import write_gguf
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.errors import TensorCallback, VetoedByDecodeHook
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context
from tokenloom.worker.plugins import Plugin
from tokenloom.worker.plugins.host import PluginHost, TensorTap


def host_for(path, plugin):
    model, tap = Model(path, None), TensorTap([plugin])
    context = open_context(model, WorkerConfig(kv_tokens=256, max_seqs=4), tap)
    return PluginHost(context, [plugin], tap, model.is_recurrent)


def batch_of(**prompts):
    batch = Batch()
    for slot, (rid, tokens) in enumerate(prompts.items()):
        batch.add(slot, 0, tokens, outputs=1)
        batch.owners[slot] = rid
    return batch


class Recorder(Plugin):
    tensors = ("l_out-0", "result_norm")

    def __init__(self):
        self.seen = {}

    def on_tensor(self, tensor):
        for rid, position, values in zip(
            tensor.rows.request_ids, tensor.rows.positions, tensor.values, strict=True
        ):
            self.seen[tensor.name, rid, position] = values


@pytest.mark.parametrize("token", [plugins.VETO_BEFORE, plugins.VETO_AFTER])
def test_a_veto_has_code_minus_four(tiny_model, token):
    with pytest.raises(VetoedByDecodeHook) as caught:
        host_for(tiny_model, plugins.Trap()).decode(batch_of(a=plugins.springing(token)))
    assert caught.value.code == -4


@pytest.mark.parametrize("token", [plugins.BREAK, plugins.BREAK_AND_VETO])
def test_a_callbacks_failure_is_chained_and_wins_over_a_veto(tiny_model, token):
    with pytest.raises(TensorCallback) as caught:
        host_for(tiny_model, plugins.Trap()).decode(batch_of(a=plugins.springing(token)))
    error = caught.value
    assert isinstance(error.failure, ZeroDivisionError) and error.__cause__ is error.failure
    assert error.tensor == "l_out-0"


@pytest.mark.parametrize("architecture", ["llama", "mamba", "lfm2"])
def test_each_row_is_named_for_its_own_request_and_position(tmp_path, architecture):
    path = write_gguf(tmp_path / "model.gguf", architecture)
    prompts = {"a": [1, 2, 3, 4, 5], "b": [6], "c": [7, 8, 9]}
    together, alone = Recorder(), Recorder()
    host_for(path, together).decode(batch_of(**prompts))
    for rid, tokens in prompts.items():
        host_for(path, alone).decode(batch_of(**{rid: tokens}))
    assert together.seen.keys() == alone.seen.keys() and len(together.seen) == 9 + 3
    for key, values in together.seen.items():
        np.testing.assert_allclose(values, alone.seen[key], atol=1e-3, rtol=1e-3)
