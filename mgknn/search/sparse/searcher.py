"""Exact search of sparse rows, piece by piece, on either kind of device."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, Protocol

import numpy as np

from mgknn.arrays import Array
from mgknn.search.block import Block
from mgknn.search.footprint import sparse_bytes
from mgknn.search.hits import Hits, unite
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.sparse.keys import Vectors
from mgknn.search.sparse_rows import SparseRows, runs

#: What gathering costs beside the rows, counted in rows.
_PRICE = 256


class Piece(Protocol):
    """Some successive rows, ready to be searched. What goes in and comes out is on the host."""

    #: The most rows in one, and about the most values.
    most_rows: ClassVar[int]
    most_values: ClassVar[int]
    #: Preparing a row costs as much as searching it for so many queries.
    price_in_queries: ClassVar[int]

    def __init__(self, rows: SparseRows, metric: str, monitor: Monitor) -> None: ...

    def nearest(
        self, queries: Vectors, k: int, bounds: Array, mask: Mask | None, monitor: Monitor
    ) -> Neighbors:
        """As `Searcher.search`, with no payload. At least `k` rows pass."""

    def within(
        self, queries: Vectors, bounds: Array, most: int, mask: Mask | None, monitor: Monitor
    ) -> Hits:
        """As `Searcher.within`, with no payload."""


class SparseSearcher:
    """Its block stays on the host. Queries may be sparse or dense."""

    rows_on_gpu = None

    def __init__(self, block: Block, metric: Metric, kind: type[Piece], monitor: Monitor) -> None:
        self.block, self._metric, self._kind = block, metric, kind
        self.answered: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._pieces: list[tuple[slice, Piece]] = []
        costs = np.maximum(block.rows.counts, kind.most_values // kind.most_rows)
        for span in runs(costs, kind.most_values):
            with monitor.slow_step():
                self._pieces.append((span, kind(block.rows[span], metric.name, monitor)))
            monitor.progress(span.stop, len(block))
            monitor.step()

    @property
    def nbytes(self) -> int:
        rows = self.block.rows
        return int(rows.nbytes) + sparse_bytes(len(rows), len(rows.values))

    def gather(self, rows: Array, monitor: Monitor) -> SparseSearcher:
        with monitor.slow_step():
            block = Block(self.block.rows.take(rows))
        gathered = SparseSearcher(block, self._metric, self._kind, monitor)
        gathered.answered, gathered._counting = self.answered, self._counting
        return gathered

    def gain(self, n_rows: int, n_queries: int) -> float:
        saved = n_queries * (len(self.block) - n_rows)
        return saved / (self._kind.price_in_queries * (n_rows + _PRICE))

    def search(
        self,
        queries: Array,
        k: int,
        monitor: Monitor,
        bounds: Array | None = None,
        mask: Mask | None = None,
    ) -> Neighbors:
        asked, best = self._asked(queries), list[Neighbors]()
        bounds = np.full(len(asked), np.inf) if bounds is None else bounds
        for start, piece, part, count in self._passing(mask, monitor):
            found = piece.nearest(asked, min(k, count), bounds, part, monitor)
            both = concatenate([*best, found.shifted(start)], axis=1)
            # Each part is sorted and later rows come last, so a stable sort keeps ties in order.
            best = [
                both.take(np.argsort(both.keys, axis=1, kind="stable")[:, :k]) if best else both
            ]
            if best[0].width == k:
                bounds = np.minimum(bounds, best[0].keys[:, -1])
        return Neighbors.within(self.block, best[0].keys, best[0].positions).like(queries)

    def within(
        self, queries: Array, bounds: Array, most: int, monitor: Monitor, mask: Mask | None = None
    ) -> Hits:
        asked, parts = self._asked(queries), []
        for start, piece, part, _ in self._passing(mask, monitor):
            parts.append(piece.within(asked, bounds, most, part, monitor).shifted(start))
            most -= len(parts[-1].keys)
        found = unite(parts)
        return Hits.within(self.block, found.counts, found.keys, found.positions)

    def _asked(self, queries: Array) -> Vectors:
        with self._counting:
            self.answered["sparse"] += len(queries)
        return Vectors.of(SparseRows.of(queries), self._metric.name)

    def _passing(
        self, mask: Mask | None, monitor: Monitor
    ) -> Iterator[tuple[int, Piece, Mask | None, int]]:
        """Each piece that has rows which pass: its first row, its part of the mask, their count."""
        for span, piece in self._pieces:
            part = None if mask is None else mask[span]
            if count := span.stop - span.start if part is None else part.count:
                yield span.start, piece, part, count
            monitor.progress(span.stop, len(self.block))
