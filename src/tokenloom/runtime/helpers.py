"""Disposable child processes, for work that may crash, run away or have to be cancelled."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec import msgpack

from tokenloom.runtime.children import Child, exit_with_parent

_POLL_SECONDS = 0.05  # a job that is quicker than this is never worth killing
_PATIENCE = 10  # times a job's limit, for a helper that gets no processor
_NICENESS = 10  # about a tenth of a busy core


class HelperCrashed(Exception):
    """The helper died while it had a job."""


class HelperTimedOut(Exception):
    """The job used up its time, and the helper is gone."""


class JobCancelled(Exception):
    """The job was no longer wanted, so the helper was killed."""


class Helper:
    """A `python -m MODULE` child that answers one message at a time. Only one thread may use it."""

    def __init__(self, name: str, module: str, in_background: bool) -> None:
        """Starts the child. `in_background`, it has the processor mostly when nobody else does."""
        self._pipe, theirs = Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), str(int(in_background))]
            self._child = Child(name, module, arguments, pass_fds=[theirs.fileno()])

    @property
    def is_alive(self) -> bool:
        """Whether it can still be asked."""
        return self._child.process.poll() is None

    def ask(
        self, *parts: bytes, seconds: float, is_wanted: Callable[[], bool] = lambda: True
    ) -> bytes:
        """Returns the answer to a job, which may have the processor for `seconds`.

        Raises `HelperCrashed`, `HelperTimedOut` or `JobCancelled`, each with the helper gone.
        """
        failure: type[Exception] = HelperCrashed
        give_up_at = time.monotonic() + _PATIENCE * seconds
        with suppress(EOFError, OSError):
            self._pipe.send_bytes(msgpack.encode((seconds, parts)))  # each write wakes the child
            while not self._pipe.poll(_POLL_SECONDS):
                if not is_wanted() or time.monotonic() > give_up_at:
                    failure = HelperTimedOut if is_wanted() else JobCancelled
                    break
            else:
                return self._pipe.recv_bytes()
        self.kill()
        raise HelperTimedOut if self._child.process.returncode == -signal.SIGPROF else failure

    def kill(self) -> None:
        """Ends the child at once."""
        self._child.stop(grace_seconds=0)
        self._pipe.close()


def serve_parent(answer: Callable[..., bytes]) -> None:
    """Is the main loop of a `Helper`'s child. `answer` is given the parts of each job."""
    exit_with_parent()
    pipe = Connection(int(sys.argv[1]))
    if int(sys.argv[2]):
        lower_thread_priority()
        with suppress(OSError):  # where Linux schedules each session as a whole
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
    with suppress(EOFError, ConnectionError):
        while True:
            seconds, parts = msgpack.decode(pipe.recv_bytes())
            signal.setitimer(signal.ITIMER_PROF, seconds)  # which kills, even inside C
            pipe.send_bytes(answer(*parts))


def lower_thread_priority() -> None:
    """Has this thread give way to others, so that it takes no core from a decode loop."""
    with suppress(OSError):  # only Linux gives threads priorities of their own
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
