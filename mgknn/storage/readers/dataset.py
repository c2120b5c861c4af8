"""The rows of a data file, a folder or a glob: which columns they are, and the parts to read."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mgknn.arrow import ID
from mgknn.errors import Refusal
from mgknn.inputs.dataset import Description
from mgknn.inputs.matrices import stored_type
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.storage import contents
from mgknn.storage.contents import Contents, Header
from mgknn.storage.readers import columns, formats, idsurvey, listing, vectors
from mgknn.storage.readers.delimited import Hints
from mgknn.storage.readers.table import Batch, Piece, reading


@dataclass(frozen=True)
class Layout:
    #: The columns that make up a row.
    names: tuple[str, ...]
    width: int
    dtype: np.dtype[Any]
    #: Of the blocks' tables.
    schema: Any = None
    #: The column that holds the ids.
    id_name: str | None = None

    @property
    def step(self) -> int:
        return max(1, contents.STEP_BYTES // (self.width * self.dtype.itemsize))

    def table(self, batch: Batch) -> Any:
        if self.id_name is None:
            return None
        return pa.table({ID: idsurvey.column(batch, self.id_name, self.schema.field(ID).type)})


@dataclass(frozen=True)
class _Part:
    url: str
    piece: Piece
    layout: Layout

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
                    rows = vectors.rows(some, layout.names, layout.width, layout.dtype)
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
        dtype, schema, id_name = self.layout.dtype, self.layout.schema, self.layout.id_name
        known = Description((self.n_rows,), width, dtype, None, column, schema, id_name)
        return Contents(self.url, Header(metric, known, feature_names=names), self.parts)


class Dataset:
    """The files that have rows. `first` stands for them all when columns are chosen."""

    def __init__(self, url: str, hints: Hints) -> None:
        files = (formats.open_file(*each, hints) for each in listing.files_in(url).items())
        self.url, self._files = url, [file for file in files if not file.is_empty]
        if not self._files:
            raise ValueError(f"{url} has no rows.")
        self.first = self._files[0]

    def table(self, names: Sequence[str], id_column: str | None, queries: bool = False) -> Table:
        """With no `names`, the columns are chosen by convention or by their types."""
        spelt = partial(columns.spelt, self.first.schema)
        id_column = self.first.id_column if id_column is None else spelt(id_column)[0]
        for file in self._files if id_column is not None else ():
            columns.field_type(file.schema, str(id_column), file.url)
            idsurvey.check_type(file.id_field(str(id_column)), file.url)
        named = bool(names) or self.first.is_named
        names = spelt(*names) or self.first.conventional(queries) or self._chosen(id_column)
        types = {columns.row_type(file.schema, names, file.url) for file in self._files}
        layout = Layout(names, self._width(names), stored_type(np.result_type(*types), self.url))
        with ExitStack() as stack:
            repeats = None if queries else idsurvey.Repeats(stack)
            survey = None if id_column is None else idsurvey.IdSurvey(id_column, repeats)
            pieces = [
                (file.url, piece)
                for file in self._files
                for piece in file.pieces(names, layout.step, survey)
            ]
            if survey and repeats:
                self._warn_of(*repeats.found())
        if not pieces:
            raise ValueError(f"{self.url} has no rows.")
        if survey:
            layout = replace(layout, schema=pa.schema({ID: survey.type()}), id_name=survey.name)
        parts = [_Part(url, piece, layout) for url, piece in pieces]
        return Table(self.url, layout, parts, names if named and any(names) else ())

    def _warn_of(self, count: int, examples: list[str]) -> None:
        if count:
            which = columns.listing(examples) + ", ..." * (count > len(examples))
            warnings.warn(
                f"In {self.url}, {count} id{' is' if count == 1 else 's are'} on more than one "
                f"row: {which}. All the rows are kept.",
                stacklevel=1,
            )

    def _chosen(self, id_column: str | None) -> tuple[str, ...]:
        names = self.first.choose(id_column)
        for file in self._files[1:]:
            if odd := sorted(set(file.choose(id_column)) ^ set(names)):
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
