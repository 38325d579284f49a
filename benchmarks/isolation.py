"""A light tenant's time to first token, alone and beside each flood of `benchmarks.floods`.

python -m benchmarks.isolation [--requests N] [--only NAME]
"""

import asyncio
import os
import random
import subprocess
import sys
import time
from collections import Counter

import aiohttp
import cyclopts
import numpy as np

from benchmarks.floods import CHAT, FLOODS
from tokenloom.bench.ours import Cluster
from tokenloom.bench.servers import Settings
from tokenloom.bench.texts import to_edit
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.models.resolve import resolve_model

_SLOTS, _CONTEXT = 32, 8192
_SETTLING_SECONDS = 5.0  # for a flood to fill the cluster
_GAP_SECONDS = 0.4  # on average, between the light tenant's requests
_TARGET = 3.0


class LightTenant:
    """Sends one short chat at a time. Each is new, and every other one has a new schema."""

    def __init__(self, http: aiohttp.ClientSession, url: str, sentences: int) -> None:
        self._http, self._url, self._sentences = http, url + CHAT, sentences
        self._rng = random.Random(0)

    async def measure(self, requests: int) -> tuple[float, float, int]:
        """Returns the median and the 99th percentile in milliseconds, and the failures."""
        seconds = []
        for number in range(requests):
            await asyncio.sleep(self._rng.uniform(0, 2 * _GAP_SECONDS))
            seconds.append(await self._ask(has_schema=number % 2 == 1))
        answered = [1000 * each for each in seconds if each is not None] or [np.inf]
        return *np.percentile(answered, [50, 99]), seconds.count(None)

    async def _ask(self, has_schema: bool) -> float | None:
        text = to_edit(self._rng, self._sentences)
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "stream": True}
        if has_schema:
            body["json_schema"] = {"type": "integer", "maximum": self._rng.randrange(10, 10**9)}
        started, first, events = time.perf_counter(), None, b""
        async with self._http.post(self._url, json=body) as reply:
            async for piece in reply.content.iter_any():
                first, events = first or time.perf_counter(), events + piece
        return first - started if events.endswith(b"[DONE]\n\n") else None


async def isolation(
    *,
    requests: int = 100,
    sentences: int = 8,
    only: tuple[str, ...] = (),
    model: str = DEFAULT_MODEL,
) -> None:
    """Exits with 1 if a request of the light tenant's fails.

    Parameters
    ----------
    sentences
        In each of the light tenant's prompts. Each is about 13 tokens.
    only
        Run just the floods with these names.
    """
    os.environ["TOKENLOOM_LOG_LEVEL"] = "error"
    settings = Settings(resolve_model(model), len(os.sched_getaffinity(0)), _SLOTS, _CONTEXT, 1)
    async with (
        Cluster.start(settings, ["--api-key=light,heavy", "--drain-seconds=0"]) as cluster,
        aiohttp.ClientSession(headers={"x-api-key": "light"}) as http,
    ):
        light = LightTenant(http, cluster.url, sentences)
        await light.measure(4)
        median, alone, lost = await light.measure(requests)
        print(f"alone: median {median:.0f} ms, p99 {alone:.0f} ms, {lost} failed", flush=True)
        for name in only or FLOODS:
            command = ["-m", "benchmarks.floods", name, cluster.url, "heavy", str(_CONTEXT)]
            with subprocess.Popen(
                [sys.executable, *command], stdout=subprocess.PIPE, start_new_session=True
            ) as flood:
                try:
                    await asyncio.sleep(_SETTLING_SECONDS)
                    median, p99, failed = await light.measure(requests)
                    assert flood.poll() is None, "the flood has stopped"
                    waiting = (await cluster.client.status()).open_requests
                finally:
                    flood.kill()
                replies = dict(Counter(map(int, flood.stdout)))
            lost += failed
            print(
                f"{name}: median {median:.0f} ms, p99 {p99:.0f} ms, {p99 / alone:.1f} times alone"
                f"{' (over the target)' * bool(p99 > _TARGET * alone)}, {failed} failed; the flood "
                f"had {waiting} requests open, and got {replies}",
                flush=True,
            )
            while (await cluster.client.status()).open_requests:
                await asyncio.sleep(0.1)
            await asyncio.sleep(1)
    sys.exit(lost > 0)


if __name__ == "__main__":
    cyclopts.run(isolation)
