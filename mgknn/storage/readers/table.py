"""What the readers of data files share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from tokenize import TokenError
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.inputs.dataset import Description
from mgknn.search.metrics import Metric
from mgknn.storage.contents import Contents, Header, Part
from mgknn.storage.filesystems import Missing
from mgknn.storage.ids import Ids


@dataclass(frozen=True)
class Table:
    """A data file, or a folder of them, of which only the headers have been read."""

    url: str
    width: int
    dtype: np.dtype[Any]
    parts: Sequence[Part]
    #: The Parquet columns that make up a row.
    columns: tuple[str, ...] = ()
    ids: Ids | None = None

    def contents(self, metric: Metric) -> Contents:
        metric.check_width(self.width)
        if not (n_rows := sum(part.n_rows for part in self.parts)):
            raise ValueError(f"{self.url} has no rows.")
        names = self.columns if len(self.columns) == self.width else None
        known = Description((n_rows,), self.width, self.dtype, self.ids)
        return Contents(self.url, Header(metric, known, feature_names=names), self.parts)


@contextmanager
def reading(url: str) -> Iterator[None]:
    """Whatever goes wrong inside names the file, and is not tried again on another worker."""
    try:
        yield
    except Refusal:
        raise
    except Missing:
        raise Refusal(
            f"{url} is missing. On a cluster, every worker must see it under this path."
        ) from None
    except (OSError, ValueError, EOFError, SyntaxError, TokenError) as error:
        raise Refusal(f"{url} cannot be read: {error}") from None


def finite(
    rows: Array, dtype: np.dtype[Any], url: str, start: int, names: Sequence[str] = ()
) -> Array:
    """Rows from `start` on, as searchers take them."""
    with np.errstate(over="ignore"):
        rows = np.require(rows, dtype, ["C", "A", "W"])
    if dtype.kind == "f" and not (good := np.isfinite(rows)).all():
        row, column = np.argwhere(~good)[0]
        name = repr(names[column]) if len(names) == rows.shape[1] else column
        raise Refusal(f"Row {start + row} of {url} has {rows[row, column]} in column {name}.")
    return rows
