"""The order in which the screens visit the rows."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mgknn.arrays import Array
from mgknn.search.mask import Mask

_GOLDEN = (5**0.5 - 1) / 2


class Order:
    """Shuffled, rows sorted along a trend tighten the threshold like any others.

    That suits screens with a copy of their own. The others read rows much sooner as they lie.
    """

    def __init__(self, n_rows: int, *, shuffled: bool) -> None:
        self._n_rows = n_rows
        self._rows = np.random.default_rng(0).permutation(n_rows) if shuffled else None

    def rows(self, slots: slice | Array) -> Array:
        return np.r_[slots] if self._rows is None else self._rows[slots]

    @cached_property
    def _slots(self) -> Array:
        slots = np.empty(self._n_rows, np.int32 if self._n_rows < 2**31 else np.int64)
        slots[self._rows] = np.arange(len(slots))
        return slots

    def visit(self, mask: Mask | None) -> Visit:
        if mask is None:
            return Visit(self, self._n_rows, None)

        def passing() -> Array:
            return mask.rows() if self._rows is None else np.sort(self._slots[mask.rows()])

        return Visit(self, mask.count, mask.derived(self, passing))


class Visit:
    """The slots that pass a mask, at places numbered anew from 0. A search sees no others."""

    def __init__(self, order: Order, count: int, passing: Array | None) -> None:
        self._order, self._count, self._passing = order, count, passing

    def __len__(self) -> int:
        return self._count

    def slots(self, places: slice | Array) -> slice | Array:
        return places if self._passing is None else self._passing[places]

    def rows(self, places: Array) -> Array:
        return self._order.rows(self.slots(places))

    def blocks(self, size: int) -> list[slice]:
        """They jump about, so that few are better than all before them even if rows are sorted."""
        turns = sorted(range(-(-len(self) // size)), key=lambda number: number * _GOLDEN % 1)
        return [slice(number * size, min((number + 1) * size, len(self))) for number in turns]
