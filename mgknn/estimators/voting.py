"""From neighbours to predictions. This runs where the queries are, workers included."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from mgknn.arrays import Array, like, namespace, to_host
from mgknn.inputs.dataset import TARGET
from mgknn.search.neighbors import Neighbors

Weights: TypeAlias = str | Callable[[Any], Any] | None

#: Votes are counted for this many (query, class) pairs at a time.
TALLY = 2**22


def weights_of(weights: Weights, distances: Array) -> Array:
    xp = namespace(distances)
    if callable(weights):
        given = xp.asarray(weights(distances), np.float64)
        if given.shape != distances.shape:
            raise ValueError(
                f"The weights function returned shape {given.shape} for distances of shape "
                f"{distances.shape}; the two must be equal."
            )
        return given
    if weights != "distance":
        return xp.ones(distances.shape)
    with np.errstate(divide="ignore", over="ignore"):
        inverse = 1 / distances
    # Neighbours at distance zero take all the weight.
    infinite = xp.isinf(inverse)
    return xp.where(infinite.any(axis=1, keepdims=True), infinite, inverse)


def sum_in_order(values: Array) -> Array:
    """Sum over axis 1. A library's own order of summation may depend on the number of queries."""
    total = values[:, 0].copy()
    for j in range(1, values.shape[1]):
        total += values[:, j]
    return total


def _vote_weights(weights: Weights, distances: Array) -> Array:
    weight = weights_of(weights, distances)
    if callable(weights) and not weight.any(axis=1).all():
        raise ValueError(
            "All neighbors of some sample is getting zero weights. "
            "Please modify 'weights' to avoid this case if you are using a user-defined function."
        )
    return weight


def _tallies(codes: Array, weight: Array, n_classes: int) -> Iterator[Array]:
    """Each class's total weight, for successive runs of queries."""
    xp, step = namespace(codes), max(1, TALLY // n_classes)
    for start in range(0, len(codes), step):
        votes, shares = codes[start : start + step], weight[start : start + step]
        queries = xp.arange(len(votes))
        if xp is np:
            # It adds in the same order as the loop does. On a GPU it would not.
            cells = (votes + queries[:, None] * n_classes).ravel()
            yield np.bincount(cells, shares.ravel(), len(votes) * n_classes).reshape(-1, n_classes)
            continue
        tally = xp.zeros((len(votes), n_classes))
        for j in range(votes.shape[1]):
            tally[queries, votes[:, j]] += shares[:, j]
        yield tally


def probabilities(weights: Weights, classes: list[Array], found: Neighbors) -> list[Array]:
    weight, codes = _vote_weights(weights, found.keys), found.payload[TARGET]
    join, total = namespace(codes).concatenate, sum_in_order(weight)[:, None]
    tallies = (_tallies(codes[..., i], weight, len(names)) for i, names in enumerate(classes))
    return [join(list(each)) / total for each in tallies]


def labels(weights: Weights, classes: list[Array], found: Neighbors) -> list[Array]:
    """The class with the most weight; of several, the first in sorted order."""
    weight, codes = _vote_weights(weights, found.keys), found.payload[TARGET]
    columns = []
    for i, names in enumerate(classes):
        tallies = _tallies(codes[..., i], weight, len(names))
        winners = namespace(codes).concatenate([tally.argmax(axis=1) for tally in tallies])
        numeric = names.dtype.kind in "biuf"
        columns.append(like(names, winners)[winners] if numeric else names[to_host(winners)])
    return [columns[0] if len(columns) == 1 else namespace(columns[0]).stack(columns, axis=1)]


def means(weights: Weights, dtype: Any, found: Neighbors) -> list[Array]:
    values = found.payload[TARGET]
    weight = weights_of(weights, found.keys)[(..., *[None] * (values.ndim - 2))]
    return [(sum_in_order(values * weight) / sum_in_order(weight)).astype(dtype, copy=False)]
