"""Hamming search of 64-bit integers, through codes that float64 tells apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array, like, to_host
from mgknn.search.block import Block
from mgknn.search.hits import Hits
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.searcher import Searcher

#: float64 holds every integer up to this.
_EXACT = 2**53
#: The code of a query's value that no row has.
_ABSENT = -0.5


def is_coded(dtype: np.dtype[Any]) -> bool:
    """Whether rows of that type are searched by their codes. Only hamming keeps them so."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def _beyond(values: Array) -> Array:
    return (values > _EXACT) | (values < -_EXACT)


@dataclass(frozen=True, eq=False)
class CodedSearcher:
    """A small value is its own code. That of a large one is its rank among the block's, plus ½.

    Its block stays on the host.
    """

    block: Block
    #: The distinct large values, ascending; and a searcher of the rows' codes.
    large: Array
    codes: Searcher
    rows_on_gpu = None

    @staticmethod
    def of(block: Block, open_codes: Callable[[Block], Searcher], monitor: Monitor) -> Searcher:
        rows = block.rows
        with monitor.slow_step():
            large, ranks = np.unique(rows[(beyond := _beyond(rows))], return_inverse=True)
            narrow = np.result_type(*map(np.min_scalar_type, (rows.min(), rows.max())))
            codes = rows.astype(narrow if narrow.itemsize < 8 else np.float64)
            codes[beyond] = ranks + 0.5
        return CodedSearcher(block, large, open_codes(Block(codes, block.payload)))

    @property
    def answered(self) -> Counter[str]:
        return self.codes.answered

    @property
    def nbytes(self) -> int:
        return int(self.block.rows.nbytes + self.large.nbytes) + self.codes.nbytes

    def gather(self, rows: Array, monitor: Monitor) -> Searcher:
        with monitor.slow_step():
            block = Block(self.block.rows.take(rows, axis=0))
        return replace(self, block=block, codes=self.codes.gather(rows, monitor))

    def gain(self, n_rows: int, n_queries: int) -> float:
        return self.codes.gain(n_rows, n_queries)

    def search(
        self,
        queries: Array,
        k: int,
        monitor: Monitor,
        bounds: Array | None = None,
        mask: Mask | None = None,
    ) -> Neighbors:
        return self.codes.search(self._coded(queries), k, monitor, bounds, mask)

    def within(
        self, queries: Array, bounds: Array, most: int, monitor: Monitor, mask: Mask | None = None
    ) -> Hits:
        return self.codes.within(self._coded(queries), bounds, most, monitor, mask)

    def _coded(self, queries: Array) -> Array:
        given, dtype = to_host(queries), self.block.rows.dtype
        with np.errstate(invalid="ignore", over="ignore"):
            values = given.astype(dtype)
            held = (values == given) & (given < np.iinfo(dtype).max + 1)
        codes = np.where(held & ~(beyond := _beyond(values)), values, _ABSENT)
        if len(self.large):
            asked = values[(beyond := beyond & held)]
            ranks = self.large.searchsorted(asked)
            found = self.large.take(ranks, mode="clip") == asked
            codes[beyond] = np.where(found, ranks + 0.5, _ABSENT)
        return like(codes, queries)
