"""What a search looks for. The cluster carries it and its results without looking inside."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.search import hits
from mgknn.search.coded import is_coded
from mgknn.search.hits import Hits, TooMany
from mgknn.search.merge import merge
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.searcher import F, Searchable
from mgknn.search.sparse_rows import is_sparse


class QueryType(Protocol[F]):
    @property
    def per_query(self) -> int:
        """How many rows to expect for a query. Batches are sized by it."""

    def search(self, searcher: Searchable, queries: Array, monitor: Monitor) -> F: ...

    def nothing(self, queries: Array) -> F:
        """The result over no rows."""

    def merge(self, parts: Sequence[F]) -> F:
        """Results for the same queries over disjoint rows, in any order and on any device."""

    def join(self, parts: Sequence[F]) -> F:
        """Results for successive queries."""

    def gather(self, parts: Iterable[tuple[int, F]], total: int) -> F:
        """Results on the host, in any order, each with the number of its first query."""


@dataclass(frozen=True)
class Nearest:
    k: int

    @property
    def per_query(self) -> int:
        return self.k

    def search(self, searcher: Searchable, queries: Array, monitor: Monitor) -> Neighbors:
        return searcher.search(queries, self.k, monitor)

    def nothing(self, queries: Array) -> Neighbors:
        shape = len(queries), 0
        return Neighbors(np.empty(shape), np.empty(shape, np.int64), {}).like(queries)

    def merge(self, parts: Sequence[Neighbors]) -> Neighbors:
        return merge(parts, self.k)

    def join(self, parts: Sequence[Neighbors]) -> Neighbors:
        width = max(part.width for part in parts)
        return concatenate([part.padded(width) for part in parts])

    def gather(self, parts: Iterable[tuple[int, Neighbors]], total: int) -> Neighbors:
        """Each is put in its place as it comes, so that the whole is there only once."""
        whole, screened = None, True
        for start, part in parts:
            if len(part) == total:
                return part
            if whole is None:
                whole = part.map(lambda array: np.empty((total, *array.shape[1:]), array.dtype))
            whole = whole.padded(part.width)
            for into, array in zip(whole.arrays, part.padded(whole.width).arrays, strict=True):
                into[start : start + len(part)] = array
            screened &= part.screened
        assert whole is not None
        return replace(whole, screened=screened)


@dataclass(frozen=True)
class Within:
    """The rows whose keys are at most `bound`. Past `most` of them, the result is not whole."""

    #: None if each query brings its own, as one more column: this is not split with the queries.
    bound: float | None
    most: int
    #: The caller sizes the batches, from the hits that it has seen.
    per_query = 1

    @staticmethod
    def with_bounds(queries: Array, bounds: Array) -> Array:
        """Queries that bring their own. Float64 would round 64-bit integers, so they carry bits."""
        if is_sparse(queries):
            return queries.with_column(bounds)
        if is_coded(queries.dtype):
            bounds = bounds.view(queries.dtype)
        return np.column_stack([to_host(queries), bounds])

    def search(self, searcher: Searchable, queries: Array, monitor: Monitor) -> Hits:
        if self.bound is not None:
            bounds = np.full(len(queries), self.bound)
        elif is_sparse(queries):
            queries, bounds = queries.without_column()
        else:
            queries, bounds = queries[:, :-1], to_host(queries[:, -1])
            bounds = bounds.view(np.float64) if is_coded(bounds.dtype) else bounds
        try:
            return searcher.within(queries, bounds, self.most, monitor)
        except TooMany:
            return Hits.too_many()

    def nothing(self, queries: Array) -> Hits:
        counts = np.zeros(len(queries), np.int64)
        return Hits(counts, np.empty(0), np.empty(0, np.int64), {}, ordered=True)

    def merge(self, parts: Sequence[Hits]) -> Hits:
        return self._combine(hits.unite, parts)

    def join(self, parts: Sequence[Hits]) -> Hits:
        return self._combine(hits.concatenate, parts)

    def gather(self, parts: Iterable[tuple[int, Hits]], total: int) -> Hits:
        kept, count = {}, 0
        for start, part in parts:
            if not part.whole or (count := count + len(part.keys)) > self.most:
                return Hits.too_many()
            kept[start] = part
        return self.join([kept[start] for start in sorted(kept)])

    def _combine(self, how: Callable[[Sequence[Hits]], Hits], parts: Sequence[Hits]) -> Hits:
        if all(part.whole for part in parts) and sum(len(p.keys) for p in parts) <= self.most:
            return how([part.map(to_host) for part in parts])
        return Hits.too_many()
