"""Checking data in memory, and putting it in the form that searchers take."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mgknn.arrays import Array, all_finite, beside, like, namespace, on_gpu, to_host
from mgknn.inputs import columns, lossless, tables
from mgknn.inputs.sparse import as_rows, is_sparse_matrix
from mgknn.inputs.tensors import from_tensor, is_tensor
from mgknn.search.coded import is_coded
from mgknn.search.metrics import SPARSE
from mgknn.search.sparse_rows import in_form, is_sparse

#: Values. On the host, so few that the flags stay in the cache.
_CHECKED_AT_ONCE, _CHECKED_ON_HOST = 2**26, 2**18


def stored_type(dtype: np.dtype[Any], name: str, integers: bool = False) -> np.dtype[Any]:
    """The type in which rows are kept: their own, or float64 where that is no narrower.

    With `integers`, those of 64 bits keep their type too.
    """
    if columns.is_narrow(dtype):
        return np.dtype(np.float32)
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {dtype}.")
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numeric, but has dtype {dtype}.")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    own = dtype.itemsize < 8 or (integers and is_coded(dtype))
    return dtype.newbyteorder("=") if own else np.dtype(np.float64)


def check_shape(shape: tuple[Any, ...], name: str) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"Expected 2D array, got {len(shape)}D array instead: {name} has shape {shape}. "
            "Reshape your data to one row a sample: use reshape(-1, 1) for a single feature, or "
            "reshape(1, -1) for a single sample."
        )
    if shape[1] == 0:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )


class NoRows(ValueError):
    """A fit and a search refuse this, and a write has nothing to do."""


def check_has_rows(shape: tuple[Any, ...], name: str) -> None:
    if shape[0] == 0:
        raise NoRows(
            f"Found array with 0 sample(s) (shape={shape}) while a minimum of 1 is required: "
            f"{name} has no rows."
        )


def check_finite(values: Array, name: str, source: Any = None, *, gaps: bool = False) -> None:
    """An error takes its column names from `source`, the table that the values came from.

    With `gaps`, NaN passes.
    """
    if values.dtype.kind != "f":
        return
    if is_sparse(values):
        for entry in np.flatnonzero(~np.isfinite(values.values))[:1]:
            row, at = values.locate(entry)
            raise _not_finite(name, values.values[entry], row, f", column {at}")
        return
    at_once = _CHECKED_AT_ONCE if on_gpu(values) else _CHECKED_ON_HOST
    step = max(1, at_once * len(values) // max(1, values.size))
    for start in range(0, len(values), step):
        part = values[start : start + step]
        if namespace(part).isinf(part).any() if gaps else not all_finite(part):
            part = to_host(part)
            row, *column = np.argwhere(np.isinf(part) if gaps else ~np.isfinite(part))[0]
            where = f", column {_column_label(source, column[0], values)}" if column else ""
            raise _not_finite(name, float(values[(start + row, *column)]), start + row, where)


def _not_finite(name: str, value: float, row: int, where: str) -> ValueError:
    what = "NaN" if np.isnan(value) else "infinity or a value too large for float64"
    return ValueError(f"Input {name} contains {what}, first at row {row}{where}.")


def _column_label(source: Any, column: int, values: Array) -> str:
    names = tables.column_names(source) or [getattr(source, "name", None)]
    if names == [None]:
        return str(column)
    return repr(names[column]) if len(names) == values.shape[1] else f"{names[0]!r}[{column}]"


def check_dense(data: Any, name: str) -> None:
    if hasattr(type(data), "nnz") or getattr(data, "is_sparse", None) is True or is_sparse(data):
        raise TypeError(
            f"Sparse data was passed for {name}, but dense data is required. Only rows and queries "
            "may be sparse, as SciPy's or CuPy's matrices or arrays, and only under "
            f"{', '.join(SPARSE)}. Use toarray() if the data fits in memory that way."
        )
    if np.ma.is_masked(data):
        raise ValueError(f"Input {name} has masked values; fill or drop them first.")


def _check_kind(data: Any, name: str) -> None:
    """What people pass in the belief that it will be read, embedded or computed for them."""
    if isinstance(data, os.PathLike):
        data = os.fsdecode(data)
    first = data[0] if isinstance(data, list | tuple) and data else None
    if isinstance(data, str | bytes) or isinstance(first, str | bytes | os.PathLike):
        raise ValueError(
            f"{name} must be numeric, with one row a vector, but is the text or path "
            f"{reprlib.repr(data)}. Turn text into vectors first, with an embedding model. Read a "
            "data file first, as with numpy.load or dask.dataframe.read_parquet, or give it to "
            "the command mgknn build. mgknn.load opens a saved index."
        )
    if is_sparse_matrix(first):
        raise TypeError(
            f"{name} is a {type(data).__name__} of sparse rows or matrices. Join them into one "
            "first, with scipy.sparse.vstack."
        )
    is_array = any(hasattr(data, f"__array{how}__") for how in ("", "_interface", "_struct"))
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if is_array or (is_indexed and not isinstance(data, Mapping)):
        return
    for method in "collect", "to_table", "read_all":
        if hasattr(type(data), method):
            raise ValueError(
                f"{name} is a {type(data).__name__}, whose rows have yet to be read. Pass "
                f"{name}.{method}(), or a Dask frame if they do not fit in memory."
            )
    if isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an array, a frame or a list of rows, not a {type(data).__name__}."
        )


def _as_array(data: Any, name: str, gaps: bool) -> Array:
    if type(data) is namespace(data).ndarray and data.dtype.kind != "O":
        return data
    if tables.is_table(data):
        return tables.numbers(data, name, gaps)
    if not gaps and is_sparse(data):
        return data
    if not gaps and is_sparse_matrix(data):
        check_shape(data.shape, name)
        return as_rows(data, stored_type(data.dtype, name), name)
    check_dense(data, name)
    if tables.is_pandas_array(data):
        return columns.from_pandas(data, name, gaps)
    if isinstance(data, np.ndarray):
        if data.dtype.kind != "O":
            return np.asarray(data)
        if data.ndim == 1 or (data.shape[1:] == (1,) and columns.holds_lists(data[:1, 0])):
            return columns.from_numpy(data.ravel(), name)
    elif is_tensor(data):
        return from_tensor(data)
    if hasattr(data, "fit") or hasattr(data, "query_radius"):
        raise TypeError(
            f"{name} must be the rows themselves; a {type(data).__name__} is not supported. Only "
            "an estimator's fit takes a tree, or another neighbours estimator that is fitted."
        )
    if data is None:
        raise ValueError(f"Expected 2D array for {name}, got None instead.")
    _check_kind(data, name)
    if columns.is_listed(data) and columns.holds_lists(data):
        columns.check_lists(data, name)
        if columns.is_narrow(getattr(data[0], "dtype", None)):
            return np.array(data)
    # Imported here so that workers, which see plain arrays, start without it.
    from sklearn.utils import check_array

    lenient = {"ensure_2d": False, "allow_nd": True, "ensure_all_finite": False}
    lenient |= {"ensure_min_samples": False, "ensure_min_features": False}
    array = check_array(data, input_name=name, **lenient)
    return array.astype(np.float64) if array.dtype.kind == "O" else array


def _unrounded(array: Array, data: Any, name: str) -> Array:
    """NumPy takes float64 for objects, and for 2**63 beside 7, though one integer type may do."""
    as_given = isinstance(data, np.ndarray) and data.dtype.kind != "O"
    if as_given or not (isinstance(array, np.ndarray) and lossless.is_rounded(array)):
        return array
    cells = tables.labels(data, name) if tables.is_table(data) else data
    if isinstance(cells, np.ndarray) and cells.dtype.kind == "O":
        cells = cells.tolist()
    cells = lossless.from_sequence(cells) if isinstance(cells, list | tuple) else cells
    whole = isinstance(cells, np.ndarray) and is_coded(cells.dtype)
    return cells.reshape(array.shape) if whole else array


def as_matrix(
    data: Any, name: str = "X", *, finite: bool = True, gaps: bool = False, integers: bool = False
) -> Array:
    """A `finite`, C-ordered NumPy or CuPy matrix, or `SparseRows`, of a stored type.

    It may have no rows. With `gaps` it is dense and may hold NaN, which a table's nulls become.
    `integers` is as for `stored_type`.
    """
    array = _as_array(data, name, gaps)
    array = _unrounded(array, data, name) if integers else array
    dtype = stored_type(array.dtype, name, integers)
    if array.shape == (0,) and not isinstance(data, list | tuple):
        # An empty column of embeddings, of no known width.
        array = array.reshape(0, 1)
    check_shape(array.shape, name)
    if not is_sparse(array) and (array.dtype != dtype or not array.flags.c_contiguous):
        with beside(array), np.errstate(over="ignore"):
            array = namespace(array).ascontiguousarray(array, dtype)
    if finite:
        with beside(array):
            check_finite(array, name, data, gaps=gaps)
    return array


def with_nan_for(marker: float, data: Any, name: str = "X") -> Array:
    """A matrix whose gaps are NaN. If they were marked by a number, it may have had no NaN."""
    check_dense(data, name)
    matrix = as_matrix(data, name, gaps=bool(np.isnan(marker)))
    if np.isnan(marker):
        return matrix
    with beside(matrix), np.errstate(over="ignore"):
        floats = matrix.astype(matrix.dtype if matrix.dtype.kind == "f" else np.float64)
        floats[floats == marker] = np.nan
    return floats


def as_type(rows: Array, dtype: Any, name: str = "X", *, sparse: bool = False) -> Array:
    """Finite rows in the type and the form of the index that they are written to.

    Only a float type rounds. The host converts them, since CuPy takes float32 subnormals for 0.
    """
    rows = in_form(rows, sparse)
    if rows.dtype == (dtype := np.dtype(dtype)):
        return rows
    values = rows.values if sparse else to_host(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        wrong = np.isinf(cast) if dtype.kind == "f" else cast != values
        if is_coded(dtype) and values.dtype == np.float64 and lossless.is_rounded(values):
            raise ValueError(
                f"The index keeps its rows as {dtype}, but {name} has floats of 2**53 or more, "
                "which may have been rounded. Give them as integers."
            )
        if not wrong.any():
            return rows.astype(dtype) if sparse else like(cast, rows)
        entry = int(wrong.argmax())
        row, column = rows.locate(entry) if sparse else divmod(entry, rows.shape[1])
        raise ValueError(
            f"The index keeps its rows as {dtype}, which cannot hold "
            f"{values.ravel()[entry].item()!r}, at row {row}, column {column} of {name}."
        )
