"""The rows that a screen has not excluded, for a batch of queries."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mgknn.arrays import Array

_NO_ROW = np.iinfo(np.int64).max


class Candidates:
    """Ragged lists, kept as parallel arrays of (query, place, upper bound)."""

    def __init__(self, n_queries: int, k: int) -> None:
        self._k = k
        #: At least k rows, here or elsewhere, score this much, so a row that cannot is excluded.
        self.thresholds = np.full(n_queries, -np.inf)
        self._parts: list[tuple[Array, ...]] = []
        #: The length of each list.
        self.counts = np.zeros(n_queries, np.int64)
        #: How many entries each has lost by being settled.
        self.misses = np.zeros(n_queries, np.int64)
        #: Each query's k largest lower bounds so far.
        self._best = np.full((n_queries, k), -np.inf)
        #: The bounds added since then, as (query, place among that query's, lower bound).
        self._fresh: list[tuple[Array, ...]] = []
        self._fresh_counts = np.zeros(n_queries, np.int64)
        #: The key and the row of each query's k-th, when the lists were last settled.
        self._kth_keys, self._kth_rows = np.full(n_queries, np.inf), np.full(n_queries, _NO_ROW)

    def add(self, query: Array, place: Array, lower: Array, upper: Array) -> None:
        """Entries in the order of their queries."""
        counts = np.bincount(query, minlength=len(self.counts))
        self._parts.append((query.astype(np.uint16), place, upper))
        self._fresh.append((query, self._fresh_counts[query] + _places(counts), lower))
        self._fresh_counts += counts
        self.counts += counts

    def has_grown(self, longest: int) -> bool:
        """Whether it is time to `tighten`."""
        return bool(self._fresh_counts.sum() >= self._best.size or self.counts.max() > longest)

    def _columns(self) -> tuple[Array, ...]:
        if len(self._parts) > 1:
            self._parts = [tuple(np.concatenate(c) for c in zip(*self._parts, strict=True))]
        return self._parts[0]

    def _keep(self, which: Array) -> None:
        self._parts = [tuple(column[which] for column in self._columns())]
        self.counts = np.bincount(self._parts[0][0], minlength=len(self.counts))

    def tighten(self) -> None:
        """Raise each threshold to the k-th largest lower bound, and drop what falls short."""
        bounds = np.full((len(self.counts), self._fresh_counts.max() + self._k), -np.inf)
        bounds[:, -self._k :] = self._best
        for query, place, lower in self._fresh:
            bounds[query, place] = lower
        # With few columns beyond k, and many of them equal, this is quicker than a partition.
        bounds.sort(axis=1)
        self._best, self._fresh, self._fresh_counts[:] = bounds[:, -self._k :], [], 0
        self.thresholds = np.maximum(self.thresholds, self._best[:, 0])
        query, _, upper = self._columns()
        self._keep(np.flatnonzero(upper >= self.thresholds[query]))

    def give_up(self, queries: Array) -> None:
        """Close the lists of the masked queries."""
        self.thresholds[queries] = np.inf
        self._keep(~queries[self._columns()[0]])

    @property
    def given_up(self) -> Array:
        return self.thresholds == np.inf

    def settle(self, verify: Callable[[Array, Array], tuple[Array, Array]]) -> tuple[Array, Array]:
        """Cut each list to its true best k. Returns their keys and rows, query by query."""
        query, place, _ = self._columns()
        keys, rows = verify(query, place)
        kth = self._kth_keys[query]
        order = np.flatnonzero(~((keys > kth) | ((keys == kth) & (rows > self._kth_rows[query]))))
        order = order[ranking(query[order], keys[order], rows[order])]
        places = _places(np.bincount(query[order], minlength=len(self.counts)))
        last, order = order[places == self._k - 1], order[places < self._k]
        self._kth_keys[query[last]], self._kth_rows[query[last]] = keys[last], rows[last]
        self.misses += np.maximum(self.counts - self._k, 0)
        self._keep(order)
        return keys[order], rows[order]


def _places(counts: Array) -> Array:
    """Of each entry in its own list, for successive lists of these lengths."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def ranking(query: Array, keys: Array, rows: Array) -> Array:
    """The order by (query, key, row), several times sooner than `lexsort` finds it."""
    order = np.argsort(keys)
    order = order[np.argsort(query[order].astype(np.uint16, copy=False), kind="stable")]
    query, keys = query[order], keys[order]
    apart = (keys[1:] != keys[:-1]) | (query[1:] != query[:-1])
    if apart.all():
        return order
    return order[np.argsort(np.append(0, apart.cumsum()) * (rows.max() + 1) + rows[order])]
