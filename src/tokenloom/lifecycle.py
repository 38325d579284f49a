"""Child processes that never outlive their parent, and stopping cleanly on a signal."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

_LIFELINE_VARIABLE = "_TOKENLOOM_LIFELINE"
_GRACE_SECONDS = 3.0
_RETRY_SECONDS = 0.02
_OBJECTS_PER_COLLECTION = 20_000
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop(SystemExit):
    """Raised in the main thread on a stop signal, so that `finally` blocks run."""


def stop_on_signals(is_server: bool) -> None:
    """Being told to stop is how a server ends. For anything else it is an interruption."""

    def stop(number: int, _frame: FrameType | None) -> None:
        # A second Ctrl-C must not interrupt the clean-up.
        for each in _STOP_SIGNALS:
            signal.signal(each, lambda *_: None)
        raise Stop(0 if is_server else 128 + number)

    def retry_swallowed_stop(event: "sys.UnraisableHookArgs") -> None:
        # An exception cannot leave a callback from C, or a finalizer.
        if not isinstance(event.exc_value, Stop):
            sys.__unraisablehook__(event)
            return
        signal.signal(signal.SIGTERM, stop)
        threading.Timer(_RETRY_SECONDS, os.kill, [os.getpid(), signal.SIGTERM]).start()

    sys.unraisablehook = retry_swallowed_stop
    for number in _STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, stop)


def collect_garbage_rarely() -> None:
    """A frame is hundreds of short-lived lists, and each collection would stall every stream."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def worker_name(pid: int) -> str:
    return f"{socket.gethostname()}-{pid}"


class Child:
    """`python -m MODULE`, holding a pipe that closes when we exit, however we exit."""

    def __init__(
        self,
        name: str,
        module: str,
        arguments: Sequence[str] = (),
        variables: Mapping[str, str | None] | None = None,
        **popen: Any,
    ) -> None:
        """A variable that is None is removed from its environment."""
        self.name = name
        lifeline, self._held_end = os.pipe()
        # BLAS threads would only compete with ggml's for the cores.
        environment = {
            "OPENBLAS_NUM_THREADS": "1",
            **os.environ,
            **(variables or {}),
            _LIFELINE_VARIABLE: str(lifeline),
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            env={name: value for name, value in environment.items() if value is not None},
            pass_fds=[lifeline, *popen.pop("pass_fds", ())],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches the parent alone, which stops us in order
            **popen,
        )
        os.close(lifeline)

    def describe_exit(self) -> str:
        code = self.process.returncode
        if code == -signal.SIGKILL:
            return f"{self.name} was killed; if you did not kill it, memory ran out"
        if code < 0:
            return f"{self.name} died of {signal.Signals(-code).name}"
        return f"{self.name} exited with status {code}"

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self._held_end >= 0:
            os.close(self._held_end)
            self._held_end = -1


def exit_with_parent() -> None:
    """In a `Child`, stop when the parent is gone. Elsewhere, do nothing."""
    lifeline = os.environ.pop(_LIFELINE_VARIABLE, None)
    if lifeline is None:
        return
    main_thread = threading.get_ident()

    def watch() -> None:
        os.read(int(lifeline), 1)
        signal.pthread_kill(main_thread, signal.SIGTERM)
        # Python runs no signal handler while the main thread is inside llama.cpp.
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
