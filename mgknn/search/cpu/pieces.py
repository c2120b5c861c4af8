"""Cutting up the work of the screens that keep each row as a column."""

from __future__ import annotations

from collections.abc import Iterator

from mgknn.arrays import Array


def columns_at(matrix: Array, slots: slice | Array) -> Array:
    """A view for a slice, and otherwise a copy in C order."""
    return matrix[:, slots] if isinstance(slots, slice) else matrix.take(slots, 1)


def pieces(n_queries: int, n_rows: int, pairs: int) -> Iterator[tuple[slice, slice]]:
    """Queries and rows that make up to so many `pairs`. All queries meet the same rows in turn."""
    across = min(n_rows, pairs)
    for start in range(0, n_rows, across):
        for first in range(0, n_queries, down := pairs // across):
            yield slice(first, first + down), slice(start, start + across)
