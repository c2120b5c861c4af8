"""What a saved index or a data file holds, in a form that any process can read a range of."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.errors import READ_ONLY
from mgknn.inputs.dataset import TARGET, Description
from mgknn.search.block import Block, bytes_a_row
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.storage.overlap import overlapped

#: Most bytes of rows and table that are read or written in one step, and so in one saved shard.
STEP_BYTES = 2**26


@dataclass(frozen=True)
class Model:
    """An estimator, apart from its index."""

    #: A name in ``mgknn.__all__``.
    kind: str
    #: Encoded by `values`, and without those that say where it runs.
    parameters: Mapping[str, Any]


@dataclass(frozen=True)
class Header:
    """Everything about an index but its rows."""

    metric: Metric
    described: Description
    #: Whether it was fitted on a Dask collection.
    lazy: bool = False
    feature_names: tuple[str | int, ...] | None = None
    model: Model | None = None
    #: ``Version.number``.
    version: int = 0
    #: When `version` last rose, in seconds since 1970.
    written: float | None = None
    #: Rows that are deleted but still stored. A save leaves them out.
    n_deleted: int = 0
    #: Whether it was created empty or has been written to. A search then pads, for any k.
    changing: bool = False
    #: Why it takes no writes, if it does not. This is not saved.
    refusal: str | None = READ_ONLY

    @property
    def width(self) -> int:
        """As the user sees it."""
        return self.metric.bits or self.described.width

    @property
    def form(self) -> dict[str, Any]:
        """Of the rows, as the user sees them."""
        dtype = "bool" if self.metric.bits else self.described.dtype.name
        return {"width": self.width, "dtype": dtype, "sparse": self.described.sparse}

    @property
    def row_bytes(self) -> int:
        return self.described.row_bytes + sum(array.nbytes for array in self.payload(1).values())

    def payload(self, n_rows: int) -> dict[str, Array]:
        """Yet to be filled."""
        targets = self.described.targets
        return {TARGET: np.empty((n_rows, *targets.shape), targets.dtype)} if targets else {}


class Part(Protocol):
    """Successive rows in a file. It pickles as a reference."""

    @property
    def n_rows(self) -> int: ...

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Those of its rows, checked, `STEP_BYTES` or so at a time. Raises a `Refusal` that names
        the file."""


@dataclass(frozen=True)
class Excerpt:
    """Rows `start` to `stop` of successive parts."""

    parts: Sequence[Part]
    start: int
    stop: int

    def blocks(self, monitor: Monitor) -> Iterator[Block]:
        return (block for _, block in self.placed(monitor))

    def placed(self, monitor: Monitor, last_first: bool = False) -> Iterator[tuple[int, Block]]:
        """Each block, after the number of rows before it. The next few parts are begun while one
        is in use."""
        readers = [*self._readers()][:: -1 if last_first else 1]
        jobs = (partial(_begun, *reader) for reader in readers)
        for at, block, rest in overlapped(jobs, monitor):
            while block is not None:
                yield at, block
                at += len(block)
                monitor.step()
                with monitor.slow_step():  # The file may be far away.
                    block = next(rest, None)

    def _readers(self) -> Iterator[tuple[int, Part, int, int]]:
        at = 0
        for part in self.parts:
            start, stop = max(0, self.start - at), min(part.n_rows, self.stop - at)
            if start < stop:
                yield at + start - self.start, part, start, stop
            at += part.n_rows


def _begun(at: int, part: Part, start: int, stop: int) -> tuple[int, Block | None, Iterator[Block]]:
    return at, next(blocks := part.blocks(start, stop), None), blocks


def regrouped(blocks: Iterable[Block], least_row_bytes: int = 0) -> Iterator[Block]:
    """The same rows, in blocks of `STEP_BYTES`. A row counts for `least_row_bytes` or more."""
    waiting: list[Block] = []
    room = STEP_BYTES
    for block in blocks:
        row_bytes = sum(map(bytes_a_row, block.arrays))
        if block.table is not None and len(block):
            row_bytes += -(-block.table.nbytes // len(block))
        row_bytes = max(1, least_row_bytes, row_bytes)
        while len(block):
            if count := min(len(block), max(room // row_bytes, not waiting)):
                waiting.append(block[:count])
                block, room = block[count:], room - count * row_bytes
            if room < row_bytes:
                yield Block.concatenate(waiting)
                waiting, room = [], STEP_BYTES
    if waiting:
        yield Block.concatenate(waiting)


@dataclass(frozen=True)
class Contents:
    url: str
    header: Header
    parts: Sequence[Part]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((part.n_rows for part in self.parts), initial=0))

    def excerpt(self, start: int, stop: int) -> Excerpt:
        first = bisect.bisect_right(self._starts, start) - 1
        last, offset = bisect.bisect_left(self._starts, stop), self._starts[first]
        return Excerpt(self.parts[first:last], start - offset, stop - offset)

    def read(self, start: int, stop: int, monitor: Monitor) -> Block:
        """Of an index that changes, the newest parts come first: a writer soon replaces those."""
        known, count, tables = self.header.described, stop - start, {}
        placed = self.excerpt(start, stop).placed(monitor, self.header.changing)
        if known.sparse:
            blocks = [block for _, block in sorted(placed, key=lambda each: each[0])]
            none = Block(known.no_rows(), self.header.payload(0), self._empty_table())
            with monitor.slow_step():
                return Block.concatenate(blocks or [none])
        whole = Block(np.empty((count, known.width), known.dtype), self.header.payload(count))
        for at, block in placed:
            for into, array in zip(whole.arrays, block.arrays, strict=True):
                into[at : at + len(block)] = array
            tables[at] = block.table, len(block)
        table = arrow.concatenate([tables[at] for at in sorted(tables)])
        return replace(whole, table=table if tables else self._empty_table())

    def _empty_table(self) -> arrow.Table | None:
        if (known := self.header.described).schema is None and known.n_positions is None:
            return None
        import pyarrow as pa

        positions = [] if known.n_positions is None else [pa.field(arrow.POSITION, pa.int64())]
        return pa.schema([*(known.schema or ()), *positions]).empty_table()
