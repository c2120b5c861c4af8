"""Under hamming, 64-bit integers that float64 would merge stay apart."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mgknn
from mgknn.arrays import to_host

VALUES = {
    np.int64: [-(2**63), -(2**53) - 1, -(2**53), -1, 0, 1, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1],
    np.uint64: [0, 1, 2**53, 2**53 + 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1],
}


def drawn(dtype, n_rows, seed=0):
    return np.random.default_rng(seed).choice(np.array(VALUES[dtype], dtype), (n_rows, 4))


def distances(X, Q):
    """Python compares integers and floats exactly."""
    return (np.asarray(Q).astype(object)[:, None] != X.astype(object)).mean(axis=2)


def assert_nearest(found, table):
    order = np.argsort(table, axis=1, kind="stable")[:, : found[1].shape[1]]
    np.testing.assert_array_equal(to_host(found[1]), order)
    np.testing.assert_array_equal(to_host(found[0]), np.take_along_axis(table, order, 1))


@pytest.mark.parametrize("dtype", VALUES)
def test_queries_of_any_type_are_compared_exactly(either, dtype):
    X = drawn(dtype, 200)
    only_in_queries = VALUES[dtype][-2]
    X[only_in_queries == X] = 1
    index = mgknn.Index.build(X, "hamming", **either.options)
    floats = np.array([[0.5, 1.5, -0.5, 1], [2.0**53, 2.0**63, 2.0**64, -(2.0**63)]])
    others = floats, floats.astype(np.float32), np.eye(4, dtype=np.float16), np.eye(4, dtype=bool)
    for Q in drawn(np.int64, 20, 1), drawn(np.uint64, 20, 1), *others:
        assert_nearest(index.search(Q, 200), distances(X, Q))
    assert_nearest(index.search(None, 3), distances(X, X) + np.diag(np.full(200, np.inf)))
    within = index.radius_search(X[:9], 0.5)[1]
    assert [sorted(row) for row in within] == [
        np.flatnonzero(row <= 0.5).tolist() for row in distances(X, X[:9])
    ]
    radii = np.arange(9) % 4 / 4
    assert [sorted(row) for row in index.radius_search(X[:9], radii)[1]] == [
        np.flatnonzero(row).tolist() for row in distances(X, X[:9]) <= radii[:, None]
    ]
    with pytest.raises(ValueError, match="NaN"):
        index.search([[0, 0, 0, np.nan]], 1)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        lambda X: pa.array(X.tolist(), pa.list_(pa.uint64())),
        lambda X: da.from_array(X.astype(">u8"), (17, 3)),
    ],
)
def test_every_container_keeps_them(either, form):
    X, Q = drawn(np.uint64, 50), drawn(np.uint64, 9, 1)
    found = mgknn.Index.build(form(X), "hamming", **either.options).search(form(Q), 5)
    assert_nearest(da.compute(*found), distances(X, Q))


def test_so_do_those_that_numpy_would_make_floats_of():
    X = drawn(np.uint64, 50)
    X[:, 0] %= 3
    mixed, lists = pd.DataFrame(X).astype({0: np.int8}), pd.Series(X.tolist())
    for rows in X.astype(object), mixed, mixed.astype(object), pa.table(mixed), lists:
        index = mgknn.Index.build(rows, "hamming", device="cpu")
        assert_nearest(index.search(rows, 5), distances(X, X))
    floats = pd.DataFrame([[2.0**60, 0.5]])
    assert mgknn.Index.build(floats, "hamming", device="cpu").search(floats, 1)[0] == 0


def test_writes_filters_and_folders_keep_them(either, tmp_path):
    X, Q, path = drawn(np.int64, 90), drawn(np.int64, 9, 1), tmp_path / "index"
    with mgknn.Index.create(4, "hamming", dtype=np.int64, path=path, **either.options) as index:
        index.upsert(X[:40])
        index.upsert(da.from_array(X[40:], 20))
        with pytest.raises(ValueError, match=r"int64, which cannot hold 0\.5"):
            index.upsert([[0.5] * 4])
        with pytest.raises(ValueError, match="may have been rounded"):
            index.upsert([[2**53 + 1, 1.0, 1, 1]])
        index.compact()
    with mgknn.load(path, **either.options) as index:
        assert index.get(range(90))["vector"].to_pylist() == X.tolist()
        few = np.arange(90) % 9 == 0
        many = np.tile(Q, (2000, 1))  # Enough to have the passing rows gathered.
        found = [each[:9] for each in index.search(many, 5, where=few)]
        assert_nearest(found, np.where(few, distances(X, Q), np.inf))


def test_an_estimator_keeps_them_through_a_pickle(either):
    X = [[2**53], [2**53 + 1]]
    knn = mgknn.KNeighborsClassifier(1, metric="hamming", **either.options).fit(X, ["a", "b"])
    assert knn.predict(X).tolist() == pickle.loads(pickle.dumps(knn)).predict(X).tolist()
    assert knn.predict(X).tolist() == ["a", "b"]


def test_other_metrics_take_them_as_float64(device):
    found, _ = mgknn.Index.build([[2**53]], device=device).search([[2**53 + 1]], 1)
    assert found.tolist() == [[0]]
