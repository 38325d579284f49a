import os

import pytest

from tests.support.processes import run_cli
from tokenloom.doctor import Card, check_fit, check_gpus
from tokenloom.models.llama.footprint import Footprint, measure_footprint
from tokenloom.worker.llama.devices import Gpu, backends

GIB = 1 << 30
EIGHT_B = Footprint(5 * GIB, 32, 131_072, 128 << 10)


@pytest.mark.skipif(backends() != ["CPU"], reason="it needs a build without a GPU back end")
def test_an_unused_gpu_gets_the_command_that_fixes_it(tmp_path, tiny_model):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    result = run_cli("doctor", tiny_model, env=os.environ | {"PATH": str(tmp_path)})
    assert result.returncode == 1 and "with the back ends CPU" in result.stdout
    assert "NVIDIA L4 is present but unused" in result.stdout and "fits in memory" in result.stdout
    assert "make setup BACKEND=cuda" in result.stdout and "-DGGML_CUDA=ON" in result.stdout


def test_a_models_needs_come_from_its_header(f32_model):
    # 30 layers, 3 KV heads of 64, keys and values, 4 bytes each
    assert measure_footprint(f32_model)[1:] == (30, 8192, 30 * 3 * 64 * 2 * 4)
    result = run_cli("doctor", f32_model, "--kv-tokens=16000000")
    assert result.returncode == 1 and "does not fit" in result.stdout


@pytest.mark.parametrize(
    ("built", "used", "card", "fix"),
    [
        (["CPU"], [], None, None),
        (["CUDA", "CPU"], [Gpu("L4", GIB)], Card("L4", "CUDA"), None),
        (["CUDA", "CPU"], [], Card("L4", "CUDA"), "CUDA_VISIBLE_DEVICES"),
        (["CPU"], [], Card("L4", "CUDA", has_driver=False), "driver"),
        (["CPU"], [], Card("Apple silicon", "MTL"), "BACKEND=metal"),
        (["CPU"], [], Card("an AMD GPU", "ROCm"), "-DGGML_HIP=ON"),
    ],
)
def test_each_reason_for_an_unused_gpu_has_its_fix(built, used, card, fix):
    found = check_gpus(built, used, [card] if card else []).fix
    assert fix in found if fix else found is None


@pytest.mark.parametrize(
    ("kv_tokens", "gpu_gib", "host_gib", "fix"),
    [
        (None, 0, 16, None),
        (None, 24, 2, None),
        (131_072, 0, 10, "--kv-tokens 32768"),
        (None, 4, 16, "--gpu-layers 13"),
        (None, 4, 2, "use a smaller model"),
    ],
)
def test_a_model_that_does_not_fit_gets_the_flag_that_helps(kv_tokens, gpu_gib, host_gib, fix):
    gpus = [Gpu("L4", gpu_gib * GIB)] if gpu_gib else []
    found = check_fit(EIGHT_B, kv_tokens, gpus, host_gib * GIB).fix
    assert found.startswith(fix) if fix else found is None
