"""Finding a block's rows by their positions and by their ids, without looking at every row."""

from __future__ import annotations

import functools
import math
import threading
from typing import Any, NamedTuple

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


class Candidates(NamedTuple):
    #: Ascending, and with all those that pass.
    rows: Array
    #: Whether they all pass.
    exact: bool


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
            return positions[slice(*positions.searchsorted((start, start + self.n_rows)))] - start
        rows = np.searchsorted(self._stored, positions).clip(max=self.n_rows - 1)
        return rows[self._stored[rows] == positions]

    def candidates(self, where: Filter | None, start: int, monitor: Monitor) -> Candidates | None:
        """None if only a scan would tell."""
        match where:
            case And(parts):
                found = filter(None, (self.candidates(part, start, monitor) for part in parts))
                return next((Candidates(some.rows, False) for some in found), None)
            case OneOf(_, values, False) if not len(values):
                return Candidates(np.empty(0, np.int64), True)
            case OneOf(column, values, False) if column == ID and self.has(ID):
                return Candidates(self._with_ids(where, monitor), not _is_text(values))
            case OneOf(column, values, False) if column in (ID, POSITION):
                return Candidates(self.rows_at(values.to_numpy(), start), True)
            case Range() if math.isfinite((ends := extent(where))[0]):
                if self._stored is None:
                    first, last = (min(max(end - start, 0), self.n_rows) for end in ends)
                else:
                    first, last = self._stored.searchsorted(ends)
                return Candidates(np.arange(first, last), True)
        return None

    def _with_ids(self, where: OneOf, monitor: Monitor) -> Array:
        """And perhaps others, whose ids have the same hash."""
        assert self.table is not None
        if self._by_id is None:
            with monitor.slow_step(), self._sorting:
                if self._by_id is None:
                    order = np.argsort(keys := _keys(self.table[ID]))
                    self._by_id = keys[order], order
        (keys, order), wanted = self._by_id, _wanted(where)
        there = keys.take(first := keys.searchsorted(wanted), mode="clip") == wanted
        if not len(first := first[there]):
            return first
        counts = keys.searchsorted(wanted[there], "right") - first
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return np.sort(order[first.repeat(counts) + within])


def _is_text(ids: Any) -> bool:
    return "string" in str(ids.type)


@functools.lru_cache(maxsize=4)
def _wanted(where: OneOf) -> Array:
    """Each segment is asked for the same."""
    keys = np.sort(_keys(where.values))
    return keys[np.append(True, keys[1:] != keys[:-1])]


def _keys(ids: Any) -> Array:
    """Equal for equal ids, within one process."""
    if not _is_text(ids):
        return ids.to_numpy().astype(np.int64)
    pieces = (
        ids[at : at + _STEP].to_numpy(zero_copy_only=False) for at in range(0, len(ids), _STEP)
    )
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
