"""A tokenizer process in reserve, so that a model that loads on demand does not wait for one."""

import os
import threading
from contextlib import suppress

from tokenloom.runtime.helpers import Helper, HelperCrashed, HelperTimedOut

MODULE = "tokenloom.router.tokenizer.child"
LOAD_SECONDS = 120.0
FORESEE = b"foresee"  # in place of a job's settings: its first part is a GGUF file's path, or empty
_REPLACE_SECONDS = 2.0  # so that its imports do not slow the answer that a load was for


class Spare:
    """Keeps one process that has done its imports. Only `take` waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_wanted = False
        self._helper: Helper | None = None

    def keep(self, is_wanted: bool) -> None:
        """Says whether there is to be one."""
        if is_wanted != self._is_wanted:
            self._is_wanted = is_wanted
            self._later(0, "")

    def foresee(self, path: str) -> None:
        """Has it load a GGUF file's vocabulary, which saves that time if it is then asked to."""
        if self._is_wanted:
            self._later(0, path)

    def take(self) -> Helper | None:
        """Returns the process if there is one, and starts another a little later."""
        with self._lock:
            helper, self._helper = self._helper, None
        if helper:
            self._later(_REPLACE_SECONDS, "")
        return helper if helper and helper.is_alive else None

    def _later(self, seconds: float, path: str) -> None:
        timer = threading.Timer(seconds, self._prepare, [path])
        timer.daemon = True
        timer.start()

    def _prepare(self, path: str) -> None:
        with self._lock, suppress(HelperCrashed, HelperTimedOut):
            if self._helper and not (self._is_wanted and self._helper.is_alive):
                self._helper.kill()
                self._helper = None
            if self._is_wanted:
                self._helper = self._helper or Helper("the tokenizer", MODULE, in_background=False)
                self._helper.ask(os.fsencode(path), FORESEE, seconds=LOAD_SECONDS)
