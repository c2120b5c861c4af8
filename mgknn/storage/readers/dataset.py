"""The rows of a data file, a folder or a glob: which columns they are, and the parts to read."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mgknn.arrow import ID
from mgknn.errors import Refusal
from mgknn.inputs import bits
from mgknn.inputs.dataset import Description
from mgknn.inputs.lossless import is_rounded
from mgknn.inputs.matrices import stored_type
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.storage import contents
from mgknn.storage.contents import Contents, Header
from mgknn.storage.readers import attributes, columns, formats, idsurvey, listing, vectors
from mgknn.storage.readers.delimited import Hints
from mgknn.storage.readers.table import Batch, Piece, reading

_ROUNDED = (
    "{} is read as floats, and some are 2**53 or more, where unequal integers become equal. To "
    "compare them exactly, give them in a binary format, all as int64 or all as uint64."
)


@dataclass(frozen=True)
class Layout:
    #: The columns that make up a row.
    names: tuple[str, ...]
    width: int
    dtype: np.dtype[Any]
    #: Of the blocks' tables.
    schema: Any = None
    #: The column that each of its fields comes from.
    sources: tuple[str, ...] = ()

    @property
    def id_name(self) -> str | None:
        return self.sources[0] if self.sources and self.schema[0].name == ID else None

    @property
    def step(self) -> int:
        return max(1, contents.STEP_BYTES // (self.width * self.dtype.itemsize))

    def table(self, batch: Batch) -> Any:
        found = {
            f.name: (idsurvey.column if f.name == ID else attributes.column)(batch, source, f.type)
            for f, source in zip(self.schema or (), self.sources, strict=True)
        }
        return pa.table(found) if found else None


@dataclass(frozen=True)
class _Part:
    url: str
    piece: Piece
    layout: Layout
    #: Whether the metric takes missing values.
    gaps: bool = False
    #: The metric for which the rows are packed, if they are.
    packing: Metric | None = None
    #: Whether the metric would have kept 64-bit integers apart.
    integers: bool = False

    @property
    def n_rows(self) -> int:
        return len(self.piece.rows)

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        layout = self.layout
        at, stop = self.piece.rows.start + start, self.piece.rows.start + stop
        with reading(self.url):
            for batch in self.piece.batches(at, stop):
                while at < (end := min(batch.stop, stop, at + layout.step)):
                    some, at = batch.between(at, end), end
                    rows = vectors.rows(some, layout.names, layout.width, layout.dtype, self.gaps)
                    if self.integers and is_rounded(rows):
                        warnings.warn(_ROUNDED.format(self.url), stacklevel=1)
                    rows = bits.as_rows(rows, self.packing) if self.packing else rows
                    yield Block(rows, table=layout.table(some))
                if at == stop:
                    return
        raise Refusal(f"{self.url} has changed since it was opened.")


@dataclass(frozen=True)
class Table:
    """Data files whose rows have been counted, but not read."""

    url: str
    layout: Layout
    parts: Sequence[_Part]
    #: The vectors' columns, if the files or the user named them.
    columns: tuple[str, ...]

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in self.parts)

    def contents(self, metric: Metric) -> Contents:
        metric.check_width(width := self.layout.width)
        names = self.columns if len(self.columns) == width else None
        column = self.columns[0] if self.columns and not names else None
        dtype = stored_type(self.layout.dtype, self.url, metric.keeps_integers)
        schema, id_name = self.layout.schema, self.layout.id_name
        known = Description((self.n_rows,), width, dtype, None, column, schema, id_name)
        layout = replace(self.layout, dtype=dtype)
        gaps, integers = metric.takes_gaps, metric.keeps_integers
        parts = [replace(part, layout=layout, gaps=gaps, integers=integers) for part in self.parts]
        return Contents(self.url, Header(metric, known, feature_names=names), parts)

    def as_index(self, metric: Metric) -> Contents:
        """As `contents`, but booleans are packed if the metric takes bits."""
        given = self.contents(metric)
        if self.layout.dtype != bool or not (metric := metric.of_booleans(self.layout.width)).bits:
            return given
        known = replace(given.header.described, width=-(-metric.bits // 8))
        parts = [replace(part, packing=metric) for part in self.parts]
        return Contents(self.url, replace(given.header, metric=metric, described=known), parts)


class _Survey:
    """Learns the types of the ids and the attributes."""

    def __init__(
        self,
        id_name: str | None,
        names: dict[str, str],
        known: Any,
        repeats: idsurvey.Repeats | None,
    ) -> None:
        types = {field.name: field.type for field in known or ()}
        self._each: dict[str, idsurvey.IdSurvey | attributes.AttributeSurvey] = {}
        if id_name is not None:
            self._each[ID] = idsurvey.IdSurvey(id_name, repeats, types.get(ID))
        self._each |= {n: attributes.AttributeSurvey(at, types.get(n)) for n, at in names.items()}
        self.id_name, self.names = id_name, tuple(each.name for each in self._each.values())

    def add(self, batch: Batch) -> None:
        for each in self._each.values():
            each.add(batch)

    def schema(self) -> Any:
        return pa.schema({name: each.type() for name, each in self._each.items()})


class _IdList:
    def __init__(self, name: str) -> None:
        self.id_name, self.names, self.texts = name, (name,), list[str]()

    def add(self, batch: Batch) -> None:
        self.texts += idsurvey.as_text(batch, self.id_name).to_pylist()


class Dataset:
    """The files that have rows. `first` stands for them all when columns are chosen."""

    def __init__(self, url: str, hints: Hints) -> None:
        files = (formats.open_file(*each, hints) for each in listing.files_in(url).items())
        self.url, self._files = url, [file for file in files if not file.is_empty]
        if not self._files:
            raise ValueError(f"{url} has no rows.")
        self.first = self._files[0]

    def table(
        self,
        names: Sequence[str],
        id_column: str | None,
        queries: bool = False,
        attribute_names: Sequence[str] = (),
        index: Description | None = None,
    ) -> Table:
        """With no `names`, the columns are chosen by convention or by their types. `index` is what
        the rows are queries of or are to be written to."""
        known, spelt = index and index.schema, partial(columns.spelt, self.first.schema)
        id_column = self.first.id_column if id_column is None else self._id_column(id_column)
        expected = {spelt(f.name)[0]: f.name for f in known or () if f.name != ID}
        given = spelt(*attribute_names)
        others = {id_column, *given, *expected}
        named = bool(names) or self.first.is_named
        names = spelt(*names) or self.first.conventional(queries) or self._chosen(others)
        found = [] if queries else [n for n in expected if any(f.may_have(n) for f in self._files)]
        # By its name in the index, each attribute's column.
        kept = {expected.get(name, name): name for name in (*found, *given)}
        attributes.check([*kept.values()], [*names, id_column], self._files)
        types = {columns.row_type(file.schema, names, file.url) for file in self._files}
        layout = Layout(names, self._width(names), np.result_type(*types))
        with ExitStack() as stack:
            repeats = None if queries else idsurvey.Repeats(stack)
            survey = _Survey(id_column, kept, None if queries else known, repeats)
            pieces = [
                (file.url, piece)
                for file in self._files
                for piece in file.pieces(names, layout.step, survey if survey.names else None)
            ]
            if repeats and id_column is not None:
                self._report(*repeats.found(), refuse=index is not None)
        if not pieces:
            raise ValueError(f"{self.url} has no rows.")
        if survey.names:
            layout = replace(layout, schema=survey.schema(), sources=survey.names)
        # Only a format that need not have a key in its first rows gets this far without it.
        for name in set(given).difference(*(file.schema.names for file in self._files)):
            if layout.schema.field(expected.get(name, name)).type == pa.null():
                columns.field_type(self.first.schema, name, self.first.url)
        parts = [_Part(url, piece, layout) for url, piece in pieces]
        return Table(self.url, layout, parts, names if named and any(names) else ())

    def ids(self, column: str) -> list[str]:
        """That column alone, as text."""
        found = _IdList(self._id_column(column))
        for file in self._files:
            for _ in file.pieces(found.names, 2**16, found):
                pass
        return found.texts

    def _id_column(self, name: str) -> str:
        (name,) = columns.spelt(self.first.schema, name)
        for file in self._files:
            columns.field_type(file.schema, name, file.url)
            idsurvey.check_type(file.id_field(name), file.url)
        return name

    def _report(self, count: int, examples: list[str], refuse: bool) -> None:
        if not count:
            return
        which = columns.listing(examples) + ", ..." * (count > len(examples))
        ids = f"{count} id{' is' if count == 1 else 's are'}"
        problem = f"In {self.url}, {ids} on more than one row: {which}."
        if refuse:
            raise ValueError(f"{problem} Keep one row for each.")
        warnings.warn(f"{problem} All the rows are kept.", stacklevel=1)

    def _chosen(self, others: Collection[str | None]) -> tuple[str, ...]:
        names = self.first.choose(others)
        for file in self._files[1:]:
            if odd := sorted(set(file.choose(others)) ^ set(names)):
                raise ValueError(
                    f"{file.url} and {self.first.url} differ in {columns.listing(odd)}. Name the "
                    "vectors' columns with --column."
                )
        return names

    def _width(self, names: Sequence[str]) -> int:
        if not columns.is_list(self.first.schema.field(name := names[0]).type):
            return len(names)
        for file in self._files:
            if width := file.width(name):
                return width
            for piece in file.pieces(names, 1, None):
                for batch in piece.batches(0, 1):
                    if len(batch.records):
                        return vectors.first_width(batch, name)
        raise ValueError(f"{self.url} has no rows.")
