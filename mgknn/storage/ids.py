"""The user's own ids, as a payload column. Only numbers can be on a GPU, so text is bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.inputs.targets import Values

#: Fills up a text's row. UTF-8 has no such byte.
_PADDING = b"\xff"


@dataclass(frozen=True)
class Ids(Values):
    """One integer a row or, if there is a shape, one row of bytes."""

    #: The column that they came from.
    name: str

    @property
    def decoded_type(self) -> np.dtype[Any]:
        return np.dtype(object) if self.shape else self.dtype

    def encode(self, y: Array) -> Array:
        if not self.shape:
            return super().encode(y)
        padded = b"".join(text.encode().ljust(self.shape[0], _PADDING) for text in y)
        return np.frombuffer(padded, np.uint8).reshape(len(y), *self.shape)

    def decode(self, column: Array) -> Array:
        """Integers, or an array of strings, for a column with any leading axes."""
        if not self.shape:
            return column
        rows = to_host(column).reshape(-1, *self.shape)
        texts = [row.tobytes().rstrip(_PADDING).decode() for row in rows]
        return np.array(texts, object).reshape(column.shape[:-1])
