"""Screens on the CPU: cheap intervals around scores, where a larger score is a nearer row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.order import Order
from mgknn.search.cpu.spaces import Space
from mgknn.search.frame import MAX_QUERY_NORM, MAX_SLACK, Frame, norms, verify_error
from mgknn.search.monitor import Monitor

#: So many queries are few, and a mask that passes one row in so many is dense.
_FEW, _DENSE = 8, 5
#: Fewer doubtful rows than this do not show that a screen is too coarse for a query.
_EVIDENCE = 32


class Scores(NamedTuple):
    """Bounds for a batch of queries and a block of rows."""

    #: One row a query, and one column for each of the block's rows.
    upper: Array
    #: From (queries, columns, uppers), the lower bounds that go with some of those.
    #: None if the upper bounds rank the rows exactly as their keys do, and the rows ascend.
    bound_below: Callable[[Array, Array, Array], Array] | None = None
    #: With `bound_below`: an upper bound that only rows of one and the same key have. They ascend.
    tie: float | None = None

    def lower(self, query: Array, columns: Array, upper: Array) -> Array:
        return upper if self.bound_below is None else self.bound_below(query, columns, upper)

    def reaching(self, thresholds: Array, k: int | None = None) -> Array:
        """Flat indices. With `k`, rows may be left out that are sure to lose a tie to k others."""
        # Rounding to the nearest cannot pass over a value of the same type.
        with np.errstate(over="ignore"):
            least = thresholds.astype(self.upper.dtype)[:, None]
        reached = self.upper >= least
        may_tie = (exact := self.bound_below is None) or self.tie is not None
        if k and may_tie and np.count_nonzero(reached) > reached.size // 16:
            tied = self.upper == (least if exact else self.tie)
            reached &= ~tied | (tied.cumsum(axis=1, dtype=np.int32) <= k)
        return np.flatnonzero(reached)


@dataclass(frozen=True)
class Probe:
    """A screen applied to one batch of queries. Rows are named by their slot in visiting order."""

    #: ``scores(slots)``, for every query and a slice of slots, or ascending ones.
    scores: Callable[[slice | Array], Scores]
    #: ``least(bounds)``: the least upper bound of a row whose key is within its query's bound.
    least: Callable[[Array], Array]
    #: Columns in each value that it reads.
    packing: int = 1


class Screen(Protocol):
    name: str
    #: Queries x rows x columns that make one step.
    step_work: int
    #: What a score costs, and what getting a row ready does, as shares of verifying a pair.
    price: float
    row_price: float
    order: Order

    def probe(self, queries: Array) -> Probe: ...


class ProductScreen:
    """Bounds from one matrix product, with the bias and the error bound as two more columns.

    In float32 the rows are prepared once. In float64, which only hard queries reach, they are
    prepared as they are needed.
    """

    step_work, price, row_price = 2**30, 1 / 128, 1.0

    def __init__(
        self, rows: Array, order: Order, space: Space, frame: Frame, dtype: type, monitor: Monitor
    ) -> None:
        self.name = np.dtype(dtype).name
        self._rows, self.order, self._frame, self._dtype = rows, order, frame, dtype
        self._vectors, width = space.vectors, len(frame.centre)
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
        rows = self._rows.take(self.order.rows(slots), axis=0)
        y, norm, bias = self._frame.rows(self._vectors(rows))
        return np.column_stack([y, norm, self._gamma * np.abs(bias) - bias])

    def probe(self, queries: Array) -> Probe:
        queries = self._vectors(queries)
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

        def scores(slots: slice | Array) -> Scores:
            picked: Array | None = None
            if self._stored is None:
                rows = self._extend(slots)
            elif isinstance(slots, slice):
                rows = self._stored[slots]
            elif len(queries) <= _FEW and slots[-1] - slots[0] < _DENSE * len(slots):
                # For a few queries, scoring the rows in between costs less than picking these out.
                rows, picked = self._stored[slots[0] : slots[-1] + 1], slots - slots[0]
            else:
                rows = self._stored.take(slots, axis=0)

            def lower(query: Array, columns: Array, upper: Array) -> Array:
                columns = columns if picked is None else picked[columns]
                size = norm[query] * rows[:, -2][columns] + np.abs(rows[:, -1][columns])
                return upper - 2 * (self._gamma * size + slack[query])

            upper = extended @ rows.T
            return Scores(upper if picked is None else upper.take(picked, axis=1), lower)

        def least(bounds: Array) -> Array:
            return np.where(wild, -np.inf, self._frame.least_scores(queries, norm, bounds)) - slack

        return Probe(scores, least)


def worth_passing_on(doubts: Array, seen: int, to: Screen | None) -> Array:
    """The queries that the next screen would serve sooner than verifying their `doubts` does:
    the rows that each has let through, of `seen` so far, which a finer screen might exclude."""
    excess = doubts - seen * (to.price if to else np.inf)
    loose = excess > _EVIDENCE
    return loose & (excess[loose].sum() > seen * (to.row_price if to else 0))
