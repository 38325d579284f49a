"""`serve` over RPC devices: placement, sharing, and the loss of a device."""

import asyncio
import os
import signal

import psutil
import pytest

from tests.support.processes import run_cli, wait_until
from tests.support.rpc import start_rpc_server
from tokenloom import RouterClient
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.protocol.transport.addresses import free_port

GREEDY = {"temperature": 0, "ignore_eos": True}


def pid_of(worker):
    return int(worker.name.rpartition("-")[2])


def ready(cluster, workers):
    """The workers, once `serve` would start them again."""
    wait_until(lambda: "ready at" in cluster.log)
    return cluster.ready(workers).workers


def dialled(worker):
    connections = psutil.Process(pid_of(worker)).net_connections()
    return {f"{each.raddr.ip}:{each.raddr.port}" for each in connections if each.raddr}


def test_a_model_too_large_for_one_device_is_split_and_its_worker_goes_with_either(cluster):
    (a, _), (b, server) = (start_rpc_server(cluster, "--memory-mb=230") for _ in range(2))
    cluster.serve(DEFAULT_MODEL, f"--rpc={a}, {b}", "--batch-tokens=32")
    (worker,) = ready(cluster, 1)
    assert worker.device == f"all 31 layers on the GPU ({a}, {b})"
    answer = cluster.client.generate("The capital of France is", max_new_tokens=4, **GREEDY)
    assert "Paris" in answer.text
    server.kill()
    cluster.wait_for(lambda status: not status.workers)  # with no request to show it


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
async def test_each_device_gets_a_worker_and_its_loss_costs_no_request(cluster, tiny_model, loss):
    (a, server), (b, _) = (start_rpc_server(cluster) for _ in range(2))
    cluster.serve(tiny_model, f"--rpc={a},{b}", "--policy=round-robin", "--speculate=off")
    first, second = sorted(ready(cluster, 2), key=lambda worker: b in worker.device)
    assert [first.device, second.device] == [f"all 3 layers on the GPU ({e})" for e in (a, b)]
    assert dialled(first) & {a, b} == {a} and dialled(second) & {a, b} == {b}

    async def answers(client, under_way):
        async def answer(n):
            tokens = []
            async for chunk in client.stream([n, n + 1], max_new_tokens=300, **GREEDY):
                tokens += chunk.token_ids
                under_way(n)
            return tokens

        return await asyncio.gather(*map(answer, range(6)))

    started, processes = set(), psutil.Process(server.pid).children()

    def lose_device(n):
        if n not in started and (started.add(n) or len(started) == 6):
            for pid in (server.pid, *(each.pid for each in processes)):
                os.kill(pid, loss)

    async with RouterClient(cluster.listen) as client:
        interrupted = await answers(client, lose_device)
        assert (await client.status()).migrations
        assert interrupted == await answers(client, lambda _: None)
    if loss == signal.SIGSTOP:
        for process in (server, *processes):
            process.kill()
    wait_until(lambda: f"waits for its device at {a}" in cluster.log)
    assert [worker.name for worker in cluster.ready().workers] == [second.name]
    start_rpc_server(cluster, endpoint=a)
    assert {worker.device for worker in cluster.ready(2).workers} == {first.device, second.device}


def test_workers_share_a_device_in_equal_parts_also_after_a_restart(cluster, tiny_model):
    endpoint, server = start_rpc_server(cluster, "--memory-mb=60")
    cluster.serve(tiny_model, f"--rpc={endpoint}", "--workers=2", "--batch-tokens=64")
    before = ready(cluster, 2)
    assert 4096 < before[0].kv_tokens == before[1].kv_tokens < 32_768
    os.kill(pid_of(before[0]), signal.SIGKILL)
    after = cluster.wait_for(lambda s: len({w.name for w in s.workers} - {before[0].name}) == 2)
    assert {(w.kv_tokens, w.device) for w in after.workers} == {
        (w.kv_tokens, w.device) for w in before
    }
    wait_until(lambda: len(psutil.Process(server.pid).children()) == 2)


def test_a_server_listens_beyond_this_machine_only_if_told_to():
    result = run_cli("rpc-server", "--listen", f"0.0.0.0:{free_port()}")
    assert result.returncode == 1 and "no authentication" in result.stderr


@pytest.mark.usefixtures("rpc_devices")
def test_an_address_without_an_rpc_server_is_explained(tiny_model, tiny_cluster):
    for port in (free_port(), tiny_cluster.port):
        result = run_cli("worker", tiny_model, f"--rpc=127.0.0.1:{port}")
        assert result.returncode == 1 and "tokenloom rpc-server --listen" in result.stderr


def test_a_cluster_files_model_makes_room_on_a_device_for_another(cluster):
    device, _ = start_rpc_server(cluster, "--memory-mb=400")
    models = "".join(f'[models.{name}]\nsource = "{DEFAULT_MODEL}"\n' for name in "ab")
    file = cluster.folder / "cluster.toml"
    file.write_text(f'rpc = "{device}"\nbatch_tokens = 32\nload = "on-demand"\n{models}')
    addresses = f"--listen={cluster.listen}", f"--handshake={cluster.handshake}"
    cluster.start("serve", "--config", file, "--no-http", *addresses)
    cluster.ready(workers=0)
    for name in "ab":
        options = {"model": name, "max_new_tokens": 4, **GREEDY}
        assert "Paris" in cluster.client.generate("The capital of France is", **options).text
        (worker,) = cluster.client.status().workers
        assert (worker.model, worker.device) == (name, f"all 31 layers on the GPU ({device})")
