"""Rows in GPU memory, with the screens that serve them."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.block import Block
from mgknn.search.gpu import bits, clusters, copies, groups, masks, schedule
from mgknn.search.gpu.compiler import row_defines
from mgknn.search.gpu.direct import DirectScreen
from mgknn.search.gpu.launch import Queue, compile_ahead, kernel, multiprocessors
from mgknn.search.gpu.lists import Lists, sorting
from mgknn.search.gpu.ordering import sort_rows
from mgknn.search.gpu.pruned import PrunedScreen
from mgknn.search.gpu.screens import Scan, Scores, Screen
from mgknn.search.gpu.spaces import measure
from mgknn.search.gpu.tensor import TensorScreen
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
        p = float(metric.n_bits(block.rows.shape[1])) if metric.packed else metric.p
        #: What every kernel that verifies takes of the metric.
        self.parameters = p, cp.asarray(metric.weights) if metric.weights else None
        #: The screens, from the quickest to the surest: rounded copies, and the others.
        self.copies: copies.Copies | None = None
        self.direct: list[Screen] = []
        self._orders: dict[int, Array] = {}
        self._stages: dict[tuple[int, int, int, bool], Array] = {}
        self._lazy, self._unpaid = lazily, float(SCREENS_PRICE)
        if lazily:
            Queue(monitor).drain()
        else:
            self._prepare(monitor)

    def _prepare(self, monitor: Monitor) -> None:
        for name in "tighten", "gather":
            compile_ahead(name, {})
        compile_ahead("find_duplicates", {"ROW": self.defines["ROW"]})
        compile_ahead(
            "verify", self.defines | {"QUERY": "double" if self.metric.packed else "float"}
        )
        compile_ahead("admit", sorting(1)[1])
        tensor, direct = _screens_for(self.block.rows, self.metric, monitor)
        slots_for = [screen.slots_for for screen in direct] + ([tensor.slots_for] if tensor else [])
        slots = [each(k) for each in slots_for for k in schedule.duplicate_limits()]
        for n in {len(self.block), *slots}:
            self._orders.setdefault(n, cp.asarray(schedule.visiting_order(schedule.tile_count(n))))
        # Later searches may come on other streams.
        Queue(monitor).drain()
        self.direct, self.copies, self._unpaid = direct, tensor, math.inf

    def first_screen(
        self, n_queries: int, k: int, mask: Mask | None, monitor: Monitor
    ) -> Screen | None:
        """For one search; None to verify every row. Threads that race may each prepare them."""
        if self._lazy:
            work = n_queries * self.count(mask) * self.block.rows.shape[1]
            if work <= QUICK_SWEEP:
                return None
            if work < self._unpaid:
                self._unpaid -= work
            else:
                with suppress(MemoryError):
                    self._prepare(monitor)
        tensor = self.copies.first(k, n_queries, monitor) if self.copies else None
        return tensor or next(iter(self.direct), None)

    def next_screen(self, screen: Screen, monitor: Monitor) -> Screen | None:
        """For the queries that it gave up."""
        if self.copies and isinstance(screen, TensorScreen):
            return self.copies.after(screen, monitor) or self.direct[0]
        return self.direct[-1] if isinstance(screen, PrunedScreen) else None

    def record(self, screen: Screen, k: int, n_queries: int, surplus: int) -> None:
        """A search's first screen has left so many rows to verify that were not wanted."""
        if self.copies and isinstance(screen, TensorScreen) and screen.shape.integers:
            self.copies.record(k, n_queries, surplus)

    def batch_size(self, list_bytes: int, scratch: int) -> int:
        """How many queries fit in `scratch` bytes, if each one's lists take `list_bytes`."""
        n_rows, width = self.block.rows.shape
        most = clusters.most(n_rows, width) if self._unpaid < math.inf else 0
        n_groups = self.copies.n_groups if self.copies else 1 + most
        each = list_bytes + n_groups * clusters.query_bytes(width)
        return schedule.batch_size(each, width, scratch)

    def shed(self) -> None:
        """Memory is short: give up what only makes searches quicker."""
        if self.copies:
            self.copies.shed()

    def count(self, mask: Mask | None) -> int:
        return len(self.block) if mask is None else mask.count

    def tiles(self, screen: Screen, slots: int, first: int = 0, last: int = MAX_ROWS) -> Array:
        """A range of the order in which to visit the tiles of so many slots."""
        grouped = screen.scores is Scores.GROUPED_PRODUCTS
        if (key := (slots, first, last, grouped)) not in self._stages:
            tiles = self._orders[slots][first:last]
            # A group at a time, so that its queries stay in the cache.
            tiles = cp.asarray(np.sort(tiles.get()), blocking=True) if grouped else tiles
            # Another stream may be reading an entry, so none is replaced.
            self._stages.setdefault(key, tiles)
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
        plain = self.metric.has_product_form or self.metric.name in ("manhattan", "chebyshev")
        plain |= self.metric.packed
        work = int(_SWEEP_WORK * queue.monitor.step_share) // (1 if plain else 64)
        work //= width if self.metric.name == "mahalanobis" else 1
        per_step = max(1, work // (len(queries) * max(width, 16)))
        passing = masks.passing_rows(mask, self)
        for first in span[::per_step]:
            last = min(span.stop, first + per_step)
            blocks = min(-(-(last - first) // 16), -(-32 * self._multiprocessors // len(queries)))
            sweep(
                (len(queries), blocks), 128, queries, self.block.rows, width, *self.parameters,
                passing, first, last, *cut, *lists.arguments,
            )  # fmt: skip
            queue.add((last - first) / per_step)


def _screens_for(
    rows: Array, metric: Metric, monitor: Monitor
) -> tuple[copies.Copies | None, list[Screen]]:
    if metric.packed:
        return None, [bits.BitScreen(rows, metric, monitor)] if bits.serves(rows) else []
    on_tensor_cores = copies.serves(rows, metric)
    whole = on_tensor_cores and copies.fits_int8(rows, metric)
    if not (measures := measure(rows, metric, monitor, whole)):
        return None, []
    space, tensor = measures.space, None
    direct: list[Screen] = [DirectScreen(measures)]
    prunes = space.frame.metric.name in PrunedScreen.METRICS
    if on_tensor_cores or prunes:
        grouped = groups.group(rows, space, monitor) if on_tensor_cores and not whole else None
        ordering, centres = grouped or (sort_rows(rows, measures.keys, monitor), None)
        if on_tensor_cores:
            tensor = copies.Copies(space, ordering, centres, whole, monitor)
        # Sorted tiles are a poor sample of clustered rows, so a list may overflow for that alone.
        direct[:0] = [PrunedScreen(measures, ordering)] if prunes else []
    return tensor, direct
