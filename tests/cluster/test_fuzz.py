"""No bytes on any socket kill a process. FUZZ_ROUNDS sets how many are tried."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import zmq
from msgspec.msgpack import decode, encode

from tests.support.driver import generate_message
from tests.support.mutations import mutated
from tests.support.plain_wire import PlainEngine, PlainFrontend
from tests.support.tools import QUESTION, TOOLS
from tokenloom import BlockingRouterClient, TokenloomError
from tokenloom.protocol import client_wire, detokenizer_wire
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.requests import SamplingParams

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "2000"))
SHORT = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
REPORT = ["WorkerReport", 0, [[1, bytes(16), bytes(8), 0]], [1], [0.1, 0.1, 0.1], {}, False, 4, 0.0]


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture
def context():
    own = zmq.Context()
    own.sndhwm = own.rcvhwm = 0
    own.rcvtimeo = 60_000
    yield own
    own.destroy(linger=0)


def frame_for(rid):
    frame = BatchTokenIDOutSlim.empty()
    frame.add_row(rid, [65, 66], None, 2, 2)
    frame.add_row("other", [], FinishDetails.aborted("why", 400))
    frame.set_last("output_top_logprobs_val", [[-1.0]])
    frame.set_last("output_top_logprobs_idx", [[3]])
    return frame


def test_a_worker(cluster, tiny_model, rng):
    with PlainFrontend(cluster, tiny_model, "--max-model-len=24") as frontend:
        for n in range(ROUNDS):
            scored = {"logprob_start_len": 1, "top_logprobs_num": 2}
            options = rng.choice(
                [{}, {"fields": scored}, {"regex": "a+b"}, {"logit_bias": {"3": 1}, "top_k": 5}]
            )
            kind, message = rng.choice(
                [(b"\x00", generate_message(str(n), **options))] * 5
                + [(b"\x01", [str(n - 1)]), (b"\x02", [n, "flush_cache", None])]
                + [(b"\x02", ["PauseSchedulerReqInput", None, None, "keep"])]
                + [(b"\x02", ["ResumeSchedulerReqInput", None, None])]
            )
            frontend.send(kind if n % 20 else rng.randbytes(1), mutated(rng, message))
        frontend.send(b"\x02", encode([-7, "resume_scheduler"]))
        while frontend.reply()[1] != -7:
            pass
        frontend.add(generate_message("healthy"))
        assert frontend.finished("healthy")[-1].completion_tokens == 8
        assert frontend.state()["malformed_frames"] > ROUNDS / 10


def test_the_routers_client_socket(cluster, tiny_model, context, rng):
    supervisor = cluster.serve(tiny_model, "--threads=1", "--max-model-len=64")
    cluster.ready()
    expected = cluster.client.generate("Hi", **SHORT).text
    prompts = [
        client_wire.TextPrompt("Hi"),
        client_wire.TokenPrompt([1, 2]),
        client_wire.ChatPrompt([{"role": "user", "content": "Hi"}]),
        client_wire.Chat(client_wire.ChatPrompt([QUESTION], TOOLS), True, "weather"),
    ]
    peer = context.socket(zmq.DEALER)
    peer.connect(cluster.listen)
    for n in range(ROUNDS):
        sampling = SamplingParams(max_new_tokens=3, stop=["x"], n=2, seed=1)
        call = client_wire.Generate(n, rng.choice(prompts), sampling)
        others = [client_wire.Cancel(n - 1), client_wire.Ping([n]), client_wire.GetStatus(n)]
        others += [
            client_wire.Drain(n, "x"),
            client_wire.Generate(n, prompts[1], sampling, resume={1: [5]}),
        ]
        others += [detokenizer_wire.Decoded([(b"a", b"b")], ["x"], ["y"])]
        peer.send(mutated(rng, rng.choice([call] * 8 + others)))
    peer.send(encode(client_wire.GetStatus(-7)))
    while decode(peer.recv())[:2] != ["Status", -7]:
        pass
    peer.close()
    assert cluster.wait_for(lambda s: s.detokenizers == 1).malformed_frames > ROUNDS / 10
    cluster.idle()
    assert cluster.client.generate("Hi", **SHORT).text == expected and supervisor.poll() is None


def test_the_routers_engine_sockets_and_the_detokenizer_behind_them(cluster, tiny_model, rng):
    router = cluster.router("--model", tiny_model)
    ready = ReadyResponse(512, 64, kv_cache_size_tokens=9, tokenloom=WorkerFacts())
    with PlainEngine(cluster.handshake) as engine, BlockingRouterClient(cluster.listen) as client:
        cluster.ready()
        family = psutil.Process(router.pid).children(recursive=True)
        with ThreadPoolExecutor() as pool:
            for _ in range(ROUNDS // 10):
                stream = pool.submit(client.generate, "Hi", stop="never")
                while (message := engine.receive())[0] != b"\x00":
                    pass
                rid = message[1][1]
                for _ in range(10):
                    engine.output.send(mutated(rng, rng.choice([frame_for(rid), REPORT])))
                engine.emit(rid, [], finish="length")
                with suppress(TokenloomError):
                    stream.result()
                client.status()
        for _ in range(ROUNDS):
            engine.handshake.send(mutated(rng, {"status": "HELLO", "local": True}))
            engine.input.send(mutated(rng, rng.choice([ready, ReadyResponse(512, 64)])))
            client.status()
    cluster.worker(tiny_model)
    cluster.wait_for(lambda status: [w.max_model_len for w in status.workers] == [4096])
    assert cluster.client.generate("Hi", **SHORT).completion_tokens == 4
    assert all(process.is_running() for process in family) and "Traceback" not in cluster.log


def test_a_detokenizer(cluster, context, rng):
    router = context.socket(zmq.ROUTER)
    router.bind(cluster.listen)
    cluster.start("detokenizer", "--router", cluster.listen)
    peer, _ = router.recv_multipart()
    vocabulary = detokenizer_wire.Vocabulary([bytes([n]) for n in range(70)], [0], [0], True)

    def opening(rid):
        return detokenizer_wire.OpenStream(
            rid, b"c", 1, 0, 0, ["AB!"], [5], False, False, True, 2, [65]
        )

    for n in range(ROUNDS):
        script = [vocabulary, opening(str(n)), frame_for(str(n)), frame_for(str(n))]
        victim = rng.randrange(4)
        for step, message in enumerate(script):
            router.send_multipart(
                [peer, mutated(rng, message) if step == victim else encode(message)]
            )
    last = BatchTokenIDOutSlim.empty()
    last.add_row("last", [65], FinishDetails("length"))
    for message in (vocabulary, opening("last"), last):
        router.send_multipart([peer, encode(message)])
    while decode(router.recv_multipart()[1])[2] != ["last"]:
        pass
    assert "dropped malformed frame" in cluster.log and "Traceback" not in cluster.log


def test_a_client(cluster, context, rng):
    router = context.socket(zmq.ROUTER)
    router.bind(cluster.listen)
    chunk = client_wire.Chunk("text", [1], 1, 1, output_token_logprobs=[-1.0])
    end = client_wire.Chunk("end", [1], 1, 2, finish_reason="length")
    outcomes = set()
    with ThreadPoolExecutor() as pool:
        for _ in range(ROUNDS // 10):
            answer = pool.submit(cluster.client.generate, "Hi")
            while True:
                peer, payload = router.recv_multipart()
                tag, call_id, *_ = decode(payload)
                if tag == "Generate":
                    break
            replies = [client_wire.Chunks([(call_id, chunk)])] * 20
            replies += [client_wire.Failure(call_id, "Overloaded", "x"), client_wire.Pong([-1])]
            for _ in range(10):
                router.send_multipart([peer, mutated(rng, rng.choice(replies))])
            router.send_multipart([peer, encode(client_wire.Chunks([(call_id, end)]))])
            error = answer.exception()
            assert error is None or isinstance(error, TokenloomError)
            outcomes.add(error is None)
    assert outcomes == {True, False}
