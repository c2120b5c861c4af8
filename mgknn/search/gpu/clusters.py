"""What a small sample says of how the rows are clustered. No GPU is involved."""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array
from mgknn.search import blas

#: Fewer rows than this are quick to screen in float32.
LEAST_ROWS = 2**15
#: Each has its own copy of a batch of queries. `labels` finds the first, and `missed` the rest.
FIRST_CLUSTERS, MOST_CLUSTERS = 64, 512
#: A centre for fewer rows than this costs a query more than verifying them.
ROWS_FOR_ONE = 2048
#: For all its copies. However short memory is, a batch has a whole block of queries.
_BYTES_A_QUERY = 2**19
#: Clusters count if they bring a usual point so many times nearer to its centre.
_LEAST_GAIN = 6
#: Fewer points than this may be outliers.
_LEAST_MEMBERS = 2
#: Distances from a matrix product are noise below this share of the points' norms.
_RESOLUTION = 2.0**-24


def query_bytes(width: int) -> int:
    """Of one query's copy for one cluster."""
    return 2 * width + 148


def most(n_rows: int, width: int) -> int:
    """The clusters that so many rows may have."""
    if n_rows < LEAST_ROWS:
        return 0
    affordable = min(n_rows // ROWS_FOR_ONE, _BYTES_A_QUERY // query_bytes(width))
    return min(max(FIRST_CLUSTERS, affordable), MOST_CLUSTERS)


def apart(points: Array, others: Array | None = None) -> Array:
    """The Euclidean distance of each point from each of the others, or else of the points."""
    others = points if others is None else others
    # Once woken, BLAS's threads spin on every core for a while, and slow the searches that follow.
    with blas.borrowed():
        products = points @ others.T
        return np.sqrt(np.maximum(0, _squares(points)[:, None] + _squares(others) - 2 * products))


def _squares(points: Array) -> Array:
    return np.einsum("ij,ij->i", points, points)


def _radii(points: Array) -> Array:
    """How near a centre must be to be of use to each centred point."""
    squares = _squares(points)
    return np.sqrt(np.maximum(squares, np.median(squares))) / 2


def labels(points: Array) -> Array:
    """Each centred point's cluster, or -1; all 0 unless that is far better than the one centre.

    Centres are added one by one, each the point that most lowers the mean logarithm of the
    distances. So an outlier weighs no more than another point.
    """
    sizes, best = np.sqrt(_squares(points)), np.full(len(points), np.inf)
    floor = _RESOLUTION * np.median(sizes)
    none = np.zeros(len(points), np.intp)
    if not floor or len(points) < 2 * FIRST_CLUSTERS:
        return none
    logs = np.log(np.maximum(apart(points), floor))
    # A point stands for the rows around it, so it is no nearer to itself than to its neighbour.
    np.fill_diagonal(logs, np.inf)
    np.fill_diagonal(logs, logs.min(axis=1))
    enough = np.log(np.maximum(sizes, floor) / _LEAST_GAIN).mean()
    if logs.diagonal().mean() > enough:
        return none
    centres = []
    for _ in range(FIRST_CLUSTERS):
        centres.append(np.minimum(logs, best).mean(axis=1).argmin())
        best = np.minimum(best, logs[centres[-1]])
    if best.mean() > enough:
        return none
    # The last centres are left out if they add little. Each cluster needs one, however small.
    reach = np.maximum.accumulate((logs[centres].T - best[:, None]) <= np.log(2), axis=1)
    count = 1 + reach.all(axis=0).argmax()
    logs = logs[centres[:count]]
    return np.where(logs.min(axis=0) <= np.log(_radii(points)), logs.argmin(axis=0), -1)


def missed(centres: Array, points: Array) -> list[Array]:
    """The members of each cluster of centred points that is far from the centres, largest first."""
    radii = _radii(points)
    far = np.flatnonzero(apart(points, centres).min(axis=1, initial=np.inf) > radii)
    near, left, found = apart(points[far]) <= radii[far], np.ones(len(far), bool), []
    for leader in np.argsort(-near.sum(axis=1), kind="stable"):
        if left[leader] and np.count_nonzero(members := near[leader] & left) >= _LEAST_MEMBERS:
            found.append(far[members])
            left &= ~members
    # The copies of one row need no centre, since a search leaves most of them out.
    return [some for some in found if np.ptp(points[some], axis=0).any()]
