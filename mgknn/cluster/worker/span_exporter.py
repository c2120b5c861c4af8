"""A worker's spans on their way to a trace, as Dask events. They leave within moments, so a
worker's death loses little."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from mgknn.cluster.protocol import dask_internals
from mgknn.timeline import Recorder, Span

TOPIC = "mgknn-trace"
#: Seconds for which spans are gathered. An event costs the worker and the caller about a
#: millisecond each, so the delay doubles for as long as spans keep coming.
_LEAST_DELAY, _MOST_DELAY = 0.01, 0.1
#: How many spans of one trace may wait.
MOST_WAITING = 2000


class SpanExporter:
    """Owns the spans that are waiting to leave this worker."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._loop = worker, dask_internals.event_loop(worker)
        self._lock = threading.Lock()
        self._spans: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._dropped: Counter[str] = Counter()
        self._delay, self._due = _LEAST_DELAY, 0.0

    def recorder(self, trace: str, **details: Any) -> Recorder | None:
        return Recorder(partial(self._add, trace), **details) if trace else None

    def _add(self, trace: str, span: Span) -> None:
        with self._lock:
            waiting = self._spans[trace]
            if not waiting:
                self._loop.call_soon_threadsafe(self._send_later, trace)
            if len(waiting) < MOST_WAITING:
                waiting.append(tuple(span))
            else:
                self._dropped[trace] += 1

    def _send_later(self, trace: str) -> None:
        now = time.monotonic()
        steady = now - self._due < _MOST_DELAY
        self._delay = min(2 * self._delay, _MOST_DELAY) if steady else _LEAST_DELAY
        self._due = now + self._delay
        self._loop.call_later(self._delay, self._send, trace)

    def _send(self, trace: str, last: bool = False) -> None:
        with self._lock:
            spans, dropped = self._spans.pop(trace, []), self._dropped.pop(trace, 0)
        self._worker.log_event(TOPIC, (trace, self._worker.address, spans, dropped, last))

    async def flush(self, trace: str) -> None:
        self._send(trace, last=True)
