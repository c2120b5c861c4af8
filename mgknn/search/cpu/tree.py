"""Candidates from SciPy's k-d tree, which in few dimensions beats looking at every row."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from mgknn.arrays import Array
from mgknn.search.cpu.copies import Copies
from mgknn.search.cpu.spaces import Space
from mgknn.search.frame import norms
from mgknn.search.mask import Mask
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
_SPARES = (1, 16, 128)
_STEP_SECONDS = 0.05

#: ``keys(queries, rows)`` verifies pairs, given by their numbers.
Keys = Callable[[Array, Array], Array]


def grow(rows: Array, space: Space, copies: Copies | None, monitor: Monitor) -> Tree | None:
    """A tree of one row from each set of copies, if it suits them."""
    n_rows = copies.searched.count if copies else len(rows)
    if len(space.centre) > WIDEST or n_rows < LEAST_ROWS or space.metric.name not in _POWERS:
        return None
    with monitor.slow_step():
        held = copies.searched.rows() if copies else None
        points = space.vectors(rows if held is None else rows[held])
        usable = _moderate(points.min()) & _moderate(points.max())
        return Tree(points, held, space) if usable else None


def _moderate(values: Array) -> Array:
    """Beyond this, a square overflows."""
    return np.abs(values, dtype=np.float64) <= 2.0**300


def _listed(wanted: int, share: float) -> int:
    """How many rows to list so that nearly always `wanted` of them pass."""
    return math.ceil((wanted + 3 * math.sqrt(wanted * (1 - share))) / share)


class Tree:
    def __init__(self, points: Array, held: Array | None, space: Space) -> None:
        """`held` is each point's row, unless every row has one."""
        self._power, self._held, self._space = _POWERS[space.metric.name], held, space
        self._tree = KDTree(points, leafsize=16)
        #: A float64 copy, the order, and the nodes.
        self.nbytes: int = 8 * (points.size + (3 if held is None else 4) * len(points))

    def _share(self, mask: Mask | None) -> float:
        return 1 if mask is None else mask.count / int(self._tree.n)

    def serves(self, mask: Mask | None) -> bool:
        return self._share(mask) >= _LEAST_SHARE

    def search(
        self,
        queries: Array,
        k: int,
        verify: Keys,
        keys: Array,
        positions: Array,
        monitor: Monitor,
        mask: Mask | None,
        copies: Copies | None,
    ) -> Array:
        """Fill in `keys` and `positions`. Returns the queries that the tree cannot decide.

        With `copies`, the mask is of the rows that they leave to be searched.
        """
        queries = self._space.vectors(queries)
        usable = _moderate(queries).all(axis=1)
        left = np.flatnonzero(usable)
        counts = (_listed(k + spare, self._share(mask)) for spare in _SPARES)
        for count in (count for count in counts if count <= self._tree.n // 4):
            decided, start, size = np.zeros(len(left), bool), 0, 16
            while start < len(left):
                which, began = left[start : start + size], time.monotonic()
                with monitor.span("screen"):
                    distances, rows = self._tree.query(queries[which], count, p=self._power)
                if copies and self._held is not None:
                    rows = copies.leaders(self._held[rows])
                # A row that is not listed is no nearer than the last, so it must lose to the k-th.
                last, kth = distances[:, -1], distances[:, k - 1]
                if mask is not None:
                    kth = np.sort(np.where(mask.passes(rows), distances, np.inf))[:, k - 1]
                if self._space.rounding:
                    kth = kth + self._space.rounding * norms(queries[which])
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
