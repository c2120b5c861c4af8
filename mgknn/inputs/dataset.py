"""What a fit learns of its input, and the checking of an input in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.inputs.attributes import check_unique, fitted, table_of
from mgknn.inputs.matrices import as_matrix, as_type, check_has_rows
from mgknn.inputs.targets import TargetKind, Targets, as_targets
from mgknn.search import footprint
from mgknn.search.block import Block
from mgknn.search.sparse_rows import SparseRows, is_sparse

#: The payload column that holds y.
TARGET = "y"


@dataclass(frozen=True)
class Description:
    #: The rows in each partition of X.
    sizes: tuple[int, ...]
    width: int
    dtype: np.dtype[Any]
    targets: Targets | None
    #: The one column of a data file that the vectors came from.
    column: str | None = None
    #: An Arrow schema of the ids and the attributes, if there are any.
    schema: Any = None
    #: The column of a data file that the ids came from.
    id_name: str | None = None
    #: How many positions have been given out, if some of them have no row. Each block's table
    #: then holds its rows' positions.
    n_positions: int | None = None
    #: If the rows are sparse, about how many values each has on average. It only sizes work.
    stored: int | None = None

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)

    @property
    def sparse(self) -> bool:
        return self.stored is not None

    @property
    def row_bytes(self) -> int:
        return footprint.row_bytes(self.width, self.dtype.itemsize, self.stored)

    def no_rows(self) -> Array:
        shape = 0, self.width
        return (
            SparseRows.none(self.width, self.dtype) if self.sparse else np.empty(shape, self.dtype)
        )

    def sized(self, nbytes: int, n_rows: int) -> Description:
        """With what it says of sparse rows taken from so many of them."""
        if not self.sparse:
            return self
        return replace(self, stored=footprint.stored_in(nbytes, n_rows, self.dtype.itemsize))


def mean_stored(n_values: int, n_rows: int) -> int:
    return -(-n_values // n_rows)


def check_same_length(n_rows: int, n_targets: int) -> None:
    if n_rows != n_targets:
        raise ValueError(
            "Found input variables with inconsistent numbers of samples: "
            f"X has {n_rows} rows, but y has {n_targets}."
        )


def in_memory(
    X: Any,
    y: Any,
    kind: TargetKind | None,
    *,
    ids: Any = None,
    attributes: Any = None,
    dtype: Any = None,
    schema: Any = None,
    sparse: bool = False,
    gaps: bool = False,
    integers: bool = False,
) -> tuple[Description, Block]:
    """`dtype`, `schema` and `sparse` are those of the index, if the rows are written to one."""
    rows = as_matrix(X, gaps=gaps, integers=integers)
    check_has_rows(rows.shape, "X")
    rows = rows if dtype is None else as_type(rows, dtype, sparse=sparse)
    targets, payload = None, {}
    if kind is not None:
        y = as_targets(y)
        check_same_length(len(rows), len(y))
        targets = kind.survey(y, "y")
        payload[TARGET] = targets.encode(y)
    table, _ = fitted(table_of(ids, attributes, len(rows)), schema)
    if table is not None and ids is not None:
        check_unique(table[arrow.ID])
    schema = None if table is None else table.schema
    stored = mean_stored(len(rows.values), len(rows)) if is_sparse(rows) else None
    described = Description(
        (len(rows),), rows.shape[1], rows.dtype, targets, schema=schema, stored=stored
    )
    return described, Block(rows, payload, table)
