"""Cases of `benchmarks.gpu_check` on RPC devices, and that they notice a model on the CPU."""

import json
import os
from importlib import import_module

import pytest

from benchmarks.gpu_cases import Case, Runner
from benchmarks.random_model import SHAPES, write_random_model
from tokenloom.worker.llama.devices import backends, find_gpus

pytestmark = pytest.mark.skipif(
    "RPC" not in backends() or bool(find_gpus()), reason="it needs the RPC back end, and no GPU"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random") / "small.gguf", SHAPES["small"])


def run(folder, *arguments, devices=1):
    """Whether the case passed, its rows of figures, and its log."""
    passed = Runner(folder, os.environ, 120, "rpc").run(Case("it", 120, arguments, devices=devices))
    rows = list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))
    return passed, rows[:-1], (folder / "log.txt").read_text()


@pytest.mark.parametrize("step", ["families", "race", "kill", "costs"])
def test_the_slower_steps_still_import(step):
    assert import_module(f"benchmarks.gpu_{step}").__doc__.startswith("A case of")


def test_overhead_times_steps_on_the_device(model, tmp_path):
    passed, rows, log = run(tmp_path, "-m", "benchmarks.gpu_overhead", model, "host", "4")
    assert passed and len(rows) == 4, log
    assert all(0 <= row["hidden_ms"] < row["decode_ms"] < row["step_ms"] for row in rows)


def test_offload_splits_the_layers(model, tmp_path):
    passed, (placement, *steps), log = run(tmp_path, "-m", "benchmarks.gpu_offload", model)
    assert passed and placement["device"].startswith("2 of 3 layers on the GPU (127.0.0.1:"), log
    assert len(steps) == 4


@pytest.mark.parametrize("devices", [1, 0])
def test_the_workers_tests_pass_only_on_the_device(tmp_path, devices):
    arguments = ["-m", "pytest", "-pbenchmarks.gpu_tests", f"--basetemp={tmp_path / 'temp'}"]
    arguments += ["tests/worker/test_context.py::test_an_empty_batch"]
    passed, (counts,), log = run(tmp_path, *arguments, devices=devices)
    assert passed == counts["passed"] == devices, log
    assert ("layers on the CPU" in log) == (not devices)
