"""Asking for the nearest rows with their columns, which spares a small search a round trip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.arrow import POSITION, VECTOR
from mgknn.filters.tree import Filter
from mgknn.live import lookup
from mgknn.live.selection import Selected, Selection
from mgknn.search.block import Block
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest

#: Most queries, and most neighbours of each, whose rows come with the search. Every worker of a
#: group sends its own, though only the nearest count.
_MOST = 64


@dataclass(frozen=True)
class Fetched:
    """It is always on the host."""

    neighbors: Neighbors
    #: Each row that is among the neighbours, once, by position.
    selected: Selected

    def map(self, function: Callable[[Array], Array]) -> Fetched:
        return _trimmed(self.neighbors.map(function), self.selected)

    def like(self, model: Array) -> Fetched:
        return self


def _trimmed(neighbors: Neighbors, selected: Selected) -> Fetched:
    if (block := selected.block) is None:
        return Fetched(neighbors, selected)
    wanted = np.unique(neighbors.positions)
    if len(wanted) < len(block):
        rows = block.table[POSITION].to_numpy().searchsorted(wanted)
        selected = Selected(len(rows), Block(block.rows[rows], {}, block.table.take(rows)))
    return Fetched(neighbors, selected)


@dataclass(frozen=True)
class Fetch:
    """It travels and is merged as a search is, but always as one batch."""

    nearest: Nearest
    selection: Selection

    @property
    def per_query(self) -> int:
        return self.nearest.k

    def is_small(self, n_queries: int) -> bool:
        return max(n_queries, self.nearest.k) <= _MOST and VECTOR not in self.selection.columns

    def in_two_steps(
        self, snapshot: Any, queries: Array, where: Filter | None, monitor: Any
    ) -> Fetched:
        found = snapshot.search(queries, self.nearest, where, monitor)
        return self.completed(found, lambda *asked: snapshot.select(*asked, monitor))

    def completed(
        self, found: Neighbors, select: Callable[[Selection, Filter], Selected]
    ) -> Fetched:
        """With the rows that the search has found, from the same version."""
        found = found.map(to_host)
        return Fetched(found, select(self.selection, lookup.at(np.unique(found.positions))))

    def merge(self, parts: Sequence[Fetched]) -> Fetched:
        return _trimmed(
            self.nearest.merge([part.neighbors for part in parts]),
            self.selection.merge([part.selected for part in parts]),
        )
