"""Checking the parameters of seuclidean and mahalanobis, which become a `Metric`'s weights."""

from __future__ import annotations

import math

import numpy as np

from mgknn.arrays import Array, to_host

#: How far below zero rounding may take an eigenvalue, once the diagonal is scaled to 1.
_ROUNDING = 1e-6
#: An eigenvalue below this leaves the inverse next to no digits.
_SINGULAR = 1e-13
#: What the screens have to spare.
ROOT_ERROR = 2.0**-24
#: Verifying a pair takes the square of the width, and a batch's must stay within a step.
_WIDEST_ROOT = 512


def inverse_variances(variances: object) -> tuple[float, ...]:
    if variances is None:
        raise ValueError("seuclidean needs each feature's variance: metric_params={'V': ...}.")
    with np.errstate(divide="ignore", over="ignore"):
        inverses = 1 / _numbers(variances, "V", 1)
    for feature in np.flatnonzero(~((inverses > 0) & (inverses < np.inf)))[:1]:
        raise ValueError(
            f"V must be positive, but is not for feature {feature}. Drop a constant feature."
        )
    return tuple(inverses.tolist())


def inverse_covariance(inverse: object, covariance: object) -> tuple[float, ...]:
    """Its symmetric part, which gives the same distances."""
    if (inverse is None) == (covariance is None):
        raise ValueError(
            "mahalanobis needs either the inverse of the features' covariance matrix, as "
            "metric_params={'VI': ...}, or else the matrix itself as 'V'."
        )
    name = "V" if inverse is None else "VI"
    matrix = _numbers(covariance if inverse is None else inverse, name, 2)
    if inverse is None:
        if np.linalg.matrix_rank(_unit_diagonal(matrix), _SINGULAR) < len(matrix):
            raise ValueError("V is singular. Pass numpy.linalg.pinv(V) as VI instead.")
        matrix = _numbers(np.linalg.inv(matrix), "The inverse of V", 2)
    matrix = matrix / 2 + matrix.T / 2
    least = np.linalg.eigvalsh(_unit_diagonal(matrix))[0]
    if matrix[matrix.diagonal() == 0].any() or not least >= -_ROUNDING:
        raise ValueError(f"{name} must be positive semi-definite, as a covariance matrix is.")
    return tuple(matrix.ravel().tolist())


def root_of(weights: tuple[float, ...]) -> Array | None:
    """A matrix that makes mahalanobis distances Euclidean ones, multiplying from the right.

    None unless their squares are then within `ROOT_ERROR`, as docs/bound.md defines it.
    """
    width = math.isqrt(len(weights))
    units = np.sqrt((matrix := np.reshape(weights, (width, width))).diagonal())
    if width > _WIDEST_ROOT or not 2.0**-100 <= units.min() <= units.max() <= 2.0**100:
        return None
    scaled = _unit_diagonal(matrix)
    if np.linalg.eigvalsh(scaled)[0] * ROOT_ERROR < (width + 2) ** 2 * 2.0**-50:
        return None
    return units[:, None] * np.linalg.cholesky(scaled)


def _unit_diagonal(matrix: Array) -> Array:
    units = np.sqrt(np.abs(matrix.diagonal()) + (matrix.diagonal() == 0))
    return matrix / units / units[:, None]


def _numbers(given: object, name: str, ndim: int) -> Array:
    values = np.asarray(to_host(given))
    if values.ndim != ndim or len(set(values.shape)) != 1 or not values.size:
        form = "hold one number a feature" if ndim == 1 else "be a square matrix"
        raise ValueError(f"{name} must {form}, but has the shape {values.shape}.")
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise ValueError(f"{name} must hold only finite numbers.")
    return values.astype(np.float64)
