"""The coordinates in which screens work. docs/bound.md derives what is stated here.

A row x becomes ``y = scale * (x - centre)``, after normalising for cosine, and a query becomes z
in the same way (for inner product it is only normalised). The score ``z . y - bias(y)`` then
ranks the rows exactly as the metric does, the largest being the nearest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.search.metrics import Metric

#: The largest row norm in the frame. Biases stay below 2**81, well inside float32.
TOP_NORM = 2.0**40
#: Queries beyond these are not screened.
MAX_QUERY_NORM = 2.0**60
MAX_SLACK = 2.0**100
#: Wider rows are not screened: the bounds treat width * 2**-22 as small.
MAX_WIDTH = 2**16

SAMPLE, _LEAST_SPREAD = 255, 2.0**-20


def moderate(norm: Array) -> Array:
    """Whether products of such norms are safe from float64 overflow and underflow."""
    return (norm >= 2.0**-300) & (norm <= 2.0**300)


def verify_error(width: int) -> float:
    """Bounds the relative error of a float64 sum over one row, with room to spare."""
    return (width + 16) * 2.0**-52


def threshold_margin(width: int) -> float:
    """The share by which a radius is widened, for the rounding of its threshold and of a key."""
    return 8 * verify_error(width)


def norms(vectors: Array) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def unit_vectors(vectors: Array) -> Array:
    """Zero vectors stay zero. Those whose norm is not moderate become NaN."""
    vectors = vectors.astype(np.float64, copy=False)
    norm = norms(vectors)
    odd = ~moderate(norm)
    norm[odd] = np.where(vectors[odd].any(axis=1), np.nan, 1.0)
    return vectors / norm[:, None]


def centred(vectors: Array, centre: Array, metric: Metric) -> Array:
    with np.errstate(over="ignore"):
        return (unit_vectors(vectors) if metric.name == "cosine" else vectors) - centre


def sample_of(rows: Array, size: int = SAMPLE) -> Array:
    size = size if rows.shape[1] <= MAX_WIDTH else 1
    return to_host(rows[:: -(-len(rows) // size)]).astype(np.float64)


def choose_centre(rows: Array, metric: Metric) -> Array:
    """A sample's median, which outliers cannot drag away.

    Any centre is correct; a good one is tight. Except for cosine, each of its values occurs in
    the rows, so it is exact in their type.
    """
    sample = sample_of(rows)
    if metric.name == "cosine":
        sample = unit_vectors(sample)
    middle = len(sample) // 2
    return np.partition(sample, middle, axis=0)[middle].copy()


@dataclass(frozen=True)
class Frame:
    metric: Metric
    centre: Array
    scale: float

    @classmethod
    def around(cls, centre: Array, largest_norm: float, metric: Metric) -> Frame | None:
        """The frame for rows with this largest centred norm; None if they cannot be screened."""
        # Cosine's bias grows with the scale, and would overflow float32 if all rows were parallel.
        if metric.name == "cosine" and largest_norm < _LEAST_SPREAD:
            largest_norm = _LEAST_SPREAD
        if not moderate(largest_norm) or len(centre) > MAX_WIDTH:
            return None
        if metric.name == "inner_product" and not norms(centre[None])[0] <= 2.0**300:
            return None
        return cls(metric, centre, math.ldexp(TOP_NORM, -math.frexp(largest_norm)[1]))

    def rows(self, rows: Array) -> tuple[Array, Array, Array]:
        """The rows in the frame, their norms and their biases, in float64."""
        y = centred(rows, self.centre, self.metric)
        y *= self.scale
        norm = norms(y)
        if self.metric.name == "cosine":
            return y, norm, y @ (self.centre * -self.scale)
        return y, norm, np.zeros(len(y)) if self.metric.name == "inner_product" else norm**2 / 2

    def queries(self, queries: Array) -> Array:
        if self.metric.name == "inner_product":
            return unit_vectors(queries)
        with np.errstate(over="ignore"):
            return centred(queries, self.centre, self.metric) * self.scale

    def least_scores(self, queries: Array, norm: Array, bounds: Array) -> Array:
        """The least score of a row whose key is within its query's bound. `norm` is ``|z|``."""
        margin, name = threshold_margin(len(self.centre)), self.metric.name
        with np.errstate(all="ignore"):
            if name in ("cosine", "inner_product"):
                terms = unit_vectors(queries) * self.centre
                along, spread = terms.sum(axis=1), np.abs(terms).sum(axis=1)
            if name == "inner_product":
                product = -bounds / norms(queries)
                least = self.scale * (product - along - margin * (np.abs(product) + spread))
            elif name == "cosine":
                least = self.scale**2 * (1 - bounds - along - margin * (2 + bounds + spread))
            else:
                distance = np.sqrt(bounds) if name == "sqeuclidean" else bounds
                least = (norm**2 * (1 - margin) - (distance * self.scale * (1 + margin)) ** 2) / 2
        return np.where(np.isnan(least), -np.inf, least)

    def score_slack(self, single: bool = True) -> tuple[float, float, float]:
        """The error in a score that does not depend on the row, as a polynomial in ``|z|``.

        It covers underflow in the screen, which works in `single` or double precision, and
        rounding in the frame and in the verify step.
        """
        delta = verify_error(len(self.centre))
        constant, linear = (2.0**-70, 2.0**-110) if single else (2.0**-300, 2.0**-180)
        square = 0.0
        if self.metric.name == "cosine":
            constant += 32 * delta * self.scale**2
        elif self.metric.name == "inner_product":
            linear += 2 * delta * self.scale * float(norms(self.centre[None])[0])
        else:
            square = 2 * delta
        return constant, linear, square
