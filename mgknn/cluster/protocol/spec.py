"""What an index on a cluster is: values, which own nothing and never change."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.search.coded import is_coded
from mgknn.search.footprint import row_bytes, screening_bytes, sparse_bytes
from mgknn.search.metrics import Metric


@dataclass(frozen=True)
class Column:
    """The shape and type of one row of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: As `Description.stored`.
    stored: int | None = None

    @property
    def sparse(self) -> bool:
        return self.stored is not None

    @property
    def nbytes(self) -> int:
        return row_bytes(math.prod(self.shape), self.dtype.itemsize, self.stored)


@dataclass(frozen=True)
class Spec:
    """Rows on a cluster. They never change, and this goes along with every request.

    An index that changes has one for each of its large segments, and one with no shards for itself.
    """

    id: str
    metric: Metric
    device: str
    replicas: int
    n_rows: int
    n_shards: int
    rows: Column
    payload: Mapping[str, Column]
    #: The saved index or data that it was loaded from, if any.
    origin: str = ""

    def span(self, shard: int) -> tuple[int, int]:
        """A shard's first position and the one after its last. Sizes differ by one at most."""
        return shard * self.n_rows // self.n_shards, (shard + 1) * self.n_rows // self.n_shards

    def shard_of(self, position: int) -> int:
        return ((position + 1) * self.n_shards - 1) // self.n_rows

    def overlaps(self, rows: range) -> list[tuple[int, slice]]:
        """The shards that hold these positions, each with its part of them."""
        shards = range(self.shard_of(rows.start), self.shard_of(rows.stop - 1) + 1)
        return [
            (shard, slice(max(rows.start, start) - start, min(rows.stop, stop) - start))
            for shard, (start, stop) in zip(shards, map(self.span, shards), strict=True)
        ]

    @property
    def shard_rows(self) -> int:
        """In the largest shard."""
        return -(-self.n_rows // max(1, self.n_shards))

    @property
    def columns(self) -> list[Column]:
        return [self.rows, *self.payload.values()]

    @property
    def row_bytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def loaded_bytes(self, on_cpu: bool) -> int:
        """What one shard takes on its device."""
        extra = screening_bytes(self.metric, self.rows.shape[0], on_cpu)
        if self.rows.stored is not None:
            extra = sparse_bytes(1, self.rows.stored)
        elif on_cpu and is_coded(self.rows.dtype):
            extra += self.rows.nbytes
        return self.shard_rows * (self.row_bytes + extra)
