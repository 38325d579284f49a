"""Our router in front of an engine that has none of our extensions."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.plain_wire import PlainEngine
from tokenloom import InvalidRequest, RequestFailed
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.reports import Speed, Totals, WorkerReport


def test_the_router_serves_from_a_plain_engine(cluster, tiny_model):
    cluster.router("--model", tiny_model)
    with PlainEngine(cluster.handshake) as engine, ThreadPoolExecutor() as pool:
        cluster.ready()
        answer = pool.submit(cluster.client.generate, "Hi", stop="!")
        kind, (tag, rid, _, _, prompt, sampling, *_) = engine.receive()
        assert (kind, tag, prompt) == (b"\x00", "TokenizedGenerateReqInput", list(b"Hi"))
        assert (len(sampling), sampling[1], sampling[20]) == (29, None, None)
        engine.emit(rid, list(b"Hel"), prompt_tokens=2)
        engine.emit(rid, list(b"lo! And"), prompt_tokens=2)
        assert (answer.result().text, answer.result().finish_reason) == ("Hello", "stop")
        assert engine.receive() == (b"\x01", [rid])

        answer = pool.submit(cluster.client.generate, "Hi")
        rid = engine.receive()[1][1]
        for logprob in ("not a number", -0.5):  # the first frame must not reach the client
            frame = BatchTokenIDOutSlim.empty()
            frame.add_row(rid, [65], FinishDetails("length"), 2, 1)
            frame.set_last("input_top_logprobs_val", [None, [logprob]])
            frame.set_last("input_top_logprobs_idx", [None, [7]])
            engine.output.send(encode(frame))
        assert cluster.wait_for(lambda status: status.malformed_frames == 1)
        assert answer.result().text == "A"

        with pytest.raises(InvalidRequest, match="thinking_budget"):
            cluster.client.generate("Hi", thinking_budget=3)

        answer = pool.submit(cluster.client.generate, "Hi")
        engine.emit(engine.receive()[1][1], [], finish="abort")
        with pytest.raises(RequestFailed, match="gave no reason"):
            answer.result()
        _, (_, probe, *_) = engine.receive()
        assert "probe" in probe
        engine.emit(probe, list(b"fine"), finish="length")

        answer = pool.submit(cluster.client.generate, "Hi", max_new_tokens=5)
        engine.emit(engine.receive()[1][1], list(b"Hel"))
        engine.output.send(b"ENGINE_CORE_DEAD")
        cluster.wait_for(lambda status: not status.workers)
        with PlainEngine(cluster.handshake) as successor:
            _, (_, rid, _, _, prompt, sampling, *_) = successor.receive()
            assert (prompt, sampling[0], sampling[20]) == (list(b"HiHel"), 2, None)
            successor.emit(rid, list(b"lo"), finish="length", prompt_tokens=5)
            assert (answer.result().text, answer.result().prompt_tokens) == ("Hello", 2)


def test_a_report_that_overtakes_the_ready_response_is_not_lost(cluster, tiny_model):
    def report(engine):
        engine.output.send(encode(WorkerReport(0, [], [], Speed(), Totals(prefilled_tokens=7))))
        engine.output.send(b"by which we know that the router has read the report")
        cluster.wait_for(lambda status: status.malformed_frames)

    cluster.router("--model", tiny_model)
    with PlainEngine(cluster.handshake, before_ready=report):
        assert cluster.ready().workers[0].prefilled_tokens == 7
