"""The order in which the screens take the rows."""

from __future__ import annotations

from dataclasses import dataclass

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import schedule
from mgknn.search.gpu.compiler import C_TYPES
from mgknn.search.gpu.launch import kernel
from mgknn.search.gpu.measures import Measures
from mgknn.search.monitor import Monitor


@dataclass(frozen=True)
class Ordering:
    #: Each slot's row, and how many slots precede the surplus copies of rows.
    rows: Array
    distinct: int

    def slots_for(self, k: int) -> int:
        return self.distinct if k <= schedule.DUPLICATES else len(self.rows)


def sort_rows(rows: Array, measures: Measures, monitor: Monitor) -> Ordering:
    """By distance from the centre, but with surplus copies last."""
    keys = measures.biases if measures.frame.metric.name == "cosine" else measures.norms
    (n_rows, width), most = rows.shape, schedule.DUPLICATES
    with monitor.slow_step():
        order = cp.argsort(keys).astype(np.int32)
    if n_rows <= most:
        return Ordering(order, n_rows)
    starts = cp.empty(n_rows, np.int32)
    kernel("find_duplicates", {"ROW": C_TYPES[rows.dtype]}, monitor)(
        -(-n_rows // 256), 256, rows, n_rows, width, order, keys, starts
    )
    with monitor.slow_step():
        runs = cp.cumsum(starts, dtype=np.int32)
        surplus = runs[most:] == runs[:-most]
        if not (count := int(cp.count_nonzero(surplus))):
            return Ordering(order, n_rows)
        rest = order[most:]
        order = cp.concatenate([order[:most], rest[~surplus], rest[surplus]])
        return Ordering(order, n_rows - count)
