"""Workers as Ray actors. Ray places and restarts them; their tokens never pass through it.

Ray restarts an actor by this module's name, also after an upgrade, so the module must stay here.
"""

import logging
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from tokenloom.launch.commands import EXPLAINED_EXIT, LAST_WORDS_VARIABLE, start_command
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.limits import DRAIN_SECONDS
from tokenloom.protocol.transport.addresses import free_port, is_host_and_port
from tokenloom.runtime.lifecycle import worker_name
from tokenloom.runtime.probe import is_healthy
from tokenloom.worker.config import WorkerConfig

NAMESPACE = "tokenloom"
_POLL_SECONDS = 0.2
_CHECK_SECONDS, _MOST_FAILED_CHECKS = 1.0, 10
_STOP_SECONDS = DRAIN_SECONDS + 5
_RESTART_PAUSE_SECONDS = 2.0  # Ray would restart a failing actor as fast as it can
_NO_GPUS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_VK_VISIBLE_DEVICES": "",
}


class WorkerActor:
    """Holds a `tokenloom worker` process, and dies with it, so that Ray starts both again."""

    def __init__(self, arguments: list[str]) -> None:
        self._port = free_port()
        probe = f"--probe=127.0.0.1:{self._port}"
        # Ray hides the other GPUs from an actor that has some, but none from one that has none.
        hidden = {} if ray.get_gpu_ids() else _NO_GPUS
        # Only a worker that fails makes the file, since a killed actor could not remove it.
        self._last_words = Path(tempfile.gettempdir(), f"tokenloom-{secrets.token_hex(16)}")
        variables = {**hidden, LAST_WORDS_VARIABLE: str(self._last_words)}
        self._child = start_command("the worker", "worker", probe, *arguments, **variables)
        self._ending: tuple[str, bool] | None = None
        self._has_ended = threading.Event()
        self._handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, name="watch", daemon=True).start()

    def wait_until_loaded(self) -> tuple[bool, str]:
        """Waits for the worker, and returns True and its name, or False and how it exited."""
        while self._child.process.poll() is None:
            if is_healthy("127.0.0.1", self._port):
                return True, worker_name(self._child.process.pid)
            time.sleep(_POLL_SECONDS)
        return False, self._child.describe_exit()

    def report(self, seconds: float) -> tuple[str, tuple[str, bool] | None]:
        """Waits for so long for the worker to end, and returns its name and any `Exit`'s fields."""
        self._has_ended.wait(seconds)
        return worker_name(self._child.process.pid), self._ending

    def terminate(self) -> None:
        """Tells the worker to hand over its requests and exit."""
        self._child.process.terminate()

    def stop(self) -> None:
        """Stops the worker process, and waits for it to exit."""
        self._child.stop(_STOP_SECONDS)  # it hands its requests over first, or finishes them

    def _watch(self) -> None:
        process, failed_checks = self._child.process, 0
        self.wait_until_loaded()
        while (status := process.poll()) is None:
            failed_checks = 0 if is_healthy("127.0.0.1", self._port) else failed_checks + 1
            if failed_checks >= _MOST_FAILED_CHECKS:
                process.kill()
            with suppress(TimeoutExpired):
                process.wait(_CHECK_SECONDS)
        self._note_ending(status)
        time.sleep(_RESTART_PAUSE_SECONDS)
        if status == 0:  # drained, so it is meant to stay away
            ray.kill(self._handle, no_restart=True)
        else:
            os._exit(1)

    def _note_ending(self, status: int) -> None:
        words = ""
        with suppress(OSError):
            words = self._last_words.read_text(errors="replace")
            self._last_words.unlink()
        is_explained = status == EXPLAINED_EXIT and bool(words)
        self._ending = words if is_explained else self._child.describe_exit(), is_explained
        self._has_ended.set()


