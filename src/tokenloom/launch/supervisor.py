"""`tokenloom serve`: start the cluster's processes, keep them running, and stop them together."""

import glob
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import zmq

from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.launch.commands import as_flags, check_alive, start_command
from tokenloom.launch.restarter import MOST_FAILED_STARTS, Restarter
from tokenloom.launch.roles import with_roles
from tokenloom.launch.worker_plans import plan_workers
from tokenloom.protocol import limits
from tokenloom.protocol.errors import RouterUnavailable, StartupError
from tokenloom.protocol.transport import addresses, sockets
from tokenloom.router.client.blocking import BlockingRouterClient
from tokenloom.router.config import RouterConfig
from tokenloom.router.sockets.workers import pair_addresses
from tokenloom.runtime.lifecycle import Stop, stop_on_signals, worker_name
from tokenloom.runtime.probe import is_healthy
from tokenloom.worker.config import WorkerConfig

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
_POLLS_PER_HEALTH_CHECK = 30
_LAST_WORDS_SECONDS = 3.0  # for the frontend to send its errors
_NOT_FOR_THE_ROUTER = dict.fromkeys(
    ["TOKENLOOM_MODEL", "TOKENLOOM_CHAT_TEMPLATE", "TOKENLOOM_CHAT_FORMAT"]
)


def check_free(*wanted: str) -> None:
    """Raises `StartupError` unless each of the addresses can be bound.

    This fails before any download, and before our workers can join somebody else's router.
    """
    context = zmq.Context()
    with ExitStack() as cleanup:
        cleanup.callback(context.term)  # waits until the ports are free again
        for address in wanted:
            probe = cleanup.enter_context(context.socket(zmq.ROUTER))
            sockets.bind(probe, address)
            cleanup.callback(sockets.close, probe, address)


