"""A column of ids or of an attribute, from any library, as an Arrow array of one of a few types.

NaN is a missing value wherever it comes from, since pandas cannot tell the two apart.
"""

from __future__ import annotations

import datetime
import itertools
import sys
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.inputs import columns, tables
from mgknn.inputs.lazy import is_lazy
from mgknn.inputs.tensors import from_tensor, is_cudf, is_tensor

#: The first that fits a value is its kind. Arrow would take a mixture, and change some of it.
_KINDS: dict[str, Any] = {
    "booleans": bool,
    "numbers": int | float,
    "text": str,
    "datetimes": datetime.datetime,
    "dates": datetime.date,
    "times": datetime.time,
    "NumPy datetimes": np.datetime64,
    "lists": list | tuple | np.ndarray,
}
_ALLOWED = "Only numbers, booleans, text, dates and times, and lists of those can be kept."


def plain(value: Any) -> Any:
    """Python's own type for a value, where that loses nothing, and None for a missing one."""
    if hasattr(value, "as_py"):
        value = value.as_py()
    if isinstance(value, np.ndarray) and not value.ndim:
        value = None if np.ma.is_masked(value) else value[()]
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    if isinstance(value, float | datetime.datetime | np.datetime64):
        return value if value == value else None
    if value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    return str(value) if isinstance(value, uuid.UUID) else value


def as_cells(data: Any, name: str) -> Any:
    """It shares no memory that its owner could change."""
    import pyarrow as pa

    try:
        return _normalised(_to_arrow(data, name), name)
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError) as error:
        raise ValueError(f"{name} cannot be kept: {error}. {_ALLOWED}") from None


def _to_arrow(data: Any, name: str) -> Any:
    import pyarrow as pa

    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data
    if columns.is_listed(data) and not isinstance(data, str | bytes):
        return _from_objects(data, name)
    if is_lazy(data):
        raise ValueError(f"{name} is a Dask collection, which cannot be used here. Compute it.")
    if is_cudf(data):
        return data.to_arrow()
    if tables.is_polars(data):
        return _to_arrow(tables.from_polars(data), name)
    if hasattr(type(data), "isna") and not isinstance(getattr(data, "dtype", None), np.dtype):
        return pa.array(data.copy())  # One of pandas's own types.
    if not isinstance(data, np.ndarray):
        data = to_host(from_tensor(data)) if is_tensor(data) else data
        data = np.asarray(data) if hasattr(data, "__array__") else data
    if not isinstance(data, np.ndarray) or not data.ndim:
        raise ValueError(
            f"{name} must be a list or an array, with one value a row, not a {type(data).__name__}."
        )
    return _from_numpy(data, name)


def _from_numpy(values: Array, name: str) -> Any:
    import pyarrow as pa

    if values.ndim > 1:
        inner = values.reshape(len(values) * values.shape[1], *values.shape[2:])
        return _lists([values.shape[1]] * len(values), _from_numpy(inner, name))
    if values.dtype.kind in "OUT":
        return _from_objects(values.tolist(), name)
    dtype = np.float32 if columns.is_narrow(values.dtype) else values.dtype.newbyteorder("=")
    if values.dtype.kind == "M":  # Arrow lacks some units.
        unit, _ = np.datetime_data(values.dtype)
        dtype = "M8[D]" if unit in "YMW" else "M8[s]" if unit in ("h", "m") else dtype
    return pa.array(values.astype(dtype), from_pandas=True)


def _from_objects(given: Sequence[Any], name: str) -> Any:
    import pyarrow as pa

    values, types = given, set(map(type, given)) - {type(None)}
    if types == {np.float32}:
        return pa.array(given, pa.float32())
    if not (types <= {int, float} or types in ({str}, {bool})):
        values = [*map(plain, given)]
        types = set(map(type, values)) - {type(None)}
    if len(kinds := {_python_kind(one, name) for one in types}) > 1:
        raise ValueError(f"{name} mixes {' and '.join(sorted(kinds))}. Give it one type.")
    match kinds.pop() if kinds else None:
        case "lists":
            elements = [*itertools.chain.from_iterable(v for v in values if v is not None)]
            lengths = [None if value is None else len(value) for value in values]
            return _lists(lengths, _from_objects(elements, name))
        case "NumPy datetimes":
            return _from_numpy(np.array(values, "M8"), name)
        case "datetimes" | "times":
            return _from_times(values, name)
        case "text":
            return pa.array(values, pa.large_string())
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:
        if any(isinstance(value, float) and value == value for value in values):
            raise
        return pa.array(values, pa.uint64(), from_pandas=True)


