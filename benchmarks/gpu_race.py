"""A case of `gpu_check`: one contender's part in the race, with the card to itself.

Every contender gets the same requests over HTTP, and the same slots, KV size and batch size.
"""

import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

import cyclopts
import psutil

from benchmarks.gpu_cases import report
from benchmarks.gpu_devices import backend, require_placed
from benchmarks.gpu_serving import noise
from tokenloom import RouterClient
from tokenloom.bench.ours import ClusterOverHttp
from tokenloom.bench.peer import LlamaServers
from tokenloom.bench.rounds import Round, run_round
from tokenloom.bench.servers import Server, Settings
from tokenloom.bench.workloads import Chat, Turn, Workload
from tokenloom.runtime.hardware import decoding_threads

_FLAGS = {
    "tokenloom": [],
    "tokenloom-no-drafts": ["--speculate=off"],
    "peer-unified": ["--kv-unified"],
    "peer-per-slot": ["--no-kv-unified"],
    "peer-backend-sampling": ["--kv-unified", "--backend-sampling"],
}
# Given a name, llama-server does not start without that device. LLAMA_ARG_RPC holds the address.
_PEER_DEVICES = {"cuda": "CUDA0", "rpc": "RPC0", "cpu": "none"}
_MOST_SLOTS = 255  # our prefix cache takes one of llama.cpp's 256 sequence ids
_PROMPT, _PREFIX, _PREFIX_STREAMS = 32, 1024, 32
_ENOUGH_SECONDS = 2.0  # no round begins once a workload has run for so long


async def race(
    model: Path,
    peer: Path,
    contender: str,
    *streams: int,
    batch_tokens: int = 512,
    rounds: int = 3,
    prefix: bool = False,
) -> None:
    """Time each count of streams, and with `prefix` also requests that share their opening."""
    slots = min(max(streams), _MOST_SLOTS)
    kv_tokens = slots * (256 + _PREFIX * prefix)
    settings = Settings(model, decoding_threads(), slots, kv_tokens, workers=1)
    # "default" is ours, and "top-k" is close to llama-server's.
    samplers = ["default"] if contender == "tokenloom-no-drafts" else ["default", "top-k"]
    rows = [("unshared", count, sampler) for sampler in samplers for count in streams]
    rows += [("shared", min(slots, _PREFIX_STREAMS), "default")] * prefix
    failures = 0
    async with _start(contender, peer, settings, batch_tokens) as (server, client):
        warm_up = [[Turn(noise(("warm", n), 4), 3)] for n in range(min(slots, 16))]
        await run_round(server, _workload("unshared", slots, "default"), warm_up)
        for row in rows:
            failures += await _time(server, client, _workload(*row, rounds))
    if failures:
        sys.exit(f"{failures} requests failed")


@asynccontextmanager
async def _start(
    contender: str, peer: Path, settings: Settings, batch_tokens: int
) -> AsyncIterator[tuple[Server, RouterClient | None]]:
    flags = _FLAGS[contender]
    if contender.startswith("peer"):
        # Its slots keep a shared prefix themselves, so its host cache could only slow it down.
        flags = [*flags, "--cache-ram", "0", "--ubatch-size", str(batch_tokens)]
        flags += [
            "--batch-size",
            str(max(batch_tokens, 2048)),
            "--device",
            _PEER_DEVICES[backend()],
        ]
        flags += ["--gpu-layers", "all"]
        async with LlamaServers.start(peer, settings, flags) as server:
            yield server, None
    else:
        flags = [*flags, f"--batch-tokens={batch_tokens}"]
        async with ClusterOverHttp.start(settings, flags) as server:
            require_placed(*(each.device for each in (await server.client.status()).workers))
            yield server, server.client


def _workload(kind: str, streams: int, sampler: str, rounds: int = 1) -> Workload:
    def make(seed: object, _: object) -> list[Chat]:
        answer = 128 if streams == 1 else 64 if streams <= 16 else 32
        opening = noise(seed, _PREFIX) if kind == "shared" else []
        requests = range(2 * streams if opening else streams)
        return [[Turn(opening + noise((seed, n), _PROMPT), answer)] for n in requests]

    name = f"{'prefix' if kind == 'shared' else sampler}-{streams}"
    return Workload(
        name=name, make=make, at_once=streams, sampler=sampler, kind=kind, rounds=rounds
    )


async def _time(server: Server, client: RouterClient | None, workload: Workload) -> int:
    """Report on a workload, and return how many of its requests failed."""
    processes = [psutil.Process(), *server.processes]
    busy_before, drafts_before = list(map(_cpu_seconds, processes)), await _drafts(client)
    rounds: list[Round] = []
    started = time.perf_counter()
    while len(rounds) < workload.rounds and time.perf_counter() - started < _ENOUGH_SECONDS:
        chats = workload.make((workload.name, len(rounds)), None)
        rounds.append(await run_round(server, workload, chats))
    seconds = time.perf_counter() - started
    busy = [
        (_cpu_seconds(p) - old) / seconds for p, old in zip(processes, busy_before, strict=True)
    ]
    drafts = [new - old for new, old in zip(await _drafts(client), drafts_before, strict=True)]
    failures = [failure for each in rounds for failure in each.failures]
    print(*set(failures), sep="\n", file=sys.stderr)
    first_tokens = [wait for each in rounds for wait in each.first_token_seconds]
    report(
        workload=workload.name,
        tokens_per_second=median(each.speed for each in rounds),
        rounds=[round(each.speed) for each in rounds],
        first_token_ms=1000 * median(first_tokens or [0.0]),
        gap_ms=1000 * median([gap for each in rounds for gap in each.gaps] or [0.0]),
        prefilled=sum(each.prefilled for each in rounds) // len(rounds),
        drafted_accepted=drafts,
        failed=len(failures),
        client_cores=busy[0],  # near 1, it is the client that is being timed
        server_cores={_role(p): round(b, 2) for p, b in zip(processes[1:], busy[1:], strict=True)},
    )
    return len(failures)


async def _drafts(client: RouterClient | None) -> tuple[int, int]:
    workers = (await client.status()).workers if client else []
    return sum(w.drafted_tokens for w in workers), sum(w.accepted_tokens for w in workers)


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _role(process: psutil.Process) -> str:
    words = process.cmdline()
    return words[words.index("tokenloom") + 1] if "tokenloom" in words else process.name()


if __name__ == "__main__":
    cyclopts.run(race)
