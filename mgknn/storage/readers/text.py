"""Text files, cut between records into ranges of bytes that Arrow parses one at a time.

A first pass counts the rows. Each record keeps its line's number, so that an error can name it.
"""

from __future__ import annotations

import bisect
import codecs
import os
import re
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from mgknn.errors import Refusal
from mgknn.storage import contents
from mgknn.storage.folder import Folder
from mgknn.storage.readers.table import Batch, DataFile, Sink, reading

#: A pattern that Python and Arrow read alike.
NUMBER = r"(?i:[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity))"
#: Another, for an integer with no zero in front.
INTEGER = "[-+]?(0|[1-9][0-9]*)"
#: The records from which a file's columns are learnt.
SAMPLE = 50
LONGEST_RECORD = 2**26


class Record(NamedTuple):
    #: Where it begins in the file.
    offset: int
    line: int
    text: bytes


class Syntax:
    """One record a line."""

    def split(self, data: bytes) -> list[bytes]:
        """The whole records that `data` begins with, and their line ends."""
        lines = data.splitlines(keepends=True)
        return lines if data.endswith((b"\n", b"\r")) else lines[:-1]

    def is_hollow(self, text: bytes) -> bool:
        """Whether a record has punctuation, but no value."""
        return False


class Parser(Syntax, ABC):
    def spelling(self) -> str | None:
        """Its decimal point, if the format writes numbers and text alike."""
        return None

    @abstractmethod
    def parse(self, texts: Sequence[bytes], schema: Any) -> Any:
        """An Arrow table of those columns. A `ValueError` says what is wrong, but not where."""


def _chunks(
    url: str, syntax: Syntax, size: int, offset: int = 0, line: int = 1, stop: int = sys.maxsize
) -> Iterator[list[Record]]:
    """The records that are not blank, from about `size` bytes at a time."""
    with reading(url), Folder(url).open() as file:
        stop = min(file.seek(0, os.SEEK_END), stop)
        at, data = file.seek(offset), b""
        while at < stop:
            if not (more := file.read(min(max(size, len(data)), stop - at))):
                return
            if not at and more.startswith(codecs.BOM_UTF8):
                offset = len(codecs.BOM_UTF8)
            data, at = data + more[max(0, offset - at) :], at + len(more)
            # A carriage return at the end may be half of a line end.
            texts = syntax.split(data + b"\n" if at == stop else data.removesuffix(b"\r"))
            records, start = [], offset
            for text in texts:
                if not text.isspace():
                    records.append(Record(offset, line, text))
                    _check_encoding(url, records[-1])
                offset, line = offset + len(text), line + (text.count(b"\n") or 1)
            if records:
                yield records
            if (data := data[offset - start :]) and (at == stop or len(data) > LONGEST_RECORD):
                problem = "has a quote that is not closed where its value ends"
                if b"\n" not in data and at < stop:
                    problem = f"is longer than the limit of {LONGEST_RECORD >> 20} MiB"
                raise Refusal(f"Line {line} of {url} {problem}.")


def _check_encoding(url: str, record: Record) -> None:
    try:
        record.text.decode()
    except UnicodeDecodeError:
        raise Refusal(
            f"Line {record.line} of {url} is not UTF-8 text. Save the file as UTF-8."
        ) from None


def sample(url: str, syntax: Syntax) -> list[Record]:
    records = (record for chunk in _chunks(url, syntax, 2**16) for record in chunk)
    return list(islice((r for r in records if not syntax.is_hollow(r.text)), SAMPLE))


def parsed(url: str, records: Sequence[Record], parse: Callable[[Sequence[bytes]], Any]) -> Any:
    """A record batch. If `parse` fails, halving finds the first record that it fails on."""
    texts = [record.text for record in records]

    def attempt(some: Sequence[bytes]) -> Any:
        try:
            if len(table := parse(some)) != len(some):
                return ValueError("a line must hold one record.")
        except ValueError as error:
            return error
        return table.combine_chunks().to_batches()[0]

    if not isinstance(outcome := attempt(texts), ValueError):
        return outcome
    row = bisect.bisect(
        range(1, len(texts)), 0, key=lambda n: isinstance(attempt(texts[:n]), ValueError)
    )
    # Arrow's own row numbers count from the start of what it was given.
    cause = re.sub(r"Row #\d+: | in row \d+", "", str(attempt(texts[: row + 1])))
    raise Refusal(
        f"Line {records[row].line} of {url} cannot be read: {' '.join(cause[:300].split())}"
    )


def _batch(url: str, records: Sequence[Record], parser: Parser, schema: Any, start: int) -> Batch:
    table = parsed(url, records, partial(parser.parse, schema=schema))
    return Batch(url, table, start, [record.line for record in records], parser.spelling())


@dataclass(frozen=True)
class _Span:
    url: str
    parser: Parser
    schema: Any
    #: Its bytes, and the line that they begin.
    span: range
    line: int
    rows: range

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        url, parser, span = self.url, self.parser, self.span
        for chunk in _chunks(url, parser, len(span), span.start, self.line, span.stop):
            records = [record for record in chunk if not parser.is_hollow(record.text)]
            if len(records) == len(self.rows):
                wanted = records[start - self.rows.start : stop - self.rows.start]
                yield _batch(url, wanted, parser, self.schema, start)


class TextFile(DataFile):
    parser: Parser

    def _begin(self, body: Sequence[Record]) -> None:
        """`body` is the sample without its header."""
        self.is_empty = not body
        self._start = (body[0].offset, body[0].line) if body else (0, 1)

    def check_end(self, n_rows: int, last: Record | None) -> None:
        """Once all the rows have been seen."""

    def pieces(self, names: Sequence[str], step: int, sink: Sink | None) -> Iterator[_Span]:
        id_name, others = (sink.id_name, sink.names) if sink else (None, ())
        shown = {
            n: (self.id_field if n == id_name else self.attribute_field)(n).type for n in others
        }
        types = {name: self.schema.field(name).type for name in names}
        url, parser, schema = self.url, self.parser, pa.schema(types | shown)
        at, hollow, last = 0, 0, None
        for chunk in _chunks(url, parser, max(64, contents.STEP_BYTES // 16), *self._start):
            records = []
            for record in chunk:
                if parser.is_hollow(record.text):
                    hollow = hollow or record.line
                    continue
                if hollow > 0:  # It may stand for a row of missing values.
                    warnings.warn(
                        f"Line {hollow} of {url} has no values. Such lines are left out, and do "
                        "not count as rows.",
                        stacklevel=1,
                    )
                    hollow = -1
                records.append(last := record)
            if not records:
                continue
            if sink:
                sink.add(_batch(url, records, parser, pa.schema(shown), at))
            span = range(records[0].offset, records[-1].offset + len(records[-1].text))
            yield _Span(
                url, parser, schema, span, records[0].line, range(at, at := at + len(records))
            )
        self.check_end(at, last)
