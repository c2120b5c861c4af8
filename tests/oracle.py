"""An exhaustive float64 search by direct differences. It shares no code with mgknn."""

import numpy as np

TOLERANCE = 1e-12
METRICS = [
    "euclidean",
    "sqeuclidean",
    "cosine",
    "inner_product",
    "manhattan",
    "chebyshev",
    "minkowski",
]
#: The power that goes with "minkowski" above.
P = 3


def distances_from(query, X, metric, p=P):
    """Distances to every row; for inner_product, the negated products."""
    if metric == "inner_product":
        return -(X * query).sum(axis=1)
    if metric == "cosine":
        scale = np.sqrt((X * X).sum(axis=1)) * np.sqrt((query * query).sum())
        return 1 - (X * query).sum(axis=1) / np.where(scale == 0, 1, scale)
    gaps = np.abs(X - query)
    if metric == "chebyshev":
        return gaps.max(axis=1)
    if metric == "manhattan":
        return gaps.sum(axis=1)
    if metric == "minkowski":
        return (gaps**p).sum(axis=1) ** (1 / p)
    squares = (gaps * gaps).sum(axis=1)
    return squares if metric == "sqeuclidean" else np.sqrt(squares)


def search(X, Q, k, metric="euclidean", p=P):
    X, Q = np.asarray(X, np.float64), np.asarray(Q, np.float64)
    table = np.array([distances_from(query, X, metric, p) for query in Q])
    positions = np.argsort(table, axis=1, kind="stable")[:, :k]
    keys = np.take_along_axis(table, positions, axis=1)
    return -keys if metric == "inner_product" else keys, positions


def assert_exact(X, Q, k, found, metric="euclidean", p=P):
    """Allows only the swaps that the promise allows, so a missing neighbour always fails."""
    X, Q = np.asarray(X, np.float64), np.asarray(Q, np.float64)
    distances, positions = found
    assert distances.shape == positions.shape == (len(Q), k)
    assert (distances.dtype, positions.dtype) == (np.float64, np.int64)
    keys = -distances if metric == "inner_product" else distances
    copy_of = np.unique(X, axis=0, return_inverse=True)[1].ravel()
    for number, (query, got, rows) in enumerate(zip(Q, keys, positions, strict=True)):
        true = distances_from(query, X, metric, p)
        best = np.argsort(true, kind="stable")[:k]
        if metric == "inner_product":
            lengths = np.maximum(*(np.linalg.norm(X[r], axis=1) for r in (rows, best)))
            room = TOLERANCE * np.linalg.norm(query) * lengths
        else:
            room = TOLERANCE * (1 if metric == "cosine" else true[best])
        assert len(set(rows.tolist())) == k, f"query {number}: a row appears twice"
        assert (np.abs(true[rows] - true[best]) <= room).all(), f"query {number}: wrong neighbours"
        assert (np.abs(got - true[rows]) <= room).all(), f"query {number}: wrong distances"
        assert (np.lexsort((rows, got)) == np.arange(k)).all(), f"query {number}: out of order"
        # Identical rows tie in any arithmetic, so the earliest of them must be the ones returned.
        latest = np.full(len(X), -1)
        np.maximum.at(latest, copy_of[rows], rows)
        assert (np.arange(len(X)) <= latest[copy_of]).sum() == k, f"query {number}: tie lost"


def assert_identical(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
