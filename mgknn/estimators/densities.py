"""From neighbours to local outlier factors. Queries are scored where they are, workers included."""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array, namespace, to_host
from mgknn.estimators.voting import sum_in_order
from mgknn.index.request import BadRows
from mgknn.inputs.dataset import TARGET
from mgknn.search.metrics import INCOMPARABLE
from mgknn.search.neighbors import Neighbors

#: The columns kept beside a fitted row: how far its last neighbour is, its density, and its score.
REACH, DENSITY, SCORE = range(3)
#: Keeps a density finite among identical rows. scikit-learn's scores have the same term.
_FLOOR = 1e-10


def of_fitted_rows(distances: Array, positions: Array) -> Array:
    """The three columns, from each row's nearest other rows."""
    reach = distances[:, -1]
    density = _density(distances, reach[positions])
    return np.column_stack([reach, density, _score(density, density[positions])])


def scores(offset: float, found: Neighbors) -> list[Array]:
    kept, distances = found.payload[TARGET], found.keys
    if len(rows := np.flatnonzero(to_host(distances[:, -1]) == INCOMPARABLE)):
        raise BadRows(
            "Rows {rows} of {name} have a column in common with too few fitted rows to have a "
            "density. Drop them.",
            rows,
        )
    return [_score(_density(distances, kept[..., REACH]), kept[..., DENSITY]) - offset]


def labels(offset: float, found: Neighbors) -> list[Array]:
    return [signs(scores(offset, found)[0])]


def signs(margins: Array) -> Array:
    return namespace(margins).where(margins < 0, -1, 1).astype(np.int64)


def _density(distances: Array, reaches: Array) -> Array:
    return 1 / (_mean(namespace(distances).maximum(distances, reaches)) + _FLOOR)


def _score(density: Array, of_neighbours: Array) -> Array:
    return -_mean(of_neighbours / density[:, None])


def _mean(values: Array) -> Array:
    return sum_in_order(values) / values.shape[1]
