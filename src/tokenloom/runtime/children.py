"""Child processes that never outlive their parent."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

GRACE_SECONDS = 3.0
_LIFELINE_VARIABLE = "_TOKENLOOM_LIFELINE"


class Child:
    """A `python -m MODULE` process, holding a pipe that closes when we exit, however we exit."""

    def __init__(
        self,
        name: str,
        module: str,
        arguments: Sequence[str] = (),
        variables: Mapping[str, str | None] | None = None,
        **popen: Any,
    ) -> None:
        """Starts the process. A variable that is None is removed from its environment."""
        self.name = name
        self._closing = threading.Lock()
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
        """Returns a sentence for the user on how the process ended, which it must have done."""
        code = self.process.returncode
        if code == -signal.SIGKILL:
            return f"{self.name} was killed; if you did not kill it, memory ran out"
        if code < 0:
            return f"{self.name} died of {signal.Signals(-code).name}"
        return f"{self.name} exited with status {code}"

    def stop(self, grace_seconds: float = GRACE_SECONDS) -> None:
        """Terminates the process and waits for it, killing it if it outlasts the grace period."""
        self.process.terminate()
        try:
            self.process.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        with self._closing:  # a second close could hit a descriptor that has been reused
            if self._held_end >= 0:
                os.close(self._held_end)
                self._held_end = -1


def exit_with_parent() -> None:
    """Makes this process stop when its parent is gone, if it was started as a `Child`."""
    lifeline = os.environ.pop(_LIFELINE_VARIABLE, None)
    if lifeline is None:
        return
    main_thread = threading.get_ident()

    def watch() -> None:
        os.read(int(lifeline), 1)
        signal.pthread_kill(main_thread, signal.SIGTERM)
        # Python runs no signal handler while the main thread is inside llama.cpp.
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
