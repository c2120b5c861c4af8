"""Rows in this process: one block of them, and a version that is made of such blocks."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from mgknn import settings
from mgknn.arrays import Array, beside, on_gpu, to_host
from mgknn.errors import CLOSED
from mgknn.filters.tree import Filter
from mgknn.live.fetching import Fetch, Fetched
from mgknn.live.selection import Selected, Selection
from mgknn.live.snapshot import Summary
from mgknn.live.visible import Visible
from mgknn.search import devices, driver
from mgknn.search.block import Block
from mgknn.search.cpu.threads import share_out
from mgknn.search.devices import Device
from mgknn.search.engine import open_searcher, search_all
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest, QueryType
from mgknn.search.searcher import F, Searcher
from mgknn.storage.versions import Deletions

_LEASE = "mgknn-lease"


class Place:
    """The device of all of an index's blocks. It is chosen when first needed, a pickle's anew."""

    def __init__(self, choice: str) -> None:
        self.choice, self.closed = choice, False
        self._device: Device | None = None
        self._gpu: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, (self.choice,)

    @property
    def device(self) -> Device:
        """The first time, a GPU is the current one."""
        if self._device is None:
            device = devices.select(self.choice)
            if device.warning:
                warnings.warn(device.warning, RuntimeWarning, stacklevel=2)
            self._gpu = sys.modules["cupy"].cuda.Device().id if device.kind == "gpu" else None
            self._device = device
        return self._device

    def entered(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._gpu is None else sys.modules["cupy"].cuda.Device(self._gpu)

    def search(
        self,
        search: Callable[[Array, Monitor], F],
        queries: Array,
        query_type: QueryType[F],
        monitor: Monitor,
        refuse: Callable[[], None] | None,
    ) -> F:
        # Each thread of a radius search could fill the memory that is meant for all.
        if self.device.kind == "gpu" or not isinstance(query_type, Nearest):
            found = search(queries, monitor)
            if refuse and not (isinstance(found, Neighbors) and found.screened):
                refuse()
            return found
        return query_type.join(share_out(search, to_host(queries), monitor)).like(queries)


class LocalRows:
    """Pickles as its data, and prepares that on the device at hand when it is next needed."""

    lease = _LEASE

    def __init__(self, block: Block | None, metric: Metric, place: Place) -> None:
        self._waiting, self._metric, self.place = block, metric, place
        self._searcher: Searcher | None = None
        self._lock = threading.Lock()

    def open(self, monitor: Monitor, *, copy: bool = False, lazily: bool = False) -> Searcher:
        with self._lock:
            if (block := self._waiting) is not None:
                with beside(block.rows):
                    device = self.place.device
                with self.place.entered():
                    self._searcher = open_searcher(
                        block, self._metric, device, monitor, copy=copy, lazily=lazily
                    )
                self._waiting = None
            if self._searcher is None:
                raise ValueError(CLOSED)
            return self._searcher

    def close(self) -> None:
        with self._lock:
            self._waiting = self._searcher = None

    def on_host(self) -> Block | None:
        """All the rows, unless it is closed."""
        # Dask's event loop must not wait for the lock. `open` sets these in the other order.
        waiting, searcher = self._waiting, self._searcher
        return searcher.block.map(to_host) if searcher else waiting

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalRows, (self.on_host(), self._metric, self.place)

    @property
    def on_gpu(self) -> bool:
        return (searcher := self._searcher) is not None and searcher.rows_on_gpu is not None

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        deadline: Monitor,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        search = partial(query_type.search, self.open(deadline))
        return self.place.search(search, queries, query_type, deadline, refuse)

    def search_rows(
        self, rows: range, k: int, leave_out: bool, model: Array, deadline: Monitor
    ) -> Neighbors:
        """None are moved to a GPU, where they may not fit. Those on one stay, if their result
        has room there, since a result is made where its queries are."""
        block = self.read(rows.start, rows.stop, deadline)
        with beside(queries := block.rows):
            if on_gpu(queries) and not (on_gpu(model) or _has_room(block, k + leave_out)):
                queries = to_host(queries)
            found = self.search(queries, Nearest(k + leave_out), deadline)
            found = found if on_gpu(model) else found.map(to_host)
            return found.without_self(rows.start) if leave_out else found

    def read(self, start: int, stop: int, deadline: Monitor) -> Block:
        return self.open(deadline).block[start:stop]


def _has_room(queries: Block, k: int) -> bool:
    """On the current GPU, for a search and for its result in batches and joined, twice over."""
    result = k * (16 * len(queries) + sum(column.nbytes for column in queries.payload.values()))
    memory = driver.gpu_memory()
    return memory is not None and memory[0] >= 4 * result + settings.size("scratch")


@dataclass(frozen=True)
class LocalSnapshot:
    summary: Summary
    place: Place
    #: By their first positions.
    segments: Mapping[int, LocalRows]
    deleted: tuple[Deletions, ...] = ()
    plain: LocalRows | None = None
    lease = _LEASE

    def searchers(self, monitor: Monitor) -> dict[int, Searcher]:
        if self.place.closed:
            raise ValueError(CLOSED)
        return {start: rows.open(monitor) for start, rows in self.segments.items()}

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        where: Filter | None,
        monitor: Monitor,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        views = Visible(where, self.deleted).views(self.searchers(monitor), monitor)
        search = partial(search_all, query_type, views)
        with self.place.entered():
            return self.place.search(search, queries, query_type, monitor, refuse).like(queries)

    def select(self, selection: Selection, where: Filter | None, monitor: Monitor) -> Selected:
        return Visible(where, self.deleted).select(selection, self.searchers(monitor), monitor)

    def fetch(
        self, queries: Array, wanted: Fetch, where: Filter | None, monitor: Monitor
    ) -> Fetched:
        return wanted.in_two_steps(self, queries, where, monitor)
