"""What the router and the detokenizer can carry, between synthetic engines and a bare client.

Both are the real processes. Each figure is tokens over that process's own CPU time, so that it
holds however few cores the machine has.
"""

import os
import random
import time
from contextlib import ExitStack, suppress

import psutil
import zmq

from tokenloom import BlockingRouterClient, RouterUnavailable
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.launch.commands import start_command
from tokenloom.protocol.client_wire import Generate, ToClient, TokenPrompt
from tokenloom.protocol.codec import Decoder, decode_request, encode
from tokenloom.protocol.engine.handshake import ReadyResponse
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.transport.addresses import free_address
from tokenloom.worker.connection.link import Link

_STREAMS_PER_ENGINE = 100
_TOKENS = 1_000_000

_decode_reply = Decoder(ToClient)


def measure(streams: int, detokenizers: int) -> str:
    listen, handshake = free_address(), free_address()
    flags = (f"--listen={listen}", f"--handshake={handshake}", f"--model={DEFAULT_MODEL}")
    with ExitStack() as cleanup:
        children = [start_command("router", "router", "--no-detokenizer", *flags)]
        for _ in range(detokenizers):
            children.append(start_command("detokenizer", "detokenizer", f"--router={listen}"))
        for child in children:
            cleanup.callback(child.stop)
        ready = ReadyResponse(1 << 20, max_num_seqs=_STREAMS_PER_ENGINE)
        links = [Link(handshake, n, lambda _: ready) for n in range(streams // _STREAMS_PER_ENGINE)]
        for link in links:
            cleanup.callback(link.close)
        _wait_for(listen, len(links), detokenizers)
        client = cleanup.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        client.connect(listen)
        for call_id in range(streams):
            client.send(encode(Generate(call_id, TokenPrompt([1]), SamplingParams())))
        frames = [_frame_for(link, index) for index, link in enumerate(links)]

        processes = [psutil.Process(child.process.pid) for child in children]
        before, started = _cpu_seconds(processes), time.perf_counter()
        for _ in range(_TOKENS // streams):
            for link, frame in zip(links, frames, strict=True):
                link.send(frame)
            received = 0
            while received < streams:
                received += len(_decode_reply(client.recv()).rows)
        elapsed = time.perf_counter() - started
        router, *others = (b - a for a, b in zip(before, _cpu_seconds(processes), strict=True))
    shares = " / ".join(f"{seconds / sum(others):.0%}" for seconds in others)
    rates = (f"{_TOKENS / seconds:,.0f}" for seconds in (router, sum(others), elapsed))
    return f"| {streams:,} | {detokenizers} | {' | '.join(rates)} | {shares} |"


def _wait_for(listen: str, workers: int, detokenizers: int) -> None:
    with BlockingRouterClient(listen) as client:
        while True:
            with suppress(RouterUnavailable):
                status = client.status()
                if (len(status.workers), status.detokenizers) == (workers, detokenizers):
                    return
            time.sleep(0.1)


def _frame_for(link: Link, index: int) -> bytes:
    frame = BatchTokenIDOutSlim.empty()
    frame.engine_index, rng = index, random.Random(index)
    for _ in range(_STREAMS_PER_ENGINE):
        rid = decode_request(link.receive(60_000)[1]).rid
        frame.add_row(rid, [rng.randrange(300, 20_000)], None, 1, 1)
    return encode(frame)


def _cpu_seconds(processes: list[psutil.Process]) -> list[float]:
    return [sum(process.cpu_times()[:2]) for process in processes]


def main() -> None:
    os.environ["TOKENLOOM_LOG_LEVEL"] = "error"
    print("| streams | detokenizers | router | detokenizer | end to end | detokenizers' shares |")
    print("|---" * 6 + "|")
    for streams, detokenizers in ((100, 1), (1000, 1), (10_000, 1), (1000, 2)):
        print(measure(streams, detokenizers), flush=True)


if __name__ == "__main__":
    main()
