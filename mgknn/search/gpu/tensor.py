"""The screen on the tensor cores."""

from __future__ import annotations

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.frame import sample_of
from mgknn.search.gpu import masks, schedule
from mgknn.search.gpu.compiler import C_TYPES, row_defines
from mgknn.search.gpu.launch import architecture, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.measures import TEAM, Measures
from mgknn.search.gpu.ordering import Ordering
from mgknn.search.gpu.screens import Scan
from mgknn.search.gpu.shapes import QUERY_BLOCK, Shape, shape_for
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor


def fits_int8(rows: Array, metric: Metric) -> bool:
    """Other metrics normalise a side, which then is no longer whole numbers. Where most columns
    vary little, rounding a fractional query to whole numbers would blur too much."""
    if rows.dtype.itemsize > 1 or metric.name not in ("euclidean", "sqeuclidean"):
        return False
    return bool(np.median(sample_of(rows).std(axis=0)) >= 16)


def tensor_shape(rows: Array, metric: Metric) -> Shape | None:
    """Below nine columns fp16 excludes too little, and the direct screen is quick anyway."""
    if not metric.has_product_form or rows.shape[1] <= 8:
        return None
    return shape_for(architecture(), rows.shape[1], fits_int8(rows, metric))


class TensorScreen:
    """An fp16 or int8 copy of the rows, sorted so that those of a tile have nearly one bias."""

    name = "tensor-core"
    query_block = QUERY_BLOCK
    occupancy = 1
    step_work = 2**44
    scores_distances = False
    coarse = True
    order: Array | None
    biases: Array | None

    def __init__(
        self, rows: Array, measures: Measures, ordering: Ordering, shape: Shape, monitor: Monitor
    ) -> None:
        n_rows, self._width = rows.shape
        self.frame, self.centre = frame, centre = measures.frame, measures.centre
        self._shape, self._ordering, self.order = shape, ordering, ordering.rows
        self._slack = cp.asarray(np.array(frame.score_slack()))
        self._accumulation = 2.0**-30 if shape.integers else 64 * shape.chunks * 2.0**-22
        integers = {"INTEGERS": int(shape.integers)}
        self._defines = {"METRIC": frame.metric.name.upper(), "QUERY_BLOCK": QUERY_BLOCK} | integers
        n_tiles = schedule.tile_count(n_rows)
        self._packed = cp.empty((n_tiles, shape.chunks, schedule.TILE, 128), np.uint8)
        self._facts = cp.empty((n_tiles, 4), np.float32)
        self.biases = cp.empty(n_rows, np.float32)
        kernel("pack_rows", row_defines(frame.metric, rows.dtype) | integers, monitor)(
            n_tiles, schedule.TILE * TEAM,
            rows, n_rows, self._width, shape.chunks, centre, frame.scale,
            self.order, measures.norms, measures.biases, measures.inverse_norms,
            self._packed, self.biases, self._facts,
        )  # fmt: skip

    def open(
        self, queries: Array, lists: Lists, monitor: Monitor, mask: Mask | None = None
    ) -> Scan:
        padded, shape = lists.padded, self._shape
        packed = cp.cuda.alloc(padded * shape.chunks * 128)
        facts = cp.cuda.alloc(padded * 16)
        kernel("pack_queries", self._defines | {"ROW": C_TYPES[queries.dtype]}, monitor)(
            padded * TEAM // 256, 256,
            queries, len(queries), self._width, shape.chunks, self.centre, self.frame.scale,
            self._slack, self._accumulation, packed, facts, lists.count_memory, lists.thresholds,
        )  # fmt: skip
        words, defines = None, shape.defines
        if mask is not None:
            words, defines = masks.by_slot(mask, self, self.order, monitor), defines | {"MASKED": 1}
        scan = kernel(shape.kernel, defines, monitor, shape.shared_bytes)
        return lambda grid, tiles: scan(
            grid, shape.threads, packed, facts, self._packed, self._facts,
            tiles, len(tiles), lists.thresholds, *lists.arguments, words,
        )  # fmt: skip

    def slots_for(self, k: int) -> int:
        return self._ordering.slots_for(k)
