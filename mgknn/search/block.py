"""Rows with their payload columns, and their ids and attributes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array, namespace
from mgknn.search.sparse_rows import is_sparse


@dataclass(frozen=True)
class Block:
    """Finite rows, C-ordered or `SparseRows`, and named columns (labels, targets) beside them."""

    rows: Array
    payload: dict[str, Array] = field(default_factory=dict)
    #: An Arrow table of the rows' ids, attributes and positions, as far as they have any. It stays
    #: on the host, and no searcher looks at it.
    table: Any = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> Block:
        part = self.map(lambda array: array[rows])
        return part if self.table is None else replace(part, table=self.table[rows])

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.rows, self.payload, arrow.Packed(self.table))

    @property
    def arrays(self) -> list[Array]:
        return [self.rows, *self.payload.values()]

    def map(self, function: Callable[[Array], Array]) -> Block:
        payload = {name: function(column) for name, column in self.payload.items()}
        return Block(function(self.rows), payload, self.table)

    @staticmethod
    def concatenate(blocks: Sequence[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        join = namespace(blocks[0].rows).concatenate
        payload = {name: join([b.payload[name] for b in blocks]) for name in blocks[0].payload}
        table = arrow.concatenate([(block.table, len(block)) for block in blocks])
        return Block(join([block.rows for block in blocks]), payload, table)


def bytes_a_row(rows: Array) -> int:
    """Of a matrix; on average, if it is sparse."""
    if is_sparse(rows):
        return -(-int(rows.nbytes) // max(1, len(rows)))
    return int(math.prod(rows.shape[1:]) * rows.dtype.itemsize)


class Chain:
    """Successive matrices on the host, read as one by ranges of rows, with no copy of the whole."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]
        self.shape, self.dtype = (self._starts[-1], parts[0].shape[1]), parts[0].dtype

    def __len__(self) -> int:
        return self._starts[-1]

    def take(self, rows: Array, axis: int = 0) -> Array:
        """Ascending rows."""
        shares = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        pieces = zip(self._parts, shares, self._starts, strict=False)
        return np.concatenate([part.take(some - first, axis) for part, some, first in pieces])

    def __getitem__(self, rows: int | slice) -> Array:
        if not isinstance(rows, slice):
            return self[rows : rows + 1][0]
        start, stop, _ = rows.indices(len(self))
        pieces = [
            part[max(0, start - first) : stop - first]
            for part, first in zip(self._parts, self._starts, strict=False)
            if first < stop and start < first + len(part)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([self._parts[0][:0], *pieces])
