"""`tokenloom serve --config`: the supervisor, with a cluster file's fleet for its workers."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tokenloom.launch.cluster_file.contents import ClusterFile
from tokenloom.launch.commands import ChildExplained, check_alive
from tokenloom.launch.fleet.fleet import Fleet
from tokenloom.launch.fleet.links import Links
from tokenloom.launch.fleet.machine import Machine
from tokenloom.launch.router_rules import RULES_VARIABLE
from tokenloom.launch.supervisor import POLL_SECONDS, Supervisor
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport.addresses import dialable
from tokenloom.runtime.lifecycle import reload_on_hangup

# What these say is in the children's flags or in the rules by now.
_SPENT_VARIABLES = ("CONFIG", "API_KEY", "MODEL", "ALIAS", "PROBE")


def check_servable(file: ClusterFile) -> None:
    """Raises `StartupError` for a file that has no model, or would leave the server open."""
    if not file.models:
        raise StartupError(f'{file.path} has no model; add [models.NAME], with source = "..."')
    file.router.check(file.key)
    has_keys = bool(file.rules.tenants or file.rules.api_keys)
    frontend = replace(file.frontend, tenant_keys=has_keys)
    frontend.check(file.router.insecure or not file.launch.http)


class FileSupervisor(Supervisor):
    """Runs the cluster that a file describes, and follows the file when it is reloaded."""

    def __init__(self, file: ClusterFile, read: Callable[[], ClusterFile]) -> None:
        frontend = replace(file.frontend, tenant_keys=True) if file.launch.http else None
        super().__init__(file.router, frontend, file.launch.key, file.frontend.drain_seconds)
        self._file, self._read = file, read
        self._may_be_open = file.router.insecure or file.frontend.is_local

    def serve(self) -> None:
        """Starts the processes, keeps them running until a stop signal, and then stops them all."""
        file = self._file
        for name in _SPENT_VARIABLES:
            os.environ.pop(f"TOKENLOOM_{name}", None)
        arguments = [f"--connect={dialable(file.router.handshake)}"]
        arguments += [f"--key={file.launch.key}"] if file.key else []
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tokenloom-"))
            self._rules = Path(folder, "rules")
            self._write_rules(file)
            os.environ[RULES_VARIABLE] = str(self._rules)
            links = Links([dialable(file.router.listen)], file.key)
            self._machine = Machine(arguments)
            self._fleet = Fleet(file, self._machine, links, self._reread, self._write_rules)
            reload_on_hangup(self._fleet.ask_for_reload)
            self._run(self._start_fleet)

    def _start_fleet(self) -> None:
        while not (self._fleet.has_settled and all(each.has_worked for each in self._restarters)):
            check_alive(restarter.child for restarter in self._restarters)
            self._fleet.run_for(POLL_SECONDS)
            self._check_health(seconds=0)
        if self._fleet.has_nothing:
            raise ChildExplained

    def _pause(self) -> None:
        self._machine.keep_spare(is_quiet=not self._fleet.is_loading)
        self._fleet.run_for(POLL_SECONDS)

    def _stop_workers(self) -> None:
        self._fleet.close()

    def _reread(self) -> ClusterFile:
        file = self._read()
        file.check_reloadable(self._file, "launch", "router", "frontend", "logs")
        check_servable(file)
        return file

    def _write_rules(self, file: ClusterFile) -> None:
        partial = self._rules.with_suffix(".partial")
        try:
            self._rules.parent.mkdir(mode=0o700, exist_ok=True)  # a cleaner may have taken it
            partial.write_bytes(encode(file.rules))
            partial.replace(self._rules)
        except OSError as error:
            raise StartupError(f"cannot write {partial}: {error.strerror}") from None
