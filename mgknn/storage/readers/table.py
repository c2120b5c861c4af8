"""What the readers of data files share."""

from __future__ import annotations

import importlib.util
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from tokenize import TokenError
from typing import Any, Protocol
from zipfile import BadZipFile

import pyarrow as pa
import pyarrow.compute as pc

from mgknn.errors import Refusal
from mgknn.storage.filesystems import Missing
from mgknn.storage.readers import columns

#: What the formats' libraries raise for a damaged file.
_DAMAGE = (
    *(OSError, ValueError, EOFError, LookupError, OverflowError, RuntimeError, SyntaxError),
    *(TypeError, TokenError, BadZipFile, struct.error, zlib.error),
)


@dataclass(frozen=True)
class Batch:
    """Successive rows of a file, as an Arrow record batch."""

    url: str
    records: Any
    #: The first row's number in the file.
    start: int
    #: For text, the line on which each row begins.
    lines: Sequence[int] = ()
    #: Only if the format writes numbers and text alike, and so gives ids and attributes as text.
    decimal_point: str | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.records)

    def between(self, start: int, stop: int) -> Batch:
        rows = slice(start - self.start, stop - self.start)
        return replace(self, records=self.records[rows], start=start, lines=self.lines[rows])

    def refusal(self, row: int, problem: str) -> Refusal:
        place = f"Line {self.lines[row]}" if self.lines else f"Row {self.start + row}"
        return Refusal(f"{place} of {self.url} {problem}")

    def column(self, name: str) -> Any:
        """With no missing value, and unwrapped."""
        column = columns.unwrapped(self.records.column(name))
        if column.null_count:
            row = pc.index(column.is_null(), True).as_py()
            raise self.refusal(row, f"has no value in column {name!r}.")
        return column


class Piece(Protocol):
    """Some columns of successive rows. It pickles as a reference."""

    @property
    def rows(self) -> range:
        """Their numbers in the file."""

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """Successive ones that include those rows, unless the file has changed."""


class Sink(Protocol):
    """Is shown all of a file's ids and attributes."""

    @property
    def id_name(self) -> str | None: ...

    @property
    def names(self) -> tuple[str, ...]:
        """Their columns, at least one."""

    def add(self, batch: Batch) -> None: ...


class DataFile(ABC):
    """One file, of which only the beginning or the footer has been read."""

    url: str
    schema: Any
    #: Whether it is known to have no rows, in which case its schema does not count.
    is_empty = False
    #: False if the columns' names are made up, as the file has none.
    is_named = True
    #: The column that the format keeps ids in.
    id_column: str | None = None

    def conventional(self, queries: bool) -> tuple[str, ...]:
        """The columns that a convention gives to the rows, or to the queries."""
        return ()

    def choose(self, others: Collection[str | None]) -> tuple[str, ...]:
        """The vectors' columns, by their types. `others` hold something else."""
        return columns.choose(self.schema, others, self.url)

    def id_field(self, name: str) -> Any:
        """How a column is read if it holds the ids."""
        return self.schema.field(name)

    def may_have(self, name: str) -> bool:
        return name in self.schema.names

    def attribute_field(self, name: str) -> Any:
        """How a column is read if it is an attribute. Raises `ValueError` if it cannot be one."""
        columns.field_type(self.schema, name, self.url)
        if columns.is_unusable(field := self.schema.field(name)):
            raise ValueError(
                f"Column {name!r} of {self.url} holds {columns.holds(field)}, which cannot be read."
            )
        return field

    def width(self, name: str) -> int | None:
        """The length of a column's lists, if that is known without reading one."""
        return columns.fixed_width(self.schema.field(name).type)

    @abstractmethod
    def pieces(self, names: Sequence[str], step: int, sink: Sink | None) -> Iterator[Piece]:
        """All its rows, in those columns and the sink's. `step` rows may be in memory at once."""


def with_sink(names: Sequence[str], sink: Sink | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*names, *(sink.names if sink else ())]))


@contextmanager
def reading(url: str) -> Iterator[None]:
    """Whatever goes wrong inside names the file, and is not tried again on another worker."""
    try:
        yield
    except Refusal:
        raise
    except Missing:
        raise Refusal(
            f"{url} is missing. On a cluster, every worker must see it under this path."
        ) from None
    except pa.ArrowNotImplementedError as error:
        raise Refusal(
            f"{url} has something that Arrow cannot read: {error}. If that is a column, such as "
            "one of polars' Int128, cast it to Int64 or to text and write the file again."
        ) from None
    except _DAMAGE as error:
        # zipfile takes any failure to read for a file of another format.
        hides = isinstance(error, BadZipFile) and isinstance(error.__context__, OSError)
        raise Refusal(f"{url} cannot be read: {error.__context__ if hides else error}") from None


def check_installed(module: str, extra: str, url: str) -> None:
    if not importlib.util.find_spec(module):
        raise Refusal(
            f"Reading {url} takes {module}. Install mgknn with its {extra} extra, on the workers "
            "too."
        )


def check_single(file: Any, url: str, magic: bytes, unexplained: int) -> None:
    """Files that were joined end to end have the footer of the last, whose offsets then lead into
    the first. The joint is near the offset `unexplained`, the bytes that the footer leaves over."""
    if unexplained > 4 * len(magic):
        file.seek(start := max(0, unexplained - 2**20))
        if magic * 2 in file.read(unexplained - start + len(magic)):
            raise joined(url)


def joined(url: str) -> Refusal:
    return Refusal(f"{url} is several files joined end to end. Put them in a folder instead.")
