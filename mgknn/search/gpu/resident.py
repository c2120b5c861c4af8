"""Exact search of rows that are in GPU memory: screen in stages, then verify."""

from __future__ import annotations

from collections import Counter
from typing import Any

import cupy as cp
import numpy as np

from mgknn.arrays import Array, to_gpu
from mgknn.search import overflows
from mgknn.search.block import Block
from mgknn.search.gpu import schedule, screens
from mgknn.search.gpu.compiler import C_TYPES, row_defines
from mgknn.search.gpu.launch import Queue, kernel, multiprocessors
from mgknn.search.gpu.lists import ENTRY_BYTES, Lists
from mgknn.search.gpu.measures import measure
from mgknn.search.gpu.screens import Scan, Screen
from mgknn.search.metrics import Metric
from mgknn.search.neighbors import Neighbors
from mgknn.search.pace import Pace

#: The kernels number a block's rows with 32 bits.
MAX_ROWS = 2**30
#: Queries x rows x columns that make one step of the float64 sweep.
_SWEEP_WORK = 2**33


class Resident:
    def __init__(self, block: Block, metric: Metric, pace: Pace) -> None:
        self.block, self._metric = block, metric
        rows = block.rows
        self.defines = row_defines(metric, rows.dtype)
        self._multiprocessors = multiprocessors()
        self._weights = cp.asarray(np.array(metric.weights)) if metric.weights else None
        self.screens: list[Screen] = []
        if metric.has_frame and (measures := measure(rows, metric, pace)):
            if shape := screens.tensor_shape(metric, rows.shape[1]):
                self.screens.append(screens.TensorScreen(rows, measures, shape, pace))
            self.screens.append(screens.DirectScreen(rows, measures))
        extents = {len(rows), *(screen.slots_for(1) or len(rows) for screen in self.screens)}
        #: The order in which to visit the tiles of so many slots.
        self.tiles = {
            n: cp.asarray(schedule.visiting_order(schedule.tile_count(n))) for n in extents
        }
        # Later searches may come on other streams.
        Queue(pace).drain()

    def batch_size(self, k: int, scratch: int) -> int:
        """How many queries one call of `search` takes within `scratch` bytes."""
        n_rows, width = self.block.rows.shape
        k = min(k, n_rows)
        each = schedule.capacity(n_rows, k) * ENTRY_BYTES + 32 * k
        return schedule.batch_size(each, width, scratch)

    def search(self, queries: Array, k: int, pace: Pace, answered: Counter[str]) -> Neighbors:
        k = min(k, len(self.block))
        queries = widened(cp.ascontiguousarray(to_gpu(queries)), pace)
        keys, positions = self._answer(queries, k, self.screens, Queue(pace), answered)
        return Neighbors.within(self.block, keys, positions)

    def _answer(
        self,
        queries: Array,
        k: int,
        left: list[Screen],
        queue: Queue,
        answered: Counter[str],
    ) -> tuple[Array, Array]:
        """Answer through the first screen left, and pass on the queries that it gives up."""
        if left:
            lists = self._screen(left[0], queries, k, queue)
        else:
            with queue.pace.span("verify", gpu=True):
                lists = self._sweep(queries, k, queue)
        keys, positions, hard = lists.keys, lists.positions, lists.given_up()
        del lists
        queue.pace.step()
        if len(hard) < len(queries):
            answered[left[0].name if left else "float64"] += len(queries) - len(hard)
        if left:
            overflows.count(left[0].name, len(hard))
        if len(hard):
            hard = cp.asarray(hard)
            keys[hard], positions[hard] = self._answer(queries[hard], k, left[1:], queue, answered)
        return keys, positions

    def _screen(self, screen: Screen, queries: Array, k: int, queue: Queue) -> Lists:
        (n_rows, width), pace = self.block.rows.shape, queue.pace
        padded = -(-len(queries) // screen.query_block) * screen.query_block
        lists = Lists(len(queries), padded, schedule.capacity(n_rows, k), k, pace)
        with pace.span("screen", gpu=True):
            scan = screen.open(queries, lists, pace)
            slots = screen.slots_for(k) or n_rows
            for first, last in schedule.stages(slots, k):
                self.scan(screen, scan, lists, self.tiles[slots][first:last], queue)
                lists.tighten(screen.biases, n_rows)
        with pace.span("verify", gpu=True):
            kernel("verify", self.defines, pace)(
                len(queries), 128, queries, self.block.rows, width, self._metric.p, screen.order,
                *lists.arguments,
            )  # fmt: skip
            lists.rank()
        return lists

    def scan(self, screen: Screen, scan: Scan, lists: Lists, wanted: Array, queue: Queue) -> None:
        """Screen some tiles, a step at a time."""
        padded, width = len(lists.counts), self.block.rows.shape[1]
        blocks, slots = padded // screen.query_block, self._multiprocessors * screen.occupancy
        per_step = max(1, screen.step_work // (padded * schedule.TILE * max(width, 16)))
        for start in range(0, len(wanted), per_step):
            tiles = wanted[start : start + per_step]
            scan((blocks, schedule.splits(blocks, len(tiles), slots)), tiles)
            queue.add(len(tiles) / per_step)

    def _sweep(self, queries: Array, k: int, queue: Queue) -> Lists:
        """A streaming float64 top-k over every row."""
        n_rows = len(self.block)
        lists = Lists(len(queries), len(queries), schedule.capacity(n_rows, k), k, queue.pace)
        lists.counts.fill(0)
        start = 0
        while start < n_rows:
            # Before a ranking, a list gains no more rows than it has room for. Growing spans keep
            # the rankings short.
            room = lists.capacity - min(start, k)
            stop = min(n_rows, start + min(room, max(start, k, schedule.TILE)))
            self.sweep("sweep", queries, start, stop, k if start else 0, lists, queue)
            lists.rank()
            start = stop
        return lists

    def sweep(
        self, name: str, queries: Array, start: int, stop: int, cut: Any, lists: Lists, queue: Queue
    ) -> None:
        """Verify a range of rows, a step at a time. The kernel keeps those that pass `cut`."""
        sweep, width = kernel(name, self.defines, queue.pace), self.block.rows.shape[1]
        work = _SWEEP_WORK // (1 if self._metric.has_frame else 64)
        per_step = max(1, work // (len(queries) * max(width, 16)))
        for first in range(start, stop, per_step):
            last = min(stop, first + per_step)
            blocks = min(-(-(last - first) // 16), -(-32 * self._multiprocessors // len(queries)))
            sweep(
                (len(queries), blocks), 128, queries, self.block.rows, width, self._metric.p,
                self._weights, first, last, cut, *lists.arguments,
            )  # fmt: skip
            queue.add((last - first) / per_step)


def widened(values: Array, pace: Pace) -> Array:
    if values.dtype == np.float64:
        return values
    wide = cp.empty(values.shape, np.float64)
    widen = kernel("widen", {"ROW": C_TYPES[values.dtype.name]}, pace)
    widen(-(-values.size // 256), 256, values, np.int64(values.size), wide)
    return wide
