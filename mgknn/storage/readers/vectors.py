"""From a batch of Arrow columns to rows, as searchers take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgknn.arrays import Array
from mgknn.storage.readers import columns
from mgknn.storage.readers.table import Batch


def _lengths(lists: Any) -> Array:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _inside(name: str) -> str:
    return f" in {name!r}" if name else ""


def _lists(batch: Batch, name: str) -> Any:
    """One flat list a row. A model that is given one text at a time returns the shape (1, d)."""
    lists = batch.column(name)
    while columns.is_list(lists.type.value_type):
        for row in np.flatnonzero((lengths := _lengths(lists)) != 1)[:1]:
            raise batch.refusal(
                row, f"has {lengths[row]} lists{_inside(name)}, but a row must be one vector."
            )
        lists = columns.unwrapped(lists.flatten())
    return lists


def first_width(batch: Batch, name: str) -> int:
    if not (width := int(_lengths(_lists(batch, name))[0])):
        raise batch.refusal(0, f"has an empty list{_inside(name)}.")
    return width


def _numbers(column: Any) -> Array:
    """A missing value becomes NaN, and is reported as that."""
    column = columns.unwrapped(column)
    wide = not pa.types.is_primitive(column.type) or column.null_count
    return (column.cast(pa.float64(), safe=False) if wide else column).to_numpy(False)


def rows(batch: Batch, names: Sequence[str], width: int, dtype: np.dtype[Any], gaps: bool) -> Array:
    """With `gaps`, floats may be NaN."""
    gaps &= dtype.kind == "f"
    if columns.is_list(batch.records.column(names[0]).type):
        lists = _lists(batch, names[0])
        for row in np.flatnonzero((lengths := _lengths(lists)) != width)[:1]:
            raise batch.refusal(
                row,
                f"has {lengths[row]} values{_inside(names[0])}, where {width} were expected. All "
                "rows must have as many.",
            )
        values, labels = _numbers(lists.flatten()).reshape(-1, width), None
    else:
        read = batch.records.column if gaps else batch.column
        values, labels = np.column_stack([_numbers(read(name)) for name in names]), names
    # Integers come as floats too if one is missing, and the cast would make up a value for it.
    if (
        values.dtype.kind == "f"
        and (bad := np.isinf(values) if gaps else ~np.isfinite(values)).any()
    ):
        row, column = np.argwhere(bad)[0]
        label = repr(labels[column]) if labels else column
        raise batch.refusal(row, f"has {values[row, column]} in column {label}.")
    return np.require(values, dtype, ["C", "A", "W"])
