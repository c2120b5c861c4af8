"""The shapes and kinds that cuML gives its results."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.inputs.lazy import header, is_lazy
from mgknn.inputs.targets import as_targets, is_column


def squeezed(y: Any) -> Any:
    """One column as a vector."""
    if not is_column(y):
        return y
    if hasattr(header(y), "iloc"):
        return y.iloc[:, 0]
    return (y if is_lazy(y) else as_targets(y))[:, 0]


def in_kind_of(source: Any, result: Any) -> Any:
    """`result` as a frame or a series of the library of `source`, if that is one.

    Like cuML's, its columns are numbered, and so are the rows of each lazy partition.
    """
    if not hasattr(source, "iloc"):
        return result
    frame = type(source if source.ndim == 2 else source.to_frame())
    if not is_lazy(result):
        table = _table(result, frame)
        table.index = source.index if len(source) == len(table) else table.index
        return table
    import dask
    import dask.dataframe as dd

    convert = dask.delayed(_table, pure=False)
    parts = [convert(block, frame) for block in result.to_delayed(optimize_graph=False).ravel()]
    empty = np.empty((0, *result.shape[1:]), result.dtype)
    # Labels keep their type, whatever it is.
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(parts, meta=_table(empty, frame))


def _table(values: Array, frame: type) -> Any:
    dtype = None if values.dtype.kind in "biufmM" else object
    table = frame(values if values.ndim == 2 else values[:, None], dtype=dtype)
    return table if values.ndim == 2 else table[0].rename(None)
