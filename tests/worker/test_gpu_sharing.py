"""Which GPUs count, and how the workers of `serve` divide them."""

from pathlib import Path

import pytest

from tokenloom.launch import worker_plans
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama import devices
from tokenloom.worker.startup import gpu_sharing

GIB = 1 << 30
CPU, DISCRETE, INTEGRATED = 0, 1, 2


@pytest.fixture
def machine(monkeypatch):
    """Stands in for ggml's devices, given as (back end, type). Each has 18 of 24 GiB free."""
    asked = []

    def have(*listed):
        monkeypatch.setattr(devices, "_count", lambda: len(listed))
        monkeypatch.setattr(devices, "_type", lambda n: listed[n][1])
        monkeypatch.setattr(devices, "_name", lambda n: f"{listed[n][0]}{n}".encode())
        monkeypatch.setattr(devices, "_backend_name", lambda n: listed[n][0].encode())
        return asked

    def device_memory(handle):
        asked.append(handle)
        return devices.DeviceMemory(18 * GIB, 24 * GIB)

    for name, function in {"_device": int, "_backend_of": int, "_description": bytes}.items():
        monkeypatch.setattr(devices, name, function)
    monkeypatch.setattr(devices, "device_memory", device_memory)
    return have


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([("Vulkan", INTEGRATED), ("Vulkan", DISCRETE), ("CPU", CPU)], {"Vulkan1": False}),
        ([("Vulkan", INTEGRATED), ("CPU", CPU)], {"Vulkan0": True}),
        ([("CUDA", DISCRETE), ("Vulkan", DISCRETE)], {"CUDA0": False}),
        ([("MTL", DISCRETE)], {"MTL0": True}),
        ([("CPU", CPU)], {}),
    ],
)
def test_which_gpus_count_and_which_share_the_hosts_memory(machine, listed, expected):
    machine(*listed)
    assert {gpu.name: gpu.is_unified for gpu in devices.find_gpus()} == expected


def test_finding_ones_own_gpu_asks_no_other_for_its_memory(machine):
    asked = machine(*[("CUDA", DISCRETE)] * 4)
    (gpu,) = devices.find_gpus(WorkerConfig(device=" cuda2 "))
    assert gpu.memory().total == 24 * GIB and asked == [2]


@pytest.mark.parametrize(
    ("gpus", "needed", "workers", "expected"),
    [
        (4, 1, None, ["0", "1", "2", "3"]),
        (4, 2, None, ["01", "23"]),
        (5, 2, None, ["01", "234"]),
        (4, 3, None, ["0123"]),
        (2, 9, None, ["01"]),
        (4, 1, 2, ["01", "23"]),
        (2, 2, 2, ["0", "1"]),
        (2, 1, 3, ["0", "1", "0"]),
        (0, 1, 2, []),
    ],
)
def test_each_worker_gets_its_own_gpus(machine, monkeypatch, gpus, needed, workers, expected):
    machine(*[("CUDA", DISCRETE)] * gpus)
    monkeypatch.setattr(gpu_sharing, "fits_on_gpus", lambda _, c: len(c.device_names) >= needed)
    plans = gpu_sharing.share_gpus(Path(), WorkerConfig(), workers)
    assert [plan["device"].replace("CUDA", "").replace(",", "") for plan in plans] == expected
    shares = [1 if expected.count(own) == 1 else 18 / 24 / 2 for own in expected]
    assert [plan["gpu_share"] for plan in plans] == shares


@pytest.mark.parametrize("given", [{"tensor_split": "1,1"}, {"split_mode": "none", "main_gpu": 1}])
def test_a_placement_that_was_given_is_shared_by_all(machine, given):
    machine(*[("CUDA", DISCRETE)] * 2)
    assert gpu_sharing.share_gpus(Path(), WorkerConfig(**given), None) == [{"gpu_share": 1}]
    assert gpu_sharing.share_gpus(Path(), WorkerConfig(**given), 3) == [{"gpu_share": 0.25}] * 3


def test_workers_get_equal_parts_of_the_host(monkeypatch, tmp_path):
    monkeypatch.setattr("tokenloom.runtime.hardware.available_memory", lambda: 16 * GIB)
    monkeypatch.setattr(worker_plans, "decoding_threads", lambda: 8)
    plans = worker_plans.plan_workers(tmp_path / "none.gguf", 2, WorkerConfig(memory_share=0.5))
    assert [(plan.threads, plan.kv_host_mb) for plan in plans] == [(4, 1024)] * 2
