"""The screen for packed bits, on the tensor cores' 1-bit product."""

from __future__ import annotations

from dataclasses import replace

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.frame import MAX_WIDTH, Frame
from mgknn.search.gpu import schedule
from mgknn.search.gpu.launch import TEAM, architecture, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.ordering import sort_rows
from mgknn.search.gpu.screens import Scan, Scores, widened
from mgknn.search.gpu.shapes import QUERY_BLOCK, has_tensor_cores, shape_for
from mgknn.search.gpu.spaces import Space
from mgknn.search.gpu.tensor import Tiles
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor


def serves(rows: Array) -> bool:
    return 8 * rows.shape[1] <= MAX_WIDTH and has_tensor_cores(architecture())


class BitScreen(Tiles):
    """A copy of the rows, sorted so that those of a tile have nearly as many bits set."""

    scores = Scores.DISTANCES
    trust = 0.0
    biases: Array | None = None

    def __init__(self, rows: Array, metric: Metric, monitor: Monitor) -> None:
        (n_rows, width), keys = rows.shape, cp.empty(len(rows))
        self.space = Space(metric, Frame(metric, np.zeros(0), 1.0), rows, None, None)
        kernel("count_bits", monitor=monitor)(-(-n_rows // 256), 256, rows, n_rows, width, keys)
        shape = replace(shape_for(architecture(), width, True), bits_of=metric.name)
        super().__init__(sort_rows(rows, keys, monitor), shape, None)
        kernel("pack_bit_rows", monitor=monitor)(
            len(self._facts), schedule.TILE * TEAM, rows, n_rows, width, shape.chunks, self.order,
            self._packed, self._facts,
        )  # fmt: skip

    def open(
        self, queries: Array, lists: Lists, monitor: Monitor, mask: Mask | None = None
    ) -> Scan:
        (count, width), padded, chunks = queries.shape, lists.padded, self.shape.chunks
        packed, facts = cp.cuda.alloc(padded * chunks * 128), cp.cuda.alloc(padded * 16)
        kernel("pack_bit_queries", {"QUERY_BLOCK": QUERY_BLOCK}, monitor)(
            padded * TEAM // 256, 256, widened(queries, monitor), count, width, chunks,
            self.space.metric.n_bits(width), packed, facts, lists.count_memory, lists.thresholds,
        )  # fmt: skip
        return self._scan((packed, facts, None), lists, monitor, mask)
