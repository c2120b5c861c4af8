"""Turning the writes that wait together into the next version."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.arrow import ID, POSITION, VECTOR
from mgknn.errors import Refusal
from mgknn.filters.tree import Filter, OneOf
from mgknn.inputs import attributes
from mgknn.live import history, lookup, policy
from mgknn.live.host import Host, State
from mgknn.live.selection import Selection
from mgknn.live.snapshot import Snapshot
from mgknn.live.writes import Adopt, Delete, Receipt, Update, Upsert, Write
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.storage.draft import Draft
from mgknn.storage.shardfiles import SavedShard
from mgknn.storage.versions import Segment, Version, new_name

#: Ids that are looked up at a time.
_IDS_AT_ONCE = 2**18
#: Positions whose ids and attributes stand for those of a whole segment.
_SAMPLE = 1024


def nbytes(block: Block) -> int:
    return int(block.rows.nbytes + (block.table.nbytes if block.table else 0))


def open_draft(host: Host, drafts: ExitStack) -> Draft | None:
    """Its files are spared until `drafts` closes."""
    if host.log is None:
        return None
    drafts.callback(host.log.release, draft := host.log.draft())
    return draft


def new_segment(
    host: Host, segment: Segment, blocks: Iterable[Block], drafts: ExitStack, monitor: Monitor
) -> tuple[Segment, Any]:
    """The segment with its files, and what keeps its rows alive."""
    draft, shards = open_draft(host, drafts), list[SavedShard]()

    def saving() -> Iterator[Block]:
        for block in blocks:
            if draft:
                shards.extend(draft.write([block], sum(each.n_rows for each in shards), monitor))
            yield block

    rows = host.hold(segment, saving(), monitor)
    return replace(segment, shards=tuple(shards)), rows


def _alone(host: Host, segment: Segment, rows: Any) -> Snapshot:
    """A segment that no version has yet."""
    return host.snapshot(State(Version(segments=(segment,)), {segment.name: rows}))


def measured(host: Host, segment: Segment, rows: Any, schema: Any, monitor: Monitor) -> Segment:
    """One that a fit has made, with an estimate of its table's size added to that of its rows."""
    some, names = (
        lookup.between(segment.start, segment.start + _SAMPLE),
        schema.names if schema else (),
    )
    if names and (
        block := _alone(host, segment, rows).select(Selection((*names,)), some, monitor).block
    ):
        more = block.table.drop_columns(POSITION).nbytes * segment.n_rows // len(block)
        return replace(segment, nbytes=segment.nbytes + more)
    return segment


def first_state(host: Host, version: Version, rows: Mapping[str, Any], monitor: Monitor) -> State:
    """Of an index as it was fitted."""
    segments = (measured(host, s, rows[s.name], version.schema, monitor) for s in version.segments)
    return State(replace(version, segments=tuple(segments)), rows)


def sort_ids(host: Host, segment: Segment, rows: Any, schema: Any, monitor: Monitor) -> None:
    """By looking one up. Otherwise the next write would wait for that."""
    import pyarrow as pa

    if schema and ID in schema.names:
        one = OneOf(ID, pa.array(["0"]).cast(schema.field(ID).type))
        _alone(host, segment, rows).select(Selection(), one, monitor)


def ids_of(write: Write) -> Any:
    """Those that it concerns; None if it only appends. Raises `LookupError` if any may be."""
    match write:
        case Upsert(block) if nbytes(block) <= policy.SMALL_BYTES // 4:
            return block.table[ID] if block.table and ID in block.table.column_names else None
        case Delete(OneOf(column, values, False)) if column == ID:
            return values
    raise LookupError


def independent(writes: Sequence[Write]) -> int:
    """How many of the first writes can be worked out from one version, in one segment."""
    seen, size, appended = set[Any](), 0, False
    for count, write in enumerate(writes[: history.MOST_RECEIPTS] if writes[1:] else ()):
        try:
            ids = set(() if (found := ids_of(write)) is None else found.to_pylist())
        except LookupError:
            return max(1, count)
        size += nbytes(write.block) if isinstance(write, Upsert) else 0
        # The ids of appended rows are their positions, which are not known yet.
        if not seen.isdisjoint(ids) or size > policy.SMALL_BYTES or (appended and ids):
            return count
        seen, appended = seen | ids, appended or found is None
    return min(len(writes), history.MOST_RECEIPTS)


