"""What workers choose on GPUs, tested on the CPU with the cards' memory given as numbers."""

import os
from pathlib import Path

import psutil
import pytest

from tests.support.driver import real_engine
from tests.support.processes import wait_until
from tests.support.tiny_models import write_gguf
from tokenloom import supervisor
from tokenloom.worker.cache import choice
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama import devices, sizing
from tokenloom.worker.llama.devices import GPU_SPARE_BYTES, Gpu, share_gpus
from tokenloom.worker.llama.model import Model

GIB = 1 << 30


def gpus_of(settings, count):
    config = WorkerConfig(**settings)
    if config.split_mode == "none":
        return [config.main_gpu]
    return [gpu for gpu, share in enumerate(config.gpu_shares or [1] * count) if share]


@pytest.mark.parametrize(
    ("free", "weights", "workers", "expected"),
    [
        ([24, 24], 5, 2, [[0], [1]]),
        ([24, 24], 5, 3, [[0], [1], [0]]),
        ([24] * 4, 30, 2, [[0, 2], [1, 3]]),
        ([24], 5, 2, [[0], [0]]),
        ([40, 8], 15, 2, [[0, 1], [0, 1]]),
        ([24, 24], 30, 2, []),
        ([], 5, 2, []),
    ],
)
def test_a_worker_gets_as_few_gpus_as_hold_it(free, weights, workers, expected):
    settings = share_gpus([size * GIB for size in free], weights * GIB, workers)
    assert [gpus_of(each, len(free)) for each in settings] == expected


def test_workers_on_one_gpu_leave_room_for_the_weights_of_later_ones():
    free, caches = 80 * GIB, []
    for settings in share_gpus([free], 20 * GIB, 3):
        free -= 20 * GIB + GPU_SPARE_BYTES
        caches.append(free * settings["memory_share"])
        free -= caches[-1]
    assert caches == pytest.approx([20 * GIB / 3 - GPU_SPARE_BYTES] * 3)


@pytest.mark.parametrize(("kinds", "expected"), [([2, 1, 0], ["1"]), ([2, 0], ["0"]), ([0], [])])
def test_an_integrated_gpu_counts_only_without_a_discrete_one(monkeypatch, kinds, expected):
    monkeypatch.setattr(devices, "_count", lambda: len(kinds))
    monkeypatch.setattr(devices, "_device", int)
    monkeypatch.setattr(devices, "_type", kinds.__getitem__)
    monkeypatch.setattr(devices, "_name", lambda device: b"%d" % device)
    monkeypatch.setattr(devices, "_memory", lambda *_: None)
    assert [gpu.name for gpu in devices.find_gpus()] == expected


@pytest.fixture
def two_gpus(monkeypatch):
    def share(_, workers):
        return share_gpus([24 * GIB] * 2, 5 * GIB, workers)

    monkeypatch.setattr(supervisor, "_share_gpus", share)


def test_serve_gives_workers_their_own_gpus_and_shares_the_host(two_gpus, monkeypatch):
    monkeypatch.setattr("tokenloom.hardware.available_memory", lambda: 16 * GIB)
    plans = supervisor.plan_workers(Path(), 2, WorkerConfig(memory_share=0.5))
    chosen = [(c.split_mode, c.main_gpu, c.memory_share, c.kv_host_mb) for c, _ in plans]
    assert chosen == [("none", 0, 0.5, 1024), ("none", 1, 0.5, 1024)]


@pytest.mark.parametrize(
    "given", [{"tensor_split": "1,1"}, {"split_mode": "none", "main_gpu": 1}, {"gpu_layers": 0}]
)
def test_serve_keeps_a_placement_that_was_given(two_gpus, given):
    plans = supervisor.plan_workers(Path(), 2, WorkerConfig(threads=1, **given))
    expected = [WorkerConfig(threads=1, memory_share=share, **given) for share in (0.5, 1)]
    assert [plan.in_turn for plan in plans] == expected


def test_a_model_that_is_not_there_is_left_for_a_worker_to_explain(tmp_path):
    assert len(supervisor.plan_workers(tmp_path / "none.gguf", 2, WorkerConfig())) == 2


