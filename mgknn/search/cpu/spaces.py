"""Metrics that are a simpler metric of other vectors, which the screens and the tree then hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.distance import deviations
from mgknn.search.frame import choose_centre, sample_of
from mgknn.search.metrics import Metric


@dataclass(frozen=True)
class Space:
    metric: Metric
    #: The vectors that stand for some rows or queries.
    vectors: Callable[[Array], Array]
    #: For a frame around those vectors.
    centre: Array
    #: Far above how much their rounding moves a distance, as a share of the query's norm.
    rounding: float = 0.0


def space_of(rows: Array, metric: Metric) -> Space:
    if metric.name == "correlation":
        cosine = Metric("cosine")
        return Space(cosine, deviations, choose_centre(deviations(sample_of(rows)), cosine))
    centre = choose_centre(rows, metric)
    if not (metric.name == "minkowski" and metric.p == 2 and metric.has_moderate_terms):
        return Space(metric, lambda vectors: vectors, centre)
    roots = np.sqrt(metric.weights)
    columns = slice(None) if roots.all() else np.flatnonzero(roots)

    def stretched(vectors: Array) -> Array:
        # Centred first, so that a common offset adds nothing to the product's rounding.
        with np.errstate(over="ignore", under="ignore"):
            return (vectors[:, columns] - centre[columns]) * roots[columns]

    return Space(Metric("euclidean"), stretched, np.zeros(np.count_nonzero(roots)), 2.0**-46)


def blank(queries: Array, metric: Metric) -> Array:
    """Which queries have no direction, or no value. Most rows tie for them, or all."""
    if metric.takes_gaps and not metric.function:
        return np.isnan(queries).all(axis=1)
    if metric.name == "correlation":
        return (queries == queries[:, :1]).all(axis=1)
    if metric.name in ("cosine", "inner_product") or metric.ties_at_zero:
        return ~queries.any(axis=1)
    return np.zeros(len(queries), bool)
