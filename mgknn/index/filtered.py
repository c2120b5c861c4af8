"""One version's rows as a search sees them: filtered, with their ids, and padded to k."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.arrow import ID, POSITION
from mgknn.deadline import Deadline
from mgknn.filters.tree import Filter
from mgknn.inputs.dataset import Description
from mgknn.live import lookup, snapshot
from mgknn.live.fetching import Fetch
from mgknn.live.selection import Selected, Selection
from mgknn.live.snapshot import Snapshot
from mgknn.search.block import Block
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest, QueryType
from mgknn.search.searcher import F

#: Most positions whose ids are fetched, and most bytes of a self-join's queries, at a time.
_IDS_AT_ONCE, _QUERY_BYTES = 2**20, 2**26
_IDS = Selection((ID,))


def id_type(described: Description) -> np.dtype[Any]:
    """Of the ids in a result. An index without ids uses its positions."""
    if described.schema is None or ID not in described.schema.names:
        return np.dtype(np.int64)
    dtype: np.dtype[Any] = np.dtype(described.schema.field(ID).type.to_pandas_dtype())
    return dtype


@dataclass(frozen=True)
class FilteredRows:
    snapshot: Snapshot
    described: Description
    where: Filter | None
    #: Whether a result has the ids as a payload column. They are on the host.
    with_ids: bool

    @property
    def lease(self) -> str:
        return self.snapshot.lease

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        deadline: Deadline,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        found: Any
        snapshot, known = self.snapshot, None
        if not isinstance(query_type, Nearest):
            found = snapshot.search(queries, query_type, self.where, deadline, refuse)
        elif self._reads_ids and (wanted := Fetch(query_type, _IDS)).is_small(len(queries)):
            if refuse:
                refuse()
            fetched = snapshot.fetch(queries, wanted, self.where, deadline)
            found, known = fetched.neighbors.like(queries).padded(query_type.k), fetched.selected
        else:
            nearest = snapshot.search(queries, query_type, self.where, deadline, refuse)
            found = nearest.padded(query_type.k)
        return self._named(found, deadline, known)  # type: ignore[no-any-return]

    def search_rows(
        self, rows: range, k: int, leave_out: bool, model: Array, deadline: Deadline
    ) -> Neighbors:
        """There is a result for each position, which is blank if its row is deleted."""
        shape = len(rows), k
        whole = Neighbors(np.full(shape, np.inf), np.full(shape, -1, np.int64), {})
        step = max(1, _QUERY_BYTES // self.described.row_bytes)
        for start in rows[::step]:
            if len(block := self.read(start, min(start + step, rows.stop), deadline)):
                own, wanted = block.table[POSITION].to_numpy(), Nearest(k + leave_out)
                found = self.snapshot.search(block.rows, wanted, self.where, deadline).padded(
                    wanted.k
                )
                found = found.without_self(own) if leave_out else found
                whole.keys[own - rows.start], whole.positions[own - rows.start] = found.arrays
        named: Neighbors = self._named(whole, deadline)
        return named

    def read(self, start: int, stop: int, deadline: Deadline) -> Block:
        """Whether or not they pass the filter."""
        import pyarrow as pa

        if found := list(snapshot.blocks(self.snapshot, range(start, stop), (), deadline)):
            return Block.concatenate(found)
        return Block(self.described.no_rows(), {}, pa.table({POSITION: np.empty(0, np.int64)}))

    @property
    def _reads_ids(self) -> bool:
        schema = self.described.schema
        return self.with_ids and schema is not None and ID in schema.names

    def _named(self, found: Any, deadline: Deadline, known: Selected | None = None) -> Any:
        if not self.with_ids:
            return found
        positions, dtype = to_host(found.positions), id_type(self.described)
        if not self._reads_ids:
            return replace(found, payload={ID: positions.copy()})
        wanted, which = np.unique(positions, return_inverse=True)
        ids = np.full(len(wanted), None if dtype.kind == "O" else 0, dtype)
        for at in range(int(np.searchsorted(wanted, 0)), len(wanted), _IDS_AT_ONCE):
            some = wanted[at : at + _IDS_AT_ONCE]
            block = (known or self.snapshot.select(_IDS, lookup.at(some), deadline)).block
            assert block is not None
            ids[at : at + _IDS_AT_ONCE] = block.table[ID].to_numpy()
        return replace(found, payload={ID: ids[which].reshape(positions.shape)})


def masked(ids: Array, positions: Array) -> Array:
    """Integer ids, with those of blanks hidden. CuPy has no such array."""
    return np.ma.masked_array(to_host(ids), to_host(positions) < 0)
