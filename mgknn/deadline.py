"""The ``timeout`` of one call."""

from __future__ import annotations

import math
import threading
import time
from numbers import Real

from mgknn import timeline
from mgknn.errors import DeadlineError
from mgknn.timeline import Recorder, RecordingMonitor


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ValueError(f"timeout must be None or a positive number of seconds, not {timeout!r}.")


class Deadline(RecordingMonitor):
    def __init__(self, timeout: float | None, cancelled: threading.Event | None = None) -> None:
        check_timeout(timeout)
        super().__init__(Recorder(trace.add) if (trace := timeline.active) else None)
        self._timeout, self._cancelled = timeout, cancelled
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def step(self) -> None:
        super().step()
        if self._cancelled and self._cancelled.is_set():
            raise DeadlineError("The call was cancelled.")
        if self.passed:
            raise DeadlineError(
                f"The call did not finish within timeout={self._timeout} s, and was stopped. "
                "Raise the timeout, or pass fewer rows at a time."
            )
