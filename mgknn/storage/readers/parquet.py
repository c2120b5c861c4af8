<<<<<<< Updated upstream
"""Vectors in Parquet files, read a batch at a time."""
=======
"""Parquet files, read a batch at a time."""
>>>>>>> Stashed changes

from __future__ import annotations

import bisect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

<<<<<<< Updated upstream
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.inputs.dataset import TARGET
from mgknn.inputs.matrices import stored_type
from mgknn.search.block import Block
from mgknn.storage import columns, contents
from mgknn.storage.folder import Folder
from mgknn.storage.ids import Ids
from mgknn.storage.listing import files_in
from mgknn.storage.table import Table, finite, reading
=======
import pyarrow as pa
import pyarrow.parquet as pq

from mgknn.storage.folder import Folder
from mgknn.storage.readers.table import Batch, DataFile, IdSink, check_single, reading, with_ids

MAGIC = b"PAR1"
>>>>>>> Stashed changes


@contextmanager
def _opened(url: str, n_columns: int = 1, small: bool = False) -> Iterator[Any]:
    """`small` says that all of what will be read may be in memory at once."""
    with reading(url), (folder := Folder(url)).open() as file:
        # Unbuffered, Arrow reads a row group's whole column, which can be gigabytes.
        if folder.is_local:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        else:  # Few and large requests.
            size = max(2**20, 2**24 // n_columns)
            yield pq.ParquetFile(file, metadata=_footer(file), buffer_size=size, pre_buffer=small)


def _footer(file: Any) -> Any:
    """Arrow would fetch the last 64 KiB on a guess, which can be most of a file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 8))
<<<<<<< Updated upstream
    if (tail := file.read()).endswith(b"PAR1"):
=======
    if (tail := file.read()).endswith(MAGIC):
>>>>>>> Stashed changes
        file.seek(max(0, size - 8 - int.from_bytes(tail[:4], "little")))
        tail = file.read()
    return pq.read_metadata(pa.BufferReader(tail))


@dataclass(frozen=True)
<<<<<<< Updated upstream
class _Layout:
    names: tuple[str, ...]
    width: int
    dtype: np.dtype[Any]
    ids: Ids | None

    @property
    def step(self) -> int:
        """Rows in a batch. Arrow takes several times their size to decode them."""
        return max(1, contents.STEP_BYTES // 4 // (self.width * self.dtype.itemsize))


@dataclass(frozen=True)
class _RowGroups:
    url: str
    layout: _Layout
=======
class _RowGroups:
    url: str
    names: tuple[str, ...]
    step: int
>>>>>>> Stashed changes
    #: The first group's number in the file.
    first: int
    #: The number in the file of each group's first row, and of the row after the last group.
    edges: tuple[int, ...]

    @property
<<<<<<< Updated upstream
    def n_rows(self) -> int:
        return self.edges[-1] - self.edges[0]

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        layout, ids, edges = self.layout, self.layout.ids, self.edges
        start, stop = edges[0] + start, edges[0] + stop
        low, high = bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)
        at, groups = edges[low], [self.first + group for group in range(low, high)]
        wanted = list(dict.fromkeys([*layout.names, *([ids.name] if ids else [])]))
        with _opened(self.url, len(wanted), edges[high] - at <= 4 * layout.step) as file:
            found = [file.metadata.row_group(g).num_rows for g in groups if g < file.num_row_groups]
            if tuple(accumulate(found, initial=at)) == edges[low : high + 1]:
                for batch in file.iter_batches(layout.step, groups, wanted):
                    if at + len(batch) > start:
                        yield self._block(batch, at)[max(0, start - at) : stop - at]
                    if (at := at + len(batch)) >= stop:
                        return
        raise Refusal(f"{self.url} has changed since it was opened.")

    def _block(self, batch: Any, at: int) -> Block:
        layout, ids = self.layout, self.layout.ids
        rows = finite(self._rows(batch, at), layout.dtype, self.url, at, layout.names)
        payload = {TARGET: ids.encode(_ids(batch, ids.name, self.url, at))} if ids else {}
        return Block(rows, payload)

    def _rows(self, batch: Any, at: int) -> Array:
        names, width = self.layout.names, self.layout.width
        first, *others = (_whole(batch, name, self.url, at) for name in names)
        if not columns.is_list(first.type):
            return np.column_stack([_numbers(column) for column in (first, *others)])
        lengths = pc.list_value_length(first).to_numpy()
        for row in np.flatnonzero(lengths != width)[:1]:
            raise Refusal(
                f"Row {at + row} of {self.url} has {lengths[row]} values in {names[0]!r}, where "
                f"{width} were expected. All rows must have as many."
            )
        # A missing value becomes NaN, and is reported as that.
        return _numbers(first.flatten()).reshape(-1, width)


def _whole(batch: Any, name: str, url: str, at: int) -> Any:
    """A column with no missing value, unwrapped."""
    column = batch.column(name)
    if column.null_count:
        row = at + pc.index(column.is_null(), True).as_py()
        raise Refusal(f"Row {row} of {url} has no value in column {name!r}.")
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _numbers(column: Any) -> Array:
    wide = pa.types.is_decimal(column.type) or column.null_count
    return (column.cast(pa.float64(), safe=False) if wide else column).to_numpy(False)


def _ids(batch: Any, name: str, url: str, at: int) -> Any:
    if pa.types.is_integer((column := _whole(batch, name, url, at)).type):
        return column.to_numpy()
    if pa.types.is_decimal(column.type):
        return column.cast(pa.int64()).to_numpy()
    return [str(value) for value in batch.column(name).to_pylist()]


def _survey_ids(schemas: dict[str, Any], name: str) -> Ids:
    """Text takes a pass over the column, to find the longest."""
    kinds = {url: columns.field_type(schema, name, url) for url, schema in schemas.items()}
    integers = [columns.integer_type(kind) for kind in kinds.values()]
    if all(each is not None for each in integers):
        dtype = np.result_type(*set(integers))
        if dtype.kind != "f":
            return Ids((), dtype, name)
    longest = 1
    for url, kind in kinds.items():
        if columns.plain(kind) not in (pa.string(), pa.large_string(), pa.string_view()) and (
            kind != pa.uuid()
        ):
            raise ValueError(
                f"Column {name!r} of {url} holds {kind}, but ids must be all text, all UUIDs or "
                "all integers of one sign type."
            )
        with _opened(url) as file:
            at = 0
            for batch in file.iter_batches(columns=[name]):
                longest = max(longest, *(len(text.encode()) for text in _ids(batch, name, url, at)))
                at += len(batch)
    return Ids((longest,), np.dtype(np.uint8), name)


class Dataset:
    """The schemas and row groups of the files that have rows."""

    def __init__(self, url: str) -> None:
        self._url, self._sizes = url, {}
        self._schemas: dict[str, Any] = {}
        for each in files_in(url):
            with _opened(each) as file:
                if file.metadata.num_rows:
                    groups = map(file.metadata.row_group, range(file.num_row_groups))
                    self._sizes[each] = [group.num_rows for group in groups]
                    self._schemas[each] = file.schema_arrow
        if not self._schemas:
            raise ValueError(f"{url} has no rows.")
        self._first, self.schema = next(iter(self._schemas.items()))

    def table(self, names: Sequence[str], id_column: str | None) -> Table:
        """With no `names`, the columns are chosen by their types."""
        ids = None if id_column is None else _survey_ids(self._schemas, id_column)
        names = tuple(names) or self._chosen(id_column)
        types = {columns.row_type(schema, names, url) for url, schema in self._schemas.items()}
        dtype = stored_type(np.result_type(*types), self._url)
        layout = _Layout(names, self._width(names), dtype, ids)
        parts = [part for url in self._sizes for part in self._parts(url, layout)]
        return Table(self._url, layout.width, dtype, parts, names, ids)

    def _chosen(self, id_column: str | None) -> tuple[str, ...]:
        names = columns.choose(self.schema, id_column, self._first)
        for url, schema in self._schemas.items():
            if odd := sorted(set(columns.choose(schema, id_column, url)) ^ set(names)):
                raise ValueError(
                    f"{url} and {self._first} differ in {columns.listing(odd)}. Name the vectors' "
                    "columns with --column."
                )
        return names

    def _width(self, names: Sequence[str]) -> int:
        if not columns.is_list(self.schema.field(names[0]).type):
            return len(names)
        with _opened(self._first) as file:
            # From the footer if it can tell, since a first row takes megabytes to fetch.
            group = file.metadata.row_group(0)
            leaves = map(group.column, range(group.num_columns))
            counts = [c.num_values for c in leaves if c.path_in_schema.startswith(f"{names[0]}.")]
            if len(counts) == 1 and group.num_rows and not counts[0] % group.num_rows:
                return int(counts[0] // group.num_rows)
            batch = next(file.iter_batches(1, columns=list(names)))
            if not (width := len(_whole(batch, names[0], self._first, 0)[0])):
                raise Refusal(f"Row 0 of {self._first} has an empty list in {names[0]!r}.")
        return width

    def _parts(self, url: str, layout: _Layout) -> Iterator[_RowGroups]:
        """Small row groups go together, which spares reading the file's footer for each."""
        first, edges = 0, tuple(accumulate(self._sizes[url], initial=0))
        for stop in range(1, len(edges)):
            n_rows = edges[stop] - edges[first]
            if n_rows >= layout.step or (n_rows and stop == len(edges) - 1):
                yield _RowGroups(url, layout, first, edges[first : stop + 1])
=======
    def rows(self) -> range:
        return range(self.edges[0], self.edges[-1])

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        edges = self.edges
        low, high = bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)
        at, groups = edges[low], [self.first + group for group in range(low, high)]
        with _opened(self.url, len(self.names), edges[high] - at <= 4 * self.step) as file:
            found = [file.metadata.row_group(g).num_rows for g in groups if g < file.num_row_groups]
            if tuple(accumulate(found, initial=at)) == edges[low : high + 1]:
                for records in file.iter_batches(self.step, groups, list(self.names)):
                    yield Batch(self.url, records, at)
                    at += len(records)


