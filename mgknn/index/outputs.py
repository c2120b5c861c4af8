"""The forms that a result takes, and how each is put together from batches of queries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mgknn.arrays import Array, beside, like, namespace


@dataclass(frozen=True)
class Output:
    """An array, by the shape and type of one query's part of it."""

    shape: tuple[int, ...]
    dtype: Any
    #: Whether it grows with the number of neighbours found.
    holds_hits: ClassVar[bool] = False

    def assemble(self, parts: Sequence[Any], model: Array) -> Any:
        """In the kind of `model`."""
        if not parts:
            parts = [np.empty((0, *self.shape), self.dtype)]
        if len(parts) == 1:
            return _numbers_like(parts[0], model)
        with beside(parts[0]):
            return _numbers_like(namespace(parts[0]).concatenate(parts), model)


@dataclass(frozen=True)
class Ragged(Output):
    """An object array that holds one array a query. A part is flat values, and their counts."""

    shape: tuple[int, ...] = ()
    dtype: Any = object
    holds_hits = True

    def assemble(self, parts: Sequence[Any], model: Array) -> Any:
        result, query = np.empty(sum(len(counts) for _, counts in parts), object), 0
        for values, counts in parts:
            values, start = _numbers_like(values, model), 0
            for stop in counts.cumsum().tolist():
                result[query] = values[start:stop]
                query, start = query + 1, stop
        return result


@dataclass(frozen=True)
class Graph(Output):
    """A SciPy CSR matrix, one row a query. A part is flat values, their columns and counts."""

    dtype: Any = np.float64
    #: Whether it is a ``csr_array``, rather than a ``csr_matrix``.
    as_array: bool = False
    holds_hits = True

    def assemble(self, parts: Sequence[Any], model: Array) -> Any:
        from scipy.sparse import csr_array, csr_matrix

        nothing = np.empty(0), np.empty(0, np.int64), np.zeros(1, np.int64)
        values, columns, counts = map(np.concatenate, zip(nothing, *parts, strict=True))
        graph = csr_array((values, columns, counts.cumsum()), (len(counts) - 1, *self.shape))
        return graph if self.as_array else csr_matrix(graph)


def _numbers_like(array: Array, model: Array) -> Array:
    """Only numbers can be on the GPU."""
    return like(array, model) if array.dtype.kind in "biuf" else array
