"""The order of the rows in the screening copy."""

from __future__ import annotations

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import schedule
from mgknn.search.gpu.compiler import C_TYPES
from mgknn.search.gpu.launch import kernel
from mgknn.search.pace import Pace


def sort_rows(rows: Array, keys: Array, pace: Pace) -> tuple[Array, int]:
    """Each slot's row, by key, but with surplus copies last; and how many slots precede those."""
    (n_rows, width), most = rows.shape, schedule.TWINS
    with pace.slow_step():
        order = cp.argsort(keys).astype(np.int32)
    if n_rows <= most:
        return order, n_rows
    starts = cp.empty(n_rows, np.int32)
    kernel("twins", {"ROW": C_TYPES[rows.dtype.name]}, pace)(
        -(-n_rows // 256), 256, rows, n_rows, width, order, keys, starts
    )
    with pace.slow_step():
        runs = cp.cumsum(starts, dtype=np.int32)
        surplus = runs[most:] == runs[:-most]
        if not (count := int(cp.count_nonzero(surplus))):
            return order, n_rows
        rest = order[most:]
        return cp.concatenate([order[:most], rest[~surplus], rest[surplus]]), n_rows - count