def _python_kind(one: type, name: str) -> str:
    for kind, types in _KINDS.items():
        if issubclass(one, types):
            return kind
    raise ValueError(f"{name} holds values of the type {one.__name__}. {_ALLOWED}")


def _from_times(values: Sequence[Any], name: str) -> Any:
    import pyarrow as pa

    present = [value for value in values if value is not None]
    aware = {value.tzinfo is not None for value in present}
    if True in aware and isinstance(present[0], datetime.time):
        raise ValueError(f"{name} holds times of day with a time zone, which cannot be kept.")
    if len(aware) > 1:
        raise ValueError(f"{name} mixes datetimes with and without a time zone.")
    if any(getattr(value, "nanosecond", 0) for value in present):
        return pa.array(values, pa.timestamp("ns", pa.array(present[:1]).type.tz))
    return pa.array(values)


def _lists(lengths: Any, elements: Any) -> Any:
    """A length is null where the list is."""
    import pyarrow as pa

    lengths = pa.array(lengths, pa.int64()) if isinstance(lengths, list) else lengths
    offsets = np.append(0, np.cumsum(lengths.fill_null(0).to_numpy(), dtype=np.int64))
    mask = lengths.is_null() if lengths.null_count else None
    return pa.LargeListArray.from_arrays(offsets, elements, mask=mask)


def _normalised(cells: Any, name: str, *, within_list: bool = False) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind, types = cells.type, pa.types
    if isinstance(cells, pa.ChunkedArray):
        chunks = [_normalised(chunk, name) for chunk in cells.chunks or [pa.nulls(0, kind)]]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if types.is_dictionary(kind):
        return _normalised(cells.dictionary, name, within_list=within_list).take(cells.indices)
    if kind == pa.uuid():
        return pa.array([*map(plain, cells.to_pylist())], pa.large_string())
    if types.is_string(kind) or types.is_string_view(kind):
        return cells.cast(pa.large_string())
    if types.is_floating(kind):
        cells = cells.cast(pa.float32()) if types.is_float16(kind) else cells
        missing = pc.is_nan(cells)
        return (
            pc.if_else(missing, pa.scalar(None, cells.type), cells) if missing.true_count else cells
        )
    if types.is_date64(kind) or types.is_time32(kind):
        return cells.cast(pa.date32() if types.is_date(kind) else pa.time64("us"))
    if kind_of(kind) not in (None, "lists"):
        return cells
    if hasattr(kind, "value_field") and not isinstance(kind, pa.MapType) and not within_list:
        elements = _normalised(cells.flatten(), name, within_list=True)
        return _lists(pc.list_value_length(cells), elements)
    raise ValueError(f"{name} holds {'lists of ' * within_list}{kind}. {_ALLOWED} Convert it.")


def kind_of(kind: Any) -> str | None:
    """What an Arrow type holds, if it is one of the few."""
    import pyarrow as pa

    if pa.types.is_timestamp(kind):
        return f"datetimes {'with' if kind.tz else 'without'} a time zone"
    for test, holds in (
        (pa.types.is_integer, "numbers"),
        (pa.types.is_large_string, "text"),
        (pa.types.is_floating, "numbers"),
        (pa.types.is_boolean, "booleans"),
        (pa.types.is_large_list, "lists"),
        (pa.types.is_date32, "dates"),
        (pa.types.is_time64, "times"),
        (pa.types.is_null, "nulls"),
    ):
        if test(kind):
            return holds
    return None
