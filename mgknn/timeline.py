"""Recording spans for ``mgknn.trace``."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

from mgknn.search.monitor import NO_SPAN, Monitor


class Span(NamedTuple):
    name: str
    #: Seconds since the epoch.
    start: float
    seconds: float
    details: dict[str, Any]


Sink = Callable[[Span], None]


class Trace(Protocol):
    id: str

    def add(self, span: Span) -> None:
        """A span of this process."""

    def watch(self, link: Any) -> None:
        """Collect from the cluster behind `link` too."""


#: The trace that is being written in this process, if there is one.
active: Trace | None = None


class Recorder:
    """For one thread's work. Spans on the GPU are timed there, so that nothing waits for them."""

    def __init__(self, sink: Sink, **details: Any) -> None:
        self._sink, self._details = sink, details
        self._queued: list[tuple[str, float, Any, Any]] = []

    def since(self, name: str, start: float, **details: Any) -> None:
        """A span that ends now. `start` may be from another host's clock."""
        now = time.time()
        self._sink(Span(name, min(start, now), max(0, now - start), self._details | details))

    @contextmanager
    def span(self, name: str, gpu: bool) -> Iterator[None]:
        start, cupy = time.time(), gpu and sys.modules.get("cupy")
        if not cupy:
            yield
            self.since(name, start)
            return
        stream = cupy.cuda.get_current_stream()
        began = stream.record()
        yield
        self._queued.append((name, start, began, stream.record()))

    def settle(self) -> None:
        """Pass on the spans that the GPU has finished."""
        free = 0.0
        while self._queued and self._queued[0][-1].done:
            name, queued, began, ended = self._queued.pop(0)
            milliseconds = sys.modules["cupy"].cuda.get_elapsed_time(began, ended)
            start, details = max(queued, free), self._details | {"device ms": milliseconds}
            self._sink(Span(name, start, milliseconds / 1e3, details))
            free = start + milliseconds / 1e3


class RecordingMonitor(Monitor):
    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder

    def step(self) -> None:
        if self._recorder:
            self._recorder.settle()

    def span(self, name: str, *, gpu: bool = False) -> AbstractContextManager[None]:
        return self._recorder.span(name, gpu) if self._recorder else NO_SPAN
