"""The saved shards of a segment or a version, as parts that any process can read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.arrow import ID, POSITION, Table
from mgknn.search.block import Block
from mgknn.storage.shardfiles import SavedShard, using
from mgknn.storage.versions import Segment, Version


@dataclass(frozen=True)
class SavedPart:
    """A saved shard, checked against the index that it is part of."""

    shard: SavedShard
    schema: Any
    #: Where its positions lie. Its table holds them if it has fewer rows.
    span: range
    #: Whether its blocks have positions.
    positioned: bool
    #: Whether they have the schema's other columns too, as nulls.
    filled: bool = False
    #: The ascending int64 positions of rows to leave out. Unlike an array, bytes compare.
    skipped: bytes = b""

    @property
    def n_rows(self) -> int:
        return self.shard.n_rows - len(self.skipped) // 8

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        shard = self.shard
        (block,) = shard.blocks(0, shard.n_rows)
        if block.table is None and self.schema is None and not self.positioned:
            yield block[start:stop]
            return
        with using(shard.folder, shard.blobs[-1].path):
            positions = self._positions(block.table)
            block = replace(block, table=self._table(block.table, positions))
            if self.skipped:
                kept = np.flatnonzero(~np.isin(positions, np.frombuffer(self.skipped, np.int64)))
                if len(kept) != self.n_rows:
                    raise ValueError("it lacks a row that the manifest says is deleted.")
                kept = kept[start:stop]
                block = replace(block.map(lambda array: array[kept]), table=block.table.take(kept))
        yield block if self.skipped else block[start:stop]

    def ids(self) -> Any:
        """Of the rows as stored, without reading those."""
        with using(self.shard.folder, self.shard.blobs[-1].path):
            return self._columns(self.shard.read_table())[ID]

    def _positions(self, table: Table | None) -> Array:
        first, stop = self.span.start, self.span.stop
        if table is None or POSITION not in table.column_names:
            if stop - first != self.shard.n_rows:
                raise ValueError("it lacks the rows' positions.")
            return np.arange(first, stop)
        found = table[POSITION].to_numpy()
        fits = found.dtype == np.int64 and found[0] == first and found[-1] < stop
        if not (fits and (found[1:] > found[:-1]).all()):
            raise ValueError("it has other positions than the manifest says.")
        return found

    def _table(self, stored: Table | None, positions: Array) -> Table | None:
        import pyarrow as pa

        columns = self._columns(stored) | ({POSITION: positions} if self.positioned else {})
        return pa.table(columns) if columns else None

    def _columns(self, stored: Table | None) -> dict[str, Any]:
        import pyarrow as pa

        fields = {field.name: field.type for field in self.schema or ()}
        found = {} if stored is None else {name: stored[name] for name in stored.column_names}
        if odd := found.keys() - {*fields, POSITION}:
            raise ValueError(f"it has a column {min(odd)!r}, which the manifest lacks.")
        if ID in fields and (ID not in found or found[ID].null_count):
            raise ValueError("it lacks the id of a row.")
        columns = {}
        for name, kind in fields.items():
            if name in found and (self.filled or not pa.types.is_null(found[name].type)):
                columns[name] = _widened(found[name], kind, name)
            elif name in found or self.filled:
                columns[name] = pa.nulls(self.shard.n_rows, kind if self.filled else None)
        return columns


def _widened(column: Any, kind: Any, name: str) -> Any:
    """The index's type may have grown since the column was written."""
    import pyarrow as pa

    if column.type == kind:
        return column
    schemas = [pa.schema({name: each}) for each in (kind, column.type)]
    if pa.unify_schemas(schemas, promote_options="permissive") != schemas[0]:
        raise ValueError(f"its column {name!r} holds {column.type}, and not {kind}.")
    return column.cast(kind)


def spans(segment: Segment) -> list[range]:
    """Where each saved shard's positions lie. Raises `ValueError` if they do not add up."""
    counts = [shard.n_rows for shard in segment.shards]
    edges: list[Any] = [*accumulate(counts, initial=segment.start)]
    if has_gaps(segment):
        edges = [*(shard.position for shard in segment.shards), segment.stop]
    if sum(counts) == segment.n_rows and None not in edges and edges[0] >= segment.start >= 0:
        found = [*map(range, edges, edges[1:])]
        if edges[-1] == segment.stop and all(map(int.__ge__, map(len, found), counts)):
            return found
    raise ValueError(f"the saved shards of segment {segment.name} do not match its positions")


def has_gaps(segment: Segment) -> bool:
    return segment.n_rows < segment.stop - segment.start


def as_stored(segment: Segment, schema: Any) -> tuple[SavedPart, ...]:
    pairs = zip(segment.shards, spans(segment), strict=True)
    return tuple(SavedPart(shard, schema, span, has_gaps(segment)) for shard, span in pairs)


def flattened(version: Version) -> tuple[SavedPart, ...]:
    """The rows that are not deleted, all with the same columns."""
    runs = [run.positions for run in version.deleted]
    deleted = np.sort(np.concatenate([np.empty(0, np.int64), *runs]))
    positioned, parts = version.n_rows < version.n_positions, []
    for segment in version.segments:
        for shard, span in zip(segment.shards, spans(segment), strict=True):
            skipped = deleted[slice(*np.searchsorted(deleted, [span.start, span.stop]))]
            parts.append(
                SavedPart(shard, version.schema, span, positioned, True, skipped.tobytes())
            )
    counts = [part.n_rows for part in parts]
    if sum(counts) != version.n_rows or min(counts, default=0) < 0 or 0 in np.diff(deleted):
        raise ValueError("it deletes rows that it does not have")
    return tuple(part for part in parts if part.n_rows)
