"""Rows and queries as an index of bits keeps and searches them: eight columns a byte.

The first column is a byte's highest bit, as ``numpy.packbits`` has it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mgknn.arrays import Array, beside, namespace, on_gpu, to_host
from mgknn.inputs import tables
from mgknn.inputs.lazy import header, is_lazy
from mgknn.inputs.matrices import as_matrix, as_type
from mgknn.search.metrics import Metric

#: Bytes that a GPU packs at a time.
_PACKED_AT_ONCE = 2**24


def metric_for(X: Any, metric: Metric) -> Metric:
    """That of an index of `X`. Boolean arrays and frames are packed, if it can search them so."""
    if not metric.takes_bits:
        return metric
    if tables.is_boolean(model := header(X)):
        width = len(tables.column_names(model) or ()) if is_lazy(X) or len(X) else 0
    elif isinstance(model, namespace(model).ndarray) and model.dtype.kind == "b":
        width = X.shape[1] if X.ndim == 2 and X.shape[0] != 0 else 0
    else:
        return metric
    if metric.packed:
        raise ValueError(
            "packed=True takes the bytes that numpy.packbits makes, but X is boolean. Leave it "
            "out, and the rows are packed for you."
        )
    return metric.of_booleans(width) if width > 0 else metric


def as_rows(X: Any, metric: Metric) -> Any:
    """X, in memory or as a `lazy_matrix`, in the form that the index keeps."""
    if not metric.packed:
        return X
    if not is_lazy(X):
        return _packed_rows(X, metric)
    widths = (-(-metric.bits // 8),) if metric.bits else X.chunks[1]
    meta = header(X).astype(np.uint8)
    return X.map_blocks(_packed_rows, metric, chunks=(X.chunks[0], widths), meta=meta)


def _packed_rows(data: Any, metric: Metric) -> Array:
    rows = _as_matrix(data)
    if not metric.bits:
        return as_type(rows, np.uint8)
    if not len(rows):
        return namespace(rows).empty((0, -(-metric.bits // 8)), np.uint8)
    if rows.shape[1] != metric.bits:
        raise ValueError(f"X has {rows.shape[1]} features, but the index has {metric.bits}.")
    return _pack(as_type(rows, bool))


def _as_matrix(data: Any) -> Array:
    """Booleans are not copied into bytes first."""
    boolean = isinstance(data, namespace(data).ndarray) and data.dtype.kind == "b"
    return data if boolean and data.ndim == 2 and not np.ma.is_masked(data) else as_matrix(data)


def as_queries(queries: Array, metric: Metric, name: str = "X") -> Array:
    """A finite matrix of the user's width, as searchers take it.

    Under hamming, a value other than 0 and 1 differs from every row's. Such columns are marked in
    a second byte, above the first.
    """
    if not (metric.packed and len(queries)):
        return queries
    if not metric.bits:
        return as_type(queries, np.uint8, name)
    with beside(queries):
        packed = _pack(present := _is_not_zero(queries))
        if metric.name != "hamming" or not (others := present & (queries != 1)).any():
            return packed
        return packed + 256 * _pack(others).astype(np.uint16)


def _is_not_zero(values: Array) -> Array:
    if on_gpu(values) and values.dtype == np.float32:
        # CuPy's comparisons take subnormals for zero, so look at the bits after the sign.
        values = values.view(np.int32) & 0x7FFFFFFF
    return values != 0


def _pack(flags: Array) -> Array:
    if (xp := namespace(flags)) is np:
        return np.ascontiguousarray(np.packbits(flags, axis=1))
    # CuPy packs only flat arrays, and numbers their values with 32 bits.
    with beside(flags):
        packed = xp.empty((len(flags), size := -(-flags.shape[1] // 8)), np.uint8)
        for start in range(0, len(flags), step := max(1, _PACKED_AT_ONCE // size)):
            whole = xp.zeros((len(part := flags[start : start + step]), 8 * size), bool)
            whole[:, : flags.shape[1]] = part
            packed[start : start + step] = xp.packbits(whole).reshape(len(part), size)
        return packed


def as_given(rows: Any, metric: Metric) -> Any:
    """An index's rows, in memory or lazy, as the user gave them. Unpacked ones are on the host."""
    if not metric.bits:
        return rows
    if is_lazy(rows):
        chunks = rows.chunks[0], (metric.bits,)
        return rows.map_blocks(as_given, metric, chunks=chunks, meta=np.empty((0, 0), bool))
    return np.unpackbits(to_host(rows), axis=1, count=metric.bits).view(bool)
