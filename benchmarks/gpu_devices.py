"""The devices on which a case of `gpu_check` runs: how they are started, and how it finds them.

Only the standard library may be imported here, as in `gpu_kit`.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

BACKENDS = ("cuda", "rpc", "cpu")
# The tests drop every TOKENLOOM_ variable, so these have other names.
_BACKEND, _RPC = "GPU_CHECK_BACKEND", "GPU_CHECK_RPC"
_HOST = "127.0.0.1"
_START_SECONDS, _POLL_SECONDS = 60, 0.05


def backend() -> str:
    """In a case, the back end that is being checked."""
    return os.environ.get(_BACKEND, "cuda")


def endpoints() -> str | None:
    """In a case, the value of `--rpc` for its devices."""
    return os.environ.get(_RPC)


def is_placed(description: str) -> bool:
    """Whether a model's placement has all of it on the back end that is being checked."""
    return ("on the GPU" if backend() == "cpu" else "on the CPU") not in description


def require_placed(*descriptions: str) -> None:
    for description in descriptions:
        if not is_placed(description):
            sys.exit(f"the back end is {backend()}, but the model has {description}")


@contextmanager
def provide(
    name: str, count: int, memory_mb: int | None, environment: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Gives the variables with which a case and its servers see `count` devices of a back end."""
    variables = {_BACKEND: name}
    with ExitStack() as cleanup:
        if name == "cuda":
            card = environment.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            variables["CUDA_VISIBLE_DEVICES"] = card
            variables |= {"GGML_CUDA_DEVICES": str(count)} if count > 1 else {}
        elif name == "rpc" and count:
            flags = [f"--threads={max(1, len(os.sched_getaffinity(0)) // 2 // count)}"]
            flags += [f"--memory-mb={memory_mb}"] if memory_mb else []
            started = [cleanup.enter_context(_rpc_server(flags, environment)) for _ in range(count)]
            variables |= dict.fromkeys((_RPC, "TOKENLOOM_RPC", "LLAMA_ARG_RPC"), ",".join(started))
        yield variables


@contextmanager
def _rpc_server(flags: Sequence[str], environment: Mapping[str, str]) -> Iterator[str]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tokenloom", "rpc-server", f"--listen={_HOST}:{port}"]
    command += ["--device=CPU", "--log-level=warning", *flags]
    with subprocess.Popen(command, env=environment) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ChildProcessError("an RPC server did not start")
                time.sleep(_POLL_SECONDS)
            yield f"{_HOST}:{port}"
        finally:
            process.kill()  # its children end with it


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
