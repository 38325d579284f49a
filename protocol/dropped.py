"""Counting the frames that a process could not decode."""

import logging

log = logging.getLogger(__name__)


class DroppedFrames:
    """Counts the frames that a process has dropped as malformed."""

    def __init__(self) -> None:
        self.count = 0

    def record(self, source: str, reason: object) -> None:
        """Counts one more frame, and logs some of them."""
        self.count += 1
        # Only every power of two is logged, so that a flood cannot fill the disk.
        if self.count.bit_count() == 1:
            log.warning("dropped malformed frame %d, from %s: %s", self.count, source, reason)
