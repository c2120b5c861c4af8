"""Sparse rows by their columns, so that a query meets only the values in its own columns."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mgknn.arrays import Array
from mgknn.search.sparse_rows import SparseRows


@dataclass(frozen=True)
class Postings:
    #: The columns that any row has, ascending. The others take no memory.
    used: Array
    #: The transpose of the rows, in those columns.
    lists: SparseRows

    @classmethod
    def of(cls, rows: SparseRows) -> Postings:
        if rows.width > 4 * len(rows.columns):
            used, places = np.unique(rows.columns, return_inverse=True)
        else:
            flags = np.zeros(rows.width, bool)
            flags[rows.columns] = True
            used, places = np.flatnonzero(flags), (flags.cumsum(dtype=np.int32) - 1)[rows.columns]
        narrow = replace(rows, columns=places.astype(np.int32, copy=False), width=len(used))
        return cls(used.astype(np.int32), SparseRows.from_scipy(narrow.to_scipy().T.tocsr()))

    def narrowed(self, queries: SparseRows) -> SparseRows:
        """Their entries in the `used` columns, which are numbered as the `lists` are."""
        places: Array = np.searchsorted(self.used, queries.columns).astype(np.int32)
        known = places < len(self.used)
        known[known] = self.used[places[known]] == queries.columns[known]
        return replace(queries, columns=places, width=len(self.used)).where(known)
