"""One worker of a fleet, as a child of this process."""

import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tokenloom.launch.commands import EXPLAINED_EXIT, LAST_WORDS_VARIABLE
from tokenloom.launch.fleet.site import Exit
from tokenloom.runtime.children import Child
from tokenloom.runtime.hardware import CORES_VARIABLE
from tokenloom.runtime.lifecycle import worker_name

KERNELS_VARIABLE = "_TOKENLOOM_LOAD_KERNELS"  # has a spare check our kernels while it waits


class LocalWorker:
    """A `tokenloom` command that can say why it failed."""

    def __init__(self, cores: int, arguments: Sequence[str] = (), kernels: bool = False) -> None:
        """Starts it, with the descriptor of the file by which it shares the `cores`.

        Without `arguments` it is a spare. That does its imports, loads the `kernels`, and waits.
        """
        self._last_words = tempfile.NamedTemporaryFile(prefix="tokenloom-")  # noqa: SIM115
        variables = {
            LAST_WORDS_VARIABLE: self._last_words.name,
            CORES_VARIABLE: str(cores),
            KERNELS_VARIABLE: "1" if kernels else None,
        }
        theirs, ours = os.pipe()
        self._pipe = open(ours, "wb")  # noqa: SIM115 (until `begin` or `close`)
        if arguments:
            self._child = Child("a worker", "tokenloom", arguments, variables, pass_fds=[cores])
        else:
            module, kept = "tokenloom.cli.spare", [cores, theirs]
            self._child = Child("a worker", module, [str(theirs)], variables, pass_fds=kept)
        os.close(theirs)
        self.name = worker_name(self._child.process.pid)

    def begin(self, arguments: Sequence[str]) -> None:
        """Gives a spare its command."""
        with suppress(BrokenPipeError), self._pipe:  # `poll` will tell of its death
            self._pipe.write(json.dumps(arguments).encode())

    def call(self, name: str) -> None:
        """Sets what it is called in the log."""
        self._child.name = name

    def poll(self) -> Exit | None:
        """Returns how it ended, if it has."""
        if (status := self._child.process.poll()) is None:
            return None
        with suppress(OSError):
            words = Path(self._last_words.name).read_text(errors="replace")
            if words and status == EXPLAINED_EXIT:
                return Exit(words, is_explained=True)
        return Exit(self._child.describe_exit(), is_explained=False)

    def terminate(self) -> None:
        """Tells it to hand over its requests and exit."""
        self._child.process.terminate()

    def kill(self) -> None:
        """Ends it at once."""
        self._child.process.kill()

    def close(self) -> None:
        """Ends it if it still runs, and removes its file."""
        self._child.stop()
        self._pipe.close()
        with suppress(OSError):
            self._last_words.close()
