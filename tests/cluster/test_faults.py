"""Real processes that are killed, frozen and drained in the middle of answers."""

import asyncio
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.support import plugins
from tests.support.load import under_load
from tests.support.processes import Cluster, child_of, free_address, run_cli, wait_until
from tokenloom import DeadlineExceeded, Overloaded, RequestFailed, RouterClient
from tokenloom.router.client.completion import join_chunks

LONG = {"max_new_tokens": 40, "ignore_eos": True, "stream_interval": 1}
DIGITS = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0, "maximum": 99},
    "minItems": 9,
    "maxItems": 9,
}
CALLS = [
    ("1, 2, 3, 4,", {**LONG, "temperature": 0, "stop": ", 13"}),
    (
        "Once upon a time",
        {**LONG, "seed": 7, "n": 2, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    ),
    ("Lucky numbers: ", {"json_schema": DIGITS, "seed": 1, "max_new_tokens": 50}),
    (
        "The capital of France",
        {**LONG, "temperature": 0, "logprob_start_len": 0, "top_logprobs_num": 2},
    ),
]
SMALL = ("--kv-tokens=512", "--kv-layout=pooled")


@pytest.fixture(scope="module")
def undisturbed(real_cluster):
    return asyncio.run(answers(real_cluster.listen, lambda: None))


async def answers(address, fault):
    """`fault` runs once every answer has ten tokens."""
    under_way = asyncio.Barrier(len(CALLS) + 1)

    async def one(prompt, options):
        chunks, waiting = [], None
        async for chunk in client.stream(prompt, **options):
            chunks.append(chunk)
            if chunk.completion_tokens >= 10 and not waiting:
                waiting = asyncio.create_task(under_way.wait())
        return join_chunks(chunks).choices

    async with RouterClient(address) as client:
        running = asyncio.gather(*(one(*call) for call in CALLS))
        await asyncio.wait(
            [running, asyncio.create_task(under_way.wait())], return_when="FIRST_COMPLETED"
        )
        await asyncio.to_thread(fault)
        return [done for choices in await running for done in choices]


def assert_same(ours, expected):
    exact = ("text", "token_ids", "finish_details", "prompt_tokens", "completion_tokens")
    for done, other in zip(ours, expected, strict=True):
        assert [getattr(done, name) for name in exact] == [getattr(other, name) for name in exact]
    scored, other = ours[-1], expected[-1]
    np.testing.assert_allclose(scored.output_token_logprobs, other.output_token_logprobs, atol=1e-3)
    assert scored.input_token_logprobs[1] == other.input_token_logprobs[1]
    assert scored.output_top_logprobs[1] == other.output_top_logprobs[1]


async def test_serve_replaces_each_process_and_no_answer_changes(cluster, f32_model, undisturbed):
    supervisor = cluster.serve(f32_model, *SMALL)
    for command in ("worker", "detokenizer", "router"):
        cluster.ready()
        victim = child_of(supervisor, command)
        assert_same(await answers(cluster.listen, victim.kill), undisturbed)
        assert child_of(supervisor, command).pid != victim.pid
    assert cluster.log.count("layers on the") == 2  # a new router costs no reload


async def test_a_frozen_then_a_stopped_then_a_drained_worker_hands_over(
    cluster, f32_model, undisturbed
):
    cluster.router("--policy=least-load")
    workers = [cluster.worker(f32_model, *SMALL) for _ in range(3)]
    cluster.ready(workers=3)
    frozen = await answers(cluster.listen, lambda: workers[0].send_signal(signal.SIGSTOP))
    workers[0].send_signal(signal.SIGCONT)
    migrations = [cluster.ready(workers=3).migrations]
    stopped = await answers(cluster.listen, workers[0].terminate)
    status = cluster.ready(workers=2)
    (name,) = [each.name for each in status.workers if each.name.endswith(f"-{workers[1].pid}")]
    drained = await answers(cluster.listen, lambda: cluster.client.drain(name))
    for each in (frozen, stopped, drained):
        assert_same(each, undisturbed)
    migrations += [status.migrations, cluster.ready().migrations]
    assert 0 < migrations[0] < migrations[1] < migrations[2]
    assert [worker.wait(60) for worker in workers[:2]] == [0, 0]
    assert cluster.log.count("handing over") == 2
    result = run_cli("drain", "nobody", "--router", cluster.listen)
    assert result.returncode == 1 and "no worker is named" in result.stderr


async def test_workers_that_go_together_cost_no_request(cluster, f32_model, undisturbed):
    cluster.router("--policy=least-load")
    workers = [cluster.worker(f32_model, *SMALL) for _ in range(2)]
    cluster.ready(workers=2)

    def lose_their_machine():
        for worker in workers:
            worker.send_signal(signal.SIGSTOP)
        workers[0].kill()
        cluster.wait_for(lambda status: status.migrations)  # to one that is as good as dead
        workers[1].kill()
        cluster.worker(f32_model, *SMALL)

    assert_same(await answers(cluster.listen, lose_their_machine), undisturbed)


async def test_with_two_routers_either_may_go(cluster, f32_model, undisturbed):
    with Cluster() as other:
        routers = {each: each.router() for each in (cluster, other)}
        cluster.worker(f32_model, *SMALL, "--connect", other.handshake)
        cluster.ready(), other.ready()

        def freeze_the_one_in_use():
            (used,) = [each for each in routers if each.client.status().open_requests]
            routers[used].send_signal(signal.SIGSTOP)

        addresses = [free_address(), cluster.listen, other.listen]
        assert_same(await answers(addresses, freeze_the_one_in_use), undisturbed)
        for router in routers.values():
            router.send_signal(signal.SIGCONT)
        cluster.idle(), other.idle()


def test_a_routers_own_detokenizer_is_replaced(cluster, tiny_model):
    router = cluster.router()
    cluster.worker(tiny_model)
    cluster.ready()
    child_of(router, "detokenizer").kill()
    assert cluster.client.generate("Hi", **LONG).completion_tokens == 40


def test_a_hanging_request_moves_and_a_deadly_one_fails_alone(cluster, tiny_model, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    cluster.router("--policy=round-robin")
    release = cluster.folder / "release"
    for count, path in enumerate((release, cluster.folder, cluster.folder), 1):
        cluster.worker(tiny_model, f"--plugin=tests.support.plugins:Poison:release={path}")
        cluster.ready(workers=count)
    done = cluster.client.generate(plugins.springing(plugins.VETO_BEFORE), **LONG)
    assert done.completion_tokens == 40 and cluster.client.status().workers[0].is_stalled
    release.touch()
    cluster.wait_for(lambda status: not status.workers[0].is_stalled)
    with under_load(lambda: cluster.client.generate(plugins.HARMLESS, **LONG), at_once=6):
        for _ in range(2):  # as a client that retries would
            with pytest.raises(RequestFailed, match="two workers"):
                cluster.client.generate(plugins.springing(plugins.BREAK), **LONG)
    cluster.ready(workers=1)
    assert cluster.client.generate(plugins.HARMLESS, **LONG).completion_tokens == 40


def test_one_long_step_is_not_mistaken_for_a_hang(cluster, f32_model):
    cluster.serve(f32_model, "--threads=1", "--kv-tokens=1280", "--batch-tokens=1280")
    cluster.ready()
    assert cluster.client.generate(list(range(1200)), max_new_tokens=2).completion_tokens
    assert cluster.client.status().migrations == 0


def test_serve_gives_up_on_a_worker_that_can_no_longer_start(cluster, tiny_model, tmp_path):
    model = tmp_path / "model.gguf"
    model.write_bytes(tiny_model.read_bytes())
    supervisor = cluster.serve(model, "--threads=1")
    wait_until(lambda: "ready at" in cluster.log)
    model.unlink()
    child_of(supervisor, "worker").kill()
    assert supervisor.wait(120) == 1
    assert "worker 0 failed to start 5 times" in cluster.log and "does not exist" in cluster.log


def test_a_vanished_clients_requests_are_aborted(real_cluster):
    ask = ("generate", "1, 2, 3,", "--temperature=0", "--router", real_cluster.listen)
    with Cluster() as elsewhere:
        client = elsewhere.start(*ask)
        real_cluster.wait_for(lambda status: status.workers[0].requests)
        client.kill()
    before = real_cluster.client.status().workers[0].generated_tokens
    assert real_cluster.idle().workers[0].generated_tokens - before < 200


async def test_overload_and_deadlines_are_typed(cluster):
    cluster.router("--max-requests=1")
    async with RouterClient(cluster.listen, timeout=60) as client:
        calls = [client.generate([1], deadline=1) for _ in range(2)]
        late, refused = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(late, DeadlineExceeded)
    assert isinstance(refused, Overloaded) and refused.retry_after >= 0.5


async def test_a_huge_prompt_being_tokenized_holds_up_no_other(tiny_client):
    huge = asyncio.create_task(tiny_client.generate("some words, " * 300_000))
    await asyncio.sleep(0)
    assert (await tiny_client.generate("Hi", **LONG)).completion_tokens == 40
    assert not huge.done()
    huge.cancel()
