"""A metric of the user's own: a callable, or one of scikit-learn's ``DistanceMetric`` objects."""

from __future__ import annotations

import pickle
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal


def is_function(metric: object) -> bool:
    return callable(metric) or hasattr(metric, "pairwise")


class Function:
    """It travels as bytes, which only a process that searches unpickles."""

    def __init__(self, metric: Any, keywords: dict[str, Any]) -> None:
        self.given = metric, keywords

    @cached_property
    def given(self) -> tuple[Any, dict[str, Any]]:
        return pickle.loads(self._pickled)  # type: ignore[no-any-return]

    @cached_property
    def _pickled(self) -> bytes:
        return bytes(cloudpickle.dumps(self.given))

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled}

    def table(self, queries: Array, rows: Array) -> Array:
        """The distance of each query from each row. It gets copies, which it may change."""
        try:
            metric, keywords = self.given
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
        if not np.isfinite(table).all():
            raise Refusal("The metric returned NaN or infinity, but distances must be finite.")
        return table

    def pairs(self, queries: Array, rows: Array) -> Array:
        each = zip(queries[:, None], rows[:, None], strict=True)
        return np.array([self.table(query, row).item() for query, row in each])
