"""Noticing other work on the CPU.

Steady competition doesn't look like noise: every parallel call waits a whole time slice for its last thread,
so the samples agree with each other and are hundreds of times too long.
"""

import contextlib
import time
from pathlib import Path


def waited_s() -> float:
    """How long this process's threads have been ready to run, but had no core. Only Linux says."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread may have ended.
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


class Crowding:
    """Watches from the moment that it is made. A wait under `least_wait_s` is a passing hiccup."""

    def __init__(self, least_wait_s: float = 0.1) -> None:
        self._least_wait_s = least_wait_s
        self._started, self._waited_before = time.monotonic(), waited_s()

    def share(self) -> float:
        """The time spent waiting for a core, as a share of the time that has passed."""
        waited = waited_s() - self._waited_before
        return min(waited / (time.monotonic() - self._started), 1.0) if waited > self._least_wait_s else 0.0
