"""llama-server as a contender."""

import asyncio
import re
import subprocess
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

from tokenloom.bench.servers import POLL_SECONDS, Piece, Settings, open_session, read_events
from tokenloom.bench.workloads import SAMPLERS
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport.addresses import free_port


class LlamaServers:
    """One or more llama-server processes that are timed as one server.

    A request goes to the one with the fewest open, as a proxy would send it.
    """

    def __init__(self, http: aiohttp.ClientSession, urls: list[str]) -> None:
        self.processes: list[psutil.Process] = []
        self._http = http
        self.urls = urls
        self._open = dict.fromkeys(urls, 0)

    @classmethod
    @asynccontextmanager
    async def at(cls, urls: list[str]) -> AsyncIterator["LlamaServers"]:
        """Connects to running servers, and raises `StartupError` if one is not ready."""
        async with open_session() as http:
            for url in urls:
                if not await _is_ready(http, url):
                    raise StartupError(f"no llama-server is ready at {url}; check the address")
            yield cls(http, urls)

    @classmethod
    @asynccontextmanager
    async def start(
        cls, binary: Path, settings: Settings, flags: Sequence[str]
    ) -> AsyncIterator["LlamaServers"]:
        """Starts a server for each worker, yields once all are ready, and then kills them."""
        async with AsyncExitStack() as cleanup:
            http = await cleanup.enter_async_context(open_session())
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
                    await asyncio.sleep(POLL_SECONDS)
            yield servers

    async def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        """Streams an answer from `/completion` on the server with the fewest open requests."""
        # Only the stages in use, and greedy as top-k 1: the fastest chain for each.
        sampling = {"top_k": 1, "temperature": 0} if sampler == "greedy" else SAMPLERS[sampler]
        stages = ["top_k"] if "top_k" in sampling else []
        stages += ["temperature", "top_p"] if "top_p" in sampling else []
        body = {"prompt": prompt, "n_predict": new_tokens, "ignore_eos": True, "seed": seed}
        body |= {"stream": True, "return_tokens": True, "samplers": stages, **sampling}
        url = min(self._open, key=self._open.__getitem__)
        self._open[url] += 1
        try:
            async with aclosing(read_events(self._http, f"{url}/completion", body)) as events:
                async for event in events:
                    prefilled = event.get("timings", {}).get("prompt_n", 0)
                    yield Piece(event.get("tokens", []), event["tokens_predicted"], prefilled)
        finally:
            self._open[url] -= 1


def server_features(binary: Path) -> str:
    """Returns the features that a llama-server binary was built with.

    It logs them only when verbose, so this starts it once more, on a model that does not exist.
    """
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


async def _is_ready(http: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with http.get(f"{url}/health") as response:
            return response.ok
    return False
