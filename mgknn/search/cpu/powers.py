"""A float32 screen for minkowski metrics, where a float64 power of each gap is most of the cost."""

from __future__ import annotations

import math

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.order import Order
from mgknn.search.cpu.screens import Probe, Scores
from mgknn.search.frame import MAX_WIDTH, choose_centre, moderate, sample_of
from mgknn.search.metrics import Metric

#: Gaps in one piece of work, which then stays in the cache.
_PIECE = 2**15
#: Gaps and their powers are kept within 2 to the power of plus or minus this.
_RANGE = 100


def unit_for(rows: Array, metric: Metric) -> float | None:
    """A power of two near the rows' spread; None if this screen does not serve them."""
    if metric.name != "minkowski" or not metric.has_moderate_terms or rows.shape[1] > MAX_WIDTH:
        return None
    with np.errstate(over="ignore"):
        gaps = np.abs(sample_of(rows) - choose_centre(rows, metric))
    spreads = gaps.max(axis=1, where=np.array(metric.weights or 1) > 0, initial=0)
    spread = np.quantile(spreads[spreads > 0], 0.5, method="lower") if spreads.any() else 1.0
    return math.ldexp(1, math.frexp(spread)[1] - 1) if moderate(spread) else None


class PowerScreen:
    """A score is the negated sum of weighted powers, with gaps in `unit` and weights up to 1."""

    name = "float32"
    step_work, price, row_price = 2**24, 1 / 4, 1 / 8

    def __init__(self, rows: Array, metric: Metric, unit: float) -> None:
        self._rows, self._p, self._unit = rows, metric.p, unit
        self.order = Order(len(rows), shuffled=False)
        weights = np.array(metric.weights or np.ones(rows.shape[1]))
        self._heaviest = weights.max()
        weights /= self._heaviest
        self._top = 2.0 ** int(_RANGE / max(metric.p, 1))
        self._relative = 2.0**-12 + (len(weights) + 8) * 2.0**-23
        self._absolute = 2 * len(weights) * self._top**-metric.p
        #: A sum below this has no term that was cut down to the top.
        self._reach = weights[weights > 0].min() * self._top**metric.p / 2
        self._factors = (weights * (self._relative - 1)).astype(np.float32)

    def _powers(self, gaps: Array) -> Array:
        np.clip(np.abs(gaps, out=gaps), 1 / self._top, self._top, out=gaps)
        if self._p == 1:
            return gaps
        np.log(gaps, out=gaps)
        gaps *= self._p
        return np.exp(gaps, out=gaps)

    def probe(self, queries: Array) -> Probe:
        width = queries.shape[1]

        def scores(slots: slice | Array) -> Scores:
            rows = self._rows[slots]
            upper = np.empty((len(queries), len(rows)), np.float32)
            n_rows = min(len(rows), max(1, _PIECE // width))
            n_queries = max(1, _PIECE // (n_rows * width))
            for start in range(0, len(rows), n_rows):
                part = slice(start, start + n_rows)
                columns = rows[part].T.astype(np.float64, order="C")
                for first in range(0, len(queries), n_queries):
                    some = slice(first, first + n_queries)
                    with np.errstate(over="ignore", under="ignore"):
                        gaps = queries[some, :, None] - columns
                        gaps *= 1 / self._unit
                        upper[some, part] = self._factors @ self._powers(gaps.astype(np.float32))
            upper += self._absolute
            return Scores(upper, lower)

        def lower(query: Array, columns: Array, upper: Array) -> Array:
            bound = (upper - 2 * self._absolute) * (1 + 4 * self._relative)
            return np.where(bound > -self._reach, bound, -np.inf)

        def least(bounds: Array) -> Array:
            with np.errstate(over="ignore", under="ignore"):
                return -((np.maximum(bounds, 0) / self._unit) ** self._p) / self._heaviest

        return Probe(scores, least)
