import os
import re

import pytest

from tests.support.processes import run_cli
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.launch.doctor import Card, check_gpus
from tokenloom.models.llama.library import cpu_device
from tokenloom.worker.llama.devices import Gpu, backends

L4 = Gpu("CUDA0", "L4", "CUDA", handle=cpu_device())


@pytest.mark.skipif(
    set(backends()) - {"RPC"} != {"CPU"}, reason="it needs a build without a GPU back end"
)
def test_an_unused_gpu_gets_the_command_that_fixes_it(tmp_path, tiny_model):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    result = run_cli("doctor", tiny_model, env=os.environ | {"PATH": str(tmp_path)})
    assert result.returncode == 1 and re.search("with the back ends .*CPU", result.stdout)
    assert "NVIDIA L4 is present but unused" in result.stdout and "fits in memory" in result.stdout
    assert "make setup BACKEND=cuda" in result.stdout and "-DGGML_CUDA=ON" in result.stdout


def test_a_cache_that_does_not_fit_gets_the_flag_that_helps(f32_model):
    result = run_cli("doctor", f32_model, "--kv-tokens=16000000", "--gpu-layers=0")
    assert result.returncode == 1 and "does not fit" in result.stdout
    assert re.search(r"fix: use --kv-tokens \d+", result.stdout)


def test_it_says_what_a_worker_then_chooses(cluster, rpc_devices):
    flags = (f"--rpc={rpc_devices[0]}", f"--device={rpc_devices[0]}", "--gpu-share=0.2")
    flags += ("--batch-tokens=32",)
    said = run_cli("doctor", DEFAULT_MODEL, *flags, check=True).stdout
    cluster.serve(DEFAULT_MODEL, *flags)
    (worker,) = cluster.ready().workers
    assert "the rest on the CPU" in worker.device and "too large for the GPU" in cluster.log
    assert f"{worker.device}, with {worker.max_seqs} slots and {worker.kv_tokens:,} KV" in said


@pytest.mark.parametrize(
    ("built", "used", "card", "fix"),
    [
        (["CPU"], [], None, None),
        (["CUDA", "CPU"], [L4], Card("L4", "CUDA"), None),
        (["CUDA", "CPU"], [], Card("L4", "CUDA"), "CUDA_VISIBLE_DEVICES"),
        (["CPU"], [], Card("L4", "CUDA", has_driver=False), "driver"),
        (["CPU"], [], Card("Apple silicon", "MTL"), "BACKEND=metal"),
        (["CPU"], [], Card("an AMD GPU", "ROCm"), "-DGGML_HIP=ON"),
    ],
)
def test_each_reason_for_an_unused_gpu_has_its_fix(built, used, card, fix):
    found = check_gpus(built, used, [card] if card else []).fix
    assert fix in found if fix else found is None
