"""A worker's progress, in a memory-mapped file that its nanny can read whatever the worker does."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

MAX_THREADS = 256

_THREAD = np.dtype(
    [
        ("since", "f8"),  # When the current step began on the monotonic clock; 0 when idle.
        ("cpu", "f8"),  # The thread's CPU time then.
        ("thread", "i8"),
        ("slow", "i8"),
        ("phase", "S16"),
    ]
)
_LEDGER = np.dtype(
    [
        ("pid", "i8"),
        ("tasks", "i8"),  # Dask tasks that are running.
        ("others", "i8"),  # Users' other calls, less the tasks that are waiting on us.
        ("threads", _THREAD, MAX_THREADS),
    ]
)


class Ledger:
    """Owns the file: a slot for each of the executors' threads, and counts of other code."""

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        path = folder / "ledger"
        if create:
            # Replaced, not rewritten: truncating a mapped file would crash its reader.
            record = np.zeros(1, _LEDGER)
            record["pid"] = os.getpid()
            path.with_suffix(".new").write_bytes(record.tobytes())
            path.with_suffix(".new").replace(path)
        self._record = np.asarray(np.memmap(path, _LEDGER, "r+" if create else "r", shape=1))
        self.threads = self._record["threads"][0]
        self._since = self.threads["since"]
        self._lock = threading.Lock()

    @property
    def pid(self) -> int:
        return int(self._record["pid"][0])

    def mark(self, slot: int, phase: str, slow: bool = False) -> None:
        """From the slot's own thread: a step begins."""
        now = time.monotonic(), time.thread_time()
        self.threads[slot] = (*now, threading.get_native_id(), slow, phase)

    def clear(self, slot: int) -> None:
        self._since[slot] = 0

    def count_tasks(self, running: int) -> None:
        self._record["tasks"] = running

    @contextmanager
    def counting_others(self, change: int) -> Iterator[None]:
        with self._lock:
            self._record["others"] += change
        try:
            yield
        finally:
            with self._lock:
                self._record["others"] -= change

    @property
    def foreign_code_runs(self) -> bool:
        return int(self._record["tasks"][0] + self._record["others"][0]) > 0

    def overdue(self, seconds: float, slow_seconds: float) -> np.void | None:
        """The oldest step that has outlasted its allowance, an ordinary one before a slow one."""
        oldest = min(filter(None, self._since.tolist()), default=math.inf)
        if time.monotonic() - oldest < min(seconds, slow_seconds):
            return None
        threads = self.threads.copy()
        age = time.monotonic() - threads["since"]
        late = threads[
            (threads["since"] > 0) & (age >= np.where(threads["slow"], slow_seconds, seconds))
        ]
        return min(late, key=lambda slot: (slot["slow"], slot["since"])) if len(late) else None
