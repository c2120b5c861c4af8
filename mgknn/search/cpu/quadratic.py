"""Screens by one float64 matrix product, for distances whose square is a quadratic form.

With z and y a query and a row less a centre, a *size* is a weighted sum of a vector's squares, such
that the terms of the form's expansion add up to at most twice the two sizes in magnitude. Centring,
the product and the verify step each err by a few roundings a column of that, which `_gamma` covers.
A score is the squared distance, negated.
"""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.order import Order
from mgknn.search.cpu.screens import Probe, Scores

#: Within this size of values and weights, nothing overflows, and underflow loses less than `_TINY`.
_MODERATE, _TINY = 2.0**200, 2.0**-500
#: The score of rows that have no column in common with the query, and of no others.
_LOWEST = float(np.finfo(np.float64).min)
#: Values that are extended at a time, and then stay in the cache.
_PIECE = 2**14


class _Quadratic:
    name = "float64"
    step_work, price, row_price = 2**28, 1 / 16, 1.0

    def __init__(self, rows: Array, scales: Array) -> None:
        self._rows, self._scales, self.order = rows, scales, Order(len(rows), shuffled=False)
        self._gamma = (10 * rows.shape[1] + 64) * float(np.finfo(np.float64).eps)
        sample = rows[:: 1 + len(rows) // 256].astype(np.float64)
        # Any centre is right. One among the rows keeps the bounds tight.
        middle = np.count_nonzero(~np.isnan(sample), axis=0, keepdims=True) // 2
        self._centre = np.nan_to_num(np.take_along_axis(np.sort(sample, axis=0), middle, axis=0))

    def _centred(self, vectors: Array) -> tuple[Array, Array]:
        """With zeros for gaps, and their sizes. An extreme one is all zeros, of infinite size."""
        with np.errstate(over="ignore"):
            centred = np.where(np.isnan(vectors), 0, vectors - self._centre)
        wild = (np.abs(centred).max(axis=1) > _MODERATE) | (not self._scales.max() <= _MODERATE)
        centred[wild] = 0
        sizes = np.full(len(vectors), np.inf)
        sizes[~wild] = np.square(centred[~wild]) @ self._scales
        return centred, sizes

    def _extended(self, vectors: Array, as_queries: bool) -> tuple[Array, Array]:
        """And sizes. A query's times a row's is at least their score, but for `_TINY`."""
        raise NotImplementedError

    def _scaled(self, scores: Array, queries: Array, rows: Array) -> Array:
        return scores

    def probe(self, queries: Array) -> Probe:
        extended, sizes = self._extended(queries, True)

        def scores(slots: slice | Array) -> Scores:
            rows, step = self._rows[slots], max(len(queries), _PIECE // queries.shape[1])
            upper, row_sizes = np.empty((len(queries), len(rows))), np.empty(len(rows))
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                theirs, row_sizes[part] = self._extended(rows[part], False)
                products = extended @ theirs.T
                products += _TINY
                upper[:, part] = self._scaled(products, queries, rows[part])

            def lower(query: Array, columns: Array, upper: Array) -> Array:
                error = self._gamma * (sizes[query] + row_sizes[columns]) + _TINY
                # `_scaled` multiplies by the width at most.
                return np.minimum(upper, 0) - 3 * queries.shape[1] * error

            return Scores(upper, lower, _LOWEST)

        def least(bounds: Array) -> Array:
            with np.errstate(over="ignore"):
                return np.maximum(-np.square(bounds) * (1 + self._gamma), _LOWEST)

        return Probe(scores, least)


class FormScreen(_Quadratic):
    """For a symmetric matrix."""

    def __init__(self, rows: Array, form: Array) -> None:
        # 2 |a b| <= a a s / t + b b t / s. These units make it tight in columns of any scale.
        units = np.sqrt(np.where(form.diagonal() > 0, form.diagonal(), 1))
        with np.errstate(over="ignore"):
            super().__init__(rows, (np.abs(form) / units).sum(axis=1) * units)
        self._form, self.step_work = form, max(2**20, 2**32 // max(16, len(form)))

    def _extended(self, vectors: Array, as_queries: bool) -> tuple[Array, Array]:
        centred, sizes = self._centred(vectors)
        image, tame = centred @ self._form, np.isfinite(sizes)
        own = self._gamma * np.where(tame, sizes, 0) - (image * centred).sum(axis=1)
        columns = [2 * image, own, tame] if as_queries else [centred, tame, own]
        return np.column_stack(columns), sizes


class GapScreen(_Quadratic):
    """For the Euclidean distance over the columns that both vectors have."""

    def __init__(self, rows: Array) -> None:
        super().__init__(rows, np.ones(rows.shape[1]))

    def _extended(self, vectors: Array, as_queries: bool) -> tuple[Array, Array]:
        centred, sizes = self._centred(vectors)
        own = (self._gamma - 1) * np.square(centred)
        present = ~np.isnan(vectors) & np.isfinite(sizes)[:, None]
        columns = [2 * centred, own, present] if as_queries else [centred, present, own]
        return np.hstack(columns), sizes

    def _scaled(self, scores: Array, queries: Array, rows: Array) -> Array:
        mine, theirs = ((~np.isnan(vectors)).astype(np.float64) for vectors in (queries, rows))
        shares = mine @ (theirs.T / rows.shape[1])
        if shares.all():
            return np.divide(scores, shares, out=scores)
        return np.divide(scores, shares, out=np.full_like(scores, _LOWEST), where=shares > 0)
