"""Asking for the rows that pass a filter, rather than for the nearest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.arrow import ID, POSITION
from mgknn.search.block import Block


@dataclass(frozen=True)
class Selected:
    """How many rows passed, and those that were asked for. It is always on the host."""

    count: int = 0
    #: Its table has their positions, and the columns that their segments have. Its rows have no
    #: width unless vectors were asked for. None if there are no rows, or only a count was wanted.
    block: Block | None = None

    @property
    def positions(self) -> Array:
        return (
            np.empty(0, np.int64) if self.block is None else self.block.table[POSITION].to_numpy()
        )

    def map(self, function: Callable[[Array], Array]) -> Selected:
        return self

    def like(self, model: Array) -> Selected:
        return self


@dataclass(frozen=True)
class Selection:
    """It travels and is merged as a search is, with one query that means nothing."""

    #: With none, the rows are only counted.
    columns: tuple[str, ...] = ()
    #: So many rows, the first in the order of their ids. Otherwise all, by position.
    limit: int | None = None
    per_query = 1

    def first(self, table: arrow.Table) -> Array:
        """The numbers of the rows that `limit` leaves, in their order."""
        import pyarrow.compute as pc

        key = ID if ID in table.column_names else POSITION
        return pc.select_k_unstable(table, self.limit, [(key, "ascending")]).to_numpy()

    def merge(self, parts: Sequence[Selected]) -> Selected:
        count = sum(part.count for part in parts)
        if not (blocks := [part.block for part in parts if part.block is not None]):
            return Selected(count)
        block = Block.concatenate(sorted(blocks, key=lambda each: each.table[POSITION][0].as_py()))
        whole = Selected(count, block)
        if self.limit is not None:
            order = self.first(block.table)
        elif (np.diff(positions := whole.positions) < 0).any():
            order = np.argsort(positions, kind="stable")
        else:
            return whole
        return Selected(count, Block(block.rows[order], {}, block.table.take(order)))

    def join(self, parts: Sequence[Selected]) -> Selected:
        return parts[0]

    def gather(self, parts: Iterable[tuple[int, Selected]], total: int) -> Selected:
        return self.join([part for _, part in parts])
