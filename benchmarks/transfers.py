"""What moving KV state between workers gains, against the same cluster with transfers off.

python -m benchmarks.transfers [CASE...] [--model MODEL] [--rounds N]

`slow-link` shapes the loopback device of a network namespace of its own, so it needs root or
user namespaces, and `tc`.
"""

import asyncio
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager
from pathlib import Path
from statistics import median
from typing import Literal

import cyclopts
import numpy as np

from tokenloom import RouterClient
from tokenloom.bench.ours import Cluster
from tokenloom.bench.rounds import run_round
from tokenloom.bench.workloads import Turn, Workload, catalogue, noise
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.launch.commands import check_alive, start_command
from tokenloom.models.resolve import resolve_model
from tokenloom.protocol.transport.keys import generate_keys
from tokenloom.runtime.children import Child
from tokenloom.runtime.hardware import decoding_threads

Case = Literal[
    "prefix", "chats", "remote", "remote-encrypted", "slow-link", "pause", "restart", "split"
]

_OFF = "--no-kv-transfer"
_GREEDY = {"temperature": 0, "ignore_eos": True}
_SHAPED_VARIABLE = "_TOKENLOOM_BENCH_SHAPED"
_SHAPING = (
    "ip link set lo up mtu 1500 && "
    'tc qdisc add dev lo root tbf rate 100mbit burst 32kb latency 20ms && exec "$@"'
)
_STREAMS, _LONG_PROMPTS, _LONG_PROMPT = 4, 6, 1500


class _Rig:
    """A router and workers that are started one by one. Only KV state goes over TCP."""

    def __init__(self, model: Path, folder: Path, shared: list[str], client: RouterClient) -> None:
        self.client = client
        self.workers: list[Child] = []
        self._arguments = ["worker", str(model), f"--connect=ipc://{folder}/workers", *shared]
        self._arguments += [f"--threads={max(decoding_threads() // 2, 1)}", "--speculate=off"]
        self._prefilled = Counter[str]()

    async def add_worker(self, *flags: str) -> None:
        flags += () if _OFF in flags else ("--kv-listen=tcp://127.0.0.1:*",)
        self.workers.append(child := start_command("a worker", *self._arguments, *flags))
        while not any(
            each.name.endswith(f"-{child.process.pid}") and status.ready
            for status in [await self.client.status()]
            for each in status.workers
        ):
            check_alive([child])
            await asyncio.sleep(0.1)

    async def prefilled(self) -> int:
        """Returns the prompt tokens that workers have computed, with those that have gone."""
        for worker in (await self.client.status()).workers:
            self._prefilled[worker.name] = worker.prefilled_tokens
        return self._prefilled.total()

    async def first_token_seconds(self, prompt: list[int]) -> float:
        started = time.perf_counter()
        await self.client.generate(prompt, max_new_tokens=1, **_GREEDY)
        return time.perf_counter() - started


@asynccontextmanager
async def _rig(
    model: Path, policy: str, *workers: list[str], has_keys: bool = False
) -> AsyncIterator[_Rig]:
    with tempfile.TemporaryDirectory() as name, ExitStack() as cleanup:
        key = generate_keys(Path(name), 0)[0] if has_keys else None
        shared = ["--log-level=warning", *([f"--key={key}"] if key else [])]
        places = f"--listen=ipc://{name}/clients", f"--handshake=ipc://{name}/workers"
        flags = *places, f"--policy={policy}", "--no-log-requests", *shared
        cleanup.callback(start_command("the router", "router", *flags).stop)
        async with RouterClient(f"ipc://{name}/clients", timeout=30, key=key) as client:
            rig = _Rig(model, Path(name), shared, client)
            cleanup.callback(lambda: [each.stop() for each in rig.workers])
            for own in workers:
                await rig.add_worker(*own)
            yield rig


async def _computed(rig: _Rig, workload: Workload, rng: random.Random) -> dict[str, float]:
    """Runs a workload, and counts what was computed by the workers' own counters."""
    before = await rig.prefilled()
    done = await run_round(Cluster(rig.client), workload, workload.make(rng, lambda _: []))
    assert not done.failures, done.failures
    ratio = (await rig.prefilled() - before) / done.distinct
    return {"prefilled / distinct": ratio, "tokens/s": done.speed}


async def _prefix(model: Path, is_on: bool, rng: random.Random) -> dict[str, float]:
    """Sixteen requests with one cold prefix arrive together, and go to two workers in turn."""
    prefix, flags = noise(rng, 1500), [] if is_on else [_OFF]
    chats = [[Turn(prefix + noise(rng, 16), 16)] for _ in range(16)]
    workload = Workload(name="", make=lambda *_: chats, at_once=16, kind="shared")
    async with _rig(model, "round-robin", flags, flags) as rig:
        return await _computed(rig, workload, rng)


async def _chats(model: Path, is_on: bool, rng: random.Random) -> dict[str, float]:
    workload = next(each for each in catalogue((1,)) if each.name == "chats-two-workers")
    flags = [f"--max-seqs={workload.slots}", f"--kv-tokens={workload.kv_tokens}"]
    flags += [] if is_on else [_OFF]
    async with _rig(model, "cache-aware", flags, flags) as rig:
        return await _computed(rig, workload, rng)


async def _remote(
    model: Path, is_on: bool, rng: random.Random, has_keys: bool = False
) -> dict[str, float]:
    """A worker gets a prefix that only the other has: first over a link that it has never used."""
    flags, seconds = [] if is_on else [_OFF], {}
    async with _rig(model, "round-robin", flags, flags, has_keys=has_keys) as rig:
        for name in ("first token, new link, s", "first token, known link, s"):
            prefix = noise(rng, 3000)
            await rig.first_token_seconds(prefix + noise(rng, 8))
            seconds[name] = await rig.first_token_seconds(prefix + noise(rng, 8))
    return seconds