def check_gpus(gpus: float, setting: str) -> None:
    """Raises a `StartupError` that names `setting`, unless Ray can give an actor so many GPUs."""
    if gpus % 1 and not 0.001 <= gpus < 1:
        raise StartupError(f"{setting} must be whole, or a share of one from 0.001, not {gpus:g}")


def confine(config: WorkerConfig, cpus: int | None, gpus: float) -> tuple[WorkerConfig, int]:
    """Returns the settings that keep a worker within what Ray gives it, and its number of CPUs."""
    cpus = cpus or config.threads or 1
    config = replace(config, threads=config.threads or cpus)
    if not gpus and not config.rpc:
        config = replace(config, gpu_layers=0)
    elif 0 < gpus < 1:  # Ray does not divide a GPU's memory
        config = replace(config, gpu_share=min(config.gpu_share, gpus))
    return config, cpus


def start_actor(name: str, cpus: float, gpus: float, arguments: Sequence[str]) -> Any:
    """Asks Ray for a `WorkerActor` that outlives this process, and returns its handle."""
    actor: Any = ray.remote(WorkerActor)
    settings = {"lifetime": "detached", "max_restarts": -1, "scheduling_strategy": "SPREAD"}
    room = {"num_cpus": cpus, "num_gpus": gpus}
    return actor.options(name=name, max_concurrency=4, **room, **settings).remote(list(arguments))


def stop_actor(actor: Any) -> None:
    """Has an actor's worker hand over its requests, and then removes the actor."""
    with suppress(RayError):  # one that is waiting for a node has nothing to hand over
        ray.get(actor.stop.remote(), timeout=_STOP_SECONDS + 5)
    ray.kill(actor, no_restart=True)


def connect(address: str) -> None:
    """Joins the Ray cluster at `address` in our Ray namespace, or raises `StartupError`."""
    try:
        if is_host_and_port(address) and "://" not in address:  # Ray would retry for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, namespace=NAMESPACE, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise StartupError(
            f"no Ray cluster answers at {address!r} ({error}); start one, or give --ray-address"
        ) from None


def scale(
    group: str, cpus: int, gpus: float, arguments: Sequence[Sequence[str]], seconds: float
) -> list[str]:
    """Starts or stops actors until each of `arguments` has a worker, and returns their names.

    It waits up to `seconds` for them to load. If one fails, those that it started are removed.
    """
    if count := len(arguments):
        _warn_if_no_node_fits(cpus, gpus)
    running = _members(group)
    for number in [number for number in running if number >= count]:
        stop_actor(running.pop(number))
    new = {
        number: start_actor(f"{group}/{number}", cpus, gpus, arguments[number])
        for number in range(count)
        if number not in running
    }
    try:
        loading = [each.wait_until_loaded.remote() for each in (running | new).values()]
        outcomes = ray.get(loading, timeout=seconds)
    except GetTimeoutError:
        raise StartupError(
            f"not all workers were up in {seconds:g} seconds; they stay requested, `ray status` "
            "shows what they wait for, and --workers 0 removes them"
        ) from None
    except RayError as error:
        outcomes = [(False, str(error))]
    if failure := next((text for is_up, text in outcomes if not is_up), None):
        for each in new.values():
            ray.kill(each, no_restart=True)
        raise StartupError(f"{failure}; see its log above, or in Ray's")
    return [name for _, name in outcomes]


def _warn_if_no_node_fits(cpus: int, gpus: float) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    has_room = any(each.get("CPU", 0) >= cpus and each.get("GPU", 0) >= gpus for each in nodes)
    if not has_room:  # not an error, because an autoscaler may add such a node
        print(f"no node has {cpus} CPUs and {gpus:g} GPUs yet; waiting for one", flush=True)


def _members(group: str) -> dict[int, Any]:
    names = (str(name).rpartition("/") for name in ray.util.list_named_actors())
    return {int(n): ray.get_actor(f"{group}/{n}") for own, _, n in names if own == group}
