"""Ids as version 1 and old pickles hold them: integers, or text as rows of padded bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.inputs.targets import Values

#: Fills up a text's row. UTF-8 has no such byte.
_PADDING = 0xFF


@dataclass(frozen=True)
class Ids(Values):
    """What old pickles describe such a column by. It has a shape if it holds text."""

    #: The column that they came from.
    name: str


def decoded_type(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The Arrow type of a column whose rows have this shape."""
    import pyarrow as pa

    return pa.large_string() if shape else pa.from_numpy_dtype(dtype)


def decoded(column: Array) -> Any:
    """As an Arrow array."""
    import pyarrow as pa

    if (column := to_host(column)).ndim == 1:
        return pa.array(column)
    used = column != _PADDING
    offsets = np.concatenate([[0], used.sum(axis=1).cumsum()]).astype(np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(column[used])]
    texts = pa.Array.from_buffers(pa.large_string(), len(column), buffers)
    texts.validate(full=True)
    return texts
