"""The float32 screen that skips the tiles which the triangle inequality rules out.

Data that defeats the tensor cores is spread far wider than its neighbours lie apart, which is just
when most tiles can be skipped.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import clusters, schedule
from mgknn.search.gpu.direct import DirectScreen
from mgknn.search.gpu.launch import TEAM, Queue, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.ordering import Ordering
from mgknn.search.gpu.screens import Scan
from mgknn.search.gpu.spaces import Measures
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor

#: As in ``kernels/pivots.cuh``.
_PIVOTS = 4
#: Rows that are sorted at a time, which bounds the memory that the sort takes.
_SORTED = 2**21
#: Blocks are left with unequal work, which so many times as many even out.
_FINER = 4


class _Tiling(NamedTuple):
    pivots: Array
    #: Each slot's row, and the box around each tile of slots.
    order: Array
    boxes: Array


class PrunedScreen(DirectScreen):
    METRICS = ("euclidean", "sqeuclidean", "cosine")

    def __init__(self, measures: Measures, ordering: Ordering) -> None:
        super().__init__(measures)
        self._ordering = ordering
        #: Most indexes never need it.
        self._tiling: _Tiling | None = None

    def open(
        self, queries: Array, lists: Lists, monitor: Monitor, mask: Mask | None = None
    ) -> Scan:
        scan = super().open(queries, lists, monitor, mask)
        return lambda grid, tiles: scan((grid[0], min(_FINER * grid[1], len(tiles))), tiles)

    def slots_for(self, k: int) -> int:
        return self._ordering.slots_for(k)

    def _tile(self, monitor: Monitor) -> _Tiling:
        """The rows go by their distance from the first pivot. They come sorted for a centre."""
        with monitor.slow_step():
            sample = self.space.in_frame(self.space.sample())
            points = np.vstack([np.zeros(sample.shape[1]), sample])
            # Cosine's inverse norms leave no room for a second order within 16 bytes a row.
            first = 0 if self.space.directions is not None else _best_to_sort_by(points)
        others = np.linspace(0, len(points) - 1, _PIVOTS, dtype=int)[0 if first else 1 :]
        pivots, order = cp.asarray(points[[first, *others][:_PIVOTS]]), self._ordering.rows
        if first:
            order = order.copy()
            ends = self._ordering.ends
            for start, stop in pairwise(sorted({*range(0, ends[-1], _SORTED), *ends})):
                span = order[start:stop]
                self._boxes(pivots, span, keys := cp.empty(len(span), np.float32), monitor)
                with monitor.slow_step():
                    span[:] = span[cp.argsort(keys)]
        boxes = self._boxes(pivots, order, None, monitor)
        # Later searches may come on other streams.
        Queue(monitor).drain()
        return _Tiling(pivots, order, boxes)

    def _boxes(self, pivots: Array, order: Array, keys: Array | None, monitor: Monitor) -> Array:
        space, rows = self.space, self.space.rows
        boxes = cp.empty((schedule.tile_count(len(order)), 2, _PIVOTS), np.float32)
        kernel("box_rows", space.row_defines, monitor)(
            len(boxes), schedule.TILE * TEAM, rows, len(order), rows.shape[1], space.centre,
            space.frame.scale, order, self._row_facts, pivots, boxes, keys,
        )  # fmt: skip
        return boxes

    def _pruning(self, queries: Array, lists: Lists, monitor: Monitor) -> tuple[Array | None, ...]:
        tiling = self._tiling = self._tiling or self._tile(monitor)
        space, padded = self.space, lists.padded
        spots, keys = cp.empty((padded, 2, _PIVOTS), np.float32), cp.empty(padded, np.float32)
        kernel("box_queries", space.defines, monitor)(
            padded * TEAM // 256, 256, queries, *queries.shape, space.centre, space.frame.scale,
            tiling.pivots, lists.count_memory, spots, keys,
        )  # fmt: skip
        with monitor.slow_step():
            order = cp.argsort(keys) if padded > self.query_block else cp.arange(padded)
        return tiling.order, tiling.boxes, order, spots


def _best_to_sort_by(points: Array) -> int:
    """The point such that a walk through them all, by their distance from it, is shortest.

    The first point is the centre.
    """
    apart = clusters.apart(points)
    walks = np.argsort(apart, axis=1)
    lengths = apart[walks[:, 1:], walks[:, :-1]].sum(axis=1)
    # The centre gathers the remote queries, whose reach is long, into a few blocks.
    lengths[0] *= 2 / 3
    return int(lengths.argmin())