@contextmanager
def own_detokenizer(listen: str, key: Path | None) -> Iterator[None]:
    """Runs a detokenizer for a router that has no supervisor, and restarts it whenever it dies."""
    restarter, stopping = _detokenizer(listen, key), threading.Event()

    def keep() -> None:
        polls_alive = 0
        while not stopping.wait(POLL_SECONDS):
            polls_alive = polls_alive + 1 if restarter.child.process.poll() is None else 0
            if polls_alive > _POLLS_PER_HEALTH_CHECK:
                restarter.note(is_working=True, seconds=0)
            restarter.check()

    thread = threading.Thread(target=keep, name="restarter", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
        restarter.child.stop()


class Supervisor:
    """Runs a router, a detokenizer, workers and any frontend as children, each with a restarter."""

    def __init__(
        self,
        config: RouterConfig,
        frontend: FrontendConfig | None,
        key: Path | None,
        drain_seconds: float,
    ) -> None:
        self._config = config
        self._frontend_config = frontend
        self._key = key
        self._drain_seconds = drain_seconds
        self._restarters: list[Restarter] = []  # in the order in which they started
        self._workers: list[Restarter] = []
        self._frontend: Restarter | None = None
        self._may_be_open = True  # to requests without a key; `serve` has checked that
        self._client = BlockingRouterClient(addresses.dialable(config.listen), timeout=1, key=key)

    def run(
        self, model: Path, workers: int | None, config: WorkerConfig, prefill_workers: int = 0
    ) -> None:
        """Starts the processes, keeps them running until a stop signal, and then stops them all.

        It also ends, with an error, if a process dies during start-up, or if restarts keep failing
        for every worker or for any other process.
        """

        def start_workers() -> None:
            # One at a time: each worker sees how much of the host's memory the others have left.
            plans = with_roles(plan_workers(model, workers, config), prefill_workers)
            for index, plan in enumerate(plans):
                self._start_worker(model, index, plan)

        self._run(start_workers)

    def _run(self, start_workers: Callable[[], None]) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._remove_socket_files)
            cleanup.callback(self._stop_all)
            cleanup.enter_context(self._client)
            flags = ("--no-detokenizer", *as_flags(self._config))
            self._router = self._keep("the router", "router", *flags, **_NOT_FOR_THE_ROUTER)
            self._detokenizer = _detokenizer(self._config.listen, self._key)
            self._restarters.append(self._detokenizer)
            if self._frontend_config:
                self._start_frontend(self._frontend_config)
            start_workers()
            http = f" and {self._frontend_config.url}" if self._frontend_config else ""
            log.info("ready at %s%s", self._config.listen, http)
            try:
                self._watch()
            except Stop:
                stop_on_signals(is_server=True)  # so that a second one cuts the wait short
                self._let_requests_finish()
                raise

    def _keep(self, name: str, *arguments: str, **variables: str | None) -> Restarter:
        self._restarters.append(_restarter(name, self._key, *arguments, **variables))
        return self._restarters[-1]

    def _start_frontend(self, config: FrontendConfig) -> None:
        flags = [f"--router={addresses.dialable(self._config.listen)}"]
        flags += ["--insecure"] * self._may_be_open
        flags += as_flags(replace(config, api_key=()))  # other users can read a command line
        keys = ",".join(config.api_keys) or None
        self._frontend = self._keep("the frontend", "frontend", *flags, TOKENLOOM_API_KEY=keys)

    def _start_worker(self, model: Path, index: int, config: WorkerConfig) -> None:
        connect = f"--connect={addresses.dialable(self._config.handshake)}"
        arguments = ["worker", str(model), f"--engine-index={index}", connect, *as_flags(config)]
        arguments += [f"--drain-seconds={self._drain_seconds}"]
        arguments += [f"--key={self._key}"] if self._key else []
        start = partial(start_command, f"worker {index}", *arguments, TOKENLOOM_PROBE=None)
        endpoints = [e for e in config.rpc_endpoints if e in (config.device_names or [e])]
        self._workers.append(Restarter(start, needs=endpoints))
        self._restarters.append(self._workers[-1])
        while True:
            check_alive(restarter.child for restarter in self._restarters)
            if self._check_health(seconds=0) and all(each.has_worked for each in self._restarters):
                return
            time.sleep(POLL_SECONDS)

    def _watch(self) -> None:
        polls = 0
        while True:
            self._pause()
            polls += 1
            for restarter in self._restarters:
                restarter.check()
            lost = [restarter for restarter in self._restarters if restarter.has_given_up]
            vital = [restarter for restarter in lost if restarter not in self._workers]
            if vital or 0 < len(lost) == len(self._workers):
                name = (vital or lost)[0].child.name
                raise StartupError(f"{name} failed to start {MOST_FAILED_STARTS} times in a row")
            is_starting = not all(each.has_worked or each.has_given_up for each in self._restarters)
            if is_starting or polls >= _POLLS_PER_HEALTH_CHECK:
                self._check_health(polls * POLL_SECONDS)
                polls = 0

    def _check_health(self, seconds: float) -> bool:
        """Tells each restarter whether its child works. Returns True if the cluster is ready."""
        router, detokenizer, workers = self._router, self._detokenizer, self._workers
        if self._frontend and (http := self._frontend_config):
            self._frontend.note(is_healthy(http.host, http.port, bool(http.tls_cert)), seconds)
        try:
            status = self._client.status()
        except RouterUnavailable:
            router.note(False, seconds + 1)
            return False
        router.note(True, seconds)
        detokenizer.note(status.detokenizers > 0, seconds)
        working = {each.name for each in status.workers if not each.is_set_aside}
        for restarter in workers:
            restarter.note(worker_name(restarter.child.process.pid) in working, seconds)
        return status.ready

    def _let_requests_finish(self) -> None:
        """Stops the frontend, and keeps the rest running until the calls that were open end."""
        since, frontend = time.monotonic(), self._frontend and self._frontend.child.process
        if frontend:
            frontend.terminate()
        while (waited := time.monotonic() - since) < self._drain_seconds + _LAST_WORDS_SECONDS:
            has_calls = False
            with suppress(RouterUnavailable):
                has_calls = self._client.status().oldest_call_seconds > waited
            has_time = waited < self._drain_seconds
            if not ((has_calls and has_time) or (frontend and frontend.poll() is None)):
                return
            for restarter in self._restarters:
                if restarter is not self._frontend:
                    restarter.check()
            self._pause()

    def _pause(self) -> None:
        time.sleep(POLL_SECONDS)

    def _stop_workers(self) -> None:
        for restarter in self._workers:
            restarter.child.process.terminate()

    def _stop_all(self) -> None:
        # The router after its workers, or they would rejoin, and before the detokenizer, or it
        # would report a loss.
        if self._frontend:
            for number in (signal.SIGTERM, signal.SIGINT):  # two, so that it waits no longer
                self._frontend.child.process.send_signal(number)
        self._stop_workers()
        for restarter in self._restarters:
            restarter.child.stop()

    def _remove_socket_files(self) -> None:
        """Deletes the ipc files that the router or a worker leaves behind if it is killed."""
        listen, handshake = self._config.listen, self._config.handshake
        pairs = (pair_addresses(handshake, pair) for pair in range(limits.MAX_WORKERS_PER_INDEX))
        paths = filter(None, (addresses.ipc_path(address) for pair in pairs for address in pair))
        # A worker's own socket is named after the one of these that it joined.
        beside = {each for path in paths for each in glob.glob(f"{glob.escape(str(path))}*")}
        for address in (listen, handshake, *(f"ipc://{each}" for each in beside)):
            addresses.remove_stale_socket(address)


def _restarter(name: str, key: Path | None, *arguments: str, **variables: str | None) -> Restarter:
    arguments += (f"--key={key}",) if key else ()
    return Restarter(partial(start_command, name, *arguments, **variables))


def _detokenizer(listen: str, key: Path | None) -> Restarter:
    return _restarter(
        "the detokenizer", key, "detokenizer", f"--router={addresses.dialable(listen)}"
    )