def _chunks(group: Any) -> Iterator[Any]:
    return map(group.column, range(group.num_columns))


class Parquet(DataFile):
    def __init__(self, url: str) -> None:
        self.url = url
        with _opened(url) as file:
            self.schema, footer = file.schema_arrow, file.metadata
        groups = [*map(footer.row_group, range(footer.num_row_groups))]
        self._edges = tuple(accumulate((group.num_rows for group in groups), initial=0))
        self.is_empty = not self._edges[-1]
        end = len(MAGIC) + sum(c.total_compressed_size for g in groups for c in _chunks(g))
        with reading(url), Folder(url).open() as file:
            check_single(
                file, url, MAGIC, file.seek(-8, os.SEEK_END) - footer.serialized_size - end
            )

    def width(self, name: str) -> int | None:
        """From the footer if it can tell, since a first row takes megabytes to fetch."""
        with _opened(self.url) as file:
            group = file.metadata.row_group(0)
            counts = [
                c.num_values for c in _chunks(group) if c.path_in_schema.startswith(f"{name}.")
            ]
            if len(counts) == 1 and group.num_rows and not counts[0] % group.num_rows:
                return int(counts[0] // group.num_rows)
        return None

    def pieces(self, names: Sequence[str], step: int, ids: IdSink | None) -> Iterator[_RowGroups]:
        """Small row groups go together, which spares reading the file's footer for each."""
        first, edges = 0, self._edges
        if ids:
            for batch in _RowGroups(self.url, (ids.name,), 2**16, 0, edges).batches(0, edges[-1]):
                ids.add(batch)
        step = max(1, step // 4)  # Arrow takes several times their size to decode the rows.
        for stop in range(1, len(edges)):
            n_rows = edges[stop] - edges[first]
            if n_rows >= step or (n_rows and stop == len(edges) - 1):
                yield _RowGroups(
                    self.url, with_ids(names, ids), step, first, edges[first : stop + 1]
                )
>>>>>>> Stashed changes
                first = stop
