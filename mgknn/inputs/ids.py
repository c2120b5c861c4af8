"""The ids of rows: unique integers or text."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Set, ValuesView
from numbers import Integral
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.inputs import tables
from mgknn.inputs.cells import as_cells, plain


def as_ids(ids: Any, name: str = "ids") -> Any:
    """An Arrow array of int64, uint64 or large_string, or of the null type if it is empty."""
    import pyarrow as pa

    if isinstance(ids, str | bytes | Integral | uuid.UUID):
        raise ValueError(f"{name} must be a list or an array. For one id, pass [{ids!r}].")
    if (names := tables.column_names(ids)) is not None:
        if len(names) != 1:
            raise ValueError(f"{name} must be one column, but has the columns {names}.")
        ((ids, _),) = tables.labelled_columns(ids, name)
    if not len(ids := as_cells(ids, name)):
        return pa.nulls(0)
    if ids.null_count:
        raise ValueError(
            f"{name} has a missing value, first at row {ids.is_null().index(True).as_py()}."
        )
    if ids.type in (pa.large_string(), pa.int64(), pa.uint64()):
        return ids
    if not pa.types.is_integer(ids.type):
        raise ValueError(
            f"{name} must be integers or text, one a row, but has the type {ids.type}."
        )
    return ids.cast(pa.int64())


def check_unique(ids: Any, name: str = "ids") -> None:
    if len(ids) < 2 or len(ids.unique()) == len(ids):
        return
    values, counts = ids.value_counts().flatten()
    repeated = values.filter(counts.to_numpy() > 1)
    more = f" and {len(repeated) - 5} more" if len(repeated) > 5 else ""
    raise ValueError(
        f"{name} must be unique, but these are repeated: "
        f"{', '.join(map(repr, repeated[:5].to_pylist()))}{more}. Keep one row for each."
    )


def lookup_ids(ids: Any, schema: Any) -> Any:
    """Ids to look for, in the index's type. Integers that it cannot hold are left out."""
    import pyarrow as pa

    kind = pa.int64()
    if schema is not None and (at := schema.get_field_index(arrow.ID)) >= 0:
        kind = schema.field(at).type
    ids = list(ids) if isinstance(ids, Set | ValuesView | Iterator) else ids
    if pa.types.is_integer(kind) and isinstance(ids, list | tuple):
        # No one type need hold them all.
        ids = ids if set(map(type, ids)) == {int} else [*map(plain, ids)]
        least, most = limits(kind)
        ids = [each for each in ids if type(each) is not int or least <= each <= most]
    if not len(ids := as_ids(ids)):
        return pa.nulls(0, kind)
    if ids.type == kind or pa.types.is_null(kind):
        return ids
    if pa.types.is_integer(ids.type) and pa.types.is_integer(kind):
        return integers_held(ids, kind)
    ours, theirs = ("integers", "text") if pa.types.is_integer(kind) else ("text", "integers")
    raise ValueError(f"The index's ids are {ours}, but these ids are {theirs}.")


def limits(kind: Any) -> tuple[int, int]:
    """The least and the greatest value of an Arrow type that is stored as an integer."""
    import pyarrow as pa

    known = np.iinfo(f"{'u' if pa.types.is_unsigned_integer(kind) else 'i'}{kind.byte_width}")
    return known.min, known.max


def integers_held(integers: Any, kind: Any) -> Any:
    """Those of an Arrow array that the type can hold, in that type."""
    (least, most), values = limits(kind), integers.to_numpy()
    return integers.filter((least <= values) & (values <= most)).cast(kind)
