"""Running our own commands as children."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.protocol.errors import StartupError
from tokenloom.router.config import RouterConfig
from tokenloom.runtime.children import Child
from tokenloom.worker.config import WorkerConfig

EXPLAINED_EXIT = 1  # the status of a process that has printed why it stops
LAST_WORDS_VARIABLE = "_TOKENLOOM_LAST_WORDS"  # names a file to which it writes that too


class ChildExplained(Exception):
    """Raised when a child has stopped and has already printed why."""


def start_command(name: str, *arguments: str, **variables: str | None) -> Child:
    """Starts `tokenloom ARGUMENTS` as a child, with `variables` set in its environment."""
    return Child(name, "tokenloom", arguments, variables)


def as_flags(config: RouterConfig | WorkerConfig | FrontendConfig) -> list[str]:
    """Returns a config as command-line flags, repeating a flag for a tuple and leaving out None."""
    return [
        f"--{name.replace('_', '-')}={value}"
        for name, values in asdict(config).items()
        for value in (values if isinstance(values, tuple) else [values])
        if value is not None
    ]


def check_alive(children: Iterable[Child]) -> None:
    """Raises if a child has exited: `ChildExplained` if it said why, or else `StartupError`."""
    for child in children:
        if child.process.poll() == EXPLAINED_EXIT:
            raise ChildExplained
        if child.process.returncode is not None:
            raise StartupError(child.describe_exit())


def pull(model: str, with_projector: bool) -> Path:
    """Downloads and converts a model as needed, and returns the path of its GGUF file.

    A child does the work, so that the libraries for it do not stay in this process's memory.
    """
    arguments = ["pull", f"--projector={with_projector}", "--", model]
    child = Child("the download", "tokenloom", arguments, stdout=subprocess.PIPE)
    try:
        path, _ = child.process.communicate()
        if child.process.returncode:
            check_alive([child])
    finally:
        child.stop()
    return Path(os.fsdecode(path.removesuffix(b"\n")))
