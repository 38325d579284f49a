"""The `tokenloom` command."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version

import cyclopts

from tokenloom.cli import ask, bench, launch
from tokenloom.lifecycle import exit_with_parent, stop_on_signals
from tokenloom.protocol.errors import TokenloomError
from tokenloom.supervisor import EXPLAINED_EXIT, ChildExplained

_USAGE_EXIT = 2
_SERVERS = (launch.serve, launch.router, launch.worker, launch.detokenizer)


def _build_app() -> cyclopts.App:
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
        ask.generate,
        ask.chat,
        ask.status,
        ask.drain,
        launch.pull,
        launch.keygen,
        bench.bench,
    )
    for order, command in enumerate(commands):
        app.command(command, sort_key=order)
    return app


def _set_up_logging(prefix: str) -> None:
    level = os.environ.get("TOKENLOOM_LOG_LEVEL", "info").upper()
    logging.basicConfig(format=f"{prefix}: %(message)s")
    if level not in logging.getLevelNamesMapping():
        raise TokenloomError("TOKENLOOM_LOG_LEVEL must be debug, info, warning or error")
    for name in ("tokenloom", "llama.cpp"):
        logging.getLogger(name).setLevel(level)


def main() -> None:
    command = sys.argv[1] if sys.argv[1:] else ""
    stop_on_signals(is_server=command in (server.__name__ for server in _SERVERS))
    exit_with_parent()
    app = _build_app()
    command = command if command in app else ""
    prefix = f"tokenloom {command}".strip()
    try:
        _set_up_logging(prefix)
        app(print_error=False, exit_on_error=False)
    except cyclopts.CycloptsError as error:
        _exit(prefix, f"{error} See `{prefix} --help`.", _USAGE_EXIT)
    except TokenloomError as error:
        _exit(prefix, str(error), EXPLAINED_EXIT)
    except MemoryError:
        _exit(prefix, "not enough memory; use a smaller model or lower --kv-tokens", EXPLAINED_EXIT)
    except ChildExplained:
        sys.exit(EXPLAINED_EXIT)
    except BrokenPipeError:  # `| head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _exit(prefix: str, message: str, status: int) -> None:
    print(f"{prefix}: error: {ask.printable(' '.join(message.split()))}", file=sys.stderr)
    sys.exit(status)
