"""An index of precomputed distances. It keeps them as rows, which only serve as its own queries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mgknn.arrays import Array, to_host
from mgknn.deadline import Deadline
from mgknn.index.request import Request
from mgknn.index.shards import Rows
from mgknn.inputs.distances import as_distances
from mgknn.search.block import Block
from mgknn.search.given import Given
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F

#: Most distances that a self-join reads at a time.
_AT_ONCE = 2**23


class DistancesRequest(Request):
    def matrix(self, data: Any, name: str = "X") -> Array:
        queries, n_rows = as_distances(data, name)
        if len(queries):
            self.check_width(n_rows, name)
        return queries


@dataclass(frozen=True)
class PrecomputedRows:
    stored: Rows
    width: int
    given: Given

    @property
    def lease(self) -> str:
        return self.stored.lease

    def read(self, start: int, stop: int, deadline: Deadline) -> Block:
        return self.stored.read(start, stop, deadline)

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        deadline: Deadline,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        found = query_type.search(self.given, queries, deadline)
        if isinstance(found, Neighbors):
            _check_full(found, "")
        return found

    def search_rows(
        self, rows: range, k: int, leave_out: bool, model: Array, deadline: Deadline
    ) -> Neighbors:
        parts, step = [], max(1, _AT_ONCE // self.width)
        for start in rows[::step]:
            queries = to_host(self.read(start, min(start + step, rows.stop), deadline).rows)
            found = self.given.search(queries, k + leave_out, deadline)
            parts.append(found.without_self(start) if leave_out else found)
            _check_full(parts[-1], ", apart from its own" * leave_out)
        return concatenate(parts)


def _check_full(found: Neighbors, aside: str) -> None:
    if (fewest := int((found.positions >= 0).sum(axis=1).min())) < found.width:
        raise ValueError(
            f"{found.width} neighbours are needed, but a row of the sparse X stores only {fewest} "
            f"distances{aside}. Lower n_neighbors, or make the graph with more."
        )
