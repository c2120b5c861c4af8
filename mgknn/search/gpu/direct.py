"""The float32 screen, which works on the original rows and keeps no copy of them."""

from __future__ import annotations

import math

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.frame import verify_error
from mgknn.search.gpu import masks
from mgknn.search.gpu.launch import TEAM, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.screens import Scan, Scores, widened
from mgknn.search.gpu.spaces import Measures, Space
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor


class DirectScreen:
    name = "float32"
    query_block = 128
    occupancy = 2
    step_work = 2**38
    coarse = False
    trust = 0.0
    order: Array | None = None
    biases: Array | None = None

    def __init__(self, measures: Measures) -> None:
        self.space = space = measures.space
        frame, product = space.frame, space.metric.name == "inner_product"
        self.scores = Scores.PRODUCTS if product else Scores.DISTANCES
        self._row_facts = measures.norms if product else space.directions
        self._relative, slack = _errors(space)
        self._slack = cp.asarray(np.array(slack))
        single_is_exact = (
            np.can_cast(space.rows.dtype, np.float32)
            and frame.metric.name != "cosine"
            and not space.metric.weights
            and 2.0**-80 <= frame.scale <= 2.0**120
        )
        self._work = "float" if single_is_exact else "double"

    def open(
        self, queries: Array, lists: Lists, monitor: Monitor, mask: Mask | None = None
    ) -> Scan:
        space, padded = self.space, lists.padded
        (n_rows, width), scale, p = space.rows.shape, space.frame.scale, space.metric.p
        queries = space.queries(widened(queries, monitor), monitor)
        rounded, slacks = cp.empty((padded, width), np.float32), cp.empty(padded, np.float32)
        kernel("round_queries", space.defines, monitor)(
            padded * TEAM // 256, 256, queries, len(queries), width, space.centre, scale, p,
            self._slack, lists.k, rounded, slacks, lists.count_memory, lists.thresholds,
        )  # fmt: skip
        pruning = self._pruning(queries, lists, monitor)
        defines = {"WORK": self._work, "PRUNED": int(pruning[0] is not None)}
        bits = None
        if mask is not None:
            bits, defines = masks.by_row(mask, self), defines | {"MASKED": 1}
        scan = kernel("scan_direct", space.row_defines | defines, monitor)
        return lambda grid, tiles: scan(
            grid, 256, rounded, slacks, space.rows, n_rows, width, space.centre, scale,
            self._row_facts, np.float32(p), np.float32(self._relative), *pruning, tiles,
            len(tiles), lists.thresholds, *lists.arguments, bits,
        )  # fmt: skip

    def _pruning(self, queries: Array, lists: Lists, monitor: Monitor) -> tuple[Array | None, ...]:
        """The order of the rows and their tiles' boxes; the same for the queries."""
        return None, None, None, None

    def slots_for(self, k: int) -> int:
        return len(self.space.rows)


def _errors(space: Space) -> tuple[float, tuple[float, float, float]]:
    """A distance's relative error; and the rest, as a polynomial in the query's norm."""
    frame, width = space.frame, space.rows.shape[1]
    name, summing = frame.metric.name, (width + 8) * 2.0**-23
    if name == "inner_product":
        return summing, frame.score_slack()
    if frame.metric.takes_bits:
        return 2.0**-20, (0.0, 0.0, 0.0)
    if name == "canberra":
        return summing, (width * 2.0**-22, 0.0, 0.0)
    if name == "braycurtis":
        return 2 * summing, (2.0**-22, 0.0, 0.0)
    constant, linear = 2.0**-50, 2.0**-22
    if name == "cosine":
        constant += 8 * math.sqrt(verify_error(width)) * frame.scale
    if space.metric.name == "haversine":
        constant += 2.0**-21 * frame.scale
    if name in ("manhattan", "minkowski"):
        linear *= math.sqrt(width)
    powers = 2.0**-8 / max(frame.metric.p, 1) + 2.0**-14 if name == "minkowski" else 0
    return summing + powers, (constant, linear, 0.0)
