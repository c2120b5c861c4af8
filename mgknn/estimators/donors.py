"""Filling each gap from the nearest rows that have its column, wherever the queries are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.arrow import VECTOR
from mgknn.estimators import voting
from mgknn.filters import where as filters
from mgknn.index import Index
from mgknn.index.filtered import FilteredRows
from mgknn.index.request import Request, overflow
from mgknn.index.self_join import tasks_over_rows
from mgknn.index.shards import Rows
from mgknn.inputs.matrices import with_nan_for
from mgknn.live import lookup
from mgknn.live.selection import Selection
from mgknn.progress import Progress
from mgknn.search.metrics import INCOMPARABLE
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest

#: Most values that are fetched at a time, and most donors in a batch.
_AT_ONCE = 2**22


@dataclass(frozen=True)
class Donors:
    """Which columns each fitted row has, as bits; and each column's count and mean."""

    bits: Array
    counts: Array
    means: Array

    @staticmethod
    def of(index: Index, timeout: float | None) -> Donors:
        """The rows are read once for an index, or for an edition."""
        if "donors" not in index._memo:
            shards, described = index._open(), index._described
            tasks = tasks_over_rows(partial(_survey, shards.rows), described)
            with Progress(timeout, "mgknn fit") as progress:
                bits, counts, sums = zip(*shards.compute(tasks, progress), strict=True)
            index._memo["donors"] = Donors(
                np.concatenate(bits), sum(counts), sum(sums) / np.maximum(sum(counts), 1)
            )
        donors: Donors = index._memo["donors"]
        return donors

    def have(self, column: int, rows: Array | slice) -> Array:
        return self.bits[rows, column // 8] & (0x80 >> column % 8) > 0


def _survey(rows: Rows, start: int, stop: int) -> tuple[Array, Array, Array]:
    values = to_host(rows.read(start, stop, Progress(None)).rows).astype(np.float64)
    present = ~np.isnan(values)
    with np.errstate(over="ignore"):
        return np.packbits(present, axis=1), present.sum(axis=0), np.nansum(values, axis=0)


@dataclass(frozen=True, kw_only=True)
class Imputation(Request):
    """Its `reach` is the number of donors, and its one output the filled queries."""

    reach: int
    donors: Donors
    marker: float
    weights: voting.Weights
    #: The columns that the result has, and those whose gaps it then flags.
    kept: Array
    flagged: Array
    #: Whether the result has the queries' own float type, rather than the output's.
    as_given: bool

    def matrix(self, data: Any, name: str = "X") -> Array:
        return super().matrix(with_nan_for(self.marker, data, name), name)

    def answer(
        self, rows: Any, queries: Array, progress: Progress, name: str = "X", model: Array = None
    ) -> list[Any]:
        if not len(queries):
            return self.assemble([], queries)
        given, counts = to_host(queries), self.donors.counts
        own = self.as_given and given.dtype.kind == "f"
        filled, gaps = given.astype(given.dtype if own else self.outputs[0].dtype), np.isnan(given)
        filled[:, counts == 0] = 0
        needy = np.flatnonzero(gaps[:, counts > 0].any(axis=1))
        step = max(1, _AT_ONCE // (self.reach * max(16, self.width)))
        for start in range(0, len(needy), step):
            batch = needy[start : start + step]
            progress.narrow(start, start + len(batch), len(needy))
            found = list(self._nearest_donors(rows, given[batch], progress))
            for (column, who, near), values in zip(
                found, _fetched(rows, found, progress), strict=True
            ):
                for row, _ in np.argwhere(np.isinf(near.keys))[:1]:
                    raise overflow(batch[who[row]], name)
                with np.errstate(over="ignore"):
                    filled[batch[who], column] = self._means(column, near.keys, values)
        for row, column in np.argwhere(np.isinf(filled))[:1]:
            raise ValueError(
                f"The value for row {row}, column {column} of {name} is too large for "
                f"{filled.dtype}. Pass a wider type, or scale the data down."
            )
        result = np.hstack([filled[:, self.kept], gaps[:, self.flagged]], dtype=filled.dtype)
        return self.assemble([[result]], queries)

    def _nearest_donors(
        self, rows: FilteredRows, queries: Array, progress: Progress
    ) -> Iterator[tuple[int, Array, Neighbors]]:
        """Each column, the queries that lack it, and their donors.

        One search serves every column. A query whose neighbours mostly lack a column too is
        searched again, among only the rows that have it. Columns that go missing together share
        that search.
        """
        k, donors, n_rows = self.reach, self.donors, len(self.donors.bits)
        found = rows.search(queries, Nearest(min(n_rows, 2 * k + 8)), progress)
        gaps = np.isnan(queries) & (donors.counts > 0)
        again: dict[tuple[bytes, bytes], Neighbors] = {}
        for column in np.flatnonzero(gaps.any(axis=0)).tolist():
            who, wanted = np.flatnonzero(gaps[:, column]), min(k, int(donors.counts[column]))
            have = donors.have(column, found.positions[who])
            first = np.argsort(~have, axis=1, kind="stable")[:, :wanted]
            near = Neighbors(found.keys[who], found.positions[who], {}).take(first)
            if (short := have.sum(axis=1) < wanted).any():
                passing = donors.have(column, slice(None))
                if (key := (np.packbits(passing).tobytes(), who[short].tobytes())) not in again:
                    among = replace(rows, where=filters.parse(passing, None, n_rows))
                    again[key] = among.search(queries[who[short]], Nearest(wanted), progress)
                more = again[key]
                near.keys[short], near.positions[short] = more.keys, more.positions
            yield column, who, near

    def _means(self, column: int, keys: Array, values: Array) -> Array:
        """With no donor that counts, it is the mean of the whole column."""
        unknown = keys == INCOMPARABLE
        weight = voting.weights_of(self.weights, np.where(unknown, np.nan, keys))
        weight = np.where(unknown | np.isnan(weight), 0, weight)
        total, mean = voting.sum_in_order(weight), self.donors.means[column]
        shares = weight / np.where(total == 0, 1, total)[:, None]
        return np.where(total == 0, mean, voting.sum_in_order(shares * values))


def _fetched(
    rows: FilteredRows, found: list[tuple[int, Array, Neighbors]], progress: Progress
) -> list[Array]:
    """The donors' values in the columns that they are to fill."""
    sizes = [near.positions.size for _, _, near in found]
    columns = np.repeat([column for column, _, _ in found], sizes)
    positions = np.concatenate([near.positions.ravel() for _, _, near in found])
    wanted, which = np.unique(positions, return_inverse=True)
    values, step = np.empty(len(which)), max(1, _AT_ONCE // rows.described.width)
    for start in range(0, len(wanted), step):
        some = lookup.at(wanted[start : start + step])
        block = rows.snapshot.select(Selection((VECTOR,)), some, progress).block
        assert block is not None
        here = which // step == start // step
        values[here] = block.rows[which[here] - start, columns[here]]
    parts = np.split(values, np.cumsum(sizes)[:-1])
    return [part.reshape(near.keys.shape) for part, (_, _, near) in zip(parts, found, strict=True)]
