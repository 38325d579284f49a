"""Noticing that a worker runs far below its own pace."""

import math

_SLOW = 5  # times its usual cost
_SLOW_STEP_SECONDS = 0.02  # quicker steps trouble nobody, and any hiccup multiplies them
_EVIDENCE_SECONDS = 2.0
_STEPS_TO_RECOVER = 8


class Pace:
    """Compares what the model's steps take with what they took when the worker was well."""

    def __init__(self, is_calibrated: bool = True) -> None:
        """Unless `is_calibrated`, steps have costs that start-up did not see, such as a plugin."""
        self.is_slow = False
        self._usual = 1.0 if is_calibrated else math.inf  # seconds taken for each one expected
        self._steps = 0
        self._seconds = self._expected = self._longest = 0.0

    def record(self, seconds: float, expected: float) -> None:
        """Takes note of a step, and of what start-up's measurements say that it should take."""
        self._usual = min(self._usual, max(1.0, seconds / expected))
        self._steps += 1
        self._seconds += seconds
        self._expected += expected
        self._longest = max(self._longest, seconds)
        # One long step is a pause of the whole process, and is over.
        spent = self._seconds - self._longest
        if spent >= _EVIDENCE_SECONDS or (self.is_slow and self._steps >= _STEPS_TO_RECOVER):
            least = max(_SLOW * self._usual * self._expected, _SLOW_STEP_SECONDS * self._steps)
            self.is_slow = (self._seconds if self.is_slow else spent) > least
            self._steps = 0
            self._seconds = self._expected = self._longest = 0.0
