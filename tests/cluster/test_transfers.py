"""KV state moving between real workers: over their sockets, through faults, restarts and roles."""

import asyncio
import itertools
import random
import signal
from pathlib import Path

import pytest
import zmq
from msgspec.msgpack import decode, encode

from tests.support.load import under_load
from tests.support.mutations import mutated
from tests.support.processes import Cluster, run_cli, wait_until
from tests.support.same_text import assert_same_greedy
from tests.support.tiny_models import write_gguf
from tokenloom import RouterClient
from tokenloom.protocol.peer_wire import Close, Took, Want
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.keys import generate_keys, load_key
from tokenloom.runtime.prefix_tree import pack

GREEDY = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
STEADY = "--plugin=tests.support.plugins:Steady"
_seeds = itertools.count()


@pytest.fixture(autouse=True)
def plugins_can_be_imported(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def text(length=200):
    """Of a tiny model, so few that their state is too small for a link's speed to count."""
    return random.Random(next(_seeds)).choices(range(256), k=length)


def start(cluster, model, *workers, router=("--policy=round-robin",)):
    cluster.router(*router)
    processes = []
    for flags in workers:
        processes.append(cluster.worker(model, *flags))
        cluster.ready(workers=len(processes))
    return processes


def ask_each(cluster, prompt, workers=2, **options):
    answers = [cluster.client.generate(prompt, **GREEDY | options) for _ in range(workers)]
    assert len({each.origin.worker for each in answers}) == workers
    return answers


def test_on_f32_greedy_answers_are_the_same_with_transfers_on_and_off(
    cluster, real_cluster, f32_model, reference
):
    async def together(prompts):
        async with RouterClient(cluster.listen) as client:
            return await asyncio.gather(*(client.generate(each, **GREEDY) for each in prompts))

    opening, *others = (e["prompt_ids"] + e["output_ids"] for e in reference["default_model"])
    prompts = [opening * 6 + other[:20] for other in others]
    small = ["--kv-tokens=1024"]
    roles = [*small, "--role=prefill"], [*small, "--role=decode"], small
    start(cluster, f32_model, *roles, router=["--policy=round-robin", "--long-prompt-tokens=64"])
    answers = asyncio.run(together(prompts))
    for number, (prompt, done) in enumerate(zip(prompts, answers, strict=True)):
        alone = real_cluster.client.generate(prompt, cache_salt=f"alone {number}", **GREEDY)
        assert_same_greedy(f32_model, prompt, alone.token_ids, done.token_ids)
    assert all(each.cached_tokens.get("peer") for each in cluster.idle().workers[1:])


@pytest.fixture(scope="module")
def keyed(tiny_model, tmp_path_factory):
    """Two workers with the cluster's key, and then one each that differs, and that stays out."""
    key, clients = generate_keys(tmp_path_factory.mktemp("keys"), clients=1)
    with Cluster(key=key) as cluster:
        flag, cluster.keys = f"--key={key}", (load_key(key), load_key(clients))
        workers = [flag], [flag], [flag, "--kv-type=f16"], [flag, "--no-kv-transfer"]
        cluster.processes = start(
            cluster, tiny_model, *workers, router=[flag, "--policy=round-robin"]
        )
        yield cluster


def test_only_workers_with_the_same_state_fetch_and_only_within_a_namespace(keyed):
    prompt = text()
    answers = ask_each(keyed, prompt, 4, cache_salt="one")
    assert [each.cached_tokens for each in answers] == [0, 199, 0, 0]
    assert answers[0].token_ids == answers[1].token_ids
    salted = [keyed.client.generate(prompt, cache_salt=salt, **GREEDY) for salt in "abcd"]
    assert not any(each.cached_tokens for each in salted)
    first, second, other, absent = keyed.idle().workers
    assert second.fetched_bytes == first.supplied_bytes > 0 and second.fetches == {"done": 1}
    assert other.kv_address and not (other.fetches or absent.kv_address)
    assert first.kv_address.startswith("tcp://127.0.0.1:")


def dial(address, key):
    socket = sockets.open_socket(zmq.DEALER)
    monitor = sockets.Monitor(socket, sockets.HANDSHAKE_ENDED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
    sockets.connect(socket, address, key)
    is_in = wait_until(monitor.take_events) == zmq.EVENT_HANDSHAKE_SUCCEEDED
    monitor.close()
    return socket, is_in


def test_a_workers_socket_takes_the_clusters_key_alone_and_survives_any_bytes(keyed):
    address, rng = keyed.client.status().workers[0].kv_address, random.Random(0)
    for key in (None, keyed.keys[1]):
        socket, is_in = dial(address, key)
        socket.close()
        assert not is_in
    socket, is_in = dial(address, keyed.keys[0])
    with socket:
        for n in range(500):
            want = Want(n, "not its fingerprint", bytes(16), pack([1, 2, 3]), 0, 100, 1.0)
            socket.send(mutated(rng, rng.choice([want, Took(n), Close(n - 1)])))
        socket.send(encode(Want(-7, "not its fingerprint", bytes(16), pack([1]), 0, 100, 1.0)))
        socket.rcvtimeo = 60_000
        while (reply := decode(socket.recv()))[1] != -7:
            pass
    assert is_in and reply == ["Done", -7, "mismatch"]
    assert [each.cached_tokens for each in ask_each(keyed, text(), 4)] == [0, 199, 0, 0]


def test_a_source_that_damages_freezes_or_dies_costs_only_the_computing(cluster, tiny_model):
    fault = cluster.folder / "fault"
    faulty = [f"--plugin=tests.support.plugins:faulty_source:path={fault}"]
    patient = ["--plugin=tests.support.plugins:forgiving_fetcher"]
    source, fetcher = start(cluster, tiny_model, faulty, patient)
    faults = {"none": "done", "flip": "damaged", "silent": "late", "die": "unreachable"}
    for name, outcome in faults.items():
        fault.write_text(name)
        first, second = ask_each(cluster, text())
        assert second.token_ids == first.token_ids
        assert second.cached_tokens == (199 if name == "none" else 0)
        assert cluster.named(fetcher).fetches[outcome] == 1
    assert source.wait(30) == 9 and not cluster.client.status().migrations
    assert "what it sent was damaged" in cluster.log


def test_a_source_that_cannot_be_reached_is_avoided(tiny_model):
    with Cluster("ipc") as cluster:
        start(cluster, tiny_model, [], [])
        source, _ = cluster.client.status().workers
        assert ask_each(cluster, text())[1].cached_tokens == 199
        cluster.worker(tiny_model)
        cluster.ready(workers=3)
        for path in cluster.folder.glob("*.kv*"):
            path.unlink()
        answers = ask_each(cluster, text(), 3)
        assert len({tuple(each.token_ids) for each in answers}) == 1
        assert any("unreachable" in each.fetches for each in cluster.idle().workers)
        assert source.kv_address.startswith("ipc://") and "see its --kv-listen" in cluster.log


@pytest.mark.parametrize("architecture", ["llama", "lfm2"], ids=["attention", "hybrid"])
def test_a_rolling_restart_computes_nothing_again(cluster, tmp_path, architecture):
    model = write_gguf(tmp_path / "model.gguf", architecture)
    flags = [STEADY, "--speculate=off"]
    (old,) = start(cluster, model, flags, router=())
    client, popular, once, prompt = cluster.client, text(), text(), text(100)
    for each in (popular, popular, once):
        client.generate(each, **GREEDY)

    new = cluster.worker(model, *flags)
    cluster.wait_for(lambda status: getattr(cluster.named(new, status), "fetches", None))
    assert cluster.named(new).fetched_bytes and not cluster.named(new).prefilled_tokens
    options = GREEDY | {"max_new_tokens": 100, "stream_interval": 1}
    streams = [client.stream([n, *prompt], **options) for n in range(4)]
    tokens = [list(next(each).token_ids) for each in streams]
    assert cluster.named(old).requests
    old.send_signal(signal.SIGTERM)
    for own, stream in zip(tokens, streams, strict=True):
        *_, last = chunks = list(stream)
        own += [token for chunk in chunks for token in chunk.token_ids]
        assert last.cached_tokens == 0, "its usage must be that of the worker that read its prompt"
    assert old.wait(30) == 0
    (status,) = cluster.idle().workers
    assert status.prefilled_tokens % 101 == 0 and status.prefilled_tokens < 4 * 101
    assert client.generate(once, **GREEDY).cached_tokens >= 192
    alone = client.generate([0, *prompt], cache_salt="alone", **options)
    assert_same_greedy(model, [0, *prompt], alone.token_ids, tokens[0])


def test_long_prompts_go_to_a_prefill_worker_and_either_kind_does_both_alone(cluster, tiny_model):
    file = cluster.folder / "cluster.toml"
    file.write_text(
        f"long_prompt_tokens = 100\n[models.tiny]\nsource = '{tiny_model}'\nthreads = 1\n"
        "workers = 2\nprefill_workers = 1\n"
    )
    places = "--listen", cluster.listen, "--handshake", cluster.handshake
    cluster.start("serve", "--config", file, *places, "--port", cluster.port)
    cluster.ready(workers=2)
    client, long = cluster.client, text()

    def by_role():
        return {each.role: each for each in cluster.idle().workers}

    scored = {"logprob_start_len": 0, "regex": "[a-z]{12}", "seed": 1, "frequency_penalty": 1.0}
    done = client.generate(long, **scored)
    client.generate(text(99), **GREEDY)
    client.generate(long + text(20), **GREEDY)
    prefill, decode = by_role()["prefill"], by_role()["decode"]
    assert (prefill.prefilled_tokens, prefill.generated_tokens) == (200, 1)
    assert decode.prefilled_tokens == 99 + 20 and decode.cached_tokens["peer"] == 200
    assert done.cached_tokens == 0 and not client.status().migrations
    assert done.input_token_logprobs[1] == long
    assert len(done.output_token_logprobs) == done.completion_tokens
    assert (
        f"{prefill.name} is a prefill worker"
        in run_cli("status", "--router", cluster.listen).stdout
    )
    cluster.wait_for_http()
    with cluster.http() as http:
        assert 'tokenloom_kv_fetches_total{model="tiny",outcome="done"' in http.get("/metrics").text

    for role in ("decode", "prefill"):
        cluster.ready(workers=2)
        with under_load(lambda: client.generate(text(), **GREEDY), at_once=2) as answers:
            client.drain(name := next(w.name for w in client.status().workers if w.role == role))
            cluster.wait_for(lambda status: name not in {each.name for each in status.workers})
            assert client.generate(long, cache_salt=role, **scored).token_ids == done.token_ids
        assert {each.completion_tokens for each in answers} == {12}


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--workers=2", "--prefill-workers=2"], "give at least 3"),
        (["--workers=2", "--prefill-workers=1", "--role=decode"], "leave out --role"),
        (["--role=prefill", "--no-kv-transfer"], "leave them on"),
        (["--kv-listen=somewhere"], "write tcp://HOST:PORT"),
        (["--kv-listen=tcp://0.0.0.0:*"], "give --key"),
        (["--long-prompt-tokens=0"], "at least 1"),
    ],
)
def test_a_mistaken_flag_is_one_line(tiny_model, flags, advice):
    done = run_cli("serve", tiny_model, *flags)
    assert done.returncode == 1 and advice in done.stderr and done.stderr.count("\n") == 1
