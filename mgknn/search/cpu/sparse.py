"""A piece of sparse rows on the CPU: a table of scores, then the keys of the pairs that it cannot
exclude.

A score S is what a query and a row share: as it is, over the row's length for cosine, or less half
the row's size for a distance. Rounding moves it by a share e of the two sizes' mean. For a query of
size Q, the triangle inequality keeps that mean below 3.5 (Q + |S|). Two scores are compared, so a
slack of 16 e (Q + |S|) is ample. For cosine and inner product, lengths take the place of Q.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.candidates import ranking
from mgknn.search.cpu.overlap import Overlap
from mgknn.search.hits import Hits, TooMany
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.sparse import keys
from mgknn.search.sparse.keys import Vectors
from mgknn.search.sparse_rows import SparseRows, offsets_of, runs

#: Pairs, or terms, in one table.
TABLE = 2**19
#: Candidates, and queries, whose keys are worked out together.
POOL = 2**14
#: The fewest columns that a table is folded into.
_FOLDED = 256

#: Of some pairs, by query and then by row: their queries, their rows, and a number for each.
_Pairs = tuple[Array, Array, Array]


class CpuPiece:
    most_rows: ClassVar[int] = 2**14
    most_values: ClassVar[int] = 2**22
    price_in_queries: ClassVar[int] = 512

    def __init__(self, rows: SparseRows, metric: str, monitor: Monitor) -> None:
        vectors = Vectors.of(rows, metric)
        self._rows, self._metric, self._sizes = rows, metric, vectors.sizes
        self._overlap = Overlap(vectors.rows, metric)
        self._longest, self._largest = rows.counts.max(), vectors.sizes.max()

    def nearest(
        self, queries: Vectors, k: int, bounds: Array, mask: Mask | None, monitor: Monitor
    ) -> Neighbors:
        shape = len(queries), k
        best, positions = np.full(shape, np.inf), np.zeros(shape, np.int64)
        for query, rows, found in self._verified(queries, k, bounds, mask, monitor):
            if not (leading := _leading(query, found, k)).all():
                query, rows, found = query[leading], rows[leading], found[leading]
            counts = np.bincount(own := query - query[:1])
            places = np.arange(len(query)) - offsets_of(counts)[:-1].repeat(counts)
            # The pairs are by query already, so sorting moves none out of its query's run.
            order, places = ranking(own, found, rows)[kept := places < k], places + k * query
            best.ravel()[places[kept]], positions.ravel()[places[kept]] = found[order], rows[order]
        return Neighbors(best, positions, {})

    def within(
        self, queries: Vectors, bounds: Array, most: int, mask: Mask | None, monitor: Monitor
    ) -> Hits:
        parts = []
        for part in self._verified(queries, 0, bounds, mask, monitor):
            if (most := most - len(part[0])) < 0:
                raise TooMany
            parts.append(part)
        query, rows, found = map(np.concatenate, zip(*parts, strict=True))
        return Hits(np.bincount(query, minlength=len(queries)), found, rows, {})

    def _verified(
        self, queries: Vectors, k: int, bounds: Array, mask: Mask | None, monitor: Monitor
    ) -> Iterator[_Pairs]:
        """The pairs within the bounds and their keys, for some whole queries at a time. With a `k`,
        those that k others surely beat may be left out."""
        pool, first, metric = list[_Pairs](), 0, self._metric
        singly = keys.Pairs(queries, self._rows, metric, monitor)
        for stop, candidates in self._candidates(queries, k, bounds, mask, monitor):
            pool.append(candidates)
            if stop < len(queries) and max(stop - first, sum(len(p[0]) for p in pool)) < POOL:
                continue
            query, rows, shared = map(np.concatenate, zip(*pool, strict=True))
            pool, first = [], stop
            with monitor.span("verify"), np.errstate(all="ignore"):
                sizes = queries.sizes[query], self._sizes[rows]
                odd = np.flatnonzero(np.isnan(shared))
                shared[odd] = singly.products(query[odd], rows[odd])
                found, odd = keys.from_shared(shared, *sizes, metric)
                found[odd] = singly.direct(query[odd], rows[odd])
            kept = found <= bounds[query]
            yield query[kept], rows[kept], found[kept]

    def _candidates(
        self, queries: Vectors, k: int, bounds: Array, mask: Mask | None, monitor: Monitor
    ) -> Iterator[tuple[int, _Pairs]]:
        """For each table, how many queries are done; and pairs, with what they share or NaN."""
        overlap, passing = self._overlap, None if mask is None else mask.rows()
        sizes = self._sizes if passing is None else self._sizes[passing]
        narrow = overlap.narrowed(queries.rows)
        terms = overlap.terms(narrow)
        with np.errstate(all="ignore"):
            least, row_terms = self._least(queries.sizes, bounds), self._row_terms(sizes)
        for some in runs(np.maximum(terms, max(len(self._rows), TABLE // POOL)), TABLE):
            with monitor.span("screen"), np.errstate(all="ignore"):
                batch = narrow[some]
                # A radius search runs on BLAS's own threads, which stall on a busy machine.
                rough = k > 0 and overlap.repays(batch, k)
                table = overlap.rough(batch) if rough else overlap.exact(batch)
                table = table if passing is None else table.take(passing, axis=1)
                scores, reached = self._scores(table, row_terms), least[some]
                if 0 < k < len(sizes):
                    reached = np.maximum(reached, _reached(scores, k))
                error = overlap.error(batch) if rough else 0
                thresholds = reached - self._slack(queries[some], reached, error)
                # A NaN, from an overflow or from a slack without end, excludes nothing.
                kept = ~(scores < thresholds[:, None])
                if k and not rough and self._metric in ("cosine", "inner_product"):
                    _drop_strangers(kept, table, np.flatnonzero(thresholds <= 0), k)
                query, place = np.divmod(pairs := np.flatnonzero(kept), len(sizes))
                rows = place if passing is None else passing[place]
                shared = (
                    self._summed_again(batch, query, rows, k) if rough else table.ravel()[pairs]
                )
            yield some.stop, (query + some.start, rows, shared)
            monitor.step()

    def _summed_again(self, batch: SparseRows, query: Array, rows: Array, k: int) -> Array:
        """For the queries with many candidates. The others' are left to be summed pair by pair."""
        shared = np.full(len(query), np.nan)
        crowded = np.bincount(query, minlength=len(batch)) > 2 * k + len(self._rows) // _FOLDED
        if (theirs := crowded[query]).any():
            table = self._overlap.exact(batch[np.flatnonzero(crowded)])
            shared[theirs] = table[(crowded.cumsum() - 1)[query[theirs]], rows[theirs]]
        return shared

    def _row_terms(self, sizes: Array) -> Array:
        return np.where(sizes == 0, 0, sizes**-0.5) if self._metric == "cosine" else sizes / 2

    def _scores(self, shared: Array, row_terms: Array) -> Array:
        """Larger is nearer."""
        if self._metric == "inner_product":
            return shared
        return shared * row_terms if self._metric == "cosine" else shared - row_terms

    def _least(self, sizes: Array, bounds: Array) -> Array:
        """The score of a row whose key is the bound, but for rounding."""
        if self._metric == "inner_product":
            return -bounds
        if self._metric == "cosine":
            return (1 - bounds) * np.sqrt(sizes)
        return (sizes - (bounds * bounds if self._metric == "euclidean" else bounds)) / 2

    def _slack(self, queries: Vectors, scores: Array, error: Array) -> Array:
        """A row that falls short of a score by more has a larger key than any that reaches it."""
        scale = np.sqrt(queries.sizes) if self._metric == "cosine" else queries.sizes
        if self._metric == "inner_product":  # Squares that have underflowed count for `LEAST`.
            scale = np.sqrt((queries.sizes + keys.LEAST) * (self._largest + keys.LEAST))
        error = error + (queries.rows.counts + self._longest + 16) * 2.0**-51
        slack = 16 * error * (scale + np.abs(scores))
        tame = np.maximum(queries.sizes, self._largest) <= keys.MOST
        return np.where(tame, slack + 2.0**-900, np.inf)


def _reached(scores: Array, k: int) -> Array:
    """A score that k rows reach, for each query."""
    folds = max(1, scores.shape[1] // max(8 * k, _FOLDED))
    width = scores.shape[1] // folds
    folded = scores[:, : folds * width].reshape(len(scores), folds, width).max(axis=1)
    return np.partition(folded, -k, axis=1)[:, -k]


def _drop_strangers(kept: Array, table: Array, queries: Array, k: int) -> None:
    """Rows that share nothing with a query all tie, so only the first k of them can count."""
    met = table[queries] != 0
    kept[queries] &= met | (np.arange(met.shape[1]) < k + np.count_nonzero(met, axis=1)[:, None])


def _leading(query: Array, found: Array, k: int) -> Array:
    """Which pairs are worth sorting. Of a long list, as when most rows tie, only the best k are."""
    kept, edges = np.ones(len(query), bool), offsets_of(np.bincount(query - query[:1]))
    for number in np.flatnonzero(np.diff(edges) > 2 * k + _FOLDED):
        some = slice(edges[number], edges[number + 1])
        kth = np.partition(found[some], k - 1)[k - 1]
        kept[some] = found[some] < kth
        kept[some.start + np.flatnonzero(found[some] == kth)[:k]] = True
    return kept
