"""A worker's spans on their way to a trace, as Dask events. They leave within moments, so a
worker's death loses next to nothing."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from mgknn.cluster import dask_api
from mgknn.timeline import Recorder, Span

TOPIC = "mgknn-trace"
#: Seconds for which spans are gathered, and how many of one trace may wait.
_DELAY = 0.01
MOST_WAITING = 2000


class Outbox:
    def __init__(self, worker: Any) -> None:
        self._worker, self._loop = worker, dask_api.event_loop(worker)
        self._lock = threading.Lock()
        self._spans: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._dropped: Counter[str] = Counter()

    def recorder(self, trace: str, **details: Any) -> Recorder | None:
        return Recorder(partial(self._add, trace), **details) if trace else None

    def _add(self, trace: str, span: Span) -> None:
        with self._lock:
            waiting = self._spans[trace]
            if not waiting:
                self._loop.call_soon_threadsafe(
                    lambda: self._loop.call_later(_DELAY, self._send, trace)
                )
            if len(waiting) < MOST_WAITING:
                waiting.append(tuple(span))
            else:
                self._dropped[trace] += 1

    def _send(self, trace: str, last: bool = False) -> None:
        with self._lock:
            spans, dropped = self._spans.pop(trace, []), self._dropped.pop(trace, 0)
        self._worker.log_event(TOPIC, (trace, self._worker.address, spans, dropped, last))

    async def flush(self, trace: str) -> None:
        self._send(trace, last=True)
