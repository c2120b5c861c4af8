"""Columns that become attributes: a pass over them finds one type for the whole input."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mgknn.arrow import RESERVED
from mgknn.errors import Refusal
from mgknn.inputs.attributes import common_schema, fitted
from mgknn.inputs.cells import as_cells, kind_of
from mgknn.storage.readers.table import Batch, DataFile
from mgknn.storage.readers.text import INTEGER, NUMBER

_TEXT = pa.large_string()
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
#: What untyped text may be, in the order of preference. Arrow's casts alone would take more.
_SPELLINGS = {
    pa.bool_(): "(?i:true|false)",
    pa.int64(): INTEGER,
    pa.uint64(): INTEGER,
    pa.float64(): NUMBER,
    pa.date32(): _DATE,
    pa.time64("us"): _TIME,
    **{pa.timestamp(unit): f"{_DATE}([T ]{_TIME})?" for unit in ("us", "ns")},
    **{pa.timestamp(unit, "UTC"): f"{_DATE}[T ]{_TIME}(Z|[-+][0-9:]+)" for unit in ("us", "ns")},
}
#: Codes that a float would change: 007, and integers of more digits than it holds.
_CODE = "^[-+]?(0[0-9]+|9[0-9]{15}|[0-9]{17,})$"


def check(names: Sequence[str], taken: Sequence[str | None], files: Sequence[DataFile]) -> None:
    """`taken` are the columns of the vectors and the ids."""
    for name in names:
        if name in RESERVED:
            raise ValueError(
                f"No attribute can be named {name!r}. Rename the column, or if it holds the ids, "
                "give it as --id-column."
            )
        if name in taken:
            raise ValueError(f"Column {name!r} holds the ids or vectors, so it is no attribute.")
        for file in files:
            file.attribute_field(name)


def _from_text(texts: Any, kind: Any, decimal_point: str) -> Any:
    """None unless every value is spelt as that type."""
    if kind == _TEXT:
        return texts.cast(kind)
    texts = pc.utf8_trim_whitespace(texts)
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    if kind == pa.float64():
        if pc.any(pc.match_substring_regex(texts, _CODE)).as_py():
            return None
        if decimal_point == ",":  # A point then sets off thousands.
            texts = pc.replace_substring(pc.replace_substring(texts, ".", "_"), ",", ".")
    if pc.match_substring_regex(texts, f"^({_SPELLINGS[kind]})$").false_count:
        return None
    if pa.types.is_time(kind):  # Arrow reads no time of day by itself.
        texts = pc.binary_join_element_wise("1970-01-01", texts, " ")
    try:
        first = pa.timestamp("us") if pa.types.is_time(kind) else kind
        return pc.utf8_ltrim(texts, "+").cast(first).cast(kind)
    except pa.ArrowInvalid:
        return None


def _cells(batch: Batch, name: str, values: Any) -> Any:
    """Warehouses export their prices and counts as decimals."""
    if pa.types.is_decimal(kind := values.type):
        # By way of text, since Arrow's own cast does not give the nearest float.
        try:
            values = values.cast(pa.string()).cast(pa.float64() if kind.scale else pa.int64())
        except pa.ArrowInvalid as error:
            raise Refusal(f"Column {name!r} of {batch.url} cannot be kept: {error}") from None
    return as_cells(values, f"Column {name!r} of {batch.url}")


def _point_in(batch: Batch, values: Any, kind: Any) -> str | None:
    """The decimal point, if the values are untyped text. JSON has only text for a date or time."""
    dated = (
        kind is not None and pa.types.is_temporal(kind) and kind_of(values.type) == kind_of(_TEXT)
    )
    return batch.decimal_point or ("." if dated and len(batch.lines) else None)


def column(batch: Batch, name: str, kind: Any) -> Any:
    """As the type that the survey found."""
    values = batch.records.column(name)
    if pa.types.is_null(kind):
        return pa.nulls(len(values))
    point = _point_in(batch, values, kind)
    if point and (values := _from_text(values, kind, point)) is None:
        raise Refusal(f"{batch.url} has changed since it was opened.")
    table: Any = fitted(pa.table({name: _cells(batch, name, values)}), pa.schema({name: kind}))[0]
    return table[name]


class AttributeSurvey:
    def __init__(self, name: str, known: Any) -> None:
        """`known` is its type in the index that the rows are for, if that has it."""
        self.name, self._known = name, known
        self._schema = pa.schema({name: pa.null()})
        #: Of untyped text, the types that hold every value so far; None before the first.
        self._fitting: list[Any] | None = None

    def add(self, batch: Batch) -> None:
        values = batch.records.column(self.name)
        if point := _point_in(batch, values, self._known):
            self._add_text(batch, values, point)
            return
        found = pa.schema({self.name: _cells(batch, self.name, values).type})
        try:
            self._schema = common_schema([self._schema, found])
        except ValueError:
            raise Refusal(
                f"Column {self.name!r} has {found[0].type} in {batch.url}, after "
                f"{self._schema[0].type} in earlier rows. Give it one type."
            ) from None

    def _add_text(self, batch: Batch, texts: Any, point: str) -> None:
        if texts.null_count == len(texts) or self._fitting == []:
            return
        before = [*_SPELLINGS] if self._fitting is None else self._fitting

        def fitting(n_rows: int) -> list[Any]:
            return [kind for kind in before if _from_text(texts[:n_rows], kind, point) is not None]

        is_first, self._fitting = self._fitting is None, fitting(len(texts))
        if self._fitting or self._known == _TEXT:
            return
        row = bisect.bisect(range(1, len(texts)), False, key=lambda n: not fitting(n))
        if not is_first or texts[:row].null_count < row:
            warnings.warn(
                f"Column {self.name!r} is read as text, because line {batch.lines[row]} of "
                f"{batch.url} has {texts[row].as_py()[:40]!r}. Leave a missing value empty.",
                stacklevel=1,
            )

    def type(self) -> Any:
        if self._fitting is None:
            return self._schema[0].type
        kinds = [*self._fitting, _TEXT]
        alike = (kind for kind in kinds if self._known and kind_of(kind) == kind_of(self._known))
        return next(alike, kinds[0])