class Changes:
    """Owns what some `independent` writes add to one version and take from it."""

    def __init__(self, host: Host, state: State, drafts: ExitStack, monitor: Monitor) -> None:
        self._host, self._state, self._drafts, self._monitor = host, state, drafts, monitor
        self._snapshot, self._schema = host.snapshot(state), state.version.schema
        self._start = self._stop = state.version.n_positions
        self._blocks: list[Block] = []
        self._adopted: tuple[Segment, Any] | None = None
        self._deleted = [np.empty(0, np.int64)]
        self.receipts: dict[str, Receipt] = {}

    def add(self, write: Write) -> None:
        """Raises a ``ValueError`` or a ``TypeError`` if it is wrong, and then changes nothing."""
        first = self._stop
        match write:
            case Upsert(block):
                count = self._append(block)
            case Adopt():
                count = self._adopt(write)
            case Delete(where):
                self._deleted.append(positions := self._positions(where))
                count = len(positions)
            case Update():
                count = self._update(write)
        self.receipts[write.token] = Receipt(self._state.version.serial + 1, first, count)

    def _positions(self, where: Filter) -> Array:
        return self._snapshot.select(Selection((POSITION,)), where, self._monitor).positions

    def _fitted(self, table: arrow.Table | None) -> tuple[arrow.Table | None, Any]:
        has = self._schema is not None and ID in self._schema.names
        given = table is not None and ID in table.column_names
        if has and not given:
            raise Refusal("This index has ids, so the rows that are written to it need ids too.")
        if given and not has and self._stop:
            raise Refusal(
                "This index has no ids, so rows can only be appended to it. To replace a row, "
                "delete it and append another; or build the index with ids."
            )
        return attributes.fitted(table, self._schema)

    def _append(self, block: Block) -> int:
        table, self._schema = self._fitted(block.table)
        self._blocks.append(replace(block, table=table))
        self._stop += len(block)
        return len(block)

    def _adopt(self, write: Adopt) -> int:
        table, schema = self._fitted(write.schema and write.schema.empty_table())
        for ours, theirs in (
            zip(table.schema, write.schema, strict=True) if table is not None else ()
        ):
            if ours.type != theirs.type and "null" not in str(theirs.type):
                raise Refusal(
                    f"The column {ours.name!r} is {theirs.type}, but another write has just made "
                    f"it {ours.type}. Write again."
                )
        start, stop = self._start, self._start + write.n_rows
        segment = Segment(new_name(), start, stop, write.n_rows, write.nbytes)
        draft = open_draft(self._host, self._drafts)
        rows, shards = write.take(self._host, segment, draft, self._monitor)
        segment = measured(self._host, segment, rows, write.schema, self._monitor)
        segment = replace(segment, shards=tuple(shards))
        self._adopted, self._schema, self._stop = (segment, rows), schema, stop
        return write.n_rows

    def _update(self, write: Update) -> int:
        import pyarrow as pa

        schema = self._schema or pa.schema([])
        found = self._snapshot.select(
            Selection((VECTOR, *schema.names)), write.where, self._monitor
        )
        if found.block is None:
            return 0
        old = attributes.completed(found.block.table, schema, found.count)
        with self._monitor.slow_step():
            new = attributes.as_attributes(write.change(old))
        ids = old[ID].combine_chunks() if ID in schema.names else None
        self._append(Block(found.block.rows, {}, attributes.table_of(ids, new, found.count)))
        self._deleted.append(found.positions)
        return found.count

    def _new_ids(self) -> Iterator[Any]:
        if self._adopted:
            segment, rows = self._adopted
            alone = _alone(self._host, segment, rows)
            for at in range(segment.start, segment.stop, _IDS_AT_ONCE):
                some = lookup.between(at, at + _IDS_AT_ONCE)
                block = alone.select(Selection((ID,)), some, self._monitor).block
                assert block is not None
                yield block.table[ID]
        elif self._blocks:
            ids = arrow.concatenate([(b.table.select([ID]), len(b)) for b in self._blocks])
            assert ids is not None
            yield from (ids[ID][at : at + _IDS_AT_ONCE] for at in range(0, len(ids), _IDS_AT_ONCE))

    def finish(self) -> State:
        """The next version, with its rows in place but not yet committed."""
        version, added = self._state.version, self._adopted
        if self._schema and ID in self._schema.names and version.n_rows:
            replaced = (self._positions(OneOf(ID, ids.combine_chunks())) for ids in self._new_ids())
            self._deleted.extend(replaced)
        if self._blocks:
            with self._monitor.slow_step():
                block = Block.concatenate(self._blocks)
            segment = Segment(new_name(), self._start, self._stop, len(block), nbytes(block))
            added = new_segment(self._host, segment, [block], self._drafts, self._monitor)
        deleted = np.unique(np.concatenate(self._deleted))
        new = history.written(
            version, added and added[0], deleted, self._schema, self.receipts, time.time()
        )
        return self._state.advanced(new, {added[0].name: added[1]} if added else {})
