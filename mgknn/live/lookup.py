"""Finding a block's rows by their positions and by their ids, without looking at every row."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.arrow import ID, POSITION
from mgknn.filters.tree import And, Filter, OneOf, Range
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.search.view import Positions

#: Texts that are hashed in one step.
_STEP = 2**16


class Lookup:
    """Owns a block's table in one piece, and its ids in order once they have been asked for."""

    def __init__(self, block: Block) -> None:
        self.n_rows = len(block)
        self.table: arrow.Table | None = block.table and block.table.combine_chunks()
        self._names = set(self.table.column_names) if self.table else set()
        self._stored = (
            self.table[POSITION].to_numpy() if self.table and self.has(POSITION) else None
        )
        #: For a search, if the positions are not successive.
        self.renumbering = None if self._stored is None else Positions(self._stored)
        self._by_id: tuple[Array, Array] | None = None
        self._sorting = threading.Lock()

    def has(self, column: str) -> bool:
        return column in self._names

    def positions(self, start: int) -> range | Array:
        """`start` is that of the first row, unless the table says otherwise."""
        return range(start, start + self.n_rows) if self._stored is None else self._stored

    def positions_of(self, rows: Array, start: int) -> Array:
        return rows + start if self._stored is None else self._stored[rows]

    def rows_at(self, positions: Array, start: int) -> Array:
        """The rows that have any of these ascending positions."""
        if self._stored is None:
            return (
                positions[slice(*np.searchsorted(positions, [start, start + self.n_rows]))] - start
            )
        rows = np.searchsorted(self._stored, positions).clip(max=self.n_rows - 1)
        return rows[self._stored[rows] == positions]

    def candidates(self, where: Filter | None, start: int, monitor: Monitor) -> Array | None:
        """Ascending rows that include all those which pass; None if only a scan would tell."""
        match where:
            case And(parts):
                found = (self.candidates(part, start, monitor) for part in parts)
                return next((rows for rows in found if rows is not None), None)
            case OneOf(_, values, False) if not len(values):
                return np.empty(0, np.int64)
            case OneOf(column, values, False) if column == ID and self.has(ID):
                return self._with_ids(values, monitor)
            case OneOf(column, values, False) if column in (ID, POSITION):
                return self.rows_at(values.to_numpy(), start)
            case Range() if np.isfinite(ends := np.array(extent(where))).all():
                if self._stored is None:
                    return np.arange(*(ends.clip(start, start + self.n_rows) - start))
                return np.arange(*np.searchsorted(self._stored, ends))
        return None

    def _with_ids(self, ids: Any, monitor: Monitor) -> Array:
        """And perhaps others, whose ids have the same hash."""
        assert self.table is not None
        with monitor.slow_step(), self._sorting:
            if self._by_id is None:
                keys = _keys(self.table[ID])
                order = np.argsort(keys)
                self._by_id = keys[order], order
        (keys, order), wanted = self._by_id, np.sort(_keys(ids))
        first = np.searchsorted(keys, wanted)
        counts = np.searchsorted(keys, wanted, "right") - first
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return np.unique(order[first.repeat(counts) + within])


def _keys(ids: Any) -> Array:
    """Equal for equal ids, within one process."""
    import pyarrow as pa

    if pa.types.is_integer(ids.type):
        return ids.to_numpy().astype(np.int64)
    pieces = (ids[at : at + _STEP].to_pylist() for at in range(0, len(ids), _STEP))
    return np.concatenate([np.fromiter(map(hash, texts), np.int64, len(texts)) for texts in pieces])


def extent(where: Filter | None) -> tuple[float, float]:
    """No position below the first passes, nor any from the second on."""
    match where:
        case OneOf(column, values, False) if column == POSITION and len(values):
            return values[0].as_py(), values[-1].as_py() + 1
        case Range(column, ((">=", least), ("<", beyond))) if column == POSITION:
            return least.as_py(), beyond.as_py()
    return -np.inf, np.inf


def between(start: int, stop: int) -> Filter:
    """The positions from `start` up to `stop`, in the form that is looked up."""
    import pyarrow as pa

    return Range(POSITION, ((">=", pa.scalar(int(start))), ("<", pa.scalar(int(stop)))))


def at(positions: Array) -> Filter:
    import pyarrow as pa

    return OneOf(POSITION, pa.array(np.ravel(positions), pa.int64()))