@asynccontextmanager
async def _streams(rig: _Rig, rng: random.Random, tokens: int) -> AsyncIterator[list[float]]:
    """Keeps streams going, and gives the times between their tokens from a second after."""
    gaps: list[float] = []

    async def stream() -> None:
        options = {"max_new_tokens": tokens, "stream_interval": 1, **_GREEDY}
        while True:
            async with aclosing(rig.client.stream(noise(rng, 16), **options)) as chunks:
                last = None
                async for _ in chunks:
                    now = time.perf_counter()
                    gaps.extend([now - last] if last else [])
                    last = now

    streams = [asyncio.create_task(stream()) for _ in range(_STREAMS)]
    await asyncio.sleep(1)
    gaps.clear()
    yield gaps
    for each in streams:
        each.cancel()
    await asyncio.wait(streams)


async def _pause(model: Path, is_on: bool, rng: random.Random) -> dict[str, float]:
    """As `_remote`, but with two streams on each worker."""
    flags, prefix = [] if is_on else [_OFF], noise(rng, 3000)
    async with _rig(model, "round-robin", flags, flags) as rig:
        await rig.first_token_seconds(prefix + noise(rng, 8))
        async with _streams(rig, rng, 4000) as gaps:
            seconds = await rig.first_token_seconds(prefix + noise(rng, 8))
    return {"first token, s": seconds, "worst pause, ms": 1000 * max(gaps)}


async def _restart(model: Path, is_on: bool, rng: random.Random) -> dict[str, float]:
    """Each of two workers is stopped and then replaced, while sixteen chats go on."""
    flags, systems = [] if is_on else [_OFF], [noise(rng, 256) for _ in range(3)]
    openings = [rng.choice(systems) + noise(rng, 100) for _ in range(16)]
    chats = [[Turn(each, 32), *(Turn(noise(rng, 32), 32) for _ in range(11))] for each in openings]
    workload = Workload(name="", make=lambda *_: chats, at_once=16, kind="shared")
    async with _rig(model, "cache-aware", flags, flags) as rig:
        running = asyncio.create_task(_computed(rig, workload, rng))
        for old in list(rig.workers):
            generated = (await rig.client.status()).models[0].generated_tokens
            while (await rig.client.status()).models[0].generated_tokens < generated + 1000:
                await asyncio.sleep(0.1)
            old.process.terminate()
            while old.process.poll() is None:
                await rig.prefilled()
                await asyncio.sleep(0.02)
            await rig.add_worker(*flags)
        assert not running.done(), "the chats ended before the restarts did"
        return await running


async def _split(model: Path, is_on: bool, rng: random.Random) -> dict[str, float]:
    """Streams run beside long prompts, each of which is sent when the last has been answered."""
    roles = (["--role=decode"], ["--role=prefill"]) if is_on else ([], [])
    async with _rig(model, "cache-aware", *roles) as rig, _streams(rig, rng, 256) as gaps:
        started = time.perf_counter()
        for _ in range(_LONG_PROMPTS):
            await rig.client.generate(noise(rng, _LONG_PROMPT), max_new_tokens=8, **_GREEDY)
        seconds = time.perf_counter() - started
    return {
        "p99 between tokens, ms": 1000 * float(np.percentile(gaps, 99)),
        "worst pause, ms": 1000 * max(gaps),
        "streams' tokens/s": len(gaps) / seconds,
        "a long prompt's answer, s": seconds / _LONG_PROMPTS,
    }


_CASES: dict[Case, Callable[[Path, bool, random.Random], Awaitable[dict[str, float]]]] = {
    "prefix": _prefix,
    "chats": _chats,
    "remote": _remote,
    "remote-encrypted": lambda *arguments: _remote(*arguments, has_keys=True),
    "slow-link": _remote,
    "pause": _pause,
    "restart": _restart,
    "split": _split,
}


async def _compare(case: Case, model: Path, rounds: int) -> None:
    runs: dict[bool, list[dict[str, float]]] = {True: [], False: []}
    for seed in range(rounds):
        for is_on in (True, False)[:: 1 if seed % 2 else -1]:
            runs[is_on].append(await _CASES[case](model, is_on, random.Random(seed)))
    for measure in runs[True][0]:
        on, off = ([run[measure] for run in runs[is_on]] for is_on in (True, False))
        ratios = list(itertools.starmap(float.__truediv__, zip(on, off, strict=True)))
        cells = (f"{median(v):.3g} ({min(v):.3g}–{max(v):.3g})" for v in (on, off, ratios))  # noqa: RUF001
        print("", case, measure, *cells, "", sep=" | ", flush=True)


def main(*cases: Case, model: str = DEFAULT_MODEL, rounds: int = 3) -> None:
    path, is_shaped = resolve_model(model), _SHAPED_VARIABLE in os.environ
    if not is_shaped:
        print(" | case | measure | on | off | on / off | ", flush=True)
    for case in cases or _CASES:
        if case == "slow-link" and not is_shaped:
            again = sys.executable, "-m", __spec__.name, case, f"--model={path}"
            command = "unshare", "-rn", "sh", "-c", _SHAPING, "sh", *again, f"--rounds={rounds}"
            subprocess.run(command, check=True, env=os.environ | {_SHAPED_VARIABLE: "1"})
        else:
            asyncio.run(_compare(case, path, rounds))


if __name__ == "__main__":
    cyclopts.run(main)
