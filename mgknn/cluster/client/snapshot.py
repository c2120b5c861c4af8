"""One version of an index on a cluster, as a caller sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.protocol.logs import Head, Scope, Sharded
from mgknn.filters.tree import Filter
from mgknn.live import lookup
from mgknn.live.fetching import Fetch, Fetched
from mgknn.live.selection import Selected, Selection
from mgknn.live.snapshot import Summary
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F


@dataclass(frozen=True, eq=False)
class RemoteSnapshot:
    """Each large segment is asked in turn, and the first of them sees to the small ones too."""

    head: Head
    #: The index itself, to which the small segments' batches go if there is no large one.
    index: RemoteRows
    #: The large segments, by the ids of their specs.
    segments: Mapping[str, RemoteRows]
    lease: str
    plain: RemoteRows | None = None

    @classmethod
    def first(cls, rows: RemoteRows, summary: Summary) -> Self:
        """Of an index that nobody has written to."""
        sharded = (Sharded(0, summary.n_positions, rows.spec),) * bool(summary.n_rows)
        return cls(Head(summary, 0, "", sharded), rows, {rows.spec.id: rows}, rows.lease, rows)

    @property
    def summary(self) -> Summary:
        return self.head.summary

    def _asked(self, where: Filter | None) -> Iterator[tuple[RemoteRows, Scope]]:
        head, (least, beyond) = self.head, lookup.extent(where)
        wanted = [each for each in head.sharded if least < each.stop and each.start < beyond]
        for number, (start, _, spec) in enumerate(wanted or [Sharded(0, 0, self.index.spec)]):
            version = self.index.spec.id, head.serial, where, head.deleted, head.small
            scope = Scope(*version, start, not number, 0 if number else head.small_rows)
            yield self.segments.get(spec.id, self.index), scope

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        where: Filter | None,
        monitor: Any,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        host, best = to_host(queries), list[F]()
        for rows, scope in self._asked(where):
            found = rows.search(host, query_type, monitor, None if best else refuse, scope)
            best = [query_type.merge([*best, found]) if best else found]
        return best[0].like(queries)

    def select(self, selection: Selection, where: Filter | None, monitor: Any) -> Selected:
        query_type: Any = selection
        found: Selected = self.search(np.zeros((1, 1)), query_type, where, monitor)
        return found

    def fetch(self, queries: Array, wanted: Fetch, where: Filter | None, monitor: Any) -> Fetched:
        if not wanted.is_small(len(queries)):
            return wanted.in_two_steps(self, queries, where, monitor)
        query_type: Any = wanted
        found: Fetched = self.search(queries, query_type, where, monitor)
        return found
