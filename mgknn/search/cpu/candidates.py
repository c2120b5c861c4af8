"""The rows that a screen has not excluded, for a batch of queries."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mgknn.arrays import Array


class Candidates:
    """Ragged lists, kept as parallel arrays of (query, slot, lower bound, upper bound)."""

    def __init__(self, n_queries: int, k: int) -> None:
        self._k = k
        #: At least k rows, here or elsewhere, score this much, so a row that cannot is excluded.
        self.thresholds = np.full(n_queries, -np.inf)
        self._parts: list[tuple[Array, ...]] = []
        #: Entries added since the last `tighten`.
        self.pending = 0

    def add(self, query: Array, slot: Array, lower: Array, upper: Array) -> None:
        self._parts.append((query.astype(np.uint16), slot, lower, upper))
        self.pending += len(query)

    def _columns(self) -> tuple[Array, ...]:
        if len(self._parts) > 1:
            self._parts = [tuple(np.concatenate(c) for c in zip(*self._parts, strict=True))]
        return self._parts[0]

    def _keep(self, which: Array) -> None:
        self._parts = [tuple(column[which] for column in self._columns())]

    def counts(self) -> Array:
        return np.bincount(self._columns()[0], minlength=len(self.thresholds))

    def tighten(self) -> None:
        """Raise each threshold to the k-th largest lower bound, and drop what falls short."""
        query, _, lower, upper = self._columns()
        order = np.argsort(-lower)
        order = order[np.argsort(query[order], kind="stable")]
        counts = self.counts()
        full = counts >= self._k
        kth = lower[order[(counts.cumsum() - counts)[full] + self._k - 1]]
        self.thresholds[full] = np.maximum(self.thresholds[full], kth)
        self._keep(upper >= self.thresholds[query])
        self.pending = 0

    def give_up(self, queries: Array) -> None:
        """Close the lists of the masked queries."""
        self.thresholds[queries] = np.inf
        self._keep(~queries[self._columns()[0]])

    @property
    def given_up(self) -> Array:
        return self.thresholds == np.inf

    def settle(self, verify: Callable[[Array, Array], tuple[Array, Array]]) -> tuple[Array, Array]:
        """Cut each list to its true best k. Returns their keys and rows, query by query."""
        query, slot, _, _ = self._columns()
        keys, rows = verify(query, slot)
        order = np.lexsort((rows, keys, query))
        counts = self.counts()
        order = order[np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts) < self._k]
        self._keep(order)
        return keys[order], rows[order]
