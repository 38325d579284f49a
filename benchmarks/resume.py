"""How long a stream pauses when its worker is killed, beside the prefill that it then needs."""

import asyncio
import os
import random
import time
from statistics import median

import psutil

from tokenloom.bench.ours import Cluster
from tokenloom.bench.servers import Settings
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.models.resolve import resolve_model

_KILLS, _PROMPT, _BEFORE = 5, 100, 20  # the last two in tokens


async def _pause_and_prefill(cluster: Cluster, rng: random.Random) -> tuple[float, float]:
    client = cluster.client
    while len((await client.status()).workers) < 2:
        await asyncio.sleep(0.2)
    started = time.perf_counter()
    await client.generate(rng.choices(range(300, 20_000), k=_PROMPT + _BEFORE), max_new_tokens=1)
    prefill, pause, last, victim = time.perf_counter() - started, 0.0, 0.0, None
    prompt = rng.choices(range(300, 20_000), k=_PROMPT)
    async for chunk in client.stream(
        prompt, max_new_tokens=2 * _BEFORE, ignore_eos=True, stream_interval=1
    ):
        now = time.perf_counter()
        if victim:
            pause = max(pause, now - last)
        elif chunk.completion_tokens >= _BEFORE:
            (name,) = [worker.name for worker in (await client.status()).workers if worker.requests]
            children = cluster.processes[0].children()
            victim = next(child for child in children if name.endswith(f"-{child.pid}"))
            victim.kill()
        last = now
    psutil.wait_procs([victim])
    return pause, prefill


async def main() -> None:
    os.environ["TOKENLOOM_LOG_LEVEL"] = "error"
    settings, rng = Settings(resolve_model(DEFAULT_MODEL), 1, 4, 2048, workers=2), random.Random(0)
    async with Cluster.start(settings, ["--speculate=off"]) as cluster:
        times = [await _pause_and_prefill(cluster, rng) for _ in range(_KILLS)]
    pause, prefill = (1000 * median(each) for each in zip(*times, strict=True))
    worst = 1000 * max(pause - prefill for pause, prefill in times)
    print(f"median pause {pause:.0f} ms, prefill {prefill:.0f} ms; at worst {worst:.0f} ms over it")


if __name__ == "__main__":
    asyncio.run(main())
