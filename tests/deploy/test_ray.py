"""Workers on a real Ray cluster: a head without cores, and nodes that come and go."""

import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.support.load import under_load
from tests.support.processes import is_gone, run_cli, wait_until
from tokenloom import InvalidRequest, RequestFailed

SMALL = {"object_store_memory": 80 << 20}


@pytest.fixture(scope="module")
def head():
    with (
        tempfile.TemporaryDirectory(prefix="ray") as short,
        pytest.MonkeyPatch.context() as patch,
    ):
        # Without this file, Ray's head asks the cloud's metadata service where it is running.
        Path(short, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("HOME", short)
        patch.setenv("RAY_TMPDIR", short)  # it holds sockets
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on any system
        patch.setenv("RAY_AUTH_MODE", "disabled")
        from ray.cluster_utils import Cluster as RayCluster  # it reads those as it is imported

        started = RayCluster()
        try:
            quick = {"health_check_period_ms": 500, "health_check_failure_threshold": 4}
            started.add_node(num_cpus=0, include_dashboard=False, _system_config=quick, **SMALL)
            yield started
        finally:
            started.shutdown()


@pytest.fixture
def nodes(head):
    """The Ray cluster, without the nodes of any earlier test."""
    for node in list(head.worker_nodes):
        head.remove_node(node)
    wait_until(lambda: sum(node["Alive"] for node in head.global_state.node_table()) == 1)
    return head


def process(name):
    return psutil.Process(int(name.rpartition("-")[2]))


def test_workers_are_placed_restarted_and_removed_and_no_request_is_lost(
    nodes, cluster, tiny_model
):
    with_gpu = nodes.add_node(num_cpus=1, num_gpus=1, **SMALL)
    nodes.add_node(num_cpus=1, **SMALL)
    cluster.router()

    def scale(workers, *flags, model=tiny_model):
        places = ("--ray-address", nodes.address, "--connect", cluster.handshake)
        return run_cli("ray", model, f"--workers={workers}", *places, *flags)

    def names():
        return {worker.name for worker in cluster.client.status().workers}

    began = {}  # when each caller sent its present request

    def ask():
        began[threading.get_ident()] = time.monotonic()
        return cluster.client.generate("Hi", max_new_tokens=1000, ignore_eos=True).completion_tokens

    assert "does not exist" in scale(1, model="absent.gguf").stderr
    (on_gpu,) = scale(1, "--gpus=1", "-np", "8", "--alias=*").stdout.splitlines()[1:]
    status = cluster.ready()
    assert (status.workers[0].max_seqs, status.models[0].aliases) == (8, ("*",))
    assert process(on_gpu).environ()["CUDA_VISIBLE_DEVICES"] == "0"
    assert on_gpu in scale(2).stdout
    cluster.ready(workers=2)
    (on_cpu,) = names() - {on_gpu}
    assert process(on_cpu).environ()["CUDA_VISIBLE_DEVICES"] == "-1"

    with under_load(ask, at_once=8) as answers:
        doomed = process(on_gpu)
        cluster.wait_for(lambda status: all(worker.requests for worker in status.workers))
        nodes.remove_node(with_gpu, allow_graceful=False)
        wait_until(lambda: is_gone(doomed) and names() == {on_cpu})
        lost_at = time.monotonic()
        nodes.add_node(num_cpus=1, num_gpus=1, **SMALL)
        cluster.ready(workers=2)
        # A request that loses two workers in a row is refused, so let the moved ones finish.
        wait_until(lambda: min(began.values()) > lost_at)
        os.kill(process(on_cpu).pid, signal.SIGKILL)
        wait_until(lambda: len(names() - {on_cpu}) == 2)
    assert set(answers) == {1000} and cluster.client.status().migrations

    last = list(map(process, names()))
    assert scale(0).returncode == 0
    wait_until(lambda: all(map(is_gone, last)) and not names())

    assert "whole, or a share" in scale(1, "--gpus=1.5").stderr
    (on_half,) = map(process, scale(1, "--gpus=0.5").stdout.splitlines()[1:])
    assert on_half.environ()["CUDA_VISIBLE_DEVICES"] == "0"
    assert {"--gpu-share=0.5", "--memory-share=1.0"} <= set(on_half.cmdline())
    assert scale(0).returncode == 0

    assert scale(2, "--prefill-workers=1").returncode == 0
    cluster.wait_for(lambda status: {w.role for w in status.workers} == {"prefill", "decode"})
    assert scale(0).returncode == 0


def test_a_files_models_take_turns_reload_and_outlive_their_launcher(nodes, cluster, tiny_model):
    nodes.add_node(num_cpus=2, num_gpus=1, **SMALL)
    path, client = cluster.folder / "cluster.toml", cluster.client
    (cluster.folder / "tiny.gguf").symlink_to(tiny_model)

    def write(chat='source = "tiny.gguf"'):
        path.write_text(f"""
            router = "{cluster.listen}"
            connect = "{cluster.handshake}"
            ray_address = "{nodes.address}"
            load = "on-demand"
            source = "tiny.gguf"
            [models.first]
            [models.second]
            gpus = 0.5
            [models.absent]
            source = "absent.gguf"
            [models.huge]
            cpus = 64
            [models.chat]
            load = "always"
            {chat}
            [tenants.search]
            keys = ["search-key"]
            models = ["chat", "first"]
        """)

    def workers():
        return {each.model: each.name for each in client.status().workers}

    def ask(model="chat"):
        return client.generate(
            "Hi", model=model, max_new_tokens=8, ignore_eos=True
        ).completion_tokens

    write()
    cluster.router("--config", path)
    launcher = cluster.start("ray", "--config", path)
    cluster.wait_for(lambda status: status.workers)
    chat = workers()["chat"]
    with pytest.raises(RequestFailed, match="no Ray node has 64 CPUs"):
        ask("huge")
    with pytest.raises(RequestFailed, match=r"absent\.gguf' does not exist"):
        ask("absent")
    with pytest.raises(InvalidRequest, match="second"):
        client.generate("Hi", model="second", tenant="search")
    assert workers() == {"chat": chat}

    # Ray has one CPU for the two of them.
    assert ask("first") == 8
    first = process(workers()["first"])
    assert ask("second") == 8
    second = workers()["second"]
    assert is_gone(first) and "--gpu-share=0.5" in process(second).cmdline()

    launcher.kill()
    assert ask() == 8
    launcher = cluster.start("ray", "--config", path)
    wait_until(lambda: "with 2 workers that were running already" in cluster.log)
    client.reload()
    write('source = "mistyped.gguf"')
    with pytest.raises(InvalidRequest, match=r"nothing was changed.*mistyped\.gguf"):
        client.reload()
    assert workers() == {"chat": chat, "second": second}

    # The idle model gives its room to the successor.
    write("max_seqs = 3")
    with under_load(ask) as answers:
        launcher.send_signal(signal.SIGHUP)
        cluster.wait_for(lambda status: [each.max_seqs for each in status.workers] == [3])
    assert set(answers) == {8}

    top = path.read_text().partition("[models")[0]
    path.write_text(top + '[models.chat]\nload = "always"\nworkers = 2\nprefill_workers = 1')
    client.reload()
    cluster.wait_for(lambda status: {w.role for w in status.workers} == {"prefill", "decode"})

    launcher.terminate()
    assert launcher.wait() == 0 and ask() == 8
    last = process(workers()["chat"])
    assert run_cli("ray", "--config", path, "--workers=0").returncode == 0
    assert is_gone(last)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (None, "give a MODEL, or --config"),
        ('source = "a.gguf"', "give --connect, or connect in"),
        ('connect = "ipc://a"\n[models.a]\nsource = "a.gguf"\ngpus = 1.5', "[models.a]: gpus must"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, cluster, text, advice):
    (path := tmp_path / "cluster.toml").write_text(text or "")
    flags = ["--config", path] if text else []
    result = run_cli("ray", *flags, f"--ray-address=127.0.0.1:{cluster.port}")
    (line,) = result.stderr.splitlines()
    assert advice in line and result.returncode == 1


def test_no_cluster_is_one_line(tiny_model, cluster):
    places = ("--connect", cluster.handshake, f"--ray-address=127.0.0.1:{cluster.port}")
    result = run_cli("ray", tiny_model, *places)
    (line,) = result.stderr.splitlines()
    assert "no Ray cluster answers" in line
