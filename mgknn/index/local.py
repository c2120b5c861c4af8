"""An index's rows in this process: one shard on one device."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask

from mgknn.arrays import Array, beside, on_gpu, to_host
from mgknn.cluster.client import connect, fit
from mgknn.deadline import Deadline
from mgknn.errors import CLOSED
from mgknn.inputs.lazy import needs_cluster
from mgknn.search import devices, driver
from mgknn.search.block import Block
from mgknn.search.cpu.threads import share_out
from mgknn.search.engine import open_searcher
from mgknn.search.metrics import Metric
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest, QueryType
from mgknn.search.searcher import F, Searcher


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
    """Pickles as its data, and prepares that on the device at hand when it is next needed."""

    lease = "mgknn-lease"

    def __init__(self, block: Block | None, metric: Metric, choice: str) -> None:
        self._waiting, self._metric, self._choice = block, metric, choice
        self._searcher: Searcher | None = None
        self._lock = threading.Lock()

    def open(self, deadline: Deadline, *, copy: bool = False) -> Searcher:
        with self._lock:
            if (block := self._waiting) is not None:
                with beside(block.rows):
                    device = self._device = devices.select(self._choice)
                    if device.warning:
                        warnings.warn(device.warning, RuntimeWarning, stacklevel=2)
                    self._searcher = open_searcher(block, self._metric, device, deadline, copy=copy)
                self._waiting = None
            if self._searcher is None:
                raise ValueError(CLOSED)
            return self._searcher

    def close(self) -> None:
        """Not from a finalizer, which could run while CuPy holds the lock of its memory pool."""
        with self._lock:
            self._waiting = self._searcher = None
        driver.release_memory()

    def on_host(self) -> Block | None:
        """All the rows, unless it is closed."""
        # Dask's event loop must not wait for the lock. `open` sets these in the other order.
        waiting, searcher = self._waiting, self._searcher
        return searcher.block.map(to_host) if searcher else waiting

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalShards, (self.on_host(), self._metric, self._choice)

    @property
    def rows(self) -> LocalShards:
        return self

    @property
    def on_gpu(self) -> bool:
        return (searcher := self._searcher) is not None and searcher.rows_on_gpu is not None

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        deadline: Deadline,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        searcher = self.open(deadline)
        # Each thread of a radius search could fill the memory that is meant for all.
        if self._device.kind == "gpu" or not isinstance(query_type, Nearest):
            found = query_type.search(searcher, queries, deadline)
            if refuse and not (isinstance(found, Neighbors) and found.screened):
                refuse()
            return found
        parts = share_out(partial(query_type.search, searcher), to_host(queries), deadline)
        return query_type.join(parts).like(queries)

    def search_rows(
        self, rows: range, k: int, leave_out: bool, model: Array, deadline: Deadline
    ) -> Neighbors:
        """None are moved to a GPU, where they may not fit."""
        queries = self.read(rows.start, rows.stop, deadline).rows
        queries = queries if on_gpu(model) else to_host(queries)
        with beside(queries):
            found = self.search(queries, Nearest(k + leave_out), deadline)
            return found.without_self(rows.start) if leave_out else found

    def read(self, start: int, stop: int, deadline: Deadline) -> Block:
        return self.open(deadline).block[start:stop]

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        return compute_here(collections, deadline)

    def status(self) -> dict[str, Any]:
        searcher, here = self.open(Deadline(None)), "this process"
        worker = {"device": self._device.name, "state": "up", "answered": dict(searcher.answered)}
        shard = {"rows": (0, len(searcher.block)), "copies": [here], "serving": [here]}
        return {
            "state": "ok",
            "shards": [{**shard, "cached": []}],
            "groups": [[here]],
            "workers": {here: {**worker, "cached_bytes": 0}},
            "events": [],
        }
