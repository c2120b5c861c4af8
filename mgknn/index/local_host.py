"""The writer of an index that is in this process: its threads, and its folder if it has one."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from mgknn.index.local_rows import LocalRows, LocalSnapshot, Place
from mgknn.live import policy
from mgknn.live.host import State
from mgknn.live.snapshot import Summary
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.storage.log import FolderLog
from mgknn.storage.versions import Segment, Version


class _Unwanted(BaseException):
    """The index is closed, or the program is ending."""


class _Behind(Monitor):
    """Stops work that no caller waits for."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def step(self) -> None:
        if self._place.closed or not threading.main_thread().is_alive():
            raise _Unwanted


class LocalHost:
    """Owns the threads, and knows of all the rows that some version or lazy result still has."""

    def __init__(self, metric: Metric, place: Place, log: FolderLog | None) -> None:
        self._metric, self._place, self.log = metric, place, log
        self.rows: weakref.WeakSet[LocalRows] = weakref.WeakSet()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._lock = threading.Lock()

    def start(self, phase: str, job: Callable[[Monitor], None], delay: float = 0) -> None:
        def run() -> None:
            with suppress(_Unwanted):
                job(Monitor() if phase == "commit" else _Behind(self._place))

        # At exit, a daemon that is inside Arrow or CUDA would abort the process.
        thread = threading.Thread(target=run, name=f"mgknn-{phase}", daemon=False)
        if delay:
            thread = threading.Timer(delay, self.start, (phase, job))
            thread.daemon = True
        with self._lock:
            if not self._place.closed and (phase == "commit" or threading.main_thread().is_alive()):
                self._threads.add(thread)
                thread.start()

    def join(self, seconds: float) -> None:
        """Once the place is closed."""
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            getattr(thread, "cancel", bool)()
            thread.join(seconds)

    def snapshot(self, state: State) -> LocalSnapshot:
        segments = {segment.start: state.rows[segment.name] for segment in state.version.segments}
        return LocalSnapshot(
            Summary.of(state.version), self._place, segments, state.version.deleted
        )

    def hold(self, segment: Segment, blocks: Iterable[Block], monitor: Monitor) -> LocalRows:
        parts = list(blocks)
        rows = LocalRows(Block.concatenate(parts), self._metric, self._place)
        del parts
        # A GPU then keeps no copy on the host.
        copy = self._place.device.kind == "gpu"
        rows.open(monitor, copy=copy, lazily=segment.nbytes <= policy.SMALL_BYTES)
        with self._lock:
            self.rows.add(rows)
        return rows

    def commit(self, state: State, monitor: Monitor) -> str:
        return self.log.commit(state.version) if self.log else state.version.stamp

    def tidy(self, kept: Sequence[Version], monitor: Monitor) -> bool:
        """Searches need no file, and hold on to their own rows."""
        if self.log:
            self.log.sweep(kept)
        return False
