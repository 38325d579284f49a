"""A process's name, its garbage collection, and stopping it cleanly on a signal."""

import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType

_RETRY_SECONDS = 0.02
_OBJECTS_PER_COLLECTION = 20_000
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop(SystemExit):
    """Raised in the main thread on a stop signal, so that `finally` blocks run."""


def stop_on_signals(is_server: bool) -> None:
    """Makes SIGINT, SIGTERM and SIGHUP raise `Stop` in the main thread.

    A server then exits with 0, since that is how it ends. For anything else it is an interruption,
    and the status is 128 plus the signal's number.
    """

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


def reload_on_hangup(reload: Callable[[], None]) -> None:
    """Has SIGHUP call `reload`, unless it comes of this process's terminal closing."""
    had_terminal = os.isatty(2) and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN

    def on_hangup(*_: object) -> None:
        if had_terminal and not os.isatty(2):
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            reload()

    signal.signal(signal.SIGHUP, on_hangup)


def put_off_stop(seconds: float, on_signal: Callable[[], None]) -> None:
    """Has the next stop signal only call `on_signal`, so that a server can finish its work.

    `Stop` is raised `seconds` later, or at a second signal.
    """

    def begin_stopping(*_: object) -> None:
        stop_on_signals(is_server=True)
        timer = threading.Timer(
            min(seconds, threading.TIMEOUT_MAX), os.kill, [os.getpid(), signal.SIGTERM]
        )
        timer.daemon = True
        timer.start()
        on_signal()

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, begin_stopping)


def collect_garbage_rarely() -> None:
    """Exempts the existing objects from garbage collection, and makes collections rarer.

    A frame is hundreds of short-lived lists, and each collection would stall every stream.
    """
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def worker_name(pid: int) -> str:
    """Returns the name, HOST-PID, under which a worker on this machine appears in the status."""
    return f"{socket.gethostname()}-{pid}"
