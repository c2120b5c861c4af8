"""Candidates from SciPy's k-d tree, which in few dimensions beats looking at every row."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from mgknn.arrays import Array
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: The tree is used up to this width, and from this many rows.
WIDEST = 8
LEAST_ROWS = 4096
#: Building it costs as much as so many queries without it.
PRICE_IN_QUERIES = 128
#: It serves a mask that passes at least this share of the rows.
_LEAST_SHARE = 1 / 16
_POWERS = {"euclidean": 2, "sqeuclidean": 2, "manhattan": 1, "chebyshev": math.inf}
#: Far above the rounding in the tree's float64 distances and in its pruning.
_MARGIN = 1e-9
#: Candidates beyond k: at first, and for the queries whose k-th neighbour ties with all of those.
_SPARES = (1, 128)
_STEP_SECONDS = 0.05

#: ``keys(queries, rows)`` verifies pairs, given by their numbers.
Keys = Callable[[Array, Array], Array]


def suits(rows: Array, metric: Metric) -> bool:
    small = rows.shape[1] <= WIDEST and len(rows) >= LEAST_ROWS
    return small and metric.name in _POWERS and bool(_moderate(rows.min()) & _moderate(rows.max()))


def _moderate(values: Array) -> Array:
    """Beyond this, a square overflows."""
    return np.abs(values, dtype=np.float64) <= 2.0**300


def _listed(wanted: int, mask: Mask | None) -> int:
    """How many rows to list so that nearly always `wanted` of them pass."""
    if mask is None:
        return wanted
    share = mask.count / mask.n_rows
    return math.ceil((wanted + 3 * math.sqrt(wanted * (1 - share))) / share)


class Tree:
    def __init__(self, rows: Array, metric: Metric, monitor: Monitor) -> None:
        self._power = _POWERS[metric.name]
        with monitor.slow_step():
            self._tree = KDTree(rows, leafsize=16)
        #: A float64 copy, the order, and the nodes.
        self.nbytes: int = 8 * (rows.size + 3 * len(rows))

    def serves(self, mask: Mask | None) -> bool:
        return mask is None or mask.count >= _LEAST_SHARE * mask.n_rows

    def search(
        self,
        queries: Array,
        k: int,
        verify: Keys,
        keys: Array,
        positions: Array,
        monitor: Monitor,
        mask: Mask | None,
    ) -> Array:
        """Fill in `keys` and `positions`. Returns the queries that the tree cannot decide."""
        usable = _moderate(queries).all(axis=1)
        left = np.flatnonzero(usable)
        counts = (_listed(k + spare, mask) for spare in _SPARES)
        for count in (count for count in counts if count <= self._tree.n // 4):
            decided, start, size = np.zeros(len(left), bool), 0, 16
            while start < len(left):
                which, began = left[start : start + size], time.monotonic()
                with monitor.span("screen"):
                    distances, rows = self._tree.query(queries[which], count, p=self._power)
                # A row that is not listed is no nearer than the last, so it must lose to the k-th.
                last, kth = distances[:, -1], distances[:, k - 1]
                if mask is not None:
                    kth = np.sort(np.where(mask.passes(rows), distances, np.inf))[:, k - 1]
                sure = (last > kth * (1 + _MARGIN)) & (last >= 2.0**-300)
                decided[start : start + size], start = sure, start + size
                which, rows = which[sure], np.sort(rows[sure], axis=1)
                with monitor.span("verify"):
                    found = verify(which.repeat(count), rows.ravel()).reshape(rows.shape)
                    if mask is not None:
                        found[~mask.passes(rows)] = np.inf
                    best = np.argsort(found, axis=1, kind="stable")[:, :k]
                    keys[which] = np.take_along_axis(found, best, axis=1)
                    positions[which] = np.take_along_axis(rows, best, axis=1)
                monitor.progress(min(start, len(left)), len(left))
                monitor.step()
                # What a query costs depends on the data, so the steps find their own size.
                quick = time.monotonic() - began < _STEP_SECONDS
                size = max(1, min(2 * size, 2**18 // count) if quick else size // 2)
            left = left[~decided]
        return np.union1d(left, np.flatnonzero(~usable))
