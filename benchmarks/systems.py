"""The three things that are timed. Each `run` returns the number of tokens that it produced."""

import asyncio
import json
import re
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.workload import SAMPLERS, Settings, Workload
from tokenloom import RouterClient, RouterUnavailable
from tokenloom.supervisor import start_command
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Cluster:
    """`tokenloom serve`, streaming over TCP to the public client."""

    def __init__(self, client: RouterClient, pid: int) -> None:
        self._client = client
        self._supervisor = psutil.Process(pid)

    @classmethod
    @asynccontextmanager
    async def start(cls, model: Path, settings: Settings) -> AsyncIterator["Cluster"]:
        listen, handshake = (f"tcp://127.0.0.1:{_free_port()}" for _ in range(2))
        child = start_command(
            "tokenloom serve",
            *("serve", str(model), f"--listen={listen}", f"--handshake={handshake}"),
            f"--threads={settings.threads}",
            f"--max-seqs={settings.slots}",
            f"--kv-tokens={settings.kv_tokens}",
        )
        try:
            async with RouterClient(listen) as client:
                while child.process.poll() is None:
                    with suppress(RouterUnavailable):
                        if (await client.status()).ready:
                            yield cls(client, child.process.pid)
                            return
                    await asyncio.sleep(0.2)
            raise RuntimeError(child.describe_exit())
        finally:
            child.stop()

    async def run(self, workload: Workload) -> int:
        options: Any = SAMPLERS[workload.sampler]

        async def one(prompt: list[int]) -> int:
            stream = self._client.stream(
                prompt, max_new_tokens=workload.new_tokens, ignore_eos=True, **options
            )
            return sum([len(chunk.token_ids) async for chunk in stream])

        return sum(await asyncio.gather(*map(one, workload.prompts)))

    def cpu_seconds(self) -> float:
        processes = [self._supervisor, *self._supervisor.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in processes)


class LlamaServer:
    """The peer, streaming over its native HTTP route."""

    def __init__(self, http: aiohttp.ClientSession, features: str) -> None:
        self._http = http
        self.features = features

    @classmethod
    @asynccontextmanager
    async def start(
        cls, binary: Path, model: Path, settings: Settings, *flags: str
    ) -> AsyncIterator["LlamaServer"]:
        port = _free_port()
        command = [
            *(str(binary), "--model", str(model), "--port", str(port), "--fit", "off"),
            *("--threads", str(settings.threads), "--parallel", str(settings.slots)),
            *("--ctx-size", str(settings.kv_tokens), "--threads-http", str(settings.slots + 2)),
            # Nothing is shared, so saving prompts to host memory would only slow it down.
            *("--cache-ram", "0", "--verbosity", "1", *flags),
            *("--load-mode", "none"),  # as our worker does, because it is faster than a mapping
        ]
        features = _server_features(command)
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        try:
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}", connector=connector
            ) as http:
                while process.poll() is None:
                    if await _is_healthy(http):
                        yield cls(http, features)
                        return
                    await asyncio.sleep(0.2)
            raise RuntimeError(f"llama-server exited with status {process.returncode}")
        finally:
            process.kill()
            process.wait()

    async def run(self, workload: Workload) -> int:
        sampler = SAMPLERS[workload.sampler]
        # Only the stages in use, and greedy as top-k 1: the fastest chain for each.
        sampling = {"top_k": 1, "temperature": 0} if workload.sampler == "greedy" else sampler
        stages = ["top_k"] if "top_k" in sampling else []
        stages += ["temperature", "top_p"] if "top_p" in sampling else []

        async def one(prompt: list[int]) -> int:
            body = {"prompt": prompt, "n_predict": workload.new_tokens, "ignore_eos": True}
            body |= {"stream": True, "samplers": stages, **sampling}
            async with self._http.post("/completion", json=body) as response:
                response.raise_for_status()
                events = [json.loads(line[6:]) async for line in response.content if line.strip()]
            return int(events[-1]["tokens_predicted"])

        return sum(await asyncio.gather(*map(one, workload.prompts)))


async def _is_healthy(http: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientConnectionError):
        async with http.get("/health") as response:
            return response.ok
    return False


def _server_features(command: list[str]) -> str:
    """It logs them only when verbose, so a throwaway start that fails to load is asked."""
    with tempfile.TemporaryDirectory() as empty:
        probe = [*command, "--verbosity", "4", "--model", f"{empty}/none.gguf"]
        result = subprocess.run(probe, capture_output=True, text=True, timeout=60, check=False)
    found = re.search(r"system_info: .*?\| (.*)", result.stdout + result.stderr)
    return found[1].strip(" |") if found else "not reported"


class Floor:
    """`llama_decode` alone over the same batches: no sampling, no sockets, no text."""

    def __init__(self, model: Path, settings: Settings) -> None:
        self._config = WorkerConfig(
            threads=settings.threads, max_seqs=settings.slots, kv_tokens=settings.kv_tokens
        )
        self._model = Model(model, None)
        self._context = open_context(self._model, self._config)

    async def run(self, workload: Workload) -> int:
        prompts = list(enumerate(workload.prompts))
        rows = 0
        batch = Batch()
        for slot, prompt in prompts:
            if len(batch.tokens) + len(prompt) > self._config.batch_tokens:
                rows += len(self._context.decode(batch))
                batch = Batch()
            batch.add(slot, 0, prompt, outputs=1)
        rows += len(self._context.decode(batch))
        for step in range(workload.new_tokens - 1):
            batch = Batch()
            for slot, prompt in prompts:
                batch.add(slot, len(prompt) + step, [prompt[step % len(prompt)]], outputs=1)
            rows += len(self._context.decode(batch))
        for slot, _ in prompts:
            self._context.wipe(slot)
        return rows
