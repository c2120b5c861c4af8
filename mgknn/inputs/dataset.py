"""What a fit learns of its input, and the checking of an input in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.inputs.attributes import check_unique, fitted, table_of
from mgknn.inputs.matrices import as_matrix, as_type, check_has_rows
from mgknn.inputs.targets import TargetKind, Targets, as_targets
from mgknn.search.block import Block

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

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)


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
    gaps: bool = False,
) -> tuple[Description, Block]:
    """`dtype` and `schema` are those of the index, if the rows are written to one."""
    rows = as_matrix(X, gaps=gaps)
    check_has_rows(rows.shape, "X")
    rows = rows if dtype is None else as_type(rows, dtype)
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
    described = Description((len(rows),), rows.shape[1], rows.dtype, targets, schema=schema)
    return described, Block(rows, payload, table)
