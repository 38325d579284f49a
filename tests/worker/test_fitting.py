"""What a worker chooses from the memory there is, with RPC devices standing in for GPUs."""

import re
from contextlib import closing

import pytest

from benchmarks.random_model import SHAPES, write_random_model
from tests.conftest import DEVICE_MB
from tests.support.driver import real_engine
from tests.support.rpc import on
from tests.support.tiny_models import write_gguf
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama import devices, placement
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.model import Model
from tokenloom.worker.startup import budget
from tokenloom.worker.startup.fitting import DoesNotFit, fit
from tokenloom.worker.startup.gpu_sharing import share_gpus

MIB = 1 << 20
NARROW = {"vocabulary": 1000, "context": 65_536}
FAMILIES = {
    "dense": SHAPES["small"]._replace(width=512, hidden=2048, layers=8, **NARROW),
    "sliding": SHAPES["small-sliding"]._replace(width=512, window=512, **NARROW),
    "hybrid": SHAPES["small-hybrid"]._replace(state_heads=12, **NARROW),
    "experts": SHAPES["small-experts"]._replace(hidden=1024, layers=8, **NARROW),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    paths = {name: write_random_model(folder / name, shape) for name, shape in FAMILIES.items()}
    return paths | {"mla": write_gguf(folder / "mla", "deepseek2")}


@pytest.fixture
def fit_on(models, rpc_devices):
    """Fits a family's model on cards of `mb` each."""

    def run(family, mb, cards=1, **settings):
        share = {"gpu_share": mb / DEVICE_MB, "batch_tokens": 128}
        return fit(models[family], WorkerConfig(**on(*rpc_devices[:cards]), **share | settings))

    return run


def on_gpus(fitted):
    return [sum(buffers) for gpu, buffers in fitted.footprint.items() if gpu]


def allocated(log):
    """The bytes of the buffers that llama.cpp says it has allocated, by device."""
    sizes = {}
    for name, mib in re.findall(r"(\S+) +(?:model|KV|RS|compute) buffer size = +([\d.]+)", log):
        place = name.partition("[")[2].rstrip("]") or None
        sizes[place] = sizes.get(place, 0) + float(mib) * MIB
    return sizes


@pytest.mark.parametrize("family", [*FAMILIES, "mla"])
@pytest.mark.parametrize(
    ("cards", "settings"),
    [(0, {}), (1, {}), (2, {}), (1, {"gpu_layers": 2, "cpu_moe": True})],
    ids=["CPU", "one GPU", "two GPUs", "offloaded"],
)
def test_the_calculation_is_within_5_percent_of_the_real_buffers(
    models, rpc_devices, caplog, family, cards, settings
):
    where = on(*rpc_devices[:cards]) if cards else {"gpu_layers": 0}
    config = WorkerConfig(**where, **settings, kv_tokens=8192, max_seqs=8)
    fitted = fit(models[family], config)
    caplog.set_level("DEBUG", "llama.cpp")
    caplog.clear()
    with closing(Model(models[family], config, fitted.placement)) as model:
        with closing(Context(model, fitted.shape)) as context:
            logits = 4 * context.max_outputs * context.vocabulary_size
        expected = {gpu and gpu.name: sum(buffers) for gpu, buffers in fitted.footprint.items()}
    expected[None] -= logits
    assert len(expected) == cards + 1
    assert allocated(caplog.text) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_the_default_cache_fills_a_small_card_and_no_more(fit_on, family):
    fitted = fit_on(family, 120 if family == "dense" else 64)
    usable = (120 if family == "dense" else 64) * MIB * 7 / 8
    assert not fitted.uses_cpu and not fitted.compromise
    assert 0.9 * usable < on_gpus(fitted)[0] <= usable


@pytest.mark.parametrize("family", ["sliding", "hybrid"])
def test_slots_that_take_memory_leave_room_for_long_prompts(fit_on, family):
    small, large = fit_on(family, 150).shape, fit_on(family, 1000).shape
    assert 4 < small.slots < 64 and small.kv_tokens > 16_384
    assert (large.slots, large.kv_tokens) == (128, 32_768)


def test_a_window_takes_memory_for_each_slot_and_not_for_each_token(fit_on):
    def cache(kv_tokens):
        footprint = fit_on("sliding", 1000, max_seqs=4, kv_tokens=kv_tokens).footprint
        return sum(buffers.state for buffers in footprint.values())

    one_layer = 2 * 512 * 2  # of six: a key and a value of 512 halves
    assert cache(32_768) - cache(16_384) == 16_384 * one_layer


def test_experts_leave_the_gpu_before_layers_do(fit_on):
    fitted = [fit_on("experts", mb, kv_tokens=4096) for mb in (100, 42, 12)]
    whole, some, all_ = (each.placement for each in fitted)
    assert (whole.gpu_layers, whole.cpu_experts) == (None, frozenset())
    assert some.gpu_layers is None and 0 < len(some.cpu_experts) < 8
    assert 0 < all_.gpu_layers < 9 and len(all_.cpu_experts) == 8
    assert f"the experts of {len(some.cpu_experts)} layers on the CPU" in fitted[1].description
    assert "too large for the GPU" in fitted[1].compromise


def test_two_gpus_each_give_up_some_experts(fit_on):
    fitted = fit_on("experts", 24, cards=2, kv_tokens=4096)
    experts = fitted.placement.cpu_experts
    assert fitted.placement.gpu_layers is None and min(experts) < 4 < max(experts)
    assert max(on_gpus(fitted)) <= 21 * MIB


def test_a_dense_model_keeps_as_many_layers_on_the_gpu_as_fit(fit_on):
    layers = fit_on("dense", 40, kv_tokens=4096).placement.gpu_layers
    assert 1 < layers < 9
    one_more = fit_on("dense", 1000, kv_tokens=4096, gpu_layers=layers + 1)
    assert on_gpus(one_more)[0] > 35 * MIB


def test_the_flags_keep_tensors_on_the_cpu(fit_on):
    def weights(**settings):
        return next(iter(fit_on("experts", 1000, **settings).footprint.values())).weights

    layer = 3 * 16 * 128 * 1024 * 18 // 32
    assert weights() - weights(n_cpu_moe=3) == 3 * layer
    assert weights() - weights(cpu_moe=True) == 8 * layer
    assert weights() - weights(override_tensor=(r"blk\.[0-1]{1,2}\..*exps=cpu",)) == 2 * layer


@pytest.mark.parametrize(
    ("family", "settings", "flag"),
    [
        ("dense", {"kv_tokens": 1_000_000}, "kv_tokens"),
        ("dense", {"max_model_len": 60_000}, "max_model_len"),
        ("hybrid", {"max_seqs": 128}, "max_seqs"),
    ],
)
def test_what_cannot_fit_names_a_flag_and_a_value_that_fits(fit_on, family, settings, flag):
    with pytest.raises(DoesNotFit, match=f"--{flag.replace('_', '-')} \\d+ or less") as caught:
        fit_on(family, 100, gpu_layers=99, **settings)
    value = int(caught.value.fix.split()[2])
    assert on_gpus(fit_on(family, 100, gpu_layers=99, **{flag: value}))[0] > 0.9 * 87 * MIB


def test_layers_that_were_asked_for_are_not_moved(fit_on):
    with pytest.raises(DoesNotFit, match=r"on 127\.0\.0\.1.*lower --gpu-layers"):
        fit_on("dense", 10, gpu_layers=9)
    assert "room for only" in fit_on("dense", 50, gpu_layers=9).compromise


def test_a_draft_model_is_counted(fit_on, models):
    alone, drafted = (fit_on("dense", 200, draft=draft) for draft in (None, str(models["dense"])))
    assert drafted.shape.kv_tokens < alone.shape.kv_tokens / 2
    assert on_gpus(drafted)[0] <= 175 * MIB


def test_the_hosts_memory_bounds_a_worker_on_the_cpu(models, monkeypatch):
    def fit_in(mb, **settings):
        monkeypatch.setattr(budget, "available_memory", lambda: mb * MIB)
        return fit(models["dense"], WorkerConfig(gpu_layers=0, threads=1, **settings))

    assert fit_in(1000).shape.kv_tokens == 16_384 > fit_in(200).shape.kv_tokens > 4096
    with pytest.raises(DoesNotFit, match=r"not enough memory.*--kv-tokens"):
        fit_in(200, kv_tokens=16_384)
    with pytest.raises(DoesNotFit, match=r"the weights .* host memory.*smaller model"):
        fit_in(10)


@pytest.mark.parametrize(
    ("kind", "least", "most"),
    [({"backend": "CUDA"}, 800, 875), ({"backend": "MTL", "is_unified": True}, 150, 250)],
    ids=["a card", "unified memory"],
)
def test_a_card_is_filled_and_unified_memory_is_not(fit_on, monkeypatch, kind, least, most):
    def find_gpus(config):
        return [gpu._replace(**kind) for gpu in devices.find_gpus(config)]

    monkeypatch.setattr(placement, "find_gpus", find_gpus)
    monkeypatch.setattr(budget, "available_memory", lambda: 1000 * MIB)
    assert least * MIB < on_gpus(fit_on("dense", 1000))[0] <= most * MIB


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_mode": "row"}, "use layer or tensor"),
        ({"tensor_split": "1,1"}, "more GPUs than the 1 in use"),
        ({"override_tensor": ("exps=CUDA9",)}, "this worker has CPU, 127.0.0.1"),
    ],
)
def test_a_placement_that_cannot_be_names_the_choices(fit_on, settings, message):
    with pytest.raises(StartupError, match=message):
        fit_on("dense", 1000, **settings)


def test_a_default_cache_that_the_device_refuses_is_halved(tiny_model, monkeypatch):
    def refusing(model, shape, tap):
        if shape.kv_tokens > 5000:
            raise StartupError("out of memory")
        return Context(model, shape, tap)

    monkeypatch.setattr("tokenloom.worker.startup.loaded_model.Context", refusing)
    assert real_engine(tiny_model, kv_tokens=None, gpu_layers=0).context.shape.kv_tokens == 4096
    with pytest.raises(StartupError, match="out of memory"):
        real_engine(tiny_model, kv_tokens=8192)


def test_workers_are_multiplied_only_if_nothing_is_left_on_the_cpu(models, rpc_devices):
    def workers(**settings):
        return len(
            share_gpus(models["experts"], WorkerConfig(**on(*rpc_devices), **settings), None)
        )

    assert [workers(), workers(gpu_layers=99), workers(cpu_moe=True)] == [2, 2, 1]
