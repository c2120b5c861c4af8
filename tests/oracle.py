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
#: Those that are no norm or product of the rows as they are. Haversine takes two columns.
PLAIN_METRICS = ["correlation", "hamming", "canberra", "braycurtis", "haversine"]
#: The power that goes with "minkowski" above.
P = 3


def form(width):
    """The matrix that goes with "mahalanobis". Its diagonal is the variances of "seuclidean"."""
    units = 2.0 ** (np.arange(width) % 7 - 3)
    return (np.eye(width) + 0.5 ** np.abs(np.arange(width) - np.arange(width)[:, None])) * np.outer(
        units, units
    )


def distances_from(query, X, metric, p=P):
    """Distances to every row; for inner_product, the negated products."""
    if metric == "inner_product":
        return -(X * query).sum(axis=1)
    if metric == "correlation":
        X, query = (v - np.median(v, axis=-1, keepdims=True) for v in (X, query))
        return distances_from(query - query.mean(), X - X.mean(axis=1, keepdims=True), "cosine")
    if metric == "hamming":
        return (query != X).mean(axis=1)
    if metric == "haversine":
        north, east = np.sin((X - query) / 2).T
        return 2 * np.arcsin(np.sqrt(north**2 + np.cos(X[:, 0]) * np.cos(query[0]) * east**2))
    if metric == "cosine":
        scale = np.sqrt((X * X).sum(axis=1)) * np.sqrt((query * query).sum())
        return 1 - (X * query).sum(axis=1) / np.where(scale == 0, 1, scale)
    if metric == "mahalanobis":
        return np.sqrt(((X - query) @ form(len(query)) * (X - query)).sum(axis=1))
    if metric == "seuclidean":
        return np.sqrt(((X - query) ** 2 / form(len(query)).diagonal()).sum(axis=1))
    if metric == "nan_euclidean":
        return np.sqrt(np.nanmean((X - query) ** 2, axis=1) * len(query))
    gaps = np.abs(X - query)
    if metric in ("canberra", "braycurtis"):
        sizes = np.abs(X) + np.abs(query)
        sizes = sizes if metric == "canberra" else sizes.sum(axis=1, keepdims=True)
        return (gaps / np.where(sizes == 0, 1, sizes)).sum(axis=1)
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


def _number_distinct(X):
    """Equal rows get the same number. Adding zero gives -0.0 the bytes of 0.0."""
    numbers = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in X + 0.0])


def assert_exact(X, Q, k, found, metric="euclidean", p=P):
    """Allows only the swaps that the promise allows, so a missing neighbour always fails."""
    X, Q = np.asarray(X, np.float64), np.asarray(Q, np.float64)
    distances, positions = found
    assert distances.shape == positions.shape == (len(Q), k)
    assert (distances.dtype, positions.dtype) == (np.float64, np.int64)
    keys = -distances if metric == "inner_product" else distances
    copy_of = _number_distinct(X)
    for number, (query, got, rows) in enumerate(zip(Q, keys, positions, strict=True)):
        true = distances_from(query, X, metric, p)
        best = np.argsort(true, kind="stable")[:k]
        if metric == "inner_product":
            lengths = np.maximum(*(np.linalg.norm(X[r], axis=1) for r in (rows, best)))
            room = TOLERANCE * np.linalg.norm(query) * lengths
        else:
            room = TOLERANCE * (1 if metric in ("cosine", "correlation") else true[best])
        assert len(set(rows.tolist())) == k, f"query {number}: a row appears twice"
        assert (np.abs(true[rows] - true[best]) <= room).all(), f"query {number}: wrong neighbours"
        assert (np.abs(got - true[rows]) <= room).all(), f"query {number}: wrong distances"
        assert (np.lexsort((rows, got)) == np.arange(k)).all(), f"query {number}: out of order"
        # Identical rows tie in any arithmetic, so the earliest of them must be the ones returned.
        latest = np.full(len(X), -1)
        np.maximum.at(latest, copy_of[rows], rows)
        assert (np.arange(len(X)) <= latest[copy_of]).sum() == k, f"query {number}: tie lost"


def assert_within(X, Q, radius, found, metric="euclidean", p=P):
    """Only a row that is at the radius, to the promised tolerance, may go either way."""
    X, Q = np.asarray(X, np.float64), np.asarray(Q, np.float64)
    sign = -1 if metric == "inner_product" else 1
    bounds = np.broadcast_to(sign * np.asarray(radius), len(Q))
    assert [(part.shape, part.dtype) for part in found] == [((len(Q),), object)] * 2
    for number, (query, bound, got, rows) in enumerate(zip(Q, bounds, *found, strict=True)):
        assert (got.dtype, rows.dtype) == (np.float64, np.int64)
        true, got = distances_from(query, X, metric, p), sign * got
        size = np.linalg.norm(query) * np.linalg.norm(X, axis=1) if sign < 0 else true
        room = TOLERANCE * (np.ones(len(X)) if metric in ("cosine", "correlation") else size)
        times = np.bincount(rows, minlength=len(X))
        assert times.max() <= 1, f"query {number}: a row appears twice"
        assert times[true + room <= bound].all(), f"query {number}: a row is missing"
        assert (got <= bound).all(), f"query {number}: a row is too far"
        assert (np.abs(got - true[rows]) <= room[rows]).all(), f"query {number}: wrong distances"
        assert (np.lexsort((rows, got)) == np.arange(len(rows))).all(), f"query {number}: order"


def assert_same_lists(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        assert [len(each) for each in got] == [len(each) for each in wanted]
        np.testing.assert_array_equal(np.concatenate(got), np.concatenate(wanted), strict=True)


def assert_identical(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
