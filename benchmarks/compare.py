"""Time the cluster, llama-server and the floor in turn, and print the ratios."""

import asyncio
import json
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median, quantiles
from typing import Annotated

import cyclopts

from benchmarks.peer_build import build_llama_server
from benchmarks.systems import Cluster, Floor, LlamaServer
from benchmarks.workload import SAMPLERS, Settings, Workload
from tokenloom.cli.launch import DEFAULT_MODEL
from tokenloom.hardware import usable_cores
from tokenloom.models.resolve import resolve_model
from tokenloom.worker.llama.model import cpu_features

_PEER_LAYOUTS = {"peer, unified KV": "--kv-unified", "peer, KV per slot": "--no-kv-unified"}
_IDLE_SECONDS = 10
_SETTLE_SECONDS = 0.05  # OpenMP threads spin for a moment after their last work

Speeds = dict[str, list[float]]  # tokens/s in each round, by system
Several = cyclopts.Parameter(consume_multiple=True, negative=())


async def compare(
    model: str = DEFAULT_MODEL,
    *,
    streams: Annotated[tuple[int, ...], Several] = (1, 8, 32),
    samplers: Annotated[tuple[str, ...], Several] = tuple(SAMPLERS),
    rounds: Annotated[int, cyclopts.Parameter(validator=cyclopts.validators.Number(gte=2))] = 9,
    threads: int | None = None,
    llama_server: Path | None = None,
    raw: Path | None = None,
) -> None:
    """Compare output tokens/s.

    Parameters
    ----------
    llama_server
        A binary to use, instead of building one.
    raw
        Also write every round's tokens/s to this JSON file.
    """
    path = resolve_model(model)
    binary = llama_server or build_llama_server()
    settings = Settings(threads or usable_cores(), slots=max(32, *streams))
    async with AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(Cluster.start(path, settings))
        systems: dict[str, Cluster | Floor | LlamaServer] = {
            "floor": Floor(path, settings),
            "tokenloom": cluster,
        }
        print(f"{path.name}, {settings}\ntokenloom: {cpu_features()}")
        for name, flag in _PEER_LAYOUTS.items():
            peer = await stack.enter_async_context(LlamaServer.start(binary, path, settings, flag))
            systems[name] = peer
        print(f"llama-server: {peer.features}\n")
        print(
            "| streams | sampler | tokenloom | floor | llama-server | of floor | of llama-server |"
        )
        print("|---|---|---|---|---|---|---|", flush=True)
        results = {}
        for count in streams:
            for sampler in samplers:
                results[f"{count} {sampler}"] = speeds = await _race(
                    systems, count, sampler, rounds
                )
                print(_row(count, sampler, speeds), flush=True)
        await asyncio.sleep(1)
        before = cluster.cpu_seconds()
        await asyncio.sleep(_IDLE_SECONDS)
        print(f"\nIdle cluster: {(cluster.cpu_seconds() - before) / _IDLE_SECONDS:.1%} of a core")
    if raw:
        raw.write_text(json.dumps(results, indent=1))


async def _race(
    systems: dict[str, Cluster | Floor | LlamaServer], streams: int, sampler: str, rounds: int
) -> Speeds:
    speeds: Speeds = defaultdict(list)
    names = list(systems)
    warm_up = Workload(Workload.seeded(streams, sampler, -1).prompts, 2, sampler)
    for system in systems.values():
        await system.run(warm_up)
    for number in range(rounds):
        workload = Workload.seeded(streams, sampler, number)
        for name in names if number % 2 else reversed(names):
            await asyncio.sleep(_SETTLE_SECONDS)
            start = time.perf_counter()
            tokens = await systems[name].run(workload)
            seconds = time.perf_counter() - start
            if tokens != workload.output_tokens:
                sys.exit(f"{name} made {tokens} tokens, not {workload.output_tokens}")
            speeds[name].append(tokens / seconds)
    return speeds


def _row(streams: int, sampler: str, speeds: Speeds) -> str:
    """The peer is whichever of its KV layouts did better in this row."""
    ours, floor = speeds["tokenloom"], speeds["floor"]
    peer = max((speeds[name] for name in _PEER_LAYOUTS), key=median)
    medians = (f"{median(each):.0f}" for each in (ours, floor, peer))
    cells = (str(streams), sampler, *medians, _ratio(ours, floor), _ratio(ours, peer))
    return f"| {' | '.join(cells)} |"


def _ratio(ours: list[float], theirs: list[float]) -> str:
    """The median of each round's ratio, and its quartiles."""
    low, middle, high = quantiles(a / b for a, b in zip(ours, theirs, strict=True))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    cyclopts.run(compare)
