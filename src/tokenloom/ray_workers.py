"""Workers as Ray actors. Ray places and restarts them; their tokens never pass through it.

Ray restarts an actor by this module's name, also after an upgrade, so the module must stay here.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from tokenloom.launch.commands import start_command
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.limits import DRAIN_SECONDS
from tokenloom.protocol.transport.addresses import free_port, is_host_and_port
from tokenloom.runtime.lifecycle import worker_name
from tokenloom.runtime.probe import is_healthy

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
        self._child = start_command("the worker", "worker", probe, *arguments, **hidden)
        self._handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, name="watch", daemon=True).start()

    def wait_until_loaded(self) -> tuple[bool, str]:
        """Waits for the worker, and returns True and its name, or False and how it exited."""
        while self._child.process.poll() is None:
            if is_healthy("127.0.0.1", self._port):
                return True, worker_name(self._child.process.pid)
            time.sleep(_POLL_SECONDS)
        return False, self._child.describe_exit()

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
            time.sleep(_CHECK_SECONDS)
        time.sleep(_RESTART_PAUSE_SECONDS)
        if status == 0:  # drained, so it is meant to stay away
            ray.kill(self._handle, no_restart=True)
        else:
            os._exit(1)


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
    group: str, count: int, cpus: int, gpus: float, arguments: Sequence[str], seconds: float
) -> list[str]:
    """Starts or stops actors until the group has `count` workers, and returns their names.

    It waits up to `seconds` for them to load. If one fails, those that it started are removed.
    """
    if count:
        _warn_if_no_node_fits(cpus, gpus)
    running = _members(group)
    for number in [number for number in running if number >= count]:
        _stop(running.pop(number))
    actor: Any = ray.remote(WorkerActor)
    settings = {"lifetime": "detached", "max_restarts": -1, "scheduling_strategy": "SPREAD"}
    new = {
        number: actor.options(
            name=f"{group}/{number}", num_cpus=cpus, num_gpus=gpus, max_concurrency=4, **settings
        ).remote(list(arguments))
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


def _stop(actor: Any) -> None:
    with suppress(RayError):  # one that is waiting for a node has nothing to hand over
        ray.get(actor.stop.remote(), timeout=_STOP_SECONDS + 5)
    ray.kill(actor, no_restart=True)
