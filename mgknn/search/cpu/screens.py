"""Screens on the CPU: cheap intervals around scores, where a larger score is a nearer row."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.spatial.distance import cdist

from mgknn.arrays import Array
from mgknn.search.cpu.distance import pair_keys
from mgknn.search.frame import MAX_QUERY_NORM, MAX_SLACK, Frame, norms, verify_error
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: So many queries are few, and a mask that passes one row in so many is dense.
_FEW, _DENSE = 8, 2


@dataclass(frozen=True)
class Probe:
    """A screen applied to one batch of queries. Rows are named by their slot in visiting order."""

    #: ``upper(slots)``: upper bounds for every query and a slice of slots, or ascending ones.
    upper: Callable[[slice | Array], Array]
    #: ``lower(queries, slots, uppers)``: the lower bounds that go with some of those.
    lower: Callable[[Array, Array, Array], Array]
    #: ``least(bounds)``: the least upper bound of a row whose key is within its query's bound.
    least: Callable[[Array], Array]


class Screen(Protocol):
    name: str
    #: Queries x rows x columns that make one step.
    step_work: int

    def probe(self, queries: Array) -> Probe: ...


class ProductScreen:
    """Bounds from one matrix product, with the bias and the error bound as two more columns.

    In float32 the rows are prepared once. In float64, which only hard queries reach, they are
    prepared as they are needed.
    """

    step_work = 2**30

    def __init__(
        self, rows: Array, order: Array, frame: Frame, dtype: type, monitor: Monitor
    ) -> None:
        self.name = np.dtype(dtype).name
        self._rows, self._order, self._frame, self._dtype = rows, order, frame, dtype
        width = rows.shape[1]
        self._gamma = (width + 8) * float(np.finfo(dtype).eps) + 4 * verify_error(width)
        self._stored: Array | None = None
        if dtype is np.float32:
            self._stored = np.empty((len(rows), width + 2), dtype)
            step = max(1, 2**17 // width)
            for start in range(0, len(rows), step):
                self._stored[start : start + step] = self._extend(slice(start, start + step))
                monitor.progress(start, len(rows))
                monitor.step()

    def _extend(self, slots: slice | Array) -> Array:
        y, norm, bias = self._frame.rows(self._rows[self._order[slots]])
        return np.column_stack([y, norm, self._gamma * np.abs(bias) - bias])

    def _extended(self, slots: slice | Array, columns: slice = slice(None)) -> Array:
        if self._stored is not None:
            return self._stored[slots, columns]
        if isinstance(slots, slice):
            return self._extend(slots)[:, columns]
        unique, back = np.unique(slots, return_inverse=True)
        pieces = np.array_split(unique, 1 + len(unique) * self._rows.shape[1] // 2**20)
        return np.concatenate([self._extend(piece)[:, columns] for piece in pieces])[back]

    def probe(self, queries: Array) -> Probe:
        z = self._frame.queries(queries)
        norm = norms(z)
        terms = self._frame.score_slack(single=self._dtype is np.float32)
        with np.errstate(all="ignore"):
            slack: Array = np.polynomial.polynomial.polyval(norm, terms)
        extended = np.column_stack([z, self._gamma * norm, np.ones(len(z))])
        # An infinite slack makes every lower bound -inf, so that nothing is excluded.
        wild = ~((norm <= MAX_QUERY_NORM) & (slack <= MAX_SLACK))
        extended[wild], norm[wild], slack[wild] = 0, 0, np.inf
        extended = extended.astype(self._dtype)

        def upper(slots: slice | Array) -> Array:
            if isinstance(slots, slice) or self._stored is None:
                return extended @ self._extended(slots).T
            first, stop = slots[0], slots[-1] + 1
            # For a few queries, scoring the rows in between costs less than picking these out.
            if len(queries) <= _FEW and stop - first <= _DENSE * len(slots):
                return (extended @ self._stored[first:stop].T).take(slots - first, axis=1)
            return extended @ self._stored.take(slots, axis=0).T

        def lower(query: Array, slots: Array, upper: Array) -> Array:
            row_norm, bias = self._extended(slots, slice(-2, None)).astype(np.float64).T
            size = norm[query] * row_norm + np.abs(bias)
            return upper - 2 * (self._gamma * size + slack[query])

        def least(bounds: Array) -> Array:
            scores = self._frame.least_scores(queries, norm, bounds)
            return np.where(wild, -np.inf, scores) - slack

        return Probe(upper, lower, least)


class DifferenceScreen:
    """Bounds from SciPy's float64 distances, which are much quicker than the verify step's."""

    name = "float64"

    def __init__(self, rows: Array, order: Array, metric: Metric) -> None:
        self._rows, self._order, self._squared = rows, order, metric.name == "sqeuclidean"
        self._p = {"manhattan": 1, "chebyshev": math.inf, "minkowski": metric.p}.get(metric.name, 2)
        self.step_work = 2**22 if metric.name == "minkowski" else 2**26
        self._relative = (4 * verify_error(rows.shape[1]) + 2.0**-40) / min(self._p, 1)
        # Outside [1 / reach, reach], the powers behind a distance underflow or overflow.
        self._reach = 2.0 ** (900 / (self._p if 1 < self._p < math.inf else 1))

    def probe(self, queries: Array) -> Probe:
        def upper(slots: slice | Array) -> Array:
            found = cdist(queries, self._rows[self._order[slots]], "minkowski", p=self._p)
            np.minimum(found, self._reach, out=found)
            found[found <= 1 / self._reach] = 0
            found *= min(self._relative, 1) - 1
            return found

        def lower(query: Array, slots: Array, upper: Array) -> Array:
            bound = np.minimum(upper, -1 / self._reach) * (1 + 4 * self._relative)
            return np.where((bound > -self._reach) & (self._relative < 0.25), bound, -np.inf)

        return Probe(upper, lower, lambda bounds: -(np.sqrt(bounds) if self._squared else bounds))


class KeyScreen:
    """The verify step's own keys: for metrics with no bound, and values too extreme for one."""

    name = "float64"
    step_work = 2**22

    def __init__(self, rows: Array, order: Array, metric: Metric) -> None:
        self._rows, self._order, self._metric = rows, order, metric

    def probe(self, queries: Array) -> Probe:
        def upper(slots: slice | Array) -> Array:
            rows = self._rows[self._order[slots]].astype(np.float64, copy=False)
            keys, step = np.empty((len(queries), len(rows))), max(1, 2**15 // rows.size)
            for start in range(0, len(queries), step):
                some = queries[start : start + step]
                pairs = some.repeat(len(rows), axis=0), np.tile(rows, (len(some), 1))
                keys[start : start + step] = pair_keys(*pairs, self._metric).reshape(len(some), -1)
            return _scores(keys)

        return Probe(upper, lambda query, slots, upper: upper, _scores)


def _scores(keys: Array) -> Array:
    """Finite, because an infinite threshold closes a list."""
    return -np.nan_to_num(keys)
