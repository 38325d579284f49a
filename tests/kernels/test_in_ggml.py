"""The built library under the real ggml: whole models, the choice of kernels, and the fallback."""

import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.accuracy import divergence, log_probabilities
from benchmarks.random_model import SHAPES, write_random_model
from tests.support.driver import real_engine
from tests.support.processes import run_cli
from tests.support.rpc import on
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.launch import worker_plans
from tokenloom.models.llama.header import TensorInfo
from tokenloom.models.resolve import resolve_model
from tokenloom.protocol.options import GenerationOptions
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels import self_check
from tokenloom.worker.kernels.libraries import KernelsUnavailable
from tokenloom.worker.kernels.selection import load_kernels
from tokenloom.worker.llama.devices import find_gpus
from tokenloom.worker.sampling.native import NativeSampler
from tokenloom.worker.sampling.sampler import Draw, Sampler
from tokenloom.worker.startup.calibration import has_own_attention

FAMILIES = ("small", "small-sliding", "small-hybrid", "small-experts")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    return {name: write_random_model(folder / f"{name}.gguf", SHAPES[name]) for name in FAMILIES}


def logits_of_a_chat(path, **settings):
    """Two prompts of unequal length, then a mixed step, then steps of one token each."""
    extension = load_kernels().extension
    context = real_engine(path, threads=2, **{"gpu_layers": 0} | settings).context
    tokens, before, rows = list(range(300, 500)), extension.attention_count, []
    for spans in ([(0, 0, 150), (1, 0, 7)], [(0, 150, 1), (1, 7, 20)], [(0, 151, 1), (1, 27, 1)]):
        batch = Batch()
        for slot, start, count in spans:
            batch.add(slot, start, tokens[start + slot :][:count], outputs=min(count, 5))
        rows.append(context.decode(batch).copy())
    return np.concatenate(rows), extension.attention_count > before


