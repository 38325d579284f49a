"""Kills, freezes, sickens, floods and upgrades real processes under load, and checks every answer.

python -m benchmarks.chaos [--faults N] [--namespaces] [--model MODEL]
"""

import asyncio
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import cyclopts

from benchmarks import troubles
from benchmarks.troubles import Member
from tokenloom import RouterClient, TokenloomError
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.models.resolve import resolve_model
from tokenloom.protocol.status import ClusterStatus
from tokenloom.protocol.transport.addresses import free_address, free_port
from tokenloom.protocol.transport.keys import generate_keys

_WORKERS, _STREAMS = 2, 6
_CALM_SECONDS = 1.0  # after the cluster is whole again
_CONTROL_SECONDS = 30.0  # of the same load before any fault, to show what rounding alone does
_FLOOD_SECONDS = 8.0
_PLUGIN = "tests.support.plugins:Sickness"
_SMALL = ("--threads=1", "--kv-tokens=1024", "--kv-layout=pooled", "--kv-host-mb=32")
_CRASHES = ["kill", "kill", "freeze", "stop"]
_FAULTS = {
    "router": [*_CRASHES, "flood"],
    "detokenizer": _CRASHES,
    "worker": [*_CRASHES, "failing", "slow", "rollout"],
}
_CALLS = [
    (prompt, {"max_new_tokens": 32, "ignore_eos": True, "seed": seed, **options})
    for seed, prompt in enumerate(["Once upon a time", "1, 2, 3, 4,", "The best way to learn"])
    for options in ({"temperature": 0, "stop": ", 12"}, {"top_k": 40, "frequency_penalty": 0.5})
]


class Load:
    """Streams that never stop, each held to one release's first answer to the same call."""

    def __init__(self, client: RouterClient) -> None:
        self.outcomes = Counter[str]()
        self.is_ending = False
        self.worst_wait = 0.0  # for any token, the first too
        self.allowed = {0}  # the releases that may answer a new call
        self._client = client
        self._expected: list[list[tuple[list[int], str]]] = []  # by release

    async def learn(self) -> None:
        answers = await asyncio.gather(*(self._answer(*call) for call in _CALLS))
        assert not any(each in known for known in self._expected for each in answers)
        self._expected.append(answers)

    async def keep_asking(self, first: int) -> None:
        for number in itertools.count(first):
            if self.is_ending:
                return
            try:
                call, allowed = number % len(_CALLS), self.allowed
                answer = await self._answer(*_CALLS[call])
                is_right = any(answer == self._expected[n][call] for n in allowed | self.allowed)
                self.outcomes["identical" if is_right else "different"] += 1
            except TokenloomError as error:
                self.outcomes[f"lost ({error})"] += 1

    async def _answer(self, prompt: str, options: dict) -> tuple[list[int], str]:
        tokens, text, last = [], "", time.monotonic()
        async for chunk in self._client.stream(prompt, **options):
            now = time.monotonic()
            self.worst_wait = max(self.worst_wait, now - last)
            tokens, text, last = tokens + chunk.token_ids, text + chunk.text, now
        return tokens, text


async def _until_whole(client: RouterClient, workers: list[Member]) -> None:
    def is_whole(status: ClusterStatus) -> bool:
        shown = [worker.shown_in(status) for worker in workers]
        are_well = all(each and not each.ailment for each in shown)
        return status.ready and are_well and len(status.workers) == len(workers)

    await troubles.until(client, is_whole)


async def chaos(
    *,
    faults: int = 100,
    namespaces: bool = False,
    seed: int = 0,
    model: str = f"{DEFAULT_MODEL}:F32",
) -> None:
    """Exits with 1 if any answer is lost or differs.

    Parameters
    ----------
    namespaces
        Put each worker in a network namespace, and cut its link. Needs root and iproute2.
    model
        On a quantised one, rounding alone makes some answers differ.
    """
    path, rng = resolve_model(model), random.Random(seed)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        cluster_key, client_key, hostile_key = generate_keys(folder, 2)
        os.environ |= {"TOKENLOOM_KEY": str(cluster_key), "TOKENLOOM_LOG_LEVEL": "error"}
        releases = [[str(path)], troubles.another_release(path, folder)]
        listen = free_address()
        handshake = f"tcp://{troubles.ROUTER_HOST if namespaces else '127.0.0.1'}:{free_port()}"
        members = [
            Member("router", f"--listen={listen}", f"--handshake={handshake}", "--no-detokenizer"),
            Member("detokenizer", f"--router={listen}"),
        ]
        for number in range(_WORKERS):
            host = cleanup.enter_context(troubles.namespace(number)) if namespaces else None
            sickness = folder / f"sickness-{number}"
            flags = f"--connect={handshake}", f"--plugin={_PLUGIN}:path={sickness}", *_SMALL
            members.append(worker := Member("worker", *flags, namespace=host))
            worker.release, worker.sickness = releases[0], sickness
        workers = members[-_WORKERS:]
        for member in members:
            member.start()
            cleanup.callback(member.stop)
        async with (
            RouterClient(listen, key=client_key) as client,
            RouterClient(listen, key=hostile_key) as hostile,
        ):
            load = Load(client)
            await _until_whole(client, workers)
            await load.learn()
            await troubles.roll_out(client, workers, releases[1])
            await load.learn()
            await troubles.roll_out(client, workers, releases[0])

            async def disturb(member: Member, fault: str) -> None:
                match fault:
                    case "cut":
                        await troubles.cut_off(member, 5)
                    case "freeze":
                        await troubles.freeze(member, rng.choice([0.5, 0.5, 4.5]))
                    case "kill" | "stop":
                        how = signal.SIGKILL if fault == "kill" else signal.SIGTERM
                        await asyncio.to_thread(member.restart, how)
                    case "failing" | "slow":
                        await troubles.sicken(client, member, fault)
                    case "flood":
                        await troubles.flood(hostile, _FLOOD_SECONDS)
                    case "rollout":
                        (new,), load.allowed = {0, 1} - load.allowed, {0, 1}
                        await troubles.roll_out(client, workers, releases[new])
                        load.allowed = {new}

            streams = asyncio.gather(*map(load.keep_asking, range(_STREAMS)))
            await asyncio.sleep(_CONTROL_SECONDS)
            control, load.outcomes = load.outcomes, Counter()
            pauses, memory = {"no fault": [load.worst_wait]}, []
            for _ in range(faults):
                await asyncio.sleep(_CALM_SECONDS)
                memory.append(sum(member.megabytes() for member in members))
                member = rng.choice(workers if namespaces else members)
                fault = "cut" if namespaces else rng.choice(_FAULTS[member.role])
                load.worst_wait = 0
                await disturb(member, fault)
                await _until_whole(client, workers)
                await asyncio.sleep(_CALM_SECONDS)
                pauses.setdefault(f"{fault} {member.role}", []).append(load.worst_wait)
            load.is_ending = True
            await streams
    for name, seconds in sorted(pauses.items()):
        usual, worst = median(seconds), max(seconds)
        print(f"{name}, {len(seconds)} times: streams waited {usual:.2f} s, at worst {worst:.2f} s")
    quarter = max(1, faults // 4)
    first, last = median(memory[:quarter]), median(memory[-quarter:])
    print(f"memory: {first:.0f} MB in the first quarter, {last:.0f} MB in the last")
    print(f"answers before any fault: {dict(control)}")
    print(f"answers under faults: {dict(load.outcomes)}")
    sys.exit(set(control + load.outcomes) != {"identical"})


if __name__ == "__main__":
    cyclopts.run(chaos)
