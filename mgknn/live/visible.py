"""The rows of some loaded blocks that one call sees: those that pass, and are not deleted."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from mgknn.arrays import Array, beside, to_host
from mgknn.arrow import ID, POSITION, VECTOR
from mgknn.filters.tree import Filter, evaluate
from mgknn.live.lookup import Candidates, Lookup
from mgknn.live.masks import Masks
from mgknn.live.selection import Selected, Selection
from mgknn.search.block import Block, bytes_a_row
from mgknn.search.monitor import Monitor
from mgknn.search.searcher import Searcher
from mgknn.search.view import View
from mgknn.storage.versions import Deletions

#: What has been worked out of each block. It goes with the block's searcher.
_known: WeakKeyDictionary[Searcher, tuple[Lookup, Masks]] = WeakKeyDictionary()
_learning = threading.Lock()


def _facts(searcher: Searcher) -> tuple[Lookup, Masks]:
    if (facts := _known.get(searcher)) is None:
        rows, lookup = searcher.block.rows, Lookup(searcher.block)
        with _learning:
            masks = Masks(lookup, bytes_a_row(rows))
            facts = _known.setdefault(searcher, (lookup, masks))
    return facts


@dataclass(frozen=True)
class Visible:
    """Its methods take searchers by the positions that their first rows would have with no gaps."""

    where: Filter | None
    deleted: tuple[Deletions, ...]

    def views(self, searchers: Mapping[int, Searcher], monitor: Monitor) -> dict[int, View]:
        views = {}
        for start, searcher in searchers.items():
            lookup, masks = _facts(searcher)
            mask = masks.get(self.where, self.deleted, start, monitor)
            views[int(lookup.positions(start)[0])] = View(searcher, mask, lookup.renumbering)
        return views

    def select(
        self, selection: Selection, searchers: Mapping[int, Searcher], monitor: Monitor
    ) -> Selected:
        parts = []
        for start, searcher in searchers.items():
            parts.append(self._select(selection, searcher, start, monitor))
            monitor.step()
        return selection.merge(parts)

    def _select(
        self, selection: Selection, searcher: Searcher, start: int, monitor: Monitor
    ) -> Selected:
        lookup, masks = _facts(searcher)
        if (found := lookup.candidates(self.where, start, monitor)) is not None:
            rows = self._passing(lookup, found, start) if len(found.rows) else found.rows
        else:
            mask = masks.get(self.where, self.deleted, start, monitor)
            if not selection.columns:
                return Selected(lookup.n_rows if mask is None else mask.count)
            rows = np.arange(lookup.n_rows) if mask is None else mask.rows()
        if not (count := len(rows)) or not selection.columns:
            return Selected(count)
        with monitor.slow_step():
            if selection.limit is not None:
                rows = np.sort(rows[selection.first(_columns(lookup, (ID,), rows, start))])
            names = (ID,) * (selection.limit is not None) + selection.columns
            vectors = _vectors(searcher, rows) if VECTOR in names else np.empty((len(rows), 0))
            return Selected(count, Block(vectors, {}, _columns(lookup, names, rows, start)))

    def _passing(self, lookup: Lookup, found: Candidates, start: int) -> Array:
        positions, passing = lookup.positions_of(found.rows, start), np.ones(len(found.rows), bool)
        if self.where is not None and not found.exact:
            bits = evaluate(self.where, lookup.table and _Taken(lookup, found.rows), positions)
            passing = np.unpackbits(bits, count=len(passing), bitorder="little").view(bool)
        for run in self.deleted:
            passing &= (
                run.positions.take(run.positions.searchsorted(positions), mode="clip") != positions
            )
        return found.rows[passing]


class _Taken:
    """Some rows of a table, of which a filter takes only the columns that it names."""

    def __init__(self, lookup: Lookup, rows: Array) -> None:
        assert lookup.table is not None
        self._table, self._rows, self.schema = lookup.table, rows, lookup.table.schema

    def column(self, number: int) -> object:
        return self._table.column(number).take(self._rows)


def _columns(lookup: Lookup, names: tuple[str, ...], rows: Array, start: int) -> object:
    import pyarrow as pa

    wanted, taken = (
        [name for name in names if name != POSITION and lookup.has(name)],
        pa.array(rows),
    )
    columns = {name: lookup.table[name].take(taken) for name in wanted if lookup.table}
    return pa.table({POSITION: lookup.positions_of(rows, start), **columns})


def _vectors(searcher: Searcher, rows: Array) -> Array:
    resident = searcher.rows_on_gpu
    with beside(resident):
        return to_host((searcher.block.rows if resident is None else resident).take(rows, axis=0))
