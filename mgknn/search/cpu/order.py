"""The order in which the screens visit the rows."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.screens import Probe, Screen
from mgknn.search.mask import Mask


class Order:
    """Visited in random order, rows sorted along a trend tighten the threshold like any others."""

    def __init__(self, n_rows: int) -> None:
        #: Each slot's row.
        self.rows = np.random.default_rng(0).permutation(n_rows)

    @cached_property
    def _slots(self) -> Array:
        slots = np.empty(len(self.rows), np.int32 if len(self.rows) < 2**31 else np.int64)
        slots[self.rows] = np.arange(len(slots))
        return slots

    def visit(self, mask: Mask | None) -> Visit:
        if mask is None:
            return Visit(self.rows, None)
        return Visit(self.rows, mask.derived(self, lambda: np.sort(self._slots[mask.rows()])))


class Visit:
    """The slots that pass a mask, numbered anew from 0. A search sees no others."""

    def __init__(self, order: Array, passing: Array | None) -> None:
        self._order, self._passing = order, passing

    def __len__(self) -> int:
        return len(self._order if self._passing is None else self._passing)

    def rows(self, slots: Array) -> Array:
        return self._order[slots if self._passing is None else self._passing[slots]]

    def probe(self, screen: Screen, queries: Array) -> Probe:
        probe, passing = screen.probe(queries), self._passing
        if passing is None:
            return probe
        return Probe(
            lambda slots: probe.upper(passing[slots]),
            lambda query, slots, upper: probe.lower(query, passing[slots], upper),
            probe.least,
        )
