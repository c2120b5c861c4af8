"""The float32 screen, which works on the original rows and keeps no copy of them."""

from __future__ import annotations

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import masks
from mgknn.search.gpu.compiler import row_defines
from mgknn.search.gpu.launch import kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.measures import TEAM, Measures
from mgknn.search.gpu.screens import Scan, widened
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor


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

    def open(
        self, queries: Array, lists: Lists, monitor: Monitor, mask: Mask | None = None
    ) -> Scan:
        padded, (n_rows, width), scale = lists.padded, self._rows.shape, self.frame.scale
        queries = widened(queries, monitor)
        rounded, slacks = cp.empty((padded, width), np.float32), cp.empty(padded, np.float32)
        kernel("round_queries", self._metric, monitor)(
            padded * TEAM // 256, 256, queries, len(queries), width, self.centre, scale,
            self._slack, rounded, slacks, lists.count_memory, lists.thresholds,
        )  # fmt: skip
        relative = np.float32((width + 8) * 2.0**-23)
        pruning = self._pruning(queries, lists, monitor)
        defines = {"WORK": self._work, "PRUNED": int(pruning[0] is not None)}
        bits = None
        if mask is not None:
            bits, defines = masks.by_row(mask, self), defines | {"MASKED": 1}
        scan = kernel(
            "scan_direct", row_defines(self.frame.metric, self._rows.dtype) | defines, monitor
        )
        return lambda grid, tiles: scan(
            grid, 256, rounded, slacks, self._rows, n_rows, width, self.centre, scale,
            self._row_facts, relative, *pruning, tiles, len(tiles), lists.thresholds,
            *lists.arguments, bits,
        )  # fmt: skip

    def _pruning(self, queries: Array, lists: Lists, monitor: Monitor) -> tuple[Array | None, ...]:
        """The order of the rows and their tiles' boxes; the same for the queries."""
        return None, None, None, None

    def slots_for(self, k: int) -> int:
        return len(self._rows)
