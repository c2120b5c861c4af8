"""An index in this process."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, Self, TypeVar

import dask

from mgknn.cluster.client import connect, fit
from mgknn.deadline import Deadline
from mgknn.errors import CLOSED, DeadlineError
from mgknn.index.local_host import LocalHost
from mgknn.index.local_rows import LocalRows, LocalSnapshot, Place
from mgknn.inputs.lazy import needs_cluster
from mgknn.live import changes, snapshot, writer
from mgknn.live.host import State
from mgknn.live.snapshot import Summary
from mgknn.live.upkeep import Upkeep
from mgknn.live.writer import Writer
from mgknn.live.writes import Receipt, Write
from mgknn.search import driver
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.settings import Limits
from mgknn.storage.contents import Header
from mgknn.storage.log import FolderLog
from mgknn.storage.versions import new_name

T = TypeVar("T")


def compute_here(collections: list[Any], deadline: Deadline) -> list[Any]:
    """Compute with Dask's threads, whatever client is current."""

    def report(key: object, graph: object, state: dict[str, Any]) -> None:
        done = len(state["finished"])
        deadline.progress(done, done + sum(len(state[s]) for s in ("ready", "waiting", "running")))
        deadline.step()

    watch = None, None, report, None, None  # The third is called before each task.
    options = {"scheduler": "threads", "optimize_graph": False, "callbacks": [watch]}
    return list(dask.compute(*collections, **options))


def compute_beside(parts: list[Any], sources: list[Any], deadline: Deadline) -> list[Any]:
    """For an index in this process: here too, unless the sources are tied to the current client."""
    client = connect.resolve(None, use_current=any(map(needs_cluster, sources)))
    return fit.compute(client, parts, deadline) if client else compute_here(parts, deadline)


class LocalShards:
    """Owns the rows as they were built or read, until the first write; from then on, the writer."""

    def __init__(self, block: Block | None, metric: Metric, choice: str) -> None:
        """With no `block`, it has no rows."""
        self._metric, self.place, self._lock = (
            metric,
            Place(metric.device(choice)),
            threading.Lock(),
        )
        self._plain: LocalRows | None = LocalRows(block, metric, self.place)
        #: Where its writes are committed.
        self.folder: str | None = None
        self._live: tuple[LocalHost, Writer, Upkeep] | None = None

    @classmethod
    def over(cls, log: FolderLog, choice: str, deadline: Deadline) -> Self:
        """Read a folder that has been opened for writing."""
        self, version, rows = cls(None, log.header.metric, choice), log.head, {}
        host = LocalHost(self._metric, self.place, log)
        for segment in version.segments:
            block = log.contents(segment, version.schema).read(0, segment.n_rows, deadline)
            rows[segment.name] = host.hold(segment, [block], deadline)
        self._start(host, State(version, rows))
        return self

    def _start(self, host: LocalHost, state: State) -> None:
        assert self.place.device  # Chosen on the caller's thread, whose current GPU counts.
        writing, self.folder = Writer(host, state), host.log.folder.url if host.log else None
        self._live = host, writing, Upkeep(writing, self.folder or "an index", Limits.current)
        self._plain = None

    @property
    def rows(self) -> LocalRows:
        assert self._plain is not None
        return self._plain

    @property
    def summary(self) -> Summary | None:
        return Summary.of(self._live[1].state.version) if self._live else None

    def snapshot(self, first: Summary) -> LocalSnapshot:
        if (plain := self._plain) is None:
            assert self._live is not None
            return self._live[0].snapshot(self._live[1].state)
        return LocalSnapshot(first, self.place, {0: plain} if first.n_rows else {}, plain=plain)

    def read(
        self, function: Callable[[Any], T], first: Summary, deadline: Deadline, lasting: bool
    ) -> T:
        return function(self.snapshot(first))

    def _writing(self, header: Header, deadline: Deadline) -> tuple[LocalHost, Writer, Upkeep]:
        with self._lock:
            if self.place.closed:
                raise ValueError(CLOSED)
            if self._live is None:
                host, name = LocalHost(self._metric, self.place, None), new_name()
                host.rows.add(self.rows)
                first = snapshot.first_version(header, name)
                self._start(host, changes.first_state(host, first, {name: self.rows}, deadline))
            assert self._live is not None
            return self._live

    def write(self, write: Write, header: Header, deadline: Deadline) -> Receipt:
        receipt: Receipt = writer.result(self._writing(header, deadline)[1].submit(write), deadline)
        return receipt

    def compact(self, wholly: bool, header: Header, deadline: Deadline) -> None:
        self._writing(header, deadline)[2].compact(wholly, deadline)

    def close(self) -> None:
        """Not from a finalizer, which could run while CuPy holds the lock of its memory pool."""
        if self._live and self.folder and not self.place.closed:
            with suppress(ValueError, OSError, DeadlineError):  # The next writer can do it.
                self._live[2].finish(Deadline(Limits.current().stall))
        with self._lock:
            closed, self.place.closed = self.place.closed, True
        every = [self._plain] if self._plain else []
        if self._live and not closed:
            host, writing, _ = self._live
            writing.end(ValueError(CLOSED))
            host.join(Limits.current().recovery)
            host.tidy(writing.needed, Deadline(None))
            every = list(host.rows)
        for rows in every:
            rows.close()
        driver.release_memory()

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        return compute_here(collections, deadline)

    def status(self, first: Summary) -> dict[str, Any]:
        now, here, answered = self.snapshot(first), "this process", Counter[str]()
        searchers = now.searchers(Deadline(None))
        for searcher in searchers.values():
            answered.update(dict(searcher.answered))
        worker = {"device": self.place.device.name, "state": "up", "answered": dict(answered)}
        spans = pairwise([*searchers, now.summary.n_positions])
        return {
            "state": "ok",
            "shards": [
                {"rows": s, "copies": [here], "serving": [here], "cached": []} for s in spans
            ],
            "groups": [[here]],
            "workers": {here: {**worker, "cached_bytes": 0}},
            "events": [],
        }
