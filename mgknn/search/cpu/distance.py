"""The float64 sort key of (query, row) pairs: the distance, or the negated inner product.

Every answer on the CPU comes from here. A pair's key is summed along its own contiguous row, with
no BLAS, so it does not depend on which other pairs are computed with it.
"""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.search import booleans
from mgknn.search.metrics import INCOMPARABLE, PRECOMPUTED, Metric


def pair_keys(queries: Array, rows: Array, metric: Metric) -> Array:
    """One key for each row of two C-ordered float64 matrices of the same shape."""
    if metric.function:
        return metric.function.pairs(queries, rows)
    if metric.name == PRECOMPUTED:
        raise Refusal("These are precomputed distances, which only their estimator can search.")
    if metric.packed:
        return _of_bits(queries.astype(np.uint16), rows.astype(np.uint16), metric)
    with np.errstate(all="ignore"):
        if metric.name == "cosine":
            return _cosine(queries, rows)
        if metric.name in _PLAIN:
            return _PLAIN[metric.name](queries, rows)
        if metric.name in booleans.NAMES:
            sets = (queries != 0) & (rows != 0), queries, rows
            both, in_query, in_row = (np.count_nonzero(each, axis=1) * 1.0 for each in sets)
            return booleans.keys(metric.name, both, in_query, in_row, rows.shape[1])
        if metric.name == "inner_product":
            # An overflowed product sorts first, so that the caller sees it and refuses the query.
            product = _dot(queries, rows)
            return np.where(np.isfinite(product), -product, -np.inf)
        gaps = queries - rows
        if metric.name == "sqeuclidean":
            return _dot(gaps, gaps)
        if metric.name == "euclidean":
            return _euclidean(gaps)
        if metric.name == "nan_euclidean":
            return _nan_euclidean(gaps)
        if metric.name == "mahalanobis":
            return _mahalanobis(gaps, np.reshape(metric.weights, (gaps.shape[1], -1)))
        np.abs(gaps, out=gaps)
        if metric.name == "manhattan":
            return gaps.sum(axis=1)
        return gaps.max(axis=1) if metric.name == "chebyshev" else _minkowski(gaps, metric)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=1)


def _out_of_range(sums: Array) -> Array:
    """Which sums have overflowed, or may have lost terms to underflow."""
    return ~((sums >= 2.0**-450) & (sums <= 2.0**450))


def _near_one(vectors: Array) -> tuple[Array, Array]:
    """Each vector over a power of two that brings it near 1, and that power's exponent."""
    exponents = np.frexp(np.abs(vectors).max(axis=1))[1]
    if exponents.min(initial=0) < -1023:
        return np.ldexp(vectors, -exponents[:, None]), exponents
    # The same bits several times sooner, wherever the factor is finite.
    return vectors * np.ldexp(1.0, -exponents)[:, None], exponents


def _euclidean(gaps: Array) -> Array:
    sums = _dot(gaps, gaps)
    keys, odd = np.sqrt(sums), _out_of_range(sums)
    if odd.any():
        scaled, exponents = _near_one(gaps[odd])
        keys[odd] = np.ldexp(np.sqrt(_dot(scaled, scaled)), exponents)
    return keys


def _nan_euclidean(gaps: Array) -> Array:
    missing, width = np.isnan(gaps), gaps.shape[1]
    gaps[missing] = 0
    sums, common = _dot(gaps, gaps), width - missing.sum(axis=1)
    keys, odd = np.sqrt(sums * width / common), _out_of_range(sums) & (common > 0)
    if odd.any():
        keys[odd] = _euclidean(gaps[odd]) * np.sqrt(width / common[odd])
    return np.where(common == 0, INCOMPARABLE, keys)


