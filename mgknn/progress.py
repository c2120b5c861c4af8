"""A progress bar for calls that turn out to be long."""

from __future__ import annotations

import math
import sys
import threading
import time
from typing import Any, Self

from mgknn import settings
from mgknn.deadline import Deadline

#: Seconds before a bar appears, and between two drawings of it.
DELAY = 2.0
_REFRESH = 0.2


class Progress(Deadline):
    """With no `label`, as in a task, it never draws. Only the caller's thread takes steps."""

    def __init__(
        self,
        timeout: float | None,
        label: str | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        super().__init__(timeout, cancelled)
        self._label, self._began = label, time.monotonic()
        self._due = self._began + DELAY if label else math.inf
        self._share, self._window = 0.0, (0.0, 1.0)
        self._bar: Any = None

    def narrow(self, start: int, stop: int, total: int) -> None:
        """What is reported from now on concerns only this part of the whole."""
        self._share, self._window = start / total, (start / total, (stop - start) / total)

    def progress(self, done: int, total: int) -> None:
        self._share = self._window[0] + self._window[1] * done / max(total, 1)

    def step(self) -> None:
        super().step()
        if (now := time.monotonic()) < self._due:
            return
        if self._bar is None and not _wanted():
            self._due = math.inf
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=1, leave=False, bar_format="{desc}{percentage:3.0f}%|{bar}|")
        self._due, self._bar.n = now + _REFRESH, min(self._share, 1)
        self._bar.set_description(f"{self._label} ({now - self._began:.0f} s)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _wanted() -> bool:
    """Whether someone is watching. A local worker shares its terminal with the client."""
    from distributed import get_worker

    try:
        get_worker()
    except ValueError:
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        terminal = sys.stderr is not None and sys.stderr.isatty()
        return settings.flag("progress") and (terminal or hasattr(shell, "kernel"))
    return False
