"""Arrow's files and streams, Feather among them."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mgknn.errors import Refusal
from mgknn.storage.folder import Folder
from mgknn.storage.readers import columns
from mgknn.storage.readers.table import (
    Batch,
    DataFile,
    Sink,
    check_single,
    joined,
    reading,
    with_sink,
)

_MAGIC = b"ARROW1"


@contextmanager
def _opened(url: str) -> Iterator[Any]:
    """Mapped if it can be, so that an uncompressed record batch need not fit in memory."""
    with reading(url), (folder := Folder(url)).open() as file:
        if folder.is_local:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            yield pa.BufferReader(pa.py_buffer(mapped))
        else:
            yield pa.PythonFile(file, "r")


@dataclass(frozen=True)
class _Batches:
    url: str
    #: The columns to read, by their numbers.
    fields: tuple[int, ...]
    #: The record batches, by their numbers; None for a stream, which is read from its start.
    numbers: range | None
    rows: range = range(0)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        at = self.rows.start
        with _opened(self.url) as source:
            for records in self._records(source):
                records.validate(full=True)
                yield Batch(self.url, records, at)
                at += len(records)

    def _records(self, source: Any) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(included_fields=list(self.fields))
        if self.numbers is not None:
            yield from map(pa.ipc.open_file(source, options=options).get_batch, self.numbers)
            return
        reader = pa.ipc.open_stream(source, options=options)
        end = source.tell()
        for records in reader:
            end = source.tell()
            yield records
        if source.tell() == end:
            raise Refusal(
                f"{self.url} is truncated: the mark that ends an Arrow stream is missing."
            )
        if source.tell() < source.size():
            raise joined(self.url)


def _unexplained(source: Any) -> int:
    """The bytes between a file's last record batch and its footer. pyarrow does not tell where
    batches lie, so this follows the flatbuffer to ``recordBatches`` in Arrow's File.fbs."""
    (size,) = struct.unpack("<i", source.read_at(4, end := source.size() - 4 - len(_MAGIC)))
    footer = source.read_at(size, end - size)

    def at(offset: int, code: str = "<i") -> int:
        return int(struct.unpack_from(code, footer, offset)[0])

    field = at(0) + at(at(0) - at(at(0)) + 10, "<H")
    blocks = field + at(field)
    return int(
        end - size - sum(struct.unpack_from("<qi4xq", footer, blocks + 24 * at(blocks) - 20))
    )


class Arrow(DataFile):
    def __init__(self, url: str) -> None:
        self.url, self._numbers = url, None
        with _opened(url) as source:
            is_file = source.read(len(_MAGIC)) == _MAGIC
            source.seek(0)
            reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)
            self.schema = reader.schema
            if is_file:
                self._numbers = range(reader.num_record_batches)
            if self._numbers:
                check_single(source, url, _MAGIC, _unexplained(source))

    def pieces(self, names: Sequence[str], step: int, sink: Sink | None) -> Iterator[_Batches]:
        """The rows are counted in the sink's columns, or else in one, a narrow one if any is."""
        index, numbers = self.schema.get_field_index, self._numbers
        fields = tuple(sorted(map(index, with_sink(names, sink))))
        narrow = (i for i, field in enumerate(self.schema) if not columns.is_list(field.type))
        counted = tuple(sorted(map(index, sink.names))) if sink else (next(narrow, fields[0]),)
        first = start = stop = 0
        for number, batch in enumerate(_Batches(self.url, counted, numbers).batches(0, 0), 1):
            if sink:
                sink.add(batch)
            stop = batch.stop
            if numbers and stop - start >= step:
                yield _Batches(self.url, fields, numbers[first:number], range(start, stop))
                first, start = number, stop
        if start < stop:
            yield _Batches(self.url, fields, numbers and numbers[first:], range(start, stop))
