"""The servers that are timed, each through its own streaming interface."""

import asyncio
import json
import re
import subprocess
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import aiohttp
import psutil

from tokenloom.bench.workloads import SAMPLERS
from tokenloom.probe import is_healthy
from tokenloom.protocol.addresses import free_address, free_port
from tokenloom.protocol.errors import RequestFailed, RouterUnavailable, StartupError
from tokenloom.router.client.asynchronous import RouterClient
from tokenloom.supervisor import start_command

_POLL_SECONDS = 0.2
_HOST = "127.0.0.1"


class Settings(NamedTuple):
    """The same for every server. All but `workers` are of one worker."""

    model: Path
    threads: int
    slots: int
    kv_tokens: int
    workers: int


class Piece(NamedTuple):
    tokens: list[int]
    generated: int  # so far
    prefilled: int  # known by the last piece


class Server(Protocol):
    processes: list[psutil.Process]

    def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        """Raises `TokenloomError` if the request fails."""


class Cluster:
    def __init__(self, client: RouterClient) -> None:
        self.processes: list[psutil.Process] = []
        self.client = client
        self.url = ""  # of its frontend, if we started it

    @classmethod
    @asynccontextmanager
    async def at(cls, address: str) -> AsyncIterator["Cluster"]:
        async with RouterClient(address) as client:
            await client.status()
            yield cls(client)

    @classmethod
    @asynccontextmanager
    async def start(cls, settings: Settings, flags: Sequence[str]) -> AsyncIterator["Cluster"]:
        listen, handshake, port = free_address(), free_address(), free_port()
        child = start_command(
            "tokenloom serve",
            *("serve", str(settings.model), f"--listen={listen}", f"--handshake={handshake}"),
            *(f"--port={port}", f"--threads={settings.threads}", f"--max-seqs={settings.slots}"),
            *(f"--kv-tokens={settings.kv_tokens}", f"--workers={settings.workers}", *flags),
        )
        try:
            async with RouterClient(listen) as client:
                while not (
                    await _has_workers(client, settings.workers) and is_healthy(_HOST, port)
                ):
                    if child.process.poll() is not None:
                        raise StartupError(child.describe_exit())
                    await asyncio.sleep(_POLL_SECONDS)
                cluster, supervisor = cls(client), psutil.Process(child.process.pid)
                cluster.url = f"http://{_HOST}:{port}"
                cluster.processes = [supervisor, *supervisor.children(recursive=True)]
                yield cluster
        finally:
            child.stop()

    async def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        options: Any = {"max_new_tokens": new_tokens, "seed": seed, **SAMPLERS[sampler]}
        async with aclosing(self.client.stream(prompt, ignore_eos=True, **options)) as chunks:
            async for chunk in chunks:
                prefilled = chunk.prompt_tokens - chunk.cached_tokens
                yield Piece(chunk.token_ids, chunk.completion_tokens, prefilled)


class ClusterOverHttp:
    def __init__(self, http: aiohttp.ClientSession, cluster: Cluster) -> None:
        self.processes = cluster.processes
        self._http = http
        self._url = f"{cluster.url}/v1/completions"

    @classmethod
    @asynccontextmanager
    async def start(cls, settings: Settings, flags: Sequence[str]) -> AsyncIterator["Server"]:
        async with Cluster.start(settings, flags) as cluster, _session() as http:
            yield cls(http, cluster)

    async def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        """Its pieces have counts but no ids, which OpenAI's API does not give."""
        body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "seed": seed}
        counts = {"include_usage": True, "continuous_usage_stats": True}
        body |= {"stream": True, "stream_options": counts, **SAMPLERS[sampler]}
        async with aclosing(_events(self._http, self._url, body)) as events:
            async for event in events:
                usage = event["usage"]
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                yield Piece([], usage["completion_tokens"], usage["prompt_tokens"] - cached)


