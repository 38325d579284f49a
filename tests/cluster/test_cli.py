import json
import os
import shutil
import signal
import socket

import psutil
import pytest

from tests.support.processes import Cluster, free_address, is_gone, run_cli, wait_until
from tests.support.tiny_models import write_gguf
from tokenloom.protocol.transport.addresses import free_port


def test_generate_chat_and_status(real_cluster, reference):
    environment = os.environ | {
        "TOKENLOOM_ROUTER": real_cluster.listen,
        "TOKENLOOM_TEMPERATURE": "0",
    }
    case = reference["default_model"][0]
    result = run_cli("generate", case["prompt"], "--max-new-tokens=16", env=environment)
    assert result.stdout == case["text"] + "\n"

    history = []
    for question in ("Name a fruit.", "And another?"):
        history.append({"role": "user", "content": question})
        done = real_cluster.client.generate(history, max_new_tokens=12, temperature=0)
        history.append({"role": "assistant", "content": done.text})
    lines = "Name a fruit.\n\nAnd another?\n"
    result = run_cli("chat", "--max-new-tokens=12", input=lines, env=environment)
    assert result.stdout == "".join(f"{answer['content']}\n" for answer in history[1::2])

    (worker,) = json.loads(run_cli("status", "--json", env=environment).stdout)["workers"]
    assert (worker["kv_tokens"], worker["max_seqs"]) == (2048, 32)
    assert run_cli("status", env=environment).stdout.startswith("ready: workers 1")
    assert "31 layers on the" in real_cluster.log


def socket_files(cluster):
    return [path for path in cluster.folder.iterdir() if path.is_socket()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["starting", "serving"])
def test_stopping_the_supervisor_leaves_nothing(tiny_model, number, moment):
    with Cluster("ipc") as cluster:
        supervisor = cluster.serve(tiny_model, "--workers=2", "--drain-seconds=1", http=True)
        family = psutil.Process(supervisor.pid)
        if moment == "serving":
            cluster.ready(workers=2)
            next(stream := cluster.client.stream("Hi", n=64, ignore_eos=True))
            assert socket_files(cluster) and stream
        else:
            wait_until(lambda: len(family.children()) >= 3)
        children = family.children(recursive=True)
        supervisor.send_signal(number)
        assert supervisor.wait(30) == (-number if number == signal.SIGKILL else 0)
        wait_until(lambda: all(map(is_gone, children)), seconds=30)
        assert not socket_files(cluster) and "Traceback" not in cluster.log
        assert number == signal.SIGKILL or "lost the router" not in cluster.log


def error_of(*arguments):
    if arguments[0] in ("serve", "router"):
        defaults = {"--listen": free_address(), "--handshake": free_address()}
        defaults |= {"--port": free_port()} if arguments[0] == "serve" else {}
        arguments += tuple(f"{k}={v}" for k, v in defaults.items() if k not in arguments)
    result = run_cli(*arguments, env=os.environ | {"TOKENLOOM_LOG_LEVEL": "warning"})
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("flag", ["--listen", "--handshake"])
@pytest.mark.parametrize("command", ["serve", "router"])
def test_a_taken_port_is_one_line(tiny_model, command, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        line = error_of(command, "--model", tiny_model, flag, address)
    assert address in line and "in use" in line


def test_an_ipc_address_never_replaces_a_live_socket_or_a_file():
    with Cluster("ipc") as cluster:
        cluster.router()
        cluster.wait_for(lambda status: True)
        for address in (cluster.listen, f"ipc://{cluster.folder}/log"):
            assert "in use" in error_of("router", "--listen", address)
        assert socket_files(cluster) and "clients connect" in cluster.log


@pytest.mark.parametrize(
    ("kept", "cause"),
    [(None, "does not exist"), (0, "not a GGUF"), (500, "truncated"), (-999, "truncated")],
)
@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_missing_or_truncated_model_is_one_line(tiny_model, tmp_path, command, kept, cause):
    path = tmp_path / "model.gguf"
    if kept is not None:
        shutil.copy(tiny_model, path)
        os.truncate(path, kept % path.stat().st_size)
    line = error_of(command, path)
    assert line.startswith(f"tokenloom {command}: error: ") and cause in line and str(path) in line


def test_a_model_that_llama_cpp_cannot_serve_is_one_line(tmp_path):
    assert "cannot load" in error_of(
        "serve", write_gguf(tmp_path / "a.gguf", "llama", {"block_count": 3})
    )
    encoder = write_gguf(tmp_path / "b.gguf", "llama", {"attention.causal": False})
    assert "--pooling mean" in error_of("serve", encoder)


def test_too_little_memory_is_one_line(f32_model):
    line = error_of("serve", f32_model, "--kv-tokens=16000000", "--gpu-layers=0")
    assert "not enough memory" in line and "--kv-tokens" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--max-seqs=999"], "--max-seqs must be from 1 to 256"),
        (["serve", "--workers=many"], "--workers"),
        (["serve", "--colour"], "--colour"),
        (["router", "--listen", "30400"], "tcp://HOST:PORT"),
    ],
)
def test_a_bad_flag_is_one_line(arguments, cause):
    assert cause in error_of(*arguments)


def test_no_router_is_one_line():
    address = free_address()
    assert address in error_of("generate", "Hi", "--router", address)
