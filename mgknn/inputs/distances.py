"""Checking precomputed distances, dense or sparse, and putting them as `search.given` has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from mgknn.arrays import Array, beside
from mgknn.inputs.lazy import delayed_partitions, header, is_lazy, lazy_matrix
from mgknn.inputs.matrices import as_matrix, check_dense, check_has_rows, check_shape, stored_type
from mgknn.search.given import as_lists


def as_distances(data: Any, name: str = "X") -> tuple[Array, int]:
    """The queries, and how many rows their distances are from."""
    if not sparse.issparse(data):
        return (matrix := _dense(data, name)), matrix.shape[1]
    graph = _graph(data, name)
    n_rows = graph.shape[1]
    return as_lists(np.diff(graph.indptr), graph.data, graph.indices, n_rows), n_rows


def as_fitted(X: Any, compute: Callable[[list[Any]], list[Any]]) -> Any:
    """The distances among the rows. Only a dense Dask array of known shape stays lazy."""
    if is_lazy(X):
        is_sparse, X = sparse.issparse(header(X)), lazy_matrix(X)
        if not is_sparse and not np.isnan(X.shape).any():
            _check_square(*X.shape)
            return X.map_blocks(_dense_partition, meta=header(X))
        parts = compute(delayed_partitions(X, "X"))
        X = sparse.vstack(parts) if is_sparse else np.vstack([*map(as_matrix, parts)])
    matrix, n_rows = as_distances(X)
    check_has_rows(matrix.shape, "X")
    _check_square(len(matrix), n_rows)
    return matrix


def _check_square(height: int, width: int) -> None:
    if height != width:
        raise ValueError(
            f"With metric='precomputed', X must be the square matrix of the rows' distances from "
            f"each other, but its shape is ({height}, {width})."
        )


def _dense_partition(block: Any, block_id: tuple[int, ...] = (0,)) -> Array:
    return _dense(block, f"X (partition {block_id[0]})")


def _dense(data: Any, name: str) -> Array:
    check_dense(data, name)
    with beside(matrix := as_matrix(data, name)):
        if matrix.size and matrix.min() < 0:
            raise _negative(name, *divmod(int((matrix < 0).argmax()), matrix.shape[1]))
    return matrix


def _graph(data: Any, name: str) -> Any:
    check_shape(data.shape, name)
    stored_type(data.dtype, name)
    if data.format not in ("csr", "csc", "coo", "lil"):
        raise TypeError(
            f"{name} is in the sparse format {data.format!r}, which cannot tell a distance of zero "
            "from none. Build it as CSR, CSC, COO or LIL."
        )
    graph = data.tocsr(copy=True)
    graph.sum_duplicates()
    for at in np.flatnonzero(~(np.isfinite(graph.data) & (graph.data >= 0)))[:1]:
        row, column = int(np.searchsorted(graph.indptr, at, "right")) - 1, graph.indices[at]
        if graph.data[at] < 0:
            raise _negative(name, row, column)
        raise ValueError(
            f"Input {name} contains NaN or infinity, first at row {row}, column {column}."
        )
    return graph


def _negative(name: str, row: int, column: int) -> ValueError:
    """scikit-learn's checks look for the first words."""
    return ValueError(
        f"Negative values in data cannot be distances: see row {row}, column {column} of {name}."
    )
