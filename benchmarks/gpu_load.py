"""The steps of `gpu_check` that need tokenloom itself. They run on a CPU too."""

import asyncio
import random
import sys
import time
from pathlib import Path

import cyclopts

from tokenloom import TokenloomError
from tokenloom.bench.ours import Cluster
from tokenloom.bench.servers import Settings
from tokenloom.hardware import usable_cores
from tokenloom.protocol.requests import SamplingParams, TokenizedGenerateReqInput
from tokenloom.worker.assembly import LoadedModel
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.model import Model

app = cyclopts.App()


@app.command
def placement(model: Path, backend: str) -> None:
    """Fail unless all layers are where they should be."""
    where = Model(model).placement
    print(where)
    if not where.startswith("all") or ("on the GPU" in where) != (backend != "cpu"):
        sys.exit(f"the {backend} build did not take the model")


@app.command
def overhead(model: Path, *streams: int) -> None:
    """The share of a step that is spent outside `llama_decode`, with top-k sampling."""
    print("| model | streams | sampling | ms a step | outside llama_decode |\n" + "|---" * 5 + "|")
    for on_device in (False, True):
        slots = max(streams)
        config = WorkerConfig(
            max_seqs=slots, kv_tokens=128 * slots, device_sampling=on_device, speculate="off"
        )
        loaded = LoadedModel(model, config, 0)
        for count in streams:
            step, inside = _time_steps(loaded, count)
            where = "device" if on_device else "host"
            print(f"| {model.stem} | {count} | {where} | {step * 1000:.1f} | {1 - inside:.1%} |")
        loaded.context.close()
        loaded.context.model.close()


def _time_steps(loaded: LoadedModel, streams: int, steps: int = 32) -> tuple[float, float]:
    engine, context, inside = loaded.engine, loaded.context, []
    frontend = engine.attach(takes_reports=False)
    for n in range(streams):
        sampling = SamplingParams(temperature=0.8, top_k=40, top_p=0.95, ignore_eos=True)
        prompt = random.Random(n).choices(range(300, 20_000), k=4)
        engine.add(
            frontend,
            str(n),
            TokenizedGenerateReqInput(input_ids=prompt, sampling_params=sampling, stream=True),
        )
    for _ in range(16):
        engine.step()
    decode = context.decode

    def timed(batch):
        started = time.perf_counter()
        logits = decode(batch)
        inside.append(time.perf_counter() - started)
        return logits

    context.decode, started = timed, time.perf_counter()
    for _ in range(steps):
        engine.step()
        engine.take_frame(frontend)
    seconds = time.perf_counter() - started
    context.decode = decode
    engine.detach(frontend)
    return seconds / steps, sum(inside) / seconds


@app.command
async def kill(model: Path, requests: int = 64) -> None:
    """Kill one of two workers under load, and count the requests that are lost."""
    settings = Settings(model, max(1, usable_cores() // 2), 32, 16_384, workers=2)
    async with Cluster.start(settings, []) as cluster:
        under_way = asyncio.Event()

        async def is_lost(number: int) -> bool:
            try:
                async for piece in cluster.stream([300 + number] * 16, 400, "top-k", number):
                    if piece.generated > 20:
                        under_way.set()
            except TokenloomError:
                return True
            return piece.generated != 400

        answers = asyncio.gather(*map(is_lost, range(requests)))
        await under_way.wait()
        next(process for process in cluster.processes if "worker" in process.cmdline()).kill()
        print(f"{sum(await answers)} of {requests} requests were lost")


if __name__ == "__main__":
    app()
