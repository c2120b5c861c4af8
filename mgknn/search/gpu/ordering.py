"""The order in which the screens take the rows."""

from __future__ import annotations

from dataclasses import dataclass

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import schedule
from mgknn.search.gpu.compiler import C_TYPES
from mgknn.search.gpu.launch import kernel
from mgknn.search.monitor import Monitor


@dataclass(frozen=True, eq=False)
class Ordering:
    #: Each slot's row, and how many slots precede the surplus copies of rows.
    rows: Array
    distinct: int

    def slots_for(self, k: int) -> int:
        return self.distinct if k <= schedule.DUPLICATES else len(self.rows)


def sort_rows(rows: Array, keys: Array, monitor: Monitor) -> Ordering:
    """By their keys, but with surplus copies last."""
    (n_rows, width), most = rows.shape, schedule.DUPLICATES
    with monitor.slow_step():
        order = cp.argsort(keys).astype(np.int32)
    if n_rows <= most:
        return Ordering(order, n_rows)
    starts, crowded = cp.empty(n_rows, np.int32), cp.zeros((), np.int32)
    kernel("find_duplicates", {"ROW": C_TYPES[rows.dtype]}, monitor)(
        -(-n_rows // 256), 256, rows, n_rows, width, order, keys, most, starts, crowded
    )
    if not crowded:
        return Ordering(order, n_rows)
    with monitor.slow_step():
        runs = cp.cumsum(starts, dtype=np.int32)
        surplus = runs[most:] == runs[:-most]
        if not (count := int(surplus.astype(np.int64).sum())):
            return Ordering(order, n_rows)
        rest = order[most:]
        order = cp.concatenate([order[:most], rest[~surplus], rest[surplus]])
        return Ordering(order, n_rows - count)
