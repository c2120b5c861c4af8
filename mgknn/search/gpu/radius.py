"""Radius search of rows that are in GPU memory: the same screens, with thresholds fixed at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import cupy as cp
import numpy as np

from mgknn.arrays import Array, beside, to_gpu
from mgknn.search import overflows
from mgknn.search.gpu import schedule
from mgknn.search.gpu.launch import Queue, kernel
from mgknn.search.gpu.lists import ENTRY_BYTES, Lists
from mgknn.search.gpu.resident import Resident
from mgknn.search.gpu.screens import Screen, set_thresholds, widened
from mgknn.search.hits import Hits, TooMany, unite
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor

#: How many times longer a list may be at its second try, and in the float64 sweep.
_LONGER = 16


class RadiusSearch:
    """One search. A query's list is short at first; if it overflows, finer screens fill a
    list as long as the first count asked for; if that overflows too, every row is verified."""

    def __init__(
        self,
        rows: Resident,
        mask: Mask | None,
        queries: Array,
        bounds: Array,
        most: int,
        scratch: int,
        monitor: Monitor,
    ) -> None:
        self._rows, self._queries, self._bounds = rows, queries, bounds
        self._mask, self._room, self._scratch = mask, most, scratch
        self._monitor, self._queue = monitor, Queue(monitor)
        self._n_rows, self._width = rows.block.rows.shape
        self._parts: list[Hits] = []

    def run(self, answered: Counter[str]) -> Hits:
        left = np.arange(len(self._queries))
        rows, monitor = self._rows, self._monitor
        screen = rows.first_screen(len(left), 0, self._mask, monitor)
        capacity = schedule.capacity(self._n_rows, 1)
        longest = min(_LONGER * capacity, schedule.tile_count(self._n_rows) * schedule.TILE)
        second = False
        while screen:
            batches = self._batches(left, capacity)
            counts, hits = np.hstack([self._screen(screen, which, capacity) for which in batches])
            if not second:
                rows.record(screen, 0, len(left), int((np.minimum(counts, capacity) - hits).sum()))
            if done := int((counts <= capacity).sum()):
                answered[screen.name] += done
            left, capacity = left[counts > capacity], min(int(counts.max()), longest)
            overflows.count(screen.name, len(left))
            if not len(left):
                return unite(self._parts)
            # A list's length does not depend on the order of the rows, so two tries will do.
            if screen.coarse:
                screen = rows.next_screen(screen, monitor)
            elif second:
                break
            second = True
        for which in self._batches(left, longest):
            self._sweep(which, longest)
        answered["float64"] += len(left)
        return unite(self._parts)

    def _batches(self, which: Array, capacity: int) -> Iterator[Array]:
        # A full list is collected into 16 more bytes an entry.
        size = self._rows.batch_size(capacity * (ENTRY_BYTES + 16), self._scratch)
        return (which[start : start + size] for start in range(0, len(which), size))

    def _load(self, which: Array) -> tuple[Array, Array]:
        """Those queries and their bounds, in float64 on the GPU."""
        with beside(self._queries):
            queries = self._queries[which] if len(which) < len(self._queries) else self._queries
        wide = widened(cp.ascontiguousarray(to_gpu(queries)), self._monitor)
        return wide, cp.asarray(self._bounds[which])

    def _screen(self, screen: Screen, which: Array, capacity: int) -> Array:
        """Answer the queries whose lists do not overflow. Returns each list's length and hits."""
        rows, monitor, n = self._rows, self._monitor, len(which)
        queries, bounds = self._load(which)
        lists = Lists(n, -(-n // screen.query_block) * screen.query_block, capacity, 0, monitor)
        with monitor.span("screen", gpu=True):
            scan = screen.open(queries, lists, monitor, self._mask)
            set_thresholds(screen, queries, bounds[:, None], lists, monitor)
            rows.scan(screen, scan, lists, rows.tiles(screen, self._n_rows), self._queue)
        with monitor.span("verify", gpu=True):
            hits = cp.zeros(n, np.int32)
            kernel("verify_within", rows.defines, monitor)(
                n, 128, queries, rows.block.rows, self._n_rows, self._width, *rows.parameters,
                screen.order, bounds, hits, *lists.arguments,
            )  # fmt: skip
            counts = np.array([lists.counts.get(), hits.get()])
            self._collect(which, lists, counts[1])
        return counts

    def _sweep(self, which: Array, capacity: int) -> None:
        queries, bounds = self._load(which)
        lists = Lists(len(which), len(which), capacity, 0, self._monitor)
        rows, mask, count = self._rows, self._mask, self._rows.count(self._mask)
        with self._monitor.span("verify", gpu=True):
            # A streamed piece may have no row that passes, and still needs a result.
            for start in range(0, max(1, count), capacity):
                lists.counts.fill(0)
                span = range(start, min(count, start + capacity))
                rows.sweep("sweep_within", queries, mask, span, (bounds, 1), lists, self._queue)
                self._collect(which, lists, lists.counts.get())

    def _collect(self, which: Array, lists: Lists, hits: Array) -> None:
        """Bring the best `hits` of each verified list to the host."""
        counts = hits.astype(np.int64)
        offsets = np.concatenate([[0], counts.cumsum()])
        total = int(offsets[-1])
        self._monitor.step()
        self._room -= total
        if self._room < 0:
            raise TooMany
        if not total and self._parts:
            return
        keys, positions = cp.empty(total, np.float64), cp.empty(total, np.int64)
        if total:
            lists.sort(int(counts.max()))
            kernel("collect", monitor=self._monitor)(
                len(which), 128, cp.asarray(offsets), *lists.arguments[1:], keys, positions
            )
        found = replace(Hits.within(self._rows.block, counts, keys, positions), ordered=True)
        self._parts.append(found.spread(which, len(self._queries)))