class LlamaServers:
    """With several, a request goes to the one with the fewest open, as a proxy would send it."""

    def __init__(self, http: aiohttp.ClientSession, urls: list[str]) -> None:
        self.processes: list[psutil.Process] = []
        self._http = http
        self._open = dict.fromkeys(urls, 0)

    @classmethod
    @asynccontextmanager
    async def at(cls, urls: list[str]) -> AsyncIterator["LlamaServers"]:
        async with _session() as http:
            for url in urls:
                if not await _is_ready(http, url):
                    raise StartupError(f"no llama-server is ready at {url}; check the address")
            yield cls(http, urls)

    @classmethod
    @asynccontextmanager
    async def start(
        cls, binary: Path, settings: Settings, flags: Sequence[str]
    ) -> AsyncIterator["LlamaServers"]:
        async with AsyncExitStack() as cleanup:
            http = await cleanup.enter_async_context(_session())
            ports = [free_port() for _ in range(settings.workers)]
            servers = cls(http, [f"http://127.0.0.1:{port}" for port in ports])
            for port, url in zip(ports, servers._open, strict=True):
                command = [*_command(binary, settings), "--port", str(port), *flags]
                process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
                cleanup.callback(process.wait)
                cleanup.callback(process.kill)
                servers.processes.append(psutil.Process(process.pid))
                while not await _is_ready(http, url):
                    if process.poll() is not None:
                        raise StartupError(f"llama-server exited with status {process.returncode}")
                    await asyncio.sleep(_POLL_SECONDS)
            yield servers

    async def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        # Only the stages in use, and greedy as top-k 1: the fastest chain for each.
        sampling = {"top_k": 1, "temperature": 0} if sampler == "greedy" else SAMPLERS[sampler]
        stages = ["top_k"] if "top_k" in sampling else []
        stages += ["temperature", "top_p"] if "top_p" in sampling else []
        body = {"prompt": prompt, "n_predict": new_tokens, "ignore_eos": True, "seed": seed}
        body |= {"stream": True, "return_tokens": True, "samplers": stages, **sampling}
        url = min(self._open, key=self._open.__getitem__)
        self._open[url] += 1
        try:
            async with aclosing(_events(self._http, f"{url}/completion", body)) as events:
                async for event in events:
                    prefilled = event.get("timings", {}).get("prompt_n", 0)
                    yield Piece(event.get("tokens", []), event["tokens_predicted"], prefilled)
        finally:
            self._open[url] -= 1


def server_features(binary: Path) -> str:
    """It logs them only when verbose, so a throwaway start that fails to load is asked."""
    with tempfile.TemporaryDirectory() as empty:
        probe = [str(binary), "--verbosity", "4", "--model", f"{empty}/none.gguf"]
        probe += ["--port", str(free_port())]
        try:
            result = subprocess.run(probe, capture_output=True, text=True, timeout=60, check=False)
        except OSError as error:
            raise StartupError(f"cannot run {binary}: {error.strerror}") from None
    found = re.search(r"system_info: .*?\| (.*)", result.stdout + result.stderr)
    return found[1].strip(" |") if found else "not reported"


def _command(binary: Path, settings: Settings) -> list[str]:
    return [
        *(str(binary), "--model", str(settings.model), "--fit", "off", "--verbosity", "1"),
        *("--threads", str(settings.threads), "--parallel", str(settings.slots)),
        *("--ctx-size", str(settings.kv_tokens), "--threads-http", str(4 * settings.slots + 20)),
        *("--load-mode", "none"),  # as our worker does, because it is faster than a mapping
    ]


async def _events(
    http: aiohttp.ClientSession, url: str, body: dict[str, Any]
) -> AsyncGenerator[dict[str, Any], None]:
    try:
        async with http.post(url, json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RequestFailed(f"{url}: {event['error']}")
                    yield event
    except aiohttp.ClientError as error:
        raise RequestFailed(f"{url}: {error}") from None


def _session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=3600))


async def _is_ready(http: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with http.get(f"{url}/health") as response:
            return response.ok
    return False


async def _has_workers(client: RouterClient, count: int) -> bool:
    with suppress(RouterUnavailable):
        status = await client.status()
        return status.ready and len(status.workers) == count
    return False
