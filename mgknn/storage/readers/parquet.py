"""Parquet files, read a batch at a time."""

from __future__ import annotations

import bisect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mgknn.storage.folder import Folder
from mgknn.storage.readers.table import Batch, DataFile, Sink, check_single, reading, with_sink

MAGIC = b"PAR1"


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
    if (tail := file.read()).endswith(MAGIC):
        file.seek(max(0, size - 8 - int.from_bytes(tail[:4], "little")))
        tail = file.read()
    return pq.read_metadata(pa.BufferReader(tail))


@dataclass(frozen=True)
class _RowGroups:
    url: str
    names: tuple[str, ...]
    step: int
    #: The first group's number in the file.
    first: int
    #: The number in the file of each group's first row, and of the row after the last group.
    edges: tuple[int, ...]

    @property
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

    def pieces(self, names: Sequence[str], step: int, sink: Sink | None) -> Iterator[_RowGroups]:
        """Small row groups go together, which spares reading the file's footer for each."""
        first, edges = 0, self._edges
        if sink:
            for batch in _RowGroups(self.url, sink.names, 2**16, 0, edges).batches(0, edges[-1]):
                sink.add(batch)
        step = max(1, step // 4)  # Arrow takes several times their size to decode the rows.
        for stop in range(1, len(edges)):
            n_rows = edges[stop] - edges[first]
            if n_rows >= step or (n_rows and stop == len(edges) - 1):
                yield _RowGroups(
                    self.url, with_sink(names, sink), step, first, edges[first : stop + 1]
                )
                first = stop
