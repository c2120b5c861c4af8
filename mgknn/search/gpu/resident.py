"""Rows in GPU memory, with the screens that serve them."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import cupy as cp

from mgknn.arrays import Array
from mgknn.search.block import Block
from mgknn.search.gpu import masks, schedule
from mgknn.search.gpu.compiler import row_defines
from mgknn.search.gpu.direct import DirectScreen
from mgknn.search.gpu.launch import Queue, kernel, multiprocessors
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.measures import measure
from mgknn.search.gpu.ordering import sort_rows
from mgknn.search.gpu.pruned import PrunedScreen
from mgknn.search.gpu.screens import Scan, Screen
from mgknn.search.gpu.tensor import TensorScreen, tensor_shape
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: The kernels number a block's rows with 32 bits.
MAX_ROWS = 2**30
#: Queries x rows x columns that make one step of the float64 sweep.
_SWEEP_WORK = 2**33
#: For rows that have put off their screens: a sweep of so much is as quick as their launches,
#: and sweeps of so much cost what making them does.
QUICK_SWEEP, SCREENS_PRICE = 2**24, 2**28


class Resident:
    def __init__(
        self, block: Block, metric: Metric, monitor: Monitor, *, lazily: bool = False
    ) -> None:
        self.block, self.metric = block, metric
        self.defines = row_defines(metric, block.rows.dtype)
        self._multiprocessors = multiprocessors()
        self._weights = cp.asarray(metric.weights) if metric.weights else None
        #: From the quickest to the surest.
        self.screens: list[Screen] = []
        self._orders: dict[int, Array] = {}
        self._stages: dict[tuple[int, int, int], Array] = {}
        self._lazy, self._unpaid = lazily, float(SCREENS_PRICE)
        if lazily:
            Queue(monitor).drain()
        else:
            self._prepare(monitor)

    def _prepare(self, monitor: Monitor) -> None:
        screens = _screens_for(self.block.rows, self.metric, monitor)
        for n in {len(self.block), *(screen.slots_for(1) for screen in screens)}:
            self._orders.setdefault(n, cp.asarray(schedule.visiting_order(schedule.tile_count(n))))
        # Later searches may come on other streams.
        Queue(monitor).drain()
        self.screens, self._unpaid = screens, math.inf

    def screens_for(self, n_queries: int, mask: Mask | None, monitor: Monitor) -> list[Screen]:
        """Those that one search is to use. Threads that race may each prepare them."""
        if self._lazy:
            work = n_queries * self.count(mask) * self.block.rows.shape[1]
            if work <= QUICK_SWEEP:
                return []
            if work < self._unpaid:
                self._unpaid -= work
            else:
                with suppress(MemoryError):
                    self._prepare(monitor)
        return self.screens

    def count(self, mask: Mask | None) -> int:
        return len(self.block) if mask is None else mask.count

    def tiles(self, slots: int, first: int = 0, last: int = MAX_ROWS) -> Array:
        """A range of the order in which to visit the tiles of so many slots."""
        if (key := (slots, first, last)) not in self._stages:
            self._stages[key] = self._orders[slots][first:last]
        return self._stages[key]

    def scan(self, screen: Screen, scan: Scan, lists: Lists, wanted: Array, queue: Queue) -> None:
        """Screen some tiles, a step at a time."""
        padded, width = lists.padded, self.block.rows.shape[1]
        blocks, slots = padded // screen.query_block, self._multiprocessors * screen.occupancy
        work = int(screen.step_work * queue.monitor.step_share)
        per_step = max(1, work // (padded * schedule.TILE * max(width, 16)))
        for start in range(0, len(wanted), per_step):
            tiles = wanted if len(wanted) <= per_step else wanted[start : start + per_step]
            scan((blocks, schedule.splits(blocks, len(tiles), slots)), tiles)
            queue.add(len(tiles) / per_step)

    def sweep(
        self,
        name: str,
        queries: Array,
        mask: Mask | None,
        span: range,
        cut: tuple[Any, ...],
        lists: Lists,
        queue: Queue,
    ) -> None:
        """Verify a span of the passing rows, a step at a time, and keep those within `cut`."""
        sweep, width = kernel(name, self.defines, queue.monitor), self.block.rows.shape[1]
        work = int(_SWEEP_WORK * queue.monitor.step_share) // (1 if self.metric.has_frame else 64)
        work //= width if self.metric.name == "mahalanobis" else 1
        per_step = max(1, work // (len(queries) * max(width, 16)))
        passing = masks.passing_rows(mask, self)
        for first in span[::per_step]:
            last = min(span.stop, first + per_step)
            blocks = min(-(-(last - first) // 16), -(-32 * self._multiprocessors // len(queries)))
            sweep(
                (len(queries), blocks), 128, queries, self.block.rows, width, self.metric.p,
                self._weights, passing, first, last, *cut, *lists.arguments,
            )  # fmt: skip
            queue.add((last - first) / per_step)


def _screens_for(rows: Array, metric: Metric, monitor: Monitor) -> list[Screen]:
    shape, prunes = tensor_shape(rows, metric), metric.name in PrunedScreen.METRICS
    integers = shape is not None and shape.integers
    if not metric.has_frame or not (measures := measure(rows, metric, monitor, integers)):
        return []
    screens: list[Screen] = []
    if shape or prunes:
        ordering = sort_rows(rows, measures, monitor)
        if shape:
            screens.append(TensorScreen(rows, measures, ordering, shape, monitor))
        if prunes:
            screens.append(PrunedScreen(rows, measures, ordering))
    # Sorted tiles are a poor sample of clustered rows, so a list may overflow for that alone.
    return [*screens, DirectScreen(rows, measures)]
