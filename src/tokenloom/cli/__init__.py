"""The `tokenloom` command."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version

import cyclopts

from tokenloom.cli import ask, batch, bench, doctor, launch, prepare, ray, rpc
from tokenloom.launch.commands import EXPLAINED_EXIT, ChildExplained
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


def build_app() -> cyclopts.App:
    """Builds the parser of every command. Flags can also come from `TOKENLOOM_` variables."""
    app = cyclopts.App(
        name="tokenloom",
        help="A serving cluster for GGUF language models.",
        version=version("tokenloom"),
        config=cyclopts.config.Env("TOKENLOOM_", command=False),
        default_parameter=cyclopts.Parameter(negative_iterable=(), negative_none=()),
        result_action="return_value",
    )
    commands: tuple[Callable[..., None], ...] = (
        *_SERVERS,
        *_CLIENTS,
        ask.status,
        ask.drain,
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
    try:
        set_up_logging(command)
        app(print_error=False, exit_on_error=False)
    except cyclopts.CycloptsError as error:
        _exit(f"{error} See `{f'tokenloom {command}'.strip()} --help`.", _USAGE_EXIT)
    except TokenloomError as error:
        _exit(str(error), EXPLAINED_EXIT)
    except MemoryError:
        _exit("not enough memory; use a smaller model or lower --kv-tokens", EXPLAINED_EXIT)
    except ChildExplained:
        sys.exit(EXPLAINED_EXIT)
    except BrokenPipeError:  # `| head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _exit(message: str, status: int) -> None:
    logging.getLogger(__name__).error("error: %s", ask.printable(" ".join(message.split())))
    sys.exit(status)
