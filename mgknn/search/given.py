"""Search by distances that the queries bring with them.

A query is either its distance from every row, or a *list*: some distances, and then as many
positions, ascending and filled up with -1. A list is never as wide as there are rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.search.hits import Hits, TooMany
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors, concatenate

#: Distances in one step.
_STEP = 2**20


def as_lists(counts: Array, distances: Array, positions: Array, n_rows: int) -> Array:
    """From flat arrays, query after query."""
    length = max(1, int(counts.max(initial=0)))
    length += 2 * length == n_rows
    lists, filled = np.full((len(counts), 2, length), -1.0), np.arange(length) < counts[:, None]
    lists[:, 0][filled], lists[:, 1][filled] = distances, positions
    return lists.reshape(len(counts), 2 * length)


@dataclass(frozen=True)
class Given:
    n_rows: int
    payload: dict[str, Array]

    def _unpacked(self, queries: Array) -> tuple[Array, Array]:
        """Distances and positions. Where a list has ended, the distance is infinite."""
        queries = to_host(queries).astype(np.float64, copy=False)
        if queries.shape[1] == self.n_rows:
            return queries, np.broadcast_to(np.arange(self.n_rows), queries.shape)
        distances, positions = np.hsplit(queries, 2)
        return np.where(positions < 0, np.inf, distances), positions.astype(np.int64)

    def _payload(self, positions: Array) -> dict[str, Array]:
        return {name: column[positions] for name, column in self.payload.items()}

    def search(
        self, queries: Array, k: int, monitor: Monitor, bounds: Array | None = None
    ) -> Neighbors:
        """A list that is too short ends in the position -1."""
        parts, step = [], max(1, _STEP // queries.shape[1])
        for start in range(0, len(queries), step):
            keys, positions = self._unpacked(queries[start : start + step])
            if (short := k - keys.shape[1]) > 0:
                keys = np.pad(keys, [(0, 0), (0, short)], constant_values=np.inf)
                positions = np.pad(positions, [(0, 0), (0, short)], constant_values=-1)
            query, column = np.nonzero(keys <= np.partition(keys, k - 1)[:, k - 1 : k])
            firsts = np.searchsorted(query, np.arange(len(keys)))[:, None]
            best = np.lexsort((keys[query, column], query))[firsts + np.arange(k)]
            keys, positions = (array[query[best], column[best]] for array in (keys, positions))
            parts.append(Neighbors(keys, positions, self._payload(positions)))
            monitor.step()
        return concatenate(parts).like(queries)

    def within(self, queries: Array, bounds: Array, most: int, monitor: Monitor) -> Hits:
        keys, positions = self._unpacked(queries)
        hit = (keys <= bounds[:, None]) & (positions >= 0)
        if (counts := hit.sum(axis=1)).sum() > most:
            raise TooMany
        monitor.step()
        return Hits(counts, keys[hit], positions[hit], self._payload(positions[hit]))
