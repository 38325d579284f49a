"""ggml's AMX kernels: they work as `make setup` builds them, and a broken build kills no worker."""

import os
from ctypes import c_int

import pytest

from benchmarks.random_model import SHAPES, write_random_model
from tokenloom.models.llama.library import c_function

pytestmark = pytest.mark.skipif(
    not c_function("ggml_cpu_has_amx_int8", c_int)(), reason="this build of ggml has no AMX kernels"
)

CRASH_THE_TRIAL = """
import signal, sys
if sys.orig_argv[-1].endswith(".amx"):
    from tokenloom.worker.kernels.graph import Graph
    Graph.compute = lambda *_, **__: signal.raise_signal(signal.SIGILL)
"""


@pytest.mark.parametrize("is_broken", [False, True])
def test_weights_go_to_amx_only_if_it_works(cluster, tmp_path, monkeypatch, is_broken):
    if is_broken:
        (tmp_path / "sitecustomize.py").write_text(CRASH_THE_TRIAL)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TOKENLOOM_LOG_LEVEL", "debug")
    cluster.serve(write_random_model(tmp_path / "small.gguf", SHAPES["small"]), "--kernels=stock")
    cluster.ready()
    answer = cluster.client.generate(list(range(300, 340)), max_new_tokens=4, ignore_eos=True)
    assert answer.completion_tokens == 4
    assert ("AMX model buffer size" in cluster.log) != is_broken
    assert ("AMX kernels are not in use" in cluster.log) == is_broken
