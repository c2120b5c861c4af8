"""The two screens on the GPU. docs/bound.md derives their bounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.frame import Frame
from mgknn.search.gpu import ordering, schedule
from mgknn.search.gpu.compiler import row_defines
from mgknn.search.gpu.launch import architecture, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.measures import TEAM, Measures
from mgknn.search.gpu.shapes import QUERY_BLOCK, Shape, shape_for
from mgknn.search.metrics import Metric
from mgknn.search.pace import Pace

#: ``scan(grid, tiles)`` appends to the lists what those tiles hold of interest.
Scan = Callable[[tuple[int, int], Array], None]


class Screen(Protocol):
    name: str
    #: Queries that one thread block takes, and how many such blocks share a multiprocessor.
    query_block: int
    occupancy: int
    #: Queries x rows x columns that make one step.
    step_work: int
    #: Its coordinates, with their centre on the GPU, and whether a score is a negated distance.
    frame: Frame
    centre: Array
    scores_distances: bool
    #: If the lists hold slots of a sorted copy: each slot's row, and its bias.
    order: Array | None
    biases: Array | None

    def open(self, queries: Array, lists: Lists, pace: Pace) -> Scan:
        """Prepare float64 queries and open their lists."""

    def slots_for(self, k: int) -> int | None:
        """How many of the first slots are sure to hold every query's best k; None for all."""


def tensor_shape(metric: Metric, width: int) -> Shape | None:
    """Below nine columns fp16 excludes too little, and the direct screen is quick anyway."""
    return shape_for(architecture(), width) if metric.has_product_form and width > 8 else None


class TensorScreen:
    """An fp16 copy of the rows, sorted so that the rows of a tile have nearly the same bias."""

    name = "tensor-core"
    query_block = QUERY_BLOCK
    occupancy = 1
    step_work = 2**44
    scores_distances = False
    order: Array | None
    biases: Array | None

    def __init__(self, rows: Array, measures: Measures, shape: Shape, pace: Pace) -> None:
        n_rows, self._width = rows.shape
        self.frame, self.centre = frame, centre = measures.frame, measures.centre
        self._shape = shape
        self._slack = cp.asarray(np.array(frame.score_slack()))
        keys = measures.biases if frame.metric.name == "cosine" else measures.norms
        self.order, self._distinct = ordering.sort_rows(rows, keys, pace)
        n_tiles, chunks = schedule.tile_count(n_rows), self._shape.chunks
        self._packed = cp.empty((n_tiles, chunks, schedule.TILE, 64), np.float16)
        self._facts = cp.empty((n_tiles, 4), np.float32)
        self.biases = cp.empty(n_rows, np.float32)
        kernel("pack_rows", row_defines(frame.metric, rows.dtype), pace)(
            n_tiles, schedule.TILE * TEAM,
            rows, n_rows, self._width, chunks, centre, frame.scale,
            self.order, measures.norms, measures.biases, measures.inverse_norms,
            self._packed, self.biases, self._facts,
        )  # fmt: skip

    def open(self, queries: Array, lists: Lists, pace: Pace) -> Scan:
        padded, shape = len(lists.counts), self._shape
        packed = cp.empty((padded, shape.chunks, 64), np.float16)
        facts = cp.empty((padded, 4), np.float32)
        accumulation = 64 * shape.chunks * 2.0**-22
        defines = {"METRIC": self.frame.metric.name.upper(), "QUERY_BLOCK": QUERY_BLOCK}
        kernel("pack_queries", defines, pace)(
            padded * TEAM // 256, 256,
            queries, len(queries), self._width, shape.chunks, self.centre, self.frame.scale,
            self._slack, accumulation, packed, facts, lists.counts, lists.thresholds,
        )  # fmt: skip
        scan = kernel(shape.kernel, shape.defines, pace, shape.shared_bytes)
        return lambda grid, tiles: scan(
            grid, shape.threads, packed, facts, self._packed, self._facts,
            tiles, len(tiles), lists.thresholds, *lists.arguments,
        )  # fmt: skip

    def slots_for(self, k: int) -> int | None:
        return self._distinct if k <= schedule.TWINS else None


class DirectScreen:
    """Float32 arithmetic on the original rows; it keeps no copy of them."""

    name = "float32"
    query_block = 128
    occupancy = 2
    step_work = 2**38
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
        work = "float" if single_is_exact else "double"
        self._defines = {**row_defines(frame.metric, rows.dtype), "WORK": work}

    def open(self, queries: Array, lists: Lists, pace: Pace) -> Scan:
        padded, (n_rows, width), scale = len(lists.counts), self._rows.shape, self.frame.scale
        rounded, slacks = cp.empty((padded, width), np.float32), cp.empty(padded, np.float32)
        kernel("round_queries", {"METRIC": self._defines["METRIC"]}, pace)(
            padded * TEAM // 256, 256, queries, len(queries), width, self.centre, scale,
            self._slack, rounded, slacks, lists.counts, lists.thresholds,
        )  # fmt: skip
        relative = np.float32((width + 8) * 2.0**-23)
        scan = kernel("scan_direct", self._defines, pace)
        return lambda grid, tiles: scan(
            grid, 256, rounded, slacks, self._rows, n_rows, width, self.centre, scale,
            self._row_facts, relative, tiles, len(tiles), lists.thresholds, *lists.arguments,
        )  # fmt: skip

    def slots_for(self, k: int) -> int | None:
        return None
