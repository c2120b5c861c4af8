"""A metric of the user's own: a callable, or one of scikit-learn's ``DistanceMetric`` objects."""

from __future__ import annotations

import pickle
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal

#: The key of two rows that have no column in common. It sorts last, and users see NaN.
INCOMPARABLE = float(np.finfo(np.float64).max)


def is_function(metric: object) -> bool:
    return callable(metric) or hasattr(metric, "pairwise")


class Function:
    """It travels as bytes, which only a process that searches unpickles."""

    def __init__(self, metric: Any, keywords: dict[str, Any], marker: float | None = None) -> None:
        """With a `marker` the rows may have gaps, and the metric sees that in their place."""
        self.given, self.takes_gaps = (metric, keywords, marker), marker is not None

    @cached_property
    def given(self) -> tuple[Any, dict[str, Any], float | None]:
        return pickle.loads(self._pickled)  # type: ignore[no-any-return]

    @cached_property
    def _pickled(self) -> bytes:
        return bytes(cloudpickle.dumps(self.given))

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled, "takes_gaps": self.takes_gaps}

    def table(self, queries: Array, rows: Array) -> Array:
        """The distance of each query from each row. It gets copies, which it may change."""
        try:
            metric, keywords, marker = self.given
            if marker is not None:
                queries, rows = (np.where(np.isnan(v), marker, v) for v in (queries, rows))
            if callable(metric):
                found = [[metric(q.copy(), x.copy(), **keywords) for x in rows] for q in queries]
            else:
                found = metric.pairwise(np.array(queries), np.array(rows))
        except Exception as error:
            # On a worker, any other error would count as that worker's fault.
            raise Refusal(f"The metric raised {type(error).__name__}: {error}") from error
        try:
            table = np.asarray(found).astype(np.float64, casting="same_kind")
            table = table.reshape(len(queries), len(rows))
        except (TypeError, ValueError):
            raise Refusal(
                f"The metric must return one number for two rows, but gave {found[0][0]!r}."
            ) from None
        if self.takes_gaps:
            table[np.isnan(table)] = INCOMPARABLE
        if not np.isfinite(table).all():
            raise Refusal("The metric returned NaN or infinity, but distances must be finite.")
        return table

    def pairs(self, queries: Array, rows: Array) -> Array:
        each = zip(queries[:, None], rows[:, None], strict=True)
        return np.array([self.table(query, row).item() for query, row in each])
