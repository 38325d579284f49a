"""The `tokenloom` command."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import cast

import cyclopts

from tokenloom.cli import ask, batch, bench, doctor, launch, prepare, ray, rpc
from tokenloom.cli.given import note_given
from tokenloom.cli.llama_server.translation import Translation, unread_variables
from tokenloom.cli.terminal import printable
from tokenloom.launch.commands import EXPLAINED_EXIT, LAST_WORDS_VARIABLE, ChildExplained
from tokenloom.protocol.errors import TokenloomError
from tokenloom.runtime.children import exit_with_parent
from tokenloom.runtime.lifecycle import stop_on_signals
from tokenloom.runtime.logs import set_up_logging

_USAGE_EXIT = 2
_SERVERS = (
    launch.serve,
    launch.router,
    launch.worker,
    launch.detokenizer,
    launch.frontend,
    rpc.rpc_server,
)
_CLIENTS = (ask.generate, ask.chat, batch.batch)
_TAKE_LLAMA_FLAGS = ("serve", "worker", "frontend", "doctor", "ray")
_STARTED_AS = "_TOKENLOOM_COMMAND"  # the command that the user ran, as its children learn it


def build_app() -> cyclopts.App:
    """Builds the parser of every command. Flags can also come from `TOKENLOOM_` variables."""
    app = cyclopts.App(
        name="tokenloom",
        help="A serving cluster for GGUF language models.",
        version=version("tokenloom"),
        config=(cyclopts.config.Env("TOKENLOOM_", command=False), note_given),
        default_parameter=cyclopts.Parameter(negative_iterable=(), negative_none=()),
        result_action="return_value",
    )
    commands: tuple[Callable[..., None], ...] = (
        *_SERVERS,
        *_CLIENTS,
        ask.status,
        ask.drain,
        ask.reload,
        prepare.pull,
        prepare.keygen,
        doctor.doctor,
        ray.ray,
        bench.bench,
    )
    for order, command in enumerate(commands):
        app.command(command, sort_key=order)
    return app


def main() -> None:
    """Runs the command in `sys.argv`, and turns an expected error into one line and a status."""
    command = sys.argv[1] if sys.argv[1:] else ""
    stop_on_signals(is_server=command.replace("-", "_") in (server.__name__ for server in _SERVERS))
    exit_with_parent()
    app = build_app()
    command = command if command in app else ""
    if command in (client.__name__ for client in _CLIENTS):
        os.environ.pop("TOKENLOOM_MODEL", None)  # the servers' file; the name is TOKENLOOM_NAME
    started_as = os.environ.setdefault(_STARTED_AS, command)
    arguments, explain = sys.argv[1:], cast(Callable[[str], str], str)
    try:
        # A download is a step of the command that needs the model, not a process of the cluster.
        set_up_logging(started_as if command == "pull" else command)
        if command in _TAKE_LLAMA_FLAGS:
            translation = Translation(arguments[1:], app[command].assemble_argument_collection())
            arguments, explain = [command, *translation.arguments], translation.explain
            unread = unread_variables(os.environ) if started_as == command else []
            _act_on(translation, unread, app, command)
        app(arguments, print_error=False, exit_on_error=False)
    except cyclopts.CycloptsError as error:
        _exit(f"{explain(str(error))} See `{f'tokenloom {command}'.strip()} --help`.", _USAGE_EXIT)
    except TokenloomError as error:
        _exit(explain(str(error)), EXPLAINED_EXIT)
    except MemoryError:
        _exit("not enough memory; use a smaller model or lower --kv-tokens", EXPLAINED_EXIT)
    except ChildExplained:
        sys.exit(EXPLAINED_EXIT)
    except BrokenPipeError:  # `| head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _act_on(translation: Translation, unread: list[str], app: cyclopts.App, command: str) -> None:
    """Exits if a flag of llama-server's is refused, and logs its settings that have no effect."""
    if translation.problems:
        _exit(". ".join(translation.problems), _USAGE_EXIT)
    os.environ.update(translation.variables)
    if translation.notes or unread:
        arguments = [command, *translation.arguments]
        _, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        set_up_logging(command, bound.arguments.get("logs"))
        for note in translation.notes:
            logging.getLogger(__name__).info("%s", printable(note))
    if unread:
        logging.getLogger(__name__).warning(
            "llama-server's variables are not read (%s); give their flags instead",
            printable(", ".join(unread)),
        )


def _exit(message: str, status: int) -> None:
    message = printable(" ".join(message.split()))
    logging.getLogger(__name__).error("error: %s", message)
    if last_words := os.environ.get(LAST_WORDS_VARIABLE):
        with suppress(OSError):
            Path(last_words).write_text(message, errors="replace")
    sys.exit(status)
