"""What a small sample says of how the rows are clustered. No GPU is involved."""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array

#: Fewer rows than this are quick to screen in float32.
LEAST_ROWS = 2**15
#: Each has its own copy of a batch of queries.
MOST_CLUSTERS = 64
#: Clusters count if they bring a usual point so many times nearer to its centre.
_LEAST_GAIN = 6
#: Distances from a matrix product are noise below this share of the points' norms.
_RESOLUTION = 2.0**-24


def apart(points: Array) -> Array:
    """The Euclidean distance of each point from each."""
    products = points @ points.T
    squares = products.diagonal()
    return np.sqrt(np.maximum(0, squares[:, None] + squares - 2 * products))


def labels(points: Array) -> Array:
    """Each centred point's cluster; all 0 unless that is far better than the one centre.

    Centres are added one by one, each the point that most lowers the mean logarithm of the
    distances. So an outlier weighs no more than another point.
    """
    sizes, best = np.sqrt(np.einsum("ij,ij->i", points, points)), np.full(len(points), np.inf)
    floor = _RESOLUTION * np.median(sizes)
    none = np.zeros(len(points), np.intp)
    if not floor or len(points) < 2 * MOST_CLUSTERS:
        return none
    logs = np.log(np.maximum(apart(points), floor))
    # A point stands for the rows around it, so it is no nearer to itself than to its neighbour.
    np.fill_diagonal(logs, np.inf)
    np.fill_diagonal(logs, logs.min(axis=1))
    enough = np.log(np.maximum(sizes, floor) / _LEAST_GAIN).mean()
    if logs.diagonal().mean() > enough:
        return none
    centres, means = [], []
    for _ in range(MOST_CLUSTERS):
        centres.append(np.minimum(logs, best).mean(axis=1).argmin())
        best = np.minimum(best, logs[centres[-1]])
        means.append(best.mean())
    # The last centres are left out if they add little. Each cluster needs one, however small.
    reach = np.maximum.accumulate((logs[centres].T - best[:, None]) <= np.log(2), axis=1)
    count = 1 + reach.all(axis=0).argmax()
    return logs[centres[:count]].argmin(axis=0) if means[-1] <= enough else none
