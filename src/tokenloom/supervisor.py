"""`tokenloom serve`: start the cluster's processes, watch them, and stop them all together."""

import logging
import os
import subprocess
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

import zmq

from tokenloom.hardware import decoding_threads
from tokenloom.lifecycle import Child
from tokenloom.protocol import addresses, limits, sockets
from tokenloom.protocol.errors import RouterUnavailable, StartupError
from tokenloom.router.client.blocking import BlockingRouterClient
from tokenloom.router.engine_sockets import lane_addresses
from tokenloom.worker.config import WorkerConfig

log = logging.getLogger(__name__)

EXPLAINED_EXIT = 1  # the status of a process that has printed why it stops
_STARTING_POLL_SECONDS = 0.1
_RUNNING_POLL_SECONDS = 0.5


class ChildExplained(Exception):
    """A child stopped and has already said why."""


def start_command(name: str, *arguments: str) -> Child:
    return Child(name, "tokenloom", arguments)


def check_free(*wanted: str) -> None:
    """Fail before any download, and before our workers can join somebody else's router."""
    context = zmq.Context()
    with ExitStack() as cleanup:
        cleanup.callback(context.term)  # waits until the ports are free again
        for address in wanted:
            probe = cleanup.enter_context(context.socket(zmq.ROUTER))
            sockets.bind(probe, address)
            cleanup.callback(sockets.close, probe, address)


def pull(model: str) -> Path:
    """In a child, so that the libraries for it do not stay in this process's memory."""
    child = Child("the download", "tokenloom", ["pull", "--", model], stdout=subprocess.PIPE)
    try:
        path, _ = child.process.communicate()
        if child.process.returncode:
            _check_alive([child])
    finally:
        child.stop()
    return Path(os.fsdecode(path.removesuffix(b"\n")))


def supervise(
    model: Path, workers: int, listen: str, handshake: str, config: WorkerConfig, policy: str
) -> None:
    config = replace(config, threads=config.threads or max(1, decoding_threads() // workers))
    router_address = addresses.dialable(listen)
    with ExitStack() as cleanup:
        cleanup.callback(_remove_socket_files, listen, handshake)

        def start(name: str, *arguments: str) -> Child:
            child = start_command(name, *arguments)
            children.append(child)
            return child

        children: list[Child] = []
        cleanup.callback(_stop_all, children)
        start("the router", "router", f"--listen={listen}", f"--handshake={handshake}",
              "--no-detokenizer", "--model=", f"--policy={policy}")  # fmt: skip
        start("the detokenizer", "detokenizer", f"--router={router_address}")
        essential = list(children)
        # One at a time: each worker sizes its cache by the memory that the others have left.
        for index in range(workers):
            flags = _flags(replace(config, memory_share=config.memory_share / (workers - index)))
            start(f"worker {index}", "worker", str(model), f"--engine-index={index}",
                  f"--connect={addresses.dialable(handshake)}", *flags)  # fmt: skip
            _wait_for_workers(router_address, index + 1, children)
        log.info("ready at %s", listen)
        _watch(essential, children[len(essential) :])


def _flags(config: WorkerConfig) -> list[str]:
    return [
        f"--{name.replace('_', '-')}={value}"
        for name, values in asdict(config).items()
        for value in (values if isinstance(values, tuple) else [values])
        if value is not None
    ]


def _wait_for_workers(address: str, count: int, children: list[Child]) -> None:
    with BlockingRouterClient(address, timeout=1) as client:
        while True:
            _check_alive(children)
            with suppress(RouterUnavailable):
                status = client.status()
                if status.ready and len(status.workers) >= count:
                    return
            time.sleep(_STARTING_POLL_SECONDS)


def _watch(essential: list[Child], workers: list[Child]) -> None:
    while True:
        time.sleep(_RUNNING_POLL_SECONDS)
        _check_alive(essential)
        for worker in list(workers):
            if len(workers) == 1:
                _check_alive(workers)
            elif worker.process.poll() is not None:
                workers.remove(worker)
                log.warning("%s; %d left", worker.describe_exit(), len(workers))


def _check_alive(children: Iterable[Child]) -> None:
    for child in children:
        if child.process.poll() == EXPLAINED_EXIT:
            raise ChildExplained
        if child.process.returncode is not None:
            raise StartupError(child.describe_exit())


def _stop_all(children: list[Child]) -> None:
    for child in reversed(children):  # the router last, or its workers would try to rejoin
        child.process.terminate()
    for child in children:
        child.stop()


def _remove_socket_files(listen: str, handshake: str) -> None:
    """The router removes its own, unless it was killed."""
    lanes = (lane_addresses(handshake, lane) for lane in range(limits.MAX_WORKERS_PER_INDEX))
    for address in (listen, handshake, *(address for pair in lanes for address in pair)):
        addresses.remove_stale_socket(address)
