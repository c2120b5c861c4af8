"""One column of a table as numbers: a vector, or a matrix if it holds an embedding a row.

Each function takes `name`, which says in an error which input and column it was.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host

_LISTS_AS_TEXT = (
    " It looks like a list that was turned into text, as dask.dataframe does to columns of "
    "objects. Read the data with read_parquet, or set dataframe.convert-string to False in "
    "dask.config."
)


def check_present(missing: Array, name: str) -> None:
    if missing.any():
        row = int(missing.argmax())
        raise ValueError(f"Input {name} contains NaN or a missing value, first at row {row}.")


def is_listed(data: object) -> bool:
    """Whether it is a list or the like. A ``memoryview`` claims to be, but is an array."""
    return isinstance(data, Sequence) and not isinstance(data, memoryview)


def check_unmasked(rows: Any, name: str) -> None:
    """Of a list's items, NumPy takes the values under a mask as though there were none."""
    for row, value in enumerate(rows):
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError(f"Input {name} has a masked or missing value, first at row {row}.")


def is_narrow(dtype: np.dtype[Any] | None) -> bool:
    """Whether it is bfloat16, or another of the small types of JAX and TensorFlow."""
    return (
        isinstance(dtype, np.dtype)
        and dtype.type.__module__ == "ml_dtypes"
        and np.can_cast(dtype, np.float32)
    )


def widened(values: Array) -> Array:
    return values.astype(np.float32) if is_narrow(values.dtype) else values


def common_length(lengths: Array, name: str) -> int:
    """With no rows, any will do."""
    lengths = to_host(lengths)
    if (odd := lengths != lengths[:1]).any():
        row = int(odd.argmax())
        raise ValueError(
            f"{name} is ragged (inhomogeneous): row {row} has {lengths[row]} values, but row 0 "
            f"has {lengths[0]}."
        )
    return int(lengths[0]) if len(lengths) else 1


def _is_list(value: Any) -> bool:
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return sized and not isinstance(value, str | bytes | dict)


def holds_lists(values: Any) -> bool:
    return any(map(_is_list, values))


def check_lists(rows: Any, name: str) -> None:
    for row, value in enumerate(rows):
        if not _is_list(value):
            raise ValueError(f"{name} has a missing embedding: row {row} is {value!r}, not a list.")
    check_unmasked(rows, name)
    common_length(np.array([len(row) for row in rows]), name)


def from_numpy(values: Array, name: str) -> Array:
    if values.dtype.kind == "O" and values.ndim == 1 and holds_lists(values):
        check_lists(values, name)
        values = np.array(values.tolist())
    if (values := widened(values)).dtype.kind in "biufc":
        return values
    for place, value in np.ndenumerate(values) if values.dtype.kind in "OSTU" else ():
        if isinstance(value, str | bytes):
            hint = _LISTS_AS_TEXT if str(value).startswith("[") else ""
            raise ValueError(
                f"{name} must be numeric, but row {place[0]} holds the text {value[:40]!r}.{hint}"
            )
    if values.dtype.kind != "O" and len(values):
        raise ValueError(f"{name} must be numeric, but has dtype {values.dtype}.")
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be numeric: {error}.") from None


def from_pandas(series: Any, name: str, gaps: bool = False) -> Array:
    """With `gaps`, a missing number becomes NaN."""
    if hasattr(series.dtype, "pyarrow_dtype"):
        return from_arrow(getattr(series, "array", series).__arrow_array__(), name, gaps)
    missing = np.asarray(series.isna())
    if gaps and missing.any():
        if series.dtype.kind in "biuf":
            return series.to_numpy(np.float64, na_value=np.nan)
        return from_numpy(np.where(missing, np.nan, np.asarray(series, object)), name)
    check_present(missing, name)
    return from_numpy(np.asarray(series), name)


def plain_arrow(column: Any, name: str, gaps: bool = False) -> Any:
    """A chunked array with no nulls, and no encoding or extension type around its values.

    With `gaps`, only a list may not be null.
    """
    import pyarrow as pa

    column = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    if isinstance(column.type, pa.BaseExtensionType):
        column = pa.chunked_array([c.storage for c in column.chunks], column.type.storage_type)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.null_count and (not gaps or hasattr(column.type, "value_field")):
        check_present(column.is_null().to_numpy(), name)
    return column


def arrow_labels(column: Any, name: str) -> Array:
    """NumPy has no type for a UUID, or for a time with its zone."""
    import pyarrow as pa

    plain = plain_arrow(column, name)
    if column.type == pa.uuid() or getattr(plain.type, "tz", None):
        return np.fromiter(column.to_pylist(), object, len(column))
    return plain.to_numpy()


def from_arrow(column: Any, name: str, gaps: bool = False) -> Array:
    import pyarrow.compute as pc

    if isinstance(column, np.ndarray):  # What polars has and Arrow lacks.
        return from_numpy(column, name)
    column = plain_arrow(column, name, gaps)
    if not hasattr(column.type, "value_field"):
        return from_numpy(column.to_numpy(), name)
    width = common_length(pc.list_value_length(column).to_numpy(), name)
    # A null inside a list becomes NaN here, and is reported with the other values.
    return from_numpy(pc.list_flatten(column).to_numpy().reshape(len(column), width), name)


def from_cudf(series: Any, name: str) -> Array:
    if series.null_count:
        check_present(series.isna().to_cupy(), name)
    if "list" not in str(series.dtype):
        return series.to_cupy()
    width = common_length(series.list.len().to_cupy(), name)
    return series.list.leaves.to_cupy().reshape(len(series), width)
