"""The processes of `benchmarks.chaos`, and what it does to them."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import psutil

from benchmarks.floods import UNIQUE, gbnf_chain
from tokenloom import RouterClient, TokenloomError
from tokenloom.protocol import limits
from tokenloom.protocol.status import ClusterStatus, WorkerStatus

ROUTER_HOST = "10.213.0.1"  # as the namespaces see it
_PATIENCE_SECONDS = 120


class Member:
    def __init__(self, role: str, *arguments: str, namespace: str | None = None) -> None:
        self.role, self.namespace, self._arguments = role, namespace, arguments
        self.release: list[str] = []  # a worker's model and template
        self.sickness = Path()  # the file that its plugin reads

    def start(self) -> None:
        inside = ["ip", "netns", "exec", self.namespace] if self.namespace else []
        command = [sys.executable, "-m", "tokenloom", self.role, *self.release, *self._arguments]
        self.process = subprocess.Popen([*inside, *command])

    def restart(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        self.process.wait()
        self.start()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def megabytes(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def shown_in(self, status: ClusterStatus) -> WorkerStatus | None:
        return next((w for w in status.workers if w.name.endswith(f"-{self.process.pid}")), None)


async def until(client: RouterClient, condition: Callable[[ClusterStatus], object]) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while True:
            with suppress(TokenloomError):
                if condition(await client.status()):
                    return
            await asyncio.sleep(0.1)


async def freeze(member: Member, seconds: float) -> None:
    member.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(seconds)
    member.process.send_signal(signal.SIGCONT)


async def sicken(client: RouterClient, worker: Member, ailment: str) -> None:
    """Makes a worker's steps fail or crawl, until it has been set aside for a second."""
    worker.sickness.write_text(ailment)
    await until(client, lambda status: worker.shown_in(status).is_set_aside)
    await asyncio.sleep(1)
    worker.sickness.unlink()


def another_release(model: Path, folder: Path) -> list[str]:
    """Returns a worker's arguments for a copy of the model with other weights and template."""
    copy, template = shutil.copy(model, folder / "other.gguf"), folder / "other.jinja"
    tensors = gguf.GGUFReader(copy, "r+").tensors
    next(each for each in tensors if each.name == "output_norm.weight").data[::2] *= -1
    template.write_text("{{ messages }}")
    return [str(copy), f"--chat-template={template}"]


async def roll_out(client: RouterClient, workers: list[Member], release: list[str]) -> None:
    """Replaces each worker in turn, and stops the old one once the new one has joined."""
    for worker in workers:
        old, worker.release = worker.process, release
        try:
            worker.start()
            await until(client, worker.shown_in)
        finally:
            old.terminate()
        assert await asyncio.to_thread(old.wait) == 0


async def flood(hostile: RouterClient, seconds: float) -> None:
    """Fills the router at the top priority, under many names, with a few huge inputs among them."""

    async def call(number: int) -> None:
        prompt, options = str(number), {"max_new_tokens": 900, "ignore_eos": True, "n": 16}
        if number % 500 == 0:
            prompt = "<|im_end|>" * (limits.MAX_REQUEST_BYTES // 11)
        elif number % 500 == 1:
            options = {"ebnf": gbnf_chain(limits.MAX_GRAMMAR_LENGTH).replace(UNIQUE, prompt)}
        with suppress(TokenloomError):
            await hostile.generate(prompt, tenant=f"t{number % 50}", priority=100, **options)

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*map(call, range(limits.MAX_OPEN_REQUESTS // 16)))


async def cut_off(member: Member, seconds: float) -> None:
    _ip(f"-n {member.namespace} link set eth0 down")
    await asyncio.sleep(seconds)
    _ip(f"-n {member.namespace} link set eth0 up")


@contextmanager
def namespace(number: int) -> Iterator[str]:
    """Yields the name of a host of its own, which has a link to this one."""
    name, ours = f"loom{os.getpid()}-{number}", ROUTER_HOST
    theirs = f"{ROUTER_HOST[:-1]}{number + 2}"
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
