"""The float64 sort keys of pairs of sparse vectors.

A key follows from the two vectors' *sizes* and from what they *share*, a sum over the columns that
both have. Where that would cancel, it comes from direct differences. Every sum runs through the
columns in ascending order, so a key depends on nothing but its own pair.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.search.monitor import Monitor
from mgknn.search.sparse_rows import SparseRows, runs

#: Outside this range a sum has overflowed, or may have lost terms to underflow.
LEAST, MOST = 2.0**-450, 2.0**450
#: Entries in one step of direct differences.
_STEP = 2**18


@dataclass(frozen=True)
class Vectors:
    """Rows or queries in float64. For cosine, those of extreme length are scaled."""

    rows: SparseRows
    #: Each one's sum of squares; for manhattan, of absolute values.
    sizes: Array

    @classmethod
    def of(cls, rows: SparseRows, metric: str) -> Vectors:
        rows = rows.astype(np.float64)
        sizes = _sizes(rows, metric)
        if metric == "cosine" and (odd := _out_of_range(sizes) & (rows.counts > 0)).any():
            rows = _scaled(rows, _exponents(rows) * odd)
            sizes = _sizes(rows, metric)
        return cls(rows, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: slice | Array) -> Vectors:
        return Vectors(self.rows[rows], self.sizes[rows])


def _sizes(rows: SparseRows, metric: str) -> Array:
    with np.errstate(all="ignore"):
        return rows.sums(np.abs(rows.values) if metric == "manhattan" else np.square(rows.values))


def _out_of_range(sums: Array) -> Array:
    return ~((sums >= LEAST) & (sums <= MOST))


def _exponents(rows: SparseRows) -> Array:
    """Of the power of two that brings each row near 1."""
    largest = np.zeros(len(rows))
    np.maximum.at(largest, rows.owners, np.abs(rows.values))
    return np.frexp(largest)[1]


def _scaled(rows: SparseRows, exponents: Array) -> SparseRows:
    with np.errstate(under="ignore"):
        return replace(rows, values=np.ldexp(rows.values, -exponents.repeat(rows.counts)))


def from_shared(shared: Array, asked: Array, sizes: Array, metric: str) -> tuple[Array, Array]:
    """Keys, from queries' and rows' sizes; and the numbers of those that have to be `direct`."""
    none = np.empty(0, np.int64)
    if metric == "inner_product":
        # An overflowed product sorts first, so that the caller sees it and refuses the query.
        return np.where(np.isfinite(shared), -shared, -np.inf), none
    if metric == "cosine":
        scales = np.sqrt(asked * sizes)
        return np.where(scales == 0, 1.0, np.clip(1 - shared / scales, 0.0, 2.0)), none
    total = asked + sizes
    keys = total - 2 * shared
    doubtful = np.flatnonzero(~(4 * keys >= total) | _out_of_range(total))
    return np.sqrt(keys) if metric == "euclidean" else keys, doubtful


@dataclass(frozen=True)
class Pairs:
    """Works out pairs one by one, given the numbers of their queries and of their rows."""

    queries: Vectors
    #: As they are stored.
    rows: SparseRows
    metric: str
    monitor: Monitor

    def products(self, query: Array, row: Array) -> Array:
        def summed(q: Any, x: Any) -> Array:
            both = SparseRows.from_scipy(q.multiply(x))
            return both.sums(both.values)

        return self._each(summed, query, row)

    def direct(self, query: Array, row: Array) -> Array:
        return self._each(
            lambda q, x: _lengths(SparseRows.from_scipy(q - x), self.metric), query, row
        )

    def _each(self, function: Callable[[Any, Any], Array], query: Array, row: Array) -> Array:
        result, asked, ends = np.empty(len(query)), self.queries.rows, self.rows.offsets
        for some in runs(1 + asked.counts[query] + ends[row + 1] - ends[row], _STEP):
            found = Vectors.of(self.rows[row[some]], self.metric).rows
            result[some] = function(asked[query[some]].to_scipy(), found.to_scipy())
            self.monitor.step()
        return result


def _lengths(gaps: SparseRows, metric: str) -> Array:
    sums = _sizes(gaps, metric)
    if metric != "euclidean":
        return sums
    keys, odd = np.sqrt(sums), np.flatnonzero(_out_of_range(sums) & (gaps.counts > 0))
    if len(odd):
        exponents = _exponents(gaps := gaps[odd])
        keys[odd] = np.ldexp(np.sqrt(_sizes(_scaled(gaps, exponents), metric)), exponents)
    return keys
