"""A searcher as one search sees it: only some of its rows, at positions that may have gaps."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

from mgknn.arrays import Array, like, to_host
from mgknn.search.hits import Hits
from mgknn.search.mask import Mask, Positions
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.searcher import Searcher

__all__ = ["Positions", "View"]

#: Passing rows are gathered into a searcher of their own only up to this share of the block.
MOST_GATHERED = 1 / 4


@dataclass(frozen=True)
class _Gathered:
    searcher: Searcher
    #: Where its rows were in their block.
    rows: Positions

    @property
    def nbytes(self) -> int:
        return self.searcher.nbytes + self.rows.nbytes


@dataclass(frozen=True)
class View:
    """Its results have no payload. Without `positions`, its rows are numbered from 0."""

    searcher: Searcher
    mask: Mask | None = None
    positions: Positions | None = None

    def __len__(self) -> int:
        return len(self.searcher.block) if self.mask is None else self.mask.count

    @property
    def rows_on_gpu(self) -> Array | None:
        return self.searcher.rows_on_gpu

    def narrowed(self, n_queries: int, monitor: Monitor) -> View:
        """The same rows, in the form that is the quickest for so many queries. It is not empty."""
        searcher, mask, positions = self.searcher, self.mask, self.positions
        if mask is None or mask.count == mask.n_rows:
            return View(searcher, None, positions)
        if (gathered := _gathered(searcher, mask, n_queries, monitor)) is None:
            return self
        rows = gathered.rows
        if positions is not None:
            rows = mask.derived(positions, lambda: Positions(positions.array[gathered.rows.array]))
        return View(gathered.searcher, None, rows)

    def search(
        self, queries: Array, k: int, monitor: Monitor, bounds: Array | None = None
    ) -> Neighbors:
        found = self.searcher.search(queries, k, monitor, bounds, self.mask)
        return replace(found, positions=self._placed(found.positions), payload={})

    def within(self, queries: Array, bounds: Array, most: int, monitor: Monitor) -> Hits:
        found = self.searcher.within(queries, bounds, most, monitor, self.mask)
        return replace(found, positions=self._placed(found.positions), payload={})

    def _placed(self, rows: Array) -> Array:
        if self.positions is None:
            return rows
        # A query that is about to be refused for a NaN has no rows.
        return like(self.positions.array.take(to_host(rows), mode="clip"), rows)


def _gathered(searcher: Searcher, mask: Mask, n_queries: int, monitor: Monitor) -> _Gathered | None:
    """Made once the searches without it have lost as much time as making it takes."""

    def gather() -> _Gathered:
        return _Gathered(searcher.gather(rows := mask.rows(), monitor), Positions(rows))

    gathered: _Gathered | None = mask.find(searcher)
    if gathered or mask.count > MOST_GATHERED * mask.n_rows:
        return gathered
    if mask.pay(searcher.gain(mask.count, n_queries)):
        try:
            with suppress(MemoryError):
                gathered = mask.derived(searcher, gather)
        finally:
            mask.pay_again()
    return gathered
