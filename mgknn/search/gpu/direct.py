"""The float32 screens, which work on the original rows and keep no copy of them."""

from __future__ import annotations

import cupy as cp
import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.search.gpu import schedule
from mgknn.search.gpu.compiler import row_defines
from mgknn.search.gpu.launch import Queue, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.measures import TEAM, Measures
from mgknn.search.gpu.ordering import Ordering
from mgknn.search.gpu.screens import Scan, widened
from mgknn.search.pace import Pace

#: As in ``kernels/pivots.cuh``.
_PIVOTS = 4


class DirectScreen:
    name = "float32"
    query_block = 128
    occupancy = 2
    step_work = 2**38
    coarse = False
    order: Array | None = None
    biases: Array | None = None

    def __init__(self, rows: Array, measures: Measures) -> None:
        self._rows, self.frame, self.centre = rows, measures.frame, measures.centre
        frame, product = measures.frame, measures.frame.metric.name == "inner_product"
        self.scores_distances = not product
        self._row_facts = measures.norms if product else measures.inverse_norms
        self._slack = cp.asarray(
            np.array(frame.score_slack() if product else frame.distance_slack())
        )
        single_is_exact = (
            np.can_cast(rows.dtype, np.float32)
            and frame.metric.name != "cosine"
            and 2.0**-80 <= frame.scale <= 2.0**120
        )
        self._work = "float" if single_is_exact else "double"
        self._metric = {"METRIC": frame.metric.name.upper()}

    def open(self, queries: Array, lists: Lists, pace: Pace) -> Scan:
        padded, (n_rows, width), scale = lists.padded, self._rows.shape, self.frame.scale
        queries = widened(queries, pace)
        rounded, slacks = cp.empty((padded, width), np.float32), cp.empty(padded, np.float32)
        kernel("round_queries", self._metric, pace)(
            padded * TEAM // 256, 256, queries, len(queries), width, self.centre, scale,
            self._slack, rounded, slacks, lists.count_memory, lists.thresholds,
        )  # fmt: skip
        relative = np.float32((width + 8) * 2.0**-23)
        pruning = self._pruning(queries, lists, pace)
        defines = {"WORK": self._work, "PRUNED": int(pruning[0] is not None)}
        scan = kernel(
            "scan_direct", row_defines(self.frame.metric, self._rows.dtype) | defines, pace
        )
        return lambda grid, tiles: scan(
            grid, 256, rounded, slacks, self._rows, n_rows, width, self.centre, scale,
            self._row_facts, relative, *pruning, tiles, len(tiles), lists.thresholds,
            *lists.arguments,
        )  # fmt: skip

    def _pruning(self, queries: Array, lists: Lists, pace: Pace) -> tuple[Array | None, ...]:
        """The order of the rows and their tiles' boxes; the same for the queries."""
        return None, None, None, None

    def slots_for(self, k: int) -> int:
        return len(self._rows)


class PrunedScreen(DirectScreen):
    """Takes the rows in sorted order, and skips the tiles that the triangle inequality rules out.

    Data that defeats the tensor cores is spread far wider than its neighbours lie apart, which is
    just when most tiles can be skipped.
    """

    METRICS = ("euclidean", "sqeuclidean", "cosine")

    def __init__(self, rows: Array, measures: Measures, ordering: Ordering) -> None:
        super().__init__(rows, measures)
        self._ordering = ordering
        #: The pivots and the tiles' boxes. Most indexes never need them.
        self._boxed: tuple[Array, Array] | None = None

    def open(self, queries: Array, lists: Lists, pace: Pace) -> Scan:
        scan = super().open(queries, lists, pace)
        # Blocks are left with unequal work, which more and smaller ones even out.
        return lambda grid, tiles: scan((grid[0], min(4 * grid[1], len(tiles))), tiles)

    def _box_rows(self, pace: Pace) -> tuple[Array, Array]:
        """The pivots are the centre, by whose distance the rows are sorted, and a few rows."""
        rows, (n_rows, width) = self._rows, self._rows.shape
        chosen = np.stack([to_host(rows[i * n_rows // _PIVOTS]) for i in range(1, _PIVOTS)])
        pivots = cp.asarray(np.vstack([np.zeros(width), self.frame.rows(chosen)[0]]))
        boxes = cp.empty((schedule.tile_count(n_rows), 2, _PIVOTS), np.float32)
        kernel("box_rows", row_defines(self.frame.metric, rows.dtype), pace)(
            len(boxes), schedule.TILE * TEAM, rows, n_rows, width, self.centre, self.frame.scale,
            self._ordering.rows, self._row_facts, pivots, boxes,
        )  # fmt: skip
        # Later searches may come on other streams.
        Queue(pace).drain()
        return pivots, boxes

    def _pruning(self, queries: Array, lists: Lists, pace: Pace) -> tuple[Array | None, ...]:
        pivots, boxes = self._boxed = self._boxed or self._box_rows(pace)
        padded = lists.padded
        spots, keys = cp.empty((padded, 2, _PIVOTS), np.float32), cp.empty(padded, np.float32)
        kernel("box_queries", self._metric, pace)(
            padded * TEAM // 256, 256, queries, *queries.shape, self.centre, self.frame.scale,
            pivots, lists.count_memory, spots, keys,
        )  # fmt: skip
        with pace.slow_step():
            order = cp.argsort(keys) if padded > self.query_block else cp.arange(padded)
        return self._ordering.rows, boxes, order, spots

    def slots_for(self, k: int) -> int:
        return self._ordering.slots_for(k)
