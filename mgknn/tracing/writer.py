"""Trace Event Format, streamed to its file so that no event stays in memory."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from pathlib import Path
from typing import Any

from mgknn.timeline import Span

logger = logging.getLogger("mgknn")

#: Spans beyond these are counted as dropped. A million make a file of about 130 MB.
MOST_SPANS = 1_000_000
MOST_ROWS = 1024

#: The heading under which a lane shows each span.
_HEADINGS = {"queue": "queue", "screen": "search", "verify": "search"}
_ORDER = ("queue", "search", "exchange")


class Writer:
    """Owns one trace's file. Safe from any thread."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = Path(path).expanduser().open("w", encoding="ascii")
        self._lock = threading.Lock()
        self.began = time.time()
        self._lanes: dict[str, int] = {}
        #: For each lane and heading, each row's number and when its last span ends.
        self._rows: dict[tuple[int, str], dict[int, int]] = {}
        self._spans = self._dropped = 0
        self._failure: OSError | None = None
        self._separator = '{"displayTimeUnit":"ms","traceEvents":[\n'
        self._lane("this process")

    def _write(self, **event: Any) -> None:
        try:
            if not (self._failure or self._file.closed):
                self._file.write(self._separator + json.dumps(event, separators=(",", ":")))
                self._separator = ",\n"
        except OSError as error:
            self._failure = error

    def _lane(self, name: str) -> int:
        if name not in self._lanes:
            pid = self._lanes[name] = len(self._lanes) + 1
            self._write(ph="M", name="process_name", pid=pid, args={"name": name})
        return self._lanes[name]

    def _row(self, pid: int, heading: str, start: int, stop: int) -> int | None:
        """Perfetto discards spans that overlap within a row, so those get rows of their own."""
        rows = self._rows.setdefault((pid, heading), {})
        tid = next((tid for tid, busy_until in rows.items() if busy_until <= start), None)
        if tid is None:
            if len(rows) >= MOST_ROWS:
                return None
            # Perfetto sorts rows by number, and takes a lane's own for its main thread's.
            tid = pid * 100_000 + _ORDER.index(heading) * 10_000 + len(rows)
            self._write(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": heading})
        rows[tid] = stop
        return tid

    def _microseconds(self, moment: float) -> int:
        return max(0, round((moment - self.began) * 1e6))

    def span(self, lane: str, span: Span) -> None:
        start, stop = map(self._microseconds, (span.start, span.start + span.seconds))
        with self._lock:
            pid, heading = self._lane(lane), _HEADINGS.get(span.name, "exchange")
            tid = self._row(pid, heading, start, stop) if self._spans < MOST_SPANS else None
            if tid is None:
                self._dropped += 1
                return
            self._spans += 1
            when = {"ts": start, "dur": stop - start}
            self._write(ph="X", name=span.name, pid=pid, tid=tid, **when, args=span.details)

    def mark(self, name: str, moment: float, message: str) -> None:
        with self._lock:
            pid, when = self._lane("scheduler"), self._microseconds(moment)
            self._write(ph="i", s="p", name=name, pid=pid, ts=when, args={"message": message})

    def drop(self, count: int) -> None:
        with self._lock:
            self._dropped += count

    def close(self) -> None:
        with self._lock:
            try:
                with self._file:
                    counts = json.dumps({"spans": self._spans, "dropped": self._dropped})
                    self._file.write(f'\n],"otherData":{counts}}}\n')
            except OSError as error:
                self._failure = error
        if self._failure:
            logger.warning("mgknn: the trace %s is incomplete: %s", self._file.name, self._failure)
        elif self._dropped:
            logger.warning("mgknn: the trace %s left out %d spans", self._file.name, self._dropped)
