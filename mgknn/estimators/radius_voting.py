"""From the neighbours within a radius to predictions, on the host. Sums go by distance."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.estimators.voting import TALLY, Weights
from mgknn.index.outputs import Ragged
from mgknn.index.request import BadRows
from mgknn.inputs.dataset import TARGET
from mgknn.search.hits import Hits


def _weights(weights: Weights, hits: Hits) -> Array:
    if callable(weights):
        # As in scikit-learn, the function gets an object array with one array a query.
        given = weights(Ragged().assemble([(hits.keys.copy(), hits.counts)], hits.keys))
        if [np.shape(each) for each in given] != [(count,) for count in hits.counts]:
            raise ValueError("The weights function must return one weight for each distance.")
        weight = np.concatenate(list(given)).astype(np.float64)
        if len(rows := np.flatnonzero((_sums(hits, weight != 0) == 0) & (hits.counts > 0))):
            raise BadRows("All neighbors of rows {rows} of {name} are getting zero weights.", rows)
        return weight
    if weights != "distance":
        return np.ones(len(hits.keys))
    with np.errstate(divide="ignore", over="ignore"):
        inverse = 1 / hits.keys
    # Neighbours at distance zero take all the weight.
    infinite = np.isinf(inverse)
    return np.where((_sums(hits, infinite) > 0).repeat(hits.counts), infinite, inverse)


def _sums(hits: Hits, values: Array) -> Array:
    return np.bincount(hits.queries, values, len(hits))


def _outliers(hits: Hits, outlier_labels: Any) -> Array:
    rows = np.flatnonzero(hits.counts == 0)
    if len(rows) and outlier_labels is None:
        raise BadRows(
            "No neighbors found for test samples {rows!r} of {name}, you can try using larger "
            "radius, giving a label for outliers, or considering removing them from your dataset.",
            rows,
        )
    return rows


def _tallies(hits: Hits, weight: Array, output: int, n_classes: int) -> Iterator[Array]:
    """Each class's total weight, for successive runs of queries."""
    cells = hits.queries * n_classes + hits.payload[TARGET][:, output]
    offsets, step = hits.offsets, max(1, TALLY // n_classes)
    for start in range(0, len(hits), step):
        stop = min(start + step, len(hits))
        run, size = slice(offsets[start], offsets[stop]), (stop - start) * n_classes
        tally = np.bincount(cells[run] - start * n_classes, weight[run], size)
        yield tally.astype(np.float64, copy=False).reshape(-1, n_classes)


def probabilities(
    weights: Weights, classes: list[Array], outlier_labels: Any, hits: Hits
) -> list[Array]:
    outliers, weight, shares = _outliers(hits, outlier_labels), _weights(weights, hits), []
    total = _sums(hits, weight)[:, None]
    for i, names in enumerate(classes):
        tally = np.concatenate(list(_tallies(hits, weight, i, len(names))))
        shares.append(tally / np.where(total == 0, 1, total))
        if len(outliers):
            shares[i][outliers] = names == outlier_labels[i]
    return shares


def labels(weights: Weights, classes: list[Array], outlier_labels: Any, hits: Hits) -> list[Array]:
    outliers, weight, columns = _outliers(hits, outlier_labels), _weights(weights, hits), []
    for i, names in enumerate(classes):
        tallies = _tallies(hits, weight, i, len(names))
        columns.append(names[np.concatenate([tally.argmax(axis=1) for tally in tallies])])
        if len(outliers):
            columns[i][outliers] = outlier_labels[i]
    return [columns[0] if len(columns) == 1 else np.stack(columns, axis=1)]


def means(weights: Weights, dtype: Any, hits: Hits) -> list[Array]:
    """NaN for a query with no neighbours."""
    values, weight = hits.payload[TARGET], _weights(weights, hits)
    sums = [_sums(hits, column * weight) for column in (values.T if values.ndim > 1 else [values])]
    with np.errstate(invalid="ignore"):
        result = np.column_stack(sums) / _sums(hits, weight)[:, None]
    return [result.reshape(len(hits), *values.shape[1:]).astype(dtype, copy=False)]
