"""Frames and series of pandas, Arrow, polars and cuDF. None is imported unless it is in use."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array, namespace
from mgknn.inputs import columns, lossless
from mgknn.inputs.tensors import is_cudf

#: What pandas and Dask call an index that has no name. Another library may drop their note of it.
_UNNAMED = re.compile("__index_level_[0-9]+__|__null_dask_index__")


def _is(data: object, library: str, *kinds: str) -> bool:
    module = sys.modules.get(library)
    # Another thread may be halfway through importing it.
    return any(isinstance(data, getattr(module, kind, ())) for kind in kinds)


def _is_arrow(data: object) -> bool:
    return _is(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")


def is_polars(data: object) -> bool:
    return _is(data, "polars", "DataFrame", "Series")


def is_pandas_array(data: object) -> bool:
    """What a series has for its ``array``."""
    return _is(data, "pandas.api.extensions", "ExtensionArray")


def is_table(data: object) -> bool:
    """A frame, or one column of one."""
    others = is_cudf(data) or _is_arrow(data) or is_polars(data)
    return others or _is(data, "pandas", "DataFrame", "Series")


def row_labels(schema: Any) -> set[str]:
    """The columns of an Arrow schema that hold the index of a pandas or Dask frame."""
    noted = (schema.pandas_metadata or {}).get("index_columns", [])
    return {name for name in schema.names if name in noted or _UNNAMED.fullmatch(name)}


def without_row_labels(data: Any) -> Any:
    if _is(data, "pyarrow", "Table", "RecordBatch") and (labels := row_labels(data.schema)):
        return data.drop_columns(list(labels))
    if _is(data, "polars", "DataFrame"):
        return data.drop([*filter(_UNNAMED.fullmatch, data.columns)])
    return data


def column_names(data: Any) -> list[Any] | None:
    """None for anything but a frame."""
    if isinstance(data, np.ndarray) or _is(data, "polars", "LazyFrame"):
        return None
    if _is_arrow(data := without_row_labels(data)):
        return getattr(data, "column_names", None)
    return list(data.columns) if hasattr(type(data), "columns") else None


def may_hold_embedding(data: Any) -> bool:
    """Whether this is one column of lists, or of lists that were turned into text.

    Where there are no values to look at, as in a Dask frame's header, the type decides.
    """
    names = column_names(data)
    if not is_table(data) or (names is not None and len(names) != 1):
        return False
    ((column, _),) = labelled_columns(data.head(1) if is_polars(data) else data, "")
    if not (_is_arrow(column) or is_cudf(column)) and column.dtype == object and len(column):
        return columns.holds_lists(column)
    kind = str(column.type if _is_arrow(column) else column.dtype)
    return any(word in kind for word in ("object", "list", "tensor", "str"))


def is_boolean(data: Any) -> bool:
    """Whether this is a frame with only boolean columns."""
    if not (is_table(data) and column_names(data)):
        return False
    each = labelled_columns(data.head(1) if is_polars(data) else data, "")
    return all(str(c.type if _is_arrow(c) else c.dtype).startswith("bool") for c, _ in each)


def check_order(expected: Sequence[Any] | None, given: Sequence[Any] | None, name: str) -> None:
    """Refuse the same columns in another order. The first sentences are scikit-learn's."""
    if expected is None or given is None or list(expected) == list(given):
        return
    if len(expected) == len(given) and set(expected) == set(given):
        at = next(
            i for i, pair in enumerate(zip(expected, given, strict=True)) if pair[0] != pair[1]
        )
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"Column {at} of {name} is {given[at]!r}, where {expected[at]!r} was expected."
        )


def check_names(expected: Sequence[Any], given: Sequence[Any] | None, width: int) -> None:
    """Refuse other columns too, if both sides name each feature by text."""
    check_order(expected, given, "X")
    named = given is not None and len(expected) == len(given) == width
    if given and named and all(isinstance(name, str) for name in (*expected, *given)):
        for odd in sorted(set(given) - set(expected))[:1]:
            raise ValueError(
                f"X has the column {odd!r}, which the indexed rows had not. Rename the columns, "
                "or pass an array to match them by position."
            )


def from_polars(series: Any) -> Any:
    """Arrow has no 128-bit integers, and would hold an object as its address."""
    if re.search(r"^Object|Int128", str(series.dtype)):
        return np.fromiter(series.to_list(), object, len(series))
    return series.to_arrow()


def labelled_columns(data: Any, name: str) -> list[tuple[Any, str]]:
    """Each column, and what an error calls it."""
    label = getattr(data, "name", None)
    if (names := column_names(data := without_row_labels(data))) is None:
        data = from_polars(data) if is_polars(data) else data
        return [(data, name if label is None else f"{name}, column {label!r},")]
    if is_polars(data):
        each = [*map(from_polars, data.get_columns())]
    else:
        each = data.columns if _is_arrow(data) else [data.iloc[:, j] for j in range(len(names))]
    return [(c, f"{name}, column {label!r},") for c, label in zip(each, names, strict=True)]


def _side_by_side(
    data: Any,
    name: str,
    convert: Callable[[Any, str], Array],
    unite: Callable[[list[Array]], list[Array]] = list,
) -> Array:
    each = labelled_columns(data, name)
    arrays = [convert(*column) for column in each]
    if column_names(data) is None or (len(arrays) == 1 and arrays[0].ndim > 1):
        return arrays[0]
    for array, (_, label) in zip(arrays, each, strict=True):
        if array.ndim > 1:
            raise ValueError(
                f"{label} holds an embedding, so it must be the only column. Select it first."
            )
    return namespace(arrays[0]).stack(unite(arrays), axis=1) if arrays else np.empty((len(data), 0))


def numbers(data: Any, name: str, gaps: bool = False) -> Array:
    """A table's values: on the GPU if it is there."""
    if _is_arrow(data) or is_polars(data):
        return _side_by_side(data, name, partial(columns.from_arrow, gaps=gaps))
    if is_cudf(data):
        return _from_cudf(data, name, gaps)
    types = set(data.dtypes) if data.ndim == 2 else {data.dtype}
    if types and all(isinstance(t, np.dtype) and t.kind in "biuf" for t in types):
        return data.to_numpy(np.result_type(*types))
    return _side_by_side(data, name, partial(columns.from_pandas, gaps=gaps))


def _from_cudf(data: Any, name: str, gaps: bool) -> Array:
    try:
        if may_hold_embedding(data):
            return _side_by_side(data, name, columns.from_cudf)
        return data.to_cupy()
    except (TypeError, ValueError, NotImplementedError):
        # cuDF's errors name no column or row. Those of a copy on the host do.
        return importlib.import_module("cupy").asarray(numbers(data.to_pandas(), name, gaps))


def labels(data: Any, name: str) -> Array:
    """A table's values, of any type, on the host."""

    def convert(column: Any, label: str) -> Array:
        if _is_arrow(column):
            return columns.arrow_labels(column, label)
        if not isinstance(column, np.ndarray):
            columns.check_present(np.asarray(column.isna()), label)
        return np.asarray(column)

    return _side_by_side(
        data.to_pandas() if is_cudf(data) else data, name, convert, lossless.in_one_type
    )
