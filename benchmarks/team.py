"""A cluster file's costs: a cold model against its bare load, and tenants against their weights.

python -m benchmarks.team [MODEL] [--rounds N] [--kv-disk] [--shares] [--together]
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from statistics import median

import aiohttp
import cyclopts

from tokenloom import RouterClient
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.launch.commands import start_command
from tokenloom.models.resolve import resolve_model
from tokenloom.protocol.transport.addresses import free_address, free_port

_FILE = """
log_requests = false
log_level = "error"
{more}
[models.model]
source = {source}
load = "on-demand"
[tenants.light]
keys = ["light"]
[tenants.heavy]
keys = ["heavy"]
weight = 2
"""
# Only llama.cpp's two calls are timed, in a process that has done its imports.
_BARE_LOAD = """
import sys, time
from pathlib import Path
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels.selection import load_kernels
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context
load_kernels()
started = time.perf_counter()
open_context(Model(Path(sys.argv[1])), WorkerConfig())
print(time.perf_counter() - started)
"""
# Before each load. A virtual machine's memory is far quicker to take again just after it was freed.
_REST_SECONDS = 10.0
_STREAMS, _SHARING_SECONDS = 64, 40.0
_ANSWER = 100  # tokens


@asynccontextmanager
async def _cluster(model: Path, more: str = "") -> AsyncIterator[str]:
    listen, port = free_address(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cluster.toml")
        file.write_text(_FILE.format(source=json.dumps(str(model)), more=more))
        flags = f"--listen={listen}", f"--handshake={free_address()}", f"--port={port}"
        child = start_command("tokenloom serve", "serve", f"--config={file}", *flags)
        try:
            async with RouterClient(listen, timeout=30) as client:
                await client.status()
                await asyncio.sleep(_REST_SECONDS)
                yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            child.stop(30)


async def _ask(
    http: aiohttp.ClientSession, url: str, key: str, prompt: int, answer: int, model: str = "model"
) -> float:
    ids, started = random.choices(range(300, 20_000), k=prompt), time.perf_counter()
    body = {"model": model, "prompt": ids, "max_tokens": answer, "ignore_eos": True}
    async with http.post(url, json=body, headers={"x-api-key": key}) as response:
        response.raise_for_status()
        await response.read()
    return time.perf_counter() - started


async def _cold_and_bare(model: Path, kv_disk: bool) -> tuple[float, float, float]:
    """Times the first request of a new cluster, which has no tokenizer for the model either."""
    async with _cluster(model, 'kv_disk = "kv"' * kv_disk) as url, aiohttp.ClientSession() as http:
        bare = float(subprocess.check_output([sys.executable, "-c", _BARE_LOAD, model]))
        await asyncio.sleep(_REST_SECONDS)
        return bare, await _ask(http, url, "light", 8, 1), await _ask(http, url, "light", 8, 1)


async def _shares(model: Path) -> float:
    """Returns the heavy tenant's tokens over the light one's, while both keep every slot wanted."""
    answers = Counter[str]()
    connector = aiohttp.TCPConnector(limit=0)
    async with _cluster(model) as url, aiohttp.ClientSession(connector=connector) as http:

        async def keep_asking(key: str) -> None:
            while True:
                await _ask(http, url, key, 16, 32)
                answers[key] += 1

        streams = [asyncio.create_task(keep_asking(k)) for k in ["light", "heavy"] * _STREAMS]
        await asyncio.sleep(_SHARING_SECONDS / 4)
        answers.clear()
        await asyncio.sleep(_SHARING_SECONDS)
        counted = dict(answers)
        for stream in streams:
            stream.cancel()
            with suppress(asyncio.CancelledError):
                await stream
    print(f"answers in {_SHARING_SECONDS:g} s: {counted}")
    return counted["heavy"] / counted["light"]


async def _alone_and_together(model: Path, rounds: int) -> tuple[float, float]:
    """Returns one stream's tokens per second: alone, and beside a stream of another model."""
    other = f'speculate = "off"\n[models.other]\nsource = {json.dumps(str(model))}'
    async with _cluster(model, other) as url, aiohttp.ClientSession() as http:

        async def rate(*models: str) -> float:
            asked = (_ask(http, url, "light", 8, _ANSWER, each) for each in models)
            return _ANSWER / max(await asyncio.gather(*asked))

        await rate("model", "other")
        runs = [(await rate("model"), await rate("model", "other")) for _ in range(rounds)]
    return median(alone for alone, _ in runs), median(together for _, together in runs)


def main(
    model: str = DEFAULT_MODEL,
    *,
    rounds: int = 5,
    kv_disk: bool = False,
    shares: bool = False,
    together: bool = False,
) -> None:
    path = resolve_model(model)
    if together:
        rates = asyncio.run(_alone_and_together(path, rounds))
        print("tokens/s: {:.0f} alone, and {:.0f} beside another model".format(*rates))
        return
    if shares:
        print(f"weights of 2 to 1 gave {asyncio.run(_shares(path)):.2f} to 1")
        return
    runs = [asyncio.run(_cold_and_bare(path, kv_disk)) for _ in range(rounds)]
    bare, cold, warm = map(median, zip(*runs, strict=True))
    over = sorted(cold - bare for bare, cold, _ in runs)
    print("| bare load | cold request | warm request | cold, less bare |")
    spread = f"{median(over):.2f} s ({over[0]:.2f} to {over[-1]:.2f})"
    print(f"| {bare:.2f} s | {cold:.2f} s | {warm:.2f} s | {spread} |")


if __name__ == "__main__":
    cyclopts.run(main)
