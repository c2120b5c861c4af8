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
    #: Each slot's row.
    rows: Array
    #: For each of the `duplicate_limits`, the slots that precede a row's copies beyond so many.
    ends: tuple[int, ...]

    def slots_for(self, k: int) -> int:
        limits = zip(schedule.duplicate_limits(), self.ends, strict=True)
        return next((end for most, end in limits if k <= most), len(self.rows))


def sort_rows(rows: Array, keys: Array, monitor: Monitor) -> Ordering:
    """By their keys, but with surplus copies last."""
    (n_rows, width), limits = rows.shape, schedule.duplicate_limits()
    with monitor.slow_step():
        order = cp.argsort(keys).astype(np.int32)
    plain = Ordering(order, (n_rows,) * len(limits))
    if n_rows <= limits[0]:
        return plain
    starts, crowded = cp.empty(n_rows, np.int32), cp.zeros((), np.int32)
    kernel("find_duplicates", {"ROW": C_TYPES[rows.dtype]}, monitor)(
        -(-n_rows // 256), 256, rows, n_rows, width, order, keys, limits[0], starts, crowded
    )
    if not crowded:
        return plain
    with monitor.slow_step():
        runs, ends, last = cp.cumsum(starts, dtype=np.int32), [], []
        for most in reversed(limits):
            if len(order) > most:
                surplus = cp.zeros(len(order), bool)
                surplus[most:] = runs[most:] == runs[:-most]
                last.append(order[surplus])
                order, runs = order[~surplus], runs[~surplus]
            ends.append(len(order))
        return Ordering(cp.concatenate([order, *reversed(last)]), tuple(reversed(ends)))
