"""Our cluster as a contender, through the client or over HTTP."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import aiohttp
import psutil

from tokenloom.bench.servers import POLL_SECONDS, Piece, Settings, open_session, read_events
from tokenloom.bench.workloads import SAMPLERS
from tokenloom.launch.commands import start_command
from tokenloom.protocol.errors import RouterUnavailable, StartupError
from tokenloom.protocol.transport.addresses import free_address, free_port
from tokenloom.router.client.asynchronous import RouterClient
from tokenloom.runtime.probe import is_healthy

_HOST = "127.0.0.1"


class Cluster:
    """A tokenloom cluster that is timed through `RouterClient`."""

    def __init__(self, client: RouterClient) -> None:
        self.processes: list[psutil.Process] = []
        self.client = client
        self.url = ""  # of its frontend, if we started it

    @classmethod
    @asynccontextmanager
    async def at(cls, address: str) -> AsyncIterator["Cluster"]:
        """Connects to a running cluster, and fails at once if its router does not answer."""
        async with RouterClient(address) as client:
            await client.status()
            yield cls(client)

    @classmethod
    @asynccontextmanager
    async def start(cls, settings: Settings, flags: Sequence[str]) -> AsyncIterator["Cluster"]:
        """Runs `tokenloom serve` on free ports, yields once it is ready, and then stops it."""
        listen, handshake, port = free_address(), free_address(), free_port()
        child = start_command(
            "tokenloom serve",
            *("serve", str(settings.model), f"--listen={listen}", f"--handshake={handshake}"),
            *(f"--port={port}", f"--threads={settings.threads}", f"--max-seqs={settings.slots}"),
            *(f"--kv-tokens={settings.kv_tokens}", f"--workers={settings.workers}", *flags),
            TOKENLOOM_LOG_REQUESTS="false",  # or those lines would bury the results
        )
        try:
            async with RouterClient(listen) as client:
                has_http = "--no-http" not in flags
                while not (
                    await _has_workers(client, settings.workers)
                    and (not has_http or is_healthy(_HOST, port))
                ):
                    if child.process.poll() is not None:
                        raise StartupError(child.describe_exit())
                    await asyncio.sleep(POLL_SECONDS)
                cluster, supervisor = cls(client), psutil.Process(child.process.pid)
                cluster.url = f"http://{_HOST}:{port}"
                cluster.processes = [supervisor, *supervisor.children(recursive=True)]
                yield cluster
        finally:
            child.stop()

    async def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        """Streams an answer from the router, with a piece for each chunk."""
        options: Any = {"max_new_tokens": new_tokens, "seed": seed, **SAMPLERS[sampler]}
        async with aclosing(self.client.stream(prompt, ignore_eos=True, **options)) as chunks:
            async for chunk in chunks:
                prefilled = chunk.prompt_tokens - chunk.cached_tokens
                yield Piece(chunk.token_ids, chunk.completion_tokens, prefilled)


class ClusterOverHttp:
    """A tokenloom cluster that is timed through its frontend's `/v1/completions`."""

    def __init__(self, http: aiohttp.ClientSession, cluster: Cluster) -> None:
        self.processes = cluster.processes
        self.client = cluster.client
        self._http = http
        self._url = f"{cluster.url}/v1/completions"

    @classmethod
    @asynccontextmanager
    async def start(
        cls, settings: Settings, flags: Sequence[str]
    ) -> AsyncIterator["ClusterOverHttp"]:
        """Starts a cluster as `Cluster.start` does, and opens an HTTP session for its frontend."""
        async with Cluster.start(settings, flags) as cluster, open_session() as http:
            yield cls(http, cluster)

    async def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        """Streams an answer from the frontend, with a piece for each server-sent event."""
        body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "seed": seed}
        counts = {"include_usage": True, "continuous_usage_stats": True}
        body |= {
            "stream": True,
            "stream_options": counts,
            "return_token_ids": True,
            **SAMPLERS[sampler],
        }
        async with aclosing(read_events(self._http, self._url, body)) as events:
            async for event in events:
                usage = event["usage"]
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                ids = [token for choice in event["choices"] for token in choice["token_ids"]]
                yield Piece(ids, usage["completion_tokens"], usage["prompt_tokens"] - cached)


async def _has_workers(client: RouterClient, count: int) -> bool:
    with suppress(RouterUnavailable):
        status = await client.status()
        return status.ready and len(status.workers) == count
    return False
