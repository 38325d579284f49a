"""Running a workload on every contender in turn, round after round."""

import asyncio
import random
import tempfile
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from msgspec import Struct

from tokenloom.bench.contenders import Lineup, Role
from tokenloom.bench.floor import Floor
from tokenloom.bench.ours import ClusterOverHttp
from tokenloom.bench.random_model import write_random_model
from tokenloom.bench.rounds import Round, run_round
from tokenloom.bench.servers import Server
from tokenloom.bench.workloads import Chat, Encode, Turn, Workload

_SETTLE_SECONDS = 0.05  # OpenMP threads spin for a moment after their last work
_HOPELESS = 0.8  # of the best peer's speed: no noise explains it, so it runs no more


class Entry(Struct):
    """One contender's measurements on one workload."""

    name: str
    role: Role
    rounds: list[Round] = []
    draft_acceptance: float | None = None

    @property
    def speed(self) -> float:
        """The median of its rounds' tokens per second."""
        return median(each.speed for each in self.rounds)


class Result(Struct):
    """Every contender's measurements on one workload."""

    workload: str
    kind: str
    entries: list[Entry]
    own_model: str | None = None  # if the workload ran on one

    def best(self, role: Role) -> Entry | None:
        """Returns the fastest entry of a role, among those that ran the most rounds."""
        entries = [entry for entry in self.entries if entry.role == role]
        most = max((len(entry.rounds) for entry in entries), default=0)
        complete = [entry for entry in entries if len(entry.rounds) == most]
        if self.kind == "pause":  # the stream's tokens say nothing there
            return min(complete, key=lambda e: median(r.seconds for r in e.rounds), default=None)
        return max(complete, key=lambda entry: entry.speed, default=None)


async def race(
    lineup: Lineup, workload: Workload, encode: Encode, rounds: int, seed: int
) -> Result:
    """Starts the contenders, warms them up, and times each on the same chats in every round.

    Their order reverses each round, and a peer that is far behind the best one is dropped.
    """
    async with AsyncExitStack() as stack:
        if workload.shape:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenloom-bench-"))
            path = Path(folder, f"random-{workload.shape.architecture}.gguf")
            lineup = replace(lineup, model=write_random_model(path, workload.shape))
        runners: list[tuple[Entry, Server | Floor]] = [
            (Entry(name, role), await stack.enter_async_context(start()))
            for name, role, start in lineup.contenders(workload)
        ]
        if workload.kind == "unshared" and lineup.starts_servers and lineup.baselines:
            floor = stack.enter_context(closing(Floor(lineup.settings(workload))))
            runners.append((Entry("bare llama_decode", "baseline"), floor))
        result = Result(workload.name, workload.kind, [entry for entry, _ in runners])
        result.own_model = lineup.model.name if workload.shape else None
        warm_up = [[Turn([300 + n] * 4, 3)] for n in range(max(3, workload.at_once))]
        for _, runner in runners:
            await _run(runner, workload, warm_up)
        for number in range(rounds):
            chats = workload.make(random.Random(f"{workload.name} {seed} {number}"), encode)
            for entry, runner in reversed(runners) if number % 2 else runners:
                await asyncio.sleep(_SETTLE_SECONDS)
                entry.rounds.append(await _run(runner, workload, chats))
                if isinstance(runner, ClusterOverHttp) and workload.kind == "speculation":
                    workers = (await runner.client.status()).workers
                    entry.draft_acceptance = workers[0].draft_acceptance or None
            if workload.kind != "pause" and (peer := result.best("peer")):
                least = _HOPELESS * peer.speed
                runners = [(e, r) for e, r in runners if e.role != "peer" or e.speed >= least]
    return result


async def _run(runner: Server | Floor, workload: Workload, chats: list[Chat]) -> Round:
    return (
        runner.run(chats) if isinstance(runner, Floor) else await run_round(runner, workload, chats)
    )