def _mahalanobis(gaps: Array, matrix: Array) -> Array:
    gaps[:, matrix.diagonal() == 0] = 0  # They do not count, so must not set the scale.
    scaled, exponents = _near_one(gaps)
    sums = _dot(scaled, np.column_stack([_dot(scaled, row) for row in matrix]))
    return np.where(np.isfinite(sums), np.ldexp(np.sqrt(np.maximum(sums, 0)), exponents), np.inf)


def _minkowski(gaps: Array, metric: Metric) -> Array:
    p, weights = metric.p, np.array(metric.weights)
    if metric.weights:
        gaps[:, weights == 0] = 0

    def powers(values: Array) -> Array:
        return (values**p * weights if metric.weights else values**p).sum(axis=1)

    sums = powers(gaps)
    keys, odd = sums ** (1 / p), _out_of_range(sums)
    if odd.any():
        most = gaps[odd].max(axis=1)
        rescued = most * powers(gaps[odd] / most[:, None]) ** (1 / p)
        keys[odd] = np.where((most == 0) | np.isinf(most), most, rescued)
    return keys


def _cosine(q: Array, x: Array) -> Array:
    qx, qq, xx = _dot(q, x), _dot(q, q), _dot(x, x)
    odd = _out_of_range(qq) | _out_of_range(xx)
    if odd.any():
        q, x = _near_one(q[odd])[0], _near_one(x[odd])[0]
        qx[odd], qq[odd], xx[odd] = _dot(q, x), _dot(q, q), _dot(x, x)
    return np.where((qq == 0) | (xx == 0), 1.0, np.clip(1 - qx / np.sqrt(qq * xx), 0.0, 2.0))


def deviations(vectors: Array) -> Array:
    """Each vector less its mean, up to a scale. Correlation is the cosine distance of these."""
    vectors = _near_one(np.ascontiguousarray(vectors, np.float64))[0]
    # Without its first value, a constant vector is exactly zero.
    vectors -= vectors[:, :1].copy()
    vectors -= vectors.mean(axis=1, keepdims=True)
    return vectors


def _correlation(q: Array, x: Array) -> Array:
    return _cosine(deviations(q), deviations(x))


def _hamming(q: Array, x: Array) -> Array:
    return np.count_nonzero(q != x, axis=1) / q.shape[1]


def _of_bits(q: Array, x: Array, metric: Metric) -> Array:
    """A query's upper byte marks the columns that differ from every row's."""

    def count(bits: Array) -> Array:
        return np.bitwise_count(bits).sum(axis=1, dtype=np.float64)

    width = metric.n_bits(x.shape[1])
    if metric.name == "hamming":
        return count((q ^ x) & 255 | q >> 8) / width
    return booleans.keys(metric.name, count(q & x), count(q), count(x), width)


def _canberra(q: Array, x: Array) -> Array:
    sizes = np.abs(q) + np.abs(x)
    if (huge := np.isinf(sizes)).any():
        return _canberra(np.where(huge, q / 2, q), np.where(huge, x / 2, x))
    return (np.abs(q - x) / np.where(sizes == 0, 1, sizes)).sum(axis=1)


def _braycurtis(q: Array, x: Array) -> Array:
    """scikit-learn's form. SciPy's differs where values have opposite signs."""
    sizes = (np.abs(q) + np.abs(x)).sum(axis=1)
    keys = np.abs(q - x).sum(axis=1) / np.where(sizes == 0, 1, sizes)
    if (huge := np.isinf(sizes)).any():
        keys[huge] = _braycurtis(q[huge] * 2.0**-64, x[huge] * 2.0**-64)
    return keys


def _haversine(q: Array, x: Array) -> Array:
    north, east = np.sin(q / 2 - x / 2).T
    share = north * north + np.cos(q[:, 0]) * np.cos(x[:, 0]) * east * east
    return 2 * np.arcsin(np.sqrt(np.clip(share, 0, 1)))


_PLAIN = {
    "correlation": _correlation,
    "hamming": _hamming,
    "canberra": _canberra,
    "braycurtis": _braycurtis,
    "haversine": _haversine,
}