@pytest.fixture
def hybrid_on_a_gpu(tmp_path, monkeypatch):
    """Opens contexts as if a slot took 150 MiB and a token 64 KiB, as in Qwen3.5-27B."""
    path = write_gguf(tmp_path / "model.gguf", "lfm2")
    model = Model(path, WorkerConfig(gpu_layers=0))
    model.gpu_layers = model.layers
    monkeypatch.setattr(sizing, "_measure_state", lambda *_: (64 << 10, 150 << 20))

    def open_shape(free_gib, **settings):
        monkeypatch.setattr(Model, "gpus", [Gpu("card", int(free_gib * GIB))])
        context = sizing.open_context(model, WorkerConfig(**settings))
        context.close()
        return context.shape

    return open_shape


def test_a_hybrid_model_gets_only_the_slots_that_fit(hybrid_on_a_gpu):
    small, large = hybrid_on_a_gpu(9), hybrid_on_a_gpu(60)
    assert (small.slots, large.slots) == (23, 128)
    assert 50_000 < small.kv_tokens < (7.5 * GIB - small.slots * (150 << 20)) / (64 << 10)


def test_slots_give_way_to_a_chosen_kv_size_and_chosen_slots_stay(hybrid_on_a_gpu):
    assert hybrid_on_a_gpu(9, kv_tokens=100_000).slots == 4
    assert hybrid_on_a_gpu(9, max_seqs=40).slots == 40


def test_a_restarted_worker_takes_all_that_its_death_freed(tiny_model, cluster, tmp_path):
    driver = tmp_path / "two_on_one_gpu.py"
    driver.write_text(
        "from tokenloom import cli, supervisor\n"
        "supervisor._share_gpus = lambda *_: [{'memory_share': 0.4}, {'memory_share': 1.0}]\n"
        "cli.main()\n"
    )
    addresses = ("--listen", cluster.listen, "--handshake", cluster.handshake)
    arguments = ("serve", tiny_model, *addresses, "--no-http", "--workers=2", "--kv-tokens=512")
    search = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    parent = cluster.start(*arguments, module=driver.stem, variables={"PYTHONPATH": search})

    def first_worker():
        children = psutil.Process(parent.pid).children()
        return next(child for child in children if "--engine-index=0" in child.cmdline())

    wait_until(lambda: "ready at" in cluster.log)
    assert "--memory-share=0.4" in first_worker().cmdline()
    first_worker().kill()
    wait_until(lambda: cluster.log.count("joined") == 3)
    assert "--memory-share=1.0" in first_worker().cmdline()


@pytest.mark.parametrize(
    ("architecture", "on_gpu", "settings", "length", "cached"),
    [
        ("llama", True, {"max_seqs": 255}, 100, 0),
        ("llama", True, {"max_seqs": 254}, 100, 0),
        ("llama", True, {"max_seqs": 254}, 300, 299),
        ("llama", True, {"kv_tokens": 128}, 100, 99),
        ("llama", False, {"max_seqs": 254}, 100, 99),
        ("lfm2", True, {}, 100, 0),
        ("lfm2", True, {}, 300, 292),
    ],
    ids=["no id", "one id", "long", "short of cells", "on a CPU", "hybrid", "long hybrid"],
)
def test_a_gpu_saves_short_entries_only_when_short_of_cells(
    tmp_path, monkeypatch, architecture, on_gpu, settings, length, cached
):
    def open_cache(context, *arguments):
        context.model.gpu_layers = context.model.layers * on_gpu
        return choice.open_cache(context, *arguments)

    monkeypatch.setattr("tokenloom.worker.assembly.open_cache", open_cache)
    monkeypatch.setattr(sizing, "_measure_state", lambda *_: (128 << 10, 0))  # as at 8B
    path = write_gguf(tmp_path / "model.gguf", architecture)
    driver = real_engine(path, kv_layout="pooled", **settings)
    answers = [driver.answer([token] * length) for token in (1, 2, 1)]
    assert driver.cached(answers[-1]) == cached
