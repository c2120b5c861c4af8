"""Sparse rows, in a form that goes wherever a matrix on the host does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from mgknn.arrays import Array, to_host

#: Columns are numbered in int32.
MOST_COLUMNS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed sparse rows on the host. Each row's columns ascend, and no value is zero."""

    #: int64, from 0: where each row's entries begin, and where the last one's end.
    offsets: Array
    #: int32.
    columns: Array
    values: Array
    width: int

    @classmethod
    def of(cls, matrix: Array) -> SparseRows:
        """From these, or from a dense matrix."""
        if isinstance(matrix, SparseRows):
            return matrix
        stored = (matrix := to_host(matrix)) != 0
        columns = np.broadcast_to(np.arange(matrix.shape[1], dtype=np.int32), matrix.shape)
        return cls(offsets_of(stored.sum(axis=1)), columns[stored], matrix[stored], matrix.shape[1])

    @classmethod
    def none(cls, width: int, dtype: Any) -> SparseRows:
        return cls(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, dtype), width)

    @classmethod
    def from_scipy(cls, csr: Any) -> SparseRows:
        """It may share the memory of `csr`, and is only as sound as that is."""
        offsets, columns = csr.indptr.astype(np.int64), np.ascontiguousarray(csr.indices, np.int32)
        values = np.ascontiguousarray(csr.data)
        return cls(offsets, columns, values, csr.shape[1]).where(values != 0)

    def to_scipy(self) -> Any:
        """It shares memory, and so is not to be changed."""
        from scipy.sparse import csr_array

        # SciPy would otherwise widen the columns to match.
        offsets = self.offsets.astype(np.int32) if len(self.values) < 2**31 else self.offsets
        return csr_array((self.values, self.columns, offsets), self.shape)

    def to_dense(self) -> Array:
        dense = np.zeros(self.shape, self.dtype)
        dense[self.owners, self.columns] = self.values
        return dense

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.offsets, self.columns, self.values

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def __sizeof__(self) -> int:
        """Lets Dask's scheduler and its spilling see the values."""
        return self.nbytes

    @property
    def counts(self) -> Array:
        """Of each row's entries."""
        return np.diff(self.offsets)

    @property
    def owners(self) -> Array:
        """The row of each entry."""
        return np.arange(len(self)).repeat(self.counts)

    def locate(self, entry: int) -> tuple[int, int]:
        """Its row and column."""
        return int(np.searchsorted(self.offsets, entry, "right")) - 1, int(self.columns[entry])

    def is_sound(self) -> bool:
        """Whether the offsets and columns are as they should be. Compiled code relies on it."""
        offsets, columns, count = self.offsets, self.columns, len(self.values)
        if offsets[0] or not offsets[-1] == len(columns) == count:
            return False
        if (offsets[1:] < offsets[:-1]).any():
            return False
        ascending = np.ones(count + 1, bool)
        ascending[1:-1], ascending[offsets] = columns[1:] > columns[:-1], True
        inside = not count or (columns.min() >= 0 and columns.max() < self.width)
        return bool(inside and ascending.all())

    def sums(self, terms: Array) -> Array:
        """Of one float64 term an entry, added up for each row strictly from left to right."""
        return np.bincount(self.owners, terms, len(self)).astype(np.float64, copy=False)

    def where(self, kept: Array) -> SparseRows:
        """With only some of the entries."""
        if kept.all():
            return self
        offsets = offsets_of(kept)[self.offsets]
        return SparseRows(offsets, self.columns[kept], self.values[kept], self.width)

    def astype(self, dtype: Any) -> SparseRows:
        if dtype == self.dtype:
            return self
        values = self.values.astype(dtype)
        return replace(self, values=values).where(values != 0)

    def copy(self) -> SparseRows:
        return SparseRows(self.offsets.copy(), self.columns.copy(), self.values.copy(), self.width)

    def take(self, rows: Array, axis: int = 0) -> SparseRows:
        starts = self.offsets[rows]
        offsets = offsets_of(counts := self.offsets[1:][rows] - starts)
        entries = (starts - offsets[:-1]).repeat(counts) + np.arange(offsets[-1])
        return SparseRows(offsets, self.columns[entries], self.values[entries], self.width)

    def __getitem__(self, rows: slice | Array) -> SparseRows:
        """Successive rows share memory."""
        if not isinstance(rows, slice):
            return self.take(rows)
        start, stop, _ = rows.indices(len(self))
        offsets = self.offsets[start : max(start, stop) + 1]
        some = slice(offsets[0], offsets[-1])
        return SparseRows(offsets - offsets[0], self.columns[some], self.values[some], self.width)

    def with_column(self, column: Array) -> SparseRows:
        """One wider, and in float64. That column's zeros are stored, for `without_column`."""
        ends, values = self.offsets[1:], self.values.astype(np.float64)
        columns, values = np.insert(self.columns, ends, self.width), np.insert(values, ends, column)
        return SparseRows(offsets_of(self.counts + 1), columns, values, self.width + 1)

    def without_column(self) -> tuple[SparseRows, Array]:
        rest = self.where(self.columns < self.width - 1)
        return replace(rest, width=self.width - 1), self.values[self.offsets[1:] - 1]

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("This takes only dense rows, but these are sparse.")

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        """NumPy joins and splits them by rows. What is joined to them becomes sparse."""
        if function is np.array_split and not options:
            edges = np.arange(arguments[1] + 1) * len(self) // arguments[1]
            return [self[start:stop] for start, stop in pairwise(edges)]
        if function is np.concatenate and len(arguments) == 1 and options.keys() <= {"dtype"}:
            return _joined([*map(SparseRows.of, arguments[0])], options.get("dtype"))
        return NotImplemented


def _joined(parts: Sequence[SparseRows], dtype: Any) -> SparseRows:
    return SparseRows(
        offsets_of(np.concatenate([part.counts for part in parts])),
        np.concatenate([part.columns for part in parts]),
        np.concatenate([part.values for part in parts], dtype=dtype),
        parts[0].width,
    )


def is_sparse(rows: object) -> bool:
    return type(rows) is SparseRows


def in_form(rows: Array, sparse: bool) -> Array:
    """Sparse or dense, as asked."""
    if sparse:
        return SparseRows.of(rows)
    return rows.to_dense() if is_sparse(rows) else rows


def offsets_of(counts: Array) -> Array:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def runs(costs: Array, most: float) -> Iterator[slice]:
    """Successive items, as many at a time as cost at `most` so much, but at least one."""
    totals, start = offsets_of(costs), 0
    while start < len(costs):
        stop = int(np.searchsorted(totals, totals[start] + most, "right")) - 1
        yield slice(start, start := max(stop, start + 1))
