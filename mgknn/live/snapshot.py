"""One version of an index, as a caller sees it, whether its rows are here or on workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from mgknn.arrays import Array
from mgknn.arrow import POSITION, VECTOR
from mgknn.filters.tree import Filter
from mgknn.inputs.attributes import completed
from mgknn.inputs.dataset import Description
from mgknn.live import lookup
from mgknn.live.fetching import Fetch, Fetched
from mgknn.live.selection import Selected, Selection
from mgknn.search.block import Block
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F
from mgknn.storage.contents import Header
from mgknn.storage.versions import Segment, Version

#: Most bytes of rows that are read at a time.
_STEP_BYTES = 2**24
#: Most positions whose rows are counted at a time.
_MOST_COUNTED = 2**22


@dataclass(frozen=True)
class Summary:
    """What a version comes to."""

    number: int
    n_positions: int
    n_rows: int
    n_deleted: int
    #: Of the rows and their tables, roughly.
    nbytes: int
    written: float | None
    schema: Any

    @classmethod
    def of(cls, version: Version) -> Summary:
        counts = version.n_positions, version.n_rows, version.n_deleted
        nbytes = sum(segment.nbytes for segment in version.segments)
        return cls(version.number, *counts, nbytes, version.written, version.schema)

    @classmethod
    def first(cls, header: Header) -> Summary:
        """Of an index as it was built or read."""
        return replace(cls.of(first_version(header, "")), n_deleted=header.n_deleted)

    def applied_to(self, described: Description) -> Description:
        described = described.sized(self.nbytes, self.n_rows + self.n_deleted)
        if not self.number:
            return described
        gaps = None if self.n_positions == self.n_rows else self.n_positions
        return replace(described, sizes=(self.n_rows,), schema=self.schema, n_positions=gaps)


def first_version(header: Header, name: str) -> Version:
    """Of an index as it was built or read: one segment with that `name`, unless it has no rows."""
    described = header.described
    n_rows, n_positions = described.n_rows, described.n_positions or described.n_rows
    nbytes = n_rows * described.row_bytes
    segments = (Segment(name, 0, n_positions, n_rows, nbytes),) * bool(n_rows)
    return Version(
        header.version, 0, name, n_positions, described.schema, segments, (), header.written
    )


class Snapshot(Protocol):
    """It keeps the version's rows alive, and pickles. Positions are the index's own."""

    @property
    def summary(self) -> Summary: ...

    @property
    def plain(self) -> Any:
        """The rows as they were built or read, if that is what this version is; else None."""

    @property
    def lease(self) -> str:
        """While a scheduler has a task with this key, the rows outlive this object."""

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        where: Filter | None,
        monitor: Any,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        """Where the queries are. There are fewer than k neighbours if fewer rows pass."""

    def select(self, selection: Selection, where: Filter | None, monitor: Any) -> Selected: ...

    def fetch(
        self, queries: Array, wanted: Fetch, where: Filter | None, monitor: Any
    ) -> Fetched: ...


def blocks(
    snapshot: Snapshot, span: range, columns: Sequence[str], monitor: Any, most: float = math.inf
) -> Iterator[Block]:
    """The rows at those positions, of which there are at `most` so many; with their positions."""
    summary, where = snapshot.summary, lookup.between(span.start, span.stop)
    step = max(1, _STEP_BYTES * (summary.n_rows + summary.n_deleted) // max(1, summary.nbytes))
    if (count := int(min(len(span), most, summary.n_rows))) > step and len(span) <= _MOST_COUNTED:
        count = snapshot.select(Selection(), where, monitor).count
    if count > step:
        size = min(_MOST_COUNTED, max(step, len(span) * step // (count + count // 8)))
        for start in span[::size]:
            yield from blocks(
                snapshot, range(start, min(start + size, span.stop)), columns, monitor
            )
    elif count and (block := snapshot.select(Selection((VECTOR, *columns)), where, monitor).block):
        yield block


def flattened(snapshot: Snapshot, start: int, stop: int, monitor: Any) -> Iterator[Block]:
    """Those positions' rows as an index that was never written to would have them."""
    summary = snapshot.summary
    for block in blocks(
        snapshot, range(start, stop), summary.schema.names if summary.schema else (), monitor
    ):
        table = block.table.select([POSITION])
        if summary.schema:
            table = completed(block.table, summary.schema, len(block)).append_column(
                POSITION, table[0]
            )
        block = replace(block, table=table)
        yield without_positions(block) if summary.n_rows == summary.n_positions else block


def without_positions(block: Block) -> Block:
    table = block.table.drop_columns(POSITION)
    return replace(block, table=table if table.num_columns else None)
