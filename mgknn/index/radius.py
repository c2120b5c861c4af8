"""Radius search in batches, so that no process meets more hits than it has room for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.utils import format_bytes

from mgknn import settings
from mgknn.arrays import Array, to_host
from mgknn.index import memory
from mgknn.index.shards import Rows
from mgknn.inputs.dataset import Description
from mgknn.progress import Progress
from mgknn.search.block import bytes_a_row
from mgknn.search.hits import Hits
from mgknn.search.query_types import Within
from mgknn.search.sparse_rows import in_form

#: Most queries in a batch, and most bytes of them: a batch is one message to the workers.
BATCH = 16384
_QUERY_BYTES = 2**25
#: A batch of several queries whose hits pass this many bytes is dropped, and asked in smaller ones.
BATCH_BYTES = 2**26
#: A result is copied as it is put together, so it may take only this share of the free memory.
_SHARE = 1 / 3


@dataclass(frozen=True)
class Radius:
    #: The largest key of a hit: one for all queries, or an array with one for each.
    bounds: Any
    n_rows: int
    hit_bytes: int
    #: The setting ``mgknn.result-size``, as the caller had it.
    limit: int
    #: Whether the rows are sparse. If not, sparse queries are made dense batch by batch.
    sparse: bool = False

    @classmethod
    def resolve(cls, radius: Any, products: bool, described: Description) -> Radius:
        given = np.asarray(to_host(radius))
        if given.dtype.kind not in "iuf" or given.ndim > 1:
            raise TypeError(f"radius must be a number, or one number a query, not {radius!r}.")
        if np.isnan(given).any() or (not products and (given < 0).any()):
            raise ValueError(f"radius must not be negative or NaN, but is {radius!r}.")
        bounds: Any = given.astype(np.float64) * (-1 if products else 1)
        size, limit = memory.hit_bytes(described), settings.size("result-size")
        bounds = bounds if given.ndim else float(bounds)
        return cls(bounds, described.n_rows, size, limit, described.sparse)

    def __getitem__(self, queries: slice | Array) -> Radius:
        return replace(self, bounds=self.bounds[queries]) if np.ndim(self.bounds) else self

    def room(self) -> int:
        """How many hits this process can keep."""
        return int(min(self.limit, _SHARE * memory.free())) // self.hit_bytes

    def refusal(self, room: int) -> ValueError:
        by_setting = room == self.limit // self.hit_bytes
        cause = "the setting mgknn.result-size" if by_setting else "the free memory"
        return ValueError(
            f"The result is too large: there are more than {room:,} neighbours within the radius "
            f"({format_bytes(room * self.hit_bytes)}), the most that {cause} allows. Use a "
            "smaller radius, or fewer queries at a time, or a Dask array of queries in smaller "
            "partitions."
        )

    def batches(
        self, rows: Rows, queries: Array, kept: bool, progress: Progress
    ) -> Iterator[tuple[int, Hits]]:
        """Each batch's first query and its hits, in order. `kept` hits count towards the limit."""
        room = left = self.room()
        usual = max(1, BATCH_BYTES // self.hit_bytes)
        each = 2 * bytes_a_row(queries) if self.sparse else 8 * queries.shape[1]
        longest = max(1, min(BATCH, _QUERY_BYTES // (each + 8)))
        start, size = 0, max(256, usual // max(1, self.n_rows))
        while start < len(queries):
            stop = min(len(queries), start + min(size, longest))
            batch, bounds = in_form(queries[start:stop], self.sparse), self[start:stop].bounds
            if np.ndim(bounds):
                batch, bounds = Within.with_bounds(batch, bounds), None
            most = left if len(batch) == 1 else min(left, usual)
            progress.narrow(start, stop, len(queries))
            found = rows.search(batch, Within(bounds, most), progress)
            if found.whole:
                left -= len(found.keys) * kept
                yield start, found.in_order(progress)
                half_full = len(batch) * min(usual, room) // (2 * len(found.keys) + 1)
                start, size = stop, max(1, min(8 * len(batch), half_full))
            elif len(batch) == 1 or (kept and most == left):
                raise self.refusal(room)
            else:
                size = max(1, len(batch) // 8)