def assert_agree(path, **settings):
    (ours, attended), (stock, also) = (
        logits_of_a_chat(path, kernels=kernels, **settings) for kernels in ("auto", "stock")
    )
    assert attended and not also
    # Both round activations to bytes, and a near tie can send a token to another expert.
    assert (
        0 < np.median(np.linalg.norm(ours - stock, axis=1) / np.linalg.norm(stock, axis=1)) < 0.03
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"kv_type": "q8_0"}, {"kv_layout": "per-slot"}], ids=str)
def test_each_family_agrees_with_stock(models, family, settings):
    assert_agree(models[family], **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_that_a_gpu_leaves_behind_run_on_our_kernels(models, family, request):
    where = {} if find_gpus() else on(request.getfixturevalue("rpc_devices")[0])
    assert_agree(models[family], **where, gpu_layers=2 if family != "small-hybrid" else 1)


def test_real_text_is_as_close_to_the_f32_model_as_on_stock(f32_model):
    path, on_cpu = resolve_model(DEFAULT_MODEL), {"gpu_layers": 0}
    exact = log_probabilities(f32_model, "stock", passages=1, **on_cpu)
    ours, stock = (
        divergence(exact, log_probabilities(path, kernels, passages=1, **on_cpu))
        for kernels in ("auto", "stock")
    )
    assert ours != stock and ours < 1.1 * stock


def test_weights_are_held_once():
    """The default model's embedding, a fifth of it, is also its output matrix."""
    path, peaks = resolve_model(DEFAULT_MODEL), []
    script = (
        "import sys, psutil, pathlib; from tokenloom.worker.llama.model import Model, WorkerConfig;"
        "model = Model(pathlib.Path(sys.argv[1]), WorkerConfig(kernels=sys.argv[2], gpu_layers=0));"
        "print(psutil.Process().memory_info().rss)"
    )
    for kernels in ("auto", "stock"):
        peaks.append(int(subprocess.check_output([sys.executable, "-c", script, path, kernels])))
    assert peaks[0] - peaks[1] < 0.1 * path.stat().st_size


def test_workers_share_a_mapping_if_their_copies_would_not_fit(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(worker_plans, "available_memory", lambda: 3 * tiny_model.stat().st_size)
    for workers, kernels in [(1, "auto"), (2, "auto"), (3, "stock")]:
        plans = worker_plans.plan_workers(tiny_model, workers, WorkerConfig(gpu_layers=0))
        assert {config.kernels for config in plans} == {kernels}
    assert caplog.text.count("use fewer --workers") == 1


def test_only_matrices_that_are_read_whole_are_taken():
    names = ["token_embd", "blk.0.attn_q", "blk.11.ffn_down_exps", "blk.0.attn_k_b", "blk.0.ssm_a"]
    tensors = [TensorInfo(f"{name}.weight", 8, 1) for name in names]
    tensors.append(TensorInfo("blk.0.attn_v.weight", 10, 1))  # Q2_K
    matrices = {"blk.0.attn_q.weight", "blk.11.ffn_down_exps.weight"}
    take = load_kernels().weights_to_take
    assert take(tensors, output_on_cpu=True) == matrices | {"token_embd.weight"}
    assert take(tensors, output_on_cpu=False) == matrices
    untied = [*tensors, TensorInfo("output.weight", 8, 1)]
    assert take(untied, output_on_cpu=True) == matrices | {"output.weight"}


@pytest.mark.parametrize(
    ("settings", "is_ours"),
    [({}, True), ({"kv_type": "q4_0"}, False), ({"flash_attention": "off"}, False)],
    ids=str,
)
def test_the_scheduler_is_told_whose_attention_runs(models, settings, is_ours):
    driver = real_engine(models["small"], gpu_layers=0, **settings)
    assert has_own_attention(driver.context) == is_ours
    assert driver.engine.stepper.costs.chunking().tile_rows == (1 if is_ours else 64)


def test_a_wide_batch_on_several_threads_gives_the_numpy_samplers_tokens():
    rows = (np.random.RandomState(0).randn(24, 150_001) * 3).astype(np.float32)
    modes = [{"temperature": 0}, {"top_k": 40, "top_p": 0.95}, {"top_p": 0.9}, {"min_p": 0.01}]
    draws = [Draw(row, GenerationOptions(**m), n, n) for n, row in enumerate(rows) for m in modes]
    native = NativeSampler(rows.shape[1], load_kernels().extension.library, threads=3)
    assert native.sample_batch(draws) == Sampler(rows.shape[1]).sample_batch(draws)


def test_a_step_samples_all_its_requests_in_one_call(tiny_model, monkeypatch):
    options = [{}, {"repetition_penalty": 1.3}, {"regex": "[a-z]{20}"}, {"top_k": 5}]
    answers, calls, sample = [], [], NativeSampler.prepare
    monkeypatch.setattr(NativeSampler, "prepare", lambda s, d: calls.append(len(d)) or sample(s, d))
    for kernels in ("auto", "stock"):
        driver = real_engine(tiny_model, kernels=kernels, speculate="off")
        driver.answer([1], **options[2])  # so that its grammar is compiled
        before = len(calls)
        for n, own in enumerate(options):
            driver.add(f"r{n}", seed=n, **own)
        driver.run()
        answers.append([driver.tokens(f"r{n}") for n in range(4)])
        assert calls[before:] == ([4] * 8 if kernels == "auto" else [])
    assert answers[0] == answers[1]


def test_the_self_check_notices_a_wrong_kernel(monkeypatch):
    tensor = self_check.Graph.tensor

    def skewed(graph, values, kind=0, buffer_type=None):
        return tensor(
            graph, values * 1.1 if buffer_type and kind == 14 else values, kind, buffer_type
        )

    monkeypatch.setattr(self_check.Graph, "tensor", skewed)
    with pytest.raises(KernelsUnavailable, match="mul_mat at Q6_K differs from ggml's by 10%"):
        self_check.check_kernels(load_kernels().extension)


@pytest.mark.parametrize(
    ("change", "flag", "told"),
    [
        ("", "auto", None),
        ("", "stock", None),
        ("self_check._TOLERANCE = 0", "auto", "their mul_mat at Q8_0 differs from ggml's"),
        ("extension.GGML_VERSION = '0.1'", "auto", "they fit ggml 0.1"),
        ("libraries.__file__ = '/nowhere'", "auto", "they were not built"),
    ],
)
def test_the_log_status_and_doctor_say_which_kernels_run(
    cluster, models, tmp_path, monkeypatch, change, flag, told
):
    if change:
        imports = "from tokenloom.worker.kernels import extension, libraries, self_check"
        (tmp_path / "sitecustomize.py").write_text(f"{imports}\n{change}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    name = "stock" if told or flag == "stock" else load_kernels().name
    cluster.serve(models["small"], "--threads=1", f"--kernels={flag}")
    assert cluster.ready().workers[0].kernels == name
    assert cluster.client.generate([300], max_new_tokens=4, ignore_eos=True).completion_tokens == 4
    assert f", {name} kernels, " in cluster.log
    assert ("are not in use: " + (told or "") in cluster.log) == bool(told)
    shown = run_cli("status", "--router", cluster.listen, env=os.environ | {"COLUMNS": "300"})
    assert f" {name} " in shown.stdout
    if flag == "auto":
        assert (told or f"our own, for {name}") in run_cli("doctor").stdout


def test_the_kernels_benchmark_compares_ours_with_stock(models):
    command = [sys.executable, "-m", "benchmarks.kernels", models["small"], "rows-2", "--rounds=1"]
    name, *figures = subprocess.check_output(command, text=True).splitlines()[-1][1:-1].split("|")
    assert name.strip() == "rows-2" and len(figures) == 6 and min(map(float, figures[:4])) > 0
