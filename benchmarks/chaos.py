"""Kills, freezes and restarts real processes under load, and checks every answer.

python -m benchmarks.chaos [--faults N] [--namespaces] [--model MODEL]
"""

import asyncio
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import cyclopts
import psutil

from tokenloom import RouterClient, TokenloomError
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.models.resolve import resolve_model
from tokenloom.protocol.transport.addresses import free_address, free_port
from tokenloom.protocol.transport.keys import generate_keys

_WORKERS, _STREAMS = 2, 6
_CALM_SECONDS = 1.0  # after the cluster is whole again
_CONTROL_SECONDS = 30.0  # of the same load before any fault, to show what rounding alone does
_SUBNET = "10.213"
_CALLS = [
    (prompt, {"max_new_tokens": 32, "ignore_eos": True, "seed": seed, **options})
    for seed, prompt in enumerate(["Once upon a time", "1, 2, 3, 4,", "The best way to learn"])
    for options in ({"temperature": 0, "stop": ", 12"}, {"top_k": 40, "frequency_penalty": 0.5})
]


class Member:
    def __init__(self, role: str, *arguments: str, namespace: str | None = None) -> None:
        self.role, self.namespace = role, namespace
        inside = ["ip", "netns", "exec", namespace] if namespace else []
        self._command = [*inside, sys.executable, "-m", "tokenloom", role, *arguments]
        self.process = subprocess.Popen(self._command)

    def restart(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        self.process.wait()
        self.process = subprocess.Popen(self._command)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def megabytes(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 1e6


class Load:
    """Streams that never stop, each held to the first answer to the same call."""

    def __init__(self, client: RouterClient) -> None:
        self.outcomes = Counter[str]()
        self.is_ending = False
        self.worst_pause = 0.0
        self._client = client
        self._expected: list[tuple[list[int], str]] = []

    async def learn(self) -> None:
        self._expected = await asyncio.gather(*(self._answer(*call) for call in _CALLS))

    async def keep_asking(self, first: int) -> None:
        for number in itertools.count(first):
            if self.is_ending:
                return
            try:
                answer = await self._answer(*_CALLS[number % len(_CALLS)])
                is_right = answer == self._expected[number % len(_CALLS)]
                self.outcomes["identical" if is_right else "different"] += 1
            except TokenloomError as error:
                self.outcomes[f"lost ({error})"] += 1

    async def _answer(self, prompt: str, options: dict) -> tuple[list[int], str]:
        tokens, text, last = [], "", None
        async for chunk in self._client.stream(prompt, **options):
            now = time.monotonic()
            self.worst_pause = max(self.worst_pause, now - (last or now))
            tokens, text, last = tokens + chunk.token_ids, text + chunk.text, now
        return tokens, text


@contextmanager
def _namespace(number: int) -> Iterator[str]:
    """A host of its own, which reaches this one at 10.213.0.1."""
    name, ours = f"loom{os.getpid()}-{number}", f"{_SUBNET}.0.1"
    theirs = f"{_SUBNET}.0.{number + 2}"
    _ip(f"netns add {name}")
    try:
        _ip(f"link add {name} type veth peer name eth0 netns {name}")
        _ip(f"addr add {ours} peer {theirs} dev {name}")
        _ip(f"-n {name} addr add {theirs} peer {ours} dev eth0")
        _ip(f"link set {name} up")
        _ip(f"-n {name} link set eth0 up")
        yield name
    finally:
        _ip(f"netns delete {name}")


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


async def _disturb(member: Member, fault: str, rng: random.Random) -> None:
    if fault == "cut":
        _ip(f"-n {member.namespace} link set eth0 down")
        await asyncio.sleep(5)
        _ip(f"-n {member.namespace} link set eth0 up")
    elif fault == "freeze":
        member.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(rng.choice([0.5, 0.5, 4.5]))
        member.process.send_signal(signal.SIGCONT)
    else:
        await asyncio.to_thread(
            member.restart, signal.SIGKILL if fault == "kill" else signal.SIGTERM
        )


async def _until_whole(client: RouterClient, members: list[Member]) -> None:
    pids = sorted(str(member.process.pid) for member in members if member.role == "worker")
    while True:
        with suppress(TokenloomError):
            status = await client.status()
            if status.ready and sorted(w.name.rpartition("-")[2] for w in status.workers) == pids:
                return
        await asyncio.sleep(0.1)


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
        cluster_key, client_key = generate_keys(
            Path(cleanup.enter_context(tempfile.TemporaryDirectory())), 1
        )
        os.environ |= {"TOKENLOOM_KEY": str(cluster_key), "TOKENLOOM_LOG_LEVEL": "error"}
        hosts = [
            cleanup.enter_context(_namespace(n)) if namespaces else None for n in range(_WORKERS)
        ]
        listen = free_address()
        handshake = f"tcp://{f'{_SUBNET}.0.1' if namespaces else '127.0.0.1'}:{free_port()}"
        small = ("--threads=1", "--kv-tokens=1024", "--kv-layout=pooled", "--kv-host-mb=32")
        members = [
            Member("router", f"--listen={listen}", f"--handshake={handshake}", "--no-detokenizer"),
            Member("detokenizer", f"--router={listen}"),
            *(
                Member("worker", str(path), f"--connect={handshake}", *small, namespace=h)
                for h in hosts
            ),
        ]
        for member in members:
            cleanup.callback(member.stop)
        async with RouterClient(listen, key=client_key) as client:
            await _until_whole(client, members)
            load = Load(client)
            await load.learn()
            streams = asyncio.gather(*map(load.keep_asking, range(_STREAMS)))
            await asyncio.sleep(_CONTROL_SECONDS)
            control, load.outcomes = load.outcomes, Counter()
            pauses: dict[str, list[float]] = {}
            memory = []
            for _ in range(faults):
                await asyncio.sleep(_CALM_SECONDS)
                memory.append(sum(member.megabytes() for member in members))
                member = rng.choice(members[2:] if namespaces else members)
                fault = "cut" if namespaces else rng.choice(["kill", "kill", "freeze", "stop"])
                load.worst_pause = 0
                await _disturb(member, fault, rng)
                await _until_whole(client, members)
                await asyncio.sleep(_CALM_SECONDS)
                pauses.setdefault(f"{fault} {member.role}", []).append(load.worst_pause)
            load.is_ending = True
            await streams
    for name, seconds in sorted(pauses.items()):
        usual, worst = median(seconds), max(seconds)
        print(f"{name}, {len(seconds)} times: streams paused {usual:.2f} s, at worst {worst:.2f} s")
    quarter = max(1, faults // 4)
    first, last = median(memory[:quarter]), median(memory[-quarter:])
    print(f"memory: {first:.0f} MB in the first quarter, {last:.0f} MB in the last")
    print(f"answers before any fault: {dict(control)}")
    print(f"answers under faults: {dict(load.outcomes)}")
    sys.exit(set(control + load.outcomes) != {"identical"})


if __name__ == "__main__":
    cyclopts.run(chaos)
