"""Our cluster and several set-ups of llama-server, side by side, and rounds that alternate."""

import random
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp

from tokenloom.bench.ours import Cluster
from tokenloom.bench.peer import LlamaServers
from tokenloom.bench.servers import Settings

OURS = "tokenloom"

Sessions = dict[str, aiohttp.ClientSession]


@asynccontextmanager
async def running(
    settings: Settings,
    ours: Mapping[str, Sequence[str]],
    binary: Path,
    peers: Mapping[str, Sequence[str]],
) -> AsyncIterator[Sessions]:
    """Starts a server for each named list of flags, and yields an HTTP session for each."""
    async with AsyncExitStack() as stack:
        urls = {}
        for name, flags in ours.items():
            urls[name] = (await stack.enter_async_context(Cluster.start(settings, flags))).url
        for name, flags in peers.items():
            peer = await stack.enter_async_context(LlamaServers.start(binary, settings, flags))
            (urls[f"llama-server, {name}"],) = peer.urls
        patient = aiohttp.ClientTimeout(total=3600)
        yield {
            name: await stack.enter_async_context(
                # llama-server closes a connection that has been idle for 5 seconds.
                aiohttp.ClientSession(
                    url, timeout=patient, connector=aiohttp.TCPConnector(keepalive_timeout=1)
                )
            )
            for name, url in urls.items()
        }


async def post(http: aiohttp.ClientSession, path: str, body: object) -> bytes:
    async with http.post(path, json=body) as response:
        reply = await response.read()
    assert response.ok, reply
    return reply


async def race(
    title: str,
    sessions: Sessions,
    rate: Callable[[aiohttp.ClientSession, int], Awaitable[float]],
    rounds: int,
) -> None:
    """Prints each server's median rate, and ours over the best peer's, round by round."""
    rates: dict[str, list[float]] = {name: [] for name in sessions}
    for number in range(rounds):
        for name in random.Random(number).sample(list(sessions), len(sessions)):
            rates[name].append(await rate(sessions[name], number))
    print(title)
    for name, values in rates.items():
        print(f"  {name:44} {statistics.median(values):9.4g} ({min(values):.4g}-{max(values):.4g})")
    peers = [values for name, values in rates.items() if name.startswith("llama-server")]
    best = max(peers, key=statistics.median)
    ratios = [own / theirs for own, theirs in zip(rates[OURS], best, strict=True)]
    print(f"  ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
