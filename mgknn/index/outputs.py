"""The forms that a result takes, and how each is put together from batches of queries."""

from __future__ import annotations

import math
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
    #: The least that each entry takes outside the array, if it is an object of its own.
    object_bytes: int = 0

    @property
    def numeric(self) -> bool:
        """Whether it is one array of numbers, which goes to the queries' device."""
        return not self.holds_hits and np.dtype(self.dtype).kind in "biuf"

    def query_bytes(self, k: int) -> int:
        """What one query's part takes. `k` is 0 if the number of neighbours is not known."""
        return math.prod(self.shape) * (int(np.dtype(self.dtype).itemsize) + self.object_bytes)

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

    def query_bytes(self, k: int) -> int:
        """A value and a column for each neighbour, and the int32 column that SciPy makes."""
        return 20 * k

    def assemble(self, parts: Sequence[Any], model: Array) -> Any:
        from scipy.sparse import csr_array, csr_matrix

        parts = parts or [(np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64))]
        joined = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        # SciPy sorts in place, and what came in a message may be read-only.
        values, columns, counts = (np.require(array, requirements=["A", "W"]) for array in joined)
        offsets = np.concatenate([[0], counts.cumsum()])
        graph = csr_array((values, columns, offsets), (len(counts), *self.shape))
        return graph if self.as_array else csr_matrix(graph)


def filled(whole: Any, part: Any, start: int, stop: int, total: int) -> Any:
    """`whole` with the part of queries `start` to `stop` in it, where each has as many entries.

    The first part makes `whole`, for `total` queries. Joining parts would take twice the memory.
    """
    if isinstance(part, list | tuple):
        pairs = zip(whole or [None] * len(part), part, strict=True)
        return [filled(into, each, start, stop, total) for into, each in pairs]
    per_query = len(part) // (stop - start)
    with beside(part):
        if whole is None:
            whole = namespace(part).empty((total * per_query, *part.shape[1:]), part.dtype)
        whole[start * per_query : stop * per_query] = part
    return whole


def _numbers_like(array: Array, model: Array) -> Array:
    """Only numbers can be on the GPU."""
    return like(array, model) if array.dtype.kind in "biuf" else array
