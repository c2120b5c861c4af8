"""SciPy's and CuPy's sparse matrices and arrays. Neither is imported unless it is in use."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from mgknn.arrays import Array, beside
from mgknn.search.sparse_rows import MOST_COLUMNS, SparseRows


def _is_of(data: object, library: str) -> bool:
    # Another thread may be halfway through importing it.
    test = getattr(sys.modules.get(library), "issparse", None)
    return test is not None and bool(test(data))


def is_sparse_matrix(data: object) -> bool:
    return _is_of(data, "scipy.sparse") or gpu_model(data) is not None


def gpu_model(data: Any) -> Array | None:
    """Of one of CuPy's, an array on its GPU. That is where its results go."""
    return data.data if _is_of(data, "cupyx.scipy.sparse") else None


def check_columns(width: int, name: str) -> None:
    if width > MOST_COLUMNS:
        raise ValueError(f"Sparse rows can have {MOST_COLUMNS} columns, but {name} has {width}.")


def as_rows(data: Any, dtype: np.dtype[Any], name: str) -> SparseRows:
    """The values that ``toarray()`` would give, as `dtype`. `data` is left as it is."""
    check_columns(data.shape[1], name)
    if (model := gpu_model(data)) is not None:
        with beside(model):
            data = data.get()
    try:
        csr = _checked_csr(data)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}.") from None
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    with np.errstate(over="ignore"):
        return SparseRows.from_scipy(csr).astype(dtype)


def _checked_csr(data: Any) -> Any:
    """People change a matrix's arrays in place. SciPy's compiled code would trust them, and what
    the matrix has noted of their order, so they go into a new one first."""
    from scipy import sparse

    if data.format == "coo":
        data = sparse.coo_array((data.data, (data.row, data.col)), data.shape)
    elif data.format in ("csc", "bsr"):
        kind = sparse.csc_array if data.format == "csc" else sparse.bsr_array
        (data := kind((data.data, data.indices, data.indptr), data.shape)).check_format()
    data = data.tocsr()
    (csr := sparse.csr_array((data.data, data.indices, data.indptr), data.shape)).check_format()
    return csr
