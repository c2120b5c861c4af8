"""seuclidean, mahalanobis and nan_euclidean."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import neighbors

import mgknn
from tests.datasets import duplicates, gaussian, offset, rows_and_queries
from tests.oracle import assert_exact, assert_identical, assert_within, form
from tests.support import Place, chunked

METRICS = ["seuclidean", "mahalanobis", "nan_euclidean"]


def data(metric, maker=gaussian, width=5, n_rows=300):
    X, Q = (a.astype(float) for a in rows_and_queries(maker, 0, n_rows, width, 5))
    if metric == "nan_euclidean":
        for each in X, Q:
            each[:, 1:][np.random.default_rng(0).random((len(each), width - 1)) < 0.3] = np.nan
        return X, Q, None
    return (
        X,
        Q,
        {"VI": form(width)} if metric == "mahalanobis" else {"V": form(width).diagonal().copy()},
    )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("maker", "width"), [(offset, 40), (duplicates, 5)])
def test_against_the_oracle(device, tiles, metric, maker, width):
    X, Q, parameters = data(metric, maker, width)
    X[::50] *= 1e9  # These are far from any centre, and so have wide bounds.
    X[7] *= 1e70
    Q = np.vstack([Q, X[[7, 50]] * (1 + 1e-9)])
    index = mgknn.Index.build(X, metric, metric_params=parameters, device=device)
    assert_exact(X, Q, 7, found := index.search(Q, 7), metric)
    assert_identical(map(np.vstack, zip(*(index.search([q], 7) for q in Q), strict=True)), found)
    assert_within(X, Q, found[0][:, -1], within := index.radius_search(Q, found[0][:, -1]), metric)
    assert min(map(len, within[1])) >= 7


@pytest.mark.parametrize("metric", METRICS)
def test_at_any_scale_and_against_scikit_learn(device, metric):
    X, Q, parameters = data(metric)
    ours = mgknn.NearestNeighbors(metric=metric, metric_params=parameters, device=device)
    for exponent in -700, 700, 0:
        distances, positions = ours.fit(np.ldexp(X, exponent)).kneighbors(np.ldexp(Q, exponent))
        assert_exact(X, Q, 5, (np.ldexp(distances, -exponent), positions), metric)
    theirs = neighbors.NearestNeighbors(metric=metric, metric_params=parameters).fit(X)
    np.testing.assert_allclose(distances, theirs.kneighbors(Q)[0], atol=1e-6)
    assert ours.effective_metric_ == theirs.effective_metric_
    np.testing.assert_equal(ours.effective_metric_params_, theirs.effective_metric_params_)


@pytest.mark.parametrize(
    ("metric", "n_workers"), [("nan_euclidean", 0), ("nan_euclidean", 2), ("mahalanobis", 2)]
)
def test_filters_writes_and_folders(device, shared_cluster, metric, n_workers, tmp_path):
    X, Q, parameters = data(metric, n_rows=90)
    place = Place(device, shared_cluster(n_workers) if n_workers else None)
    first = mgknn.Index.build(X[:30], metric, metric_params=parameters, **place.options)
    first.save(tmp_path)
    with mgknn.load(tmp_path, writable=True, **place.options) as index:
        index.upsert(pd.DataFrame(X[30:60]).astype("Float64"))
        index.upsert(chunked(X[60:], (10, len(X) - 70)))
        found = place.get(*index.search(chunked(Q, (2, len(Q) - 2)), 4, where=X[:, 0] > 0))
        kept = np.flatnonzero(X[:, 0] > 0)
        assert_exact(X[kept], Q, 4, (found[0], np.searchsorted(kept, found[1])), metric)
    for twin in (loaded := mgknn.load(tmp_path, device=device)), pickle.loads(pickle.dumps(loaded)):
        assert_exact(X, Q, 4, twin.search(Q, 4), metric)


def test_rows_with_no_column_in_common_come_last(device, tiles):
    nan = np.nan
    X = np.array([[nan, 1]] * 80 + [[3, nan], [nan, nan]], np.float16)
    model = mgknn.KNeighborsRegressor(3, metric="nan_euclidean", weights="distance", device=device)
    model.fit(X, np.arange(82))
    expected = np.array([[18**0.5, nan, nan], [nan] * 3]), np.array([[80, 0, 1], [0, 1, 2]])
    assert_identical(model.kneighbors([[0, nan], [nan, nan]]), expected)
    np.testing.assert_equal(
        model.kneighbors_graph([[0, nan]], mode="distance").data, expected[0][0]
    )
    assert model.predict([[0, nan]]) == pytest.approx(80)
    assert model.index_.radius_search([[0, nan]], np.inf)[1][0].tolist() == [80]
    with pytest.raises(ValueError, match=r"infinity .* row 0, column 1"):
        model.predict([[nan, np.inf]])
    with pytest.raises(ValueError, match="Row 80 of X has a column in common with fewer"):
        mgknn.LocalOutlierFactor(metric="nan_euclidean", device=device).fit(X)
    judge = mgknn.LocalOutlierFactor(metric="nan_euclidean", novelty=True, device=device)
    with pytest.raises(ValueError, match=r"Rows \[1\] of X have a column in common with too few"):
        judge.fit(X[:80]).predict([[0, 1], [0, nan]])


def test_a_tables_nulls_are_gaps():
    pl = pytest.importorskip("polars")
    columns = {"a": [1, None, 3], "b": [True, False, None]}
    expected = mgknn.Index.build([[1, 1], [np.nan, 0], [3, None]], "nan_euclidean").search(None, 2)
    frame = pd.DataFrame(columns)
    nullable = (frame.convert_dtypes(dtype_backend=kind) for kind in ("numpy_nullable", "pyarrow"))
    for table in frame, *nullable, pa.table(columns), pl.DataFrame(columns):
        assert_identical(mgknn.Index.build(table, "nan_euclidean").search(None, 2), expected)
    for table in pd.DataFrame({"a": ["1", None]}), pa.table({"a": [[1], None]}):
        with pytest.raises(ValueError, match=r"holds the text|missing value"):
            mgknn.Index.build(table, "nan_euclidean")


@pytest.mark.parametrize(
    ("metric", "parameters", "cause"),
    [
        ("seuclidean", None, "needs each feature's variance"),
        ("seuclidean", {"V": [1, 0]}, "positive, but is not for feature 1"),
        ("seuclidean", {"V": [1, 2, 3]}, r"V, must match the number of features \(2\)"),
        ("mahalanobis", {}, "needs either"),
        ("mahalanobis", {"VI": [1, 2]}, "square"),
        ("mahalanobis", {"VI": np.eye(3)}, "3 x 3, but X has 2"),
        ("mahalanobis", {"VI": [[1, 2], [2, 1]]}, "semi-definite"),
        ("mahalanobis", {"VI": [[1, 0], [0, np.nan]]}, "finite"),
        ("mahalanobis", {"VI": [[0, 1e-7], [1e-7, 0]]}, "semi-definite"),
        ("mahalanobis", {"V": np.ones((2, 2))}, "singular"),
        ("mahalanobis", {"V": np.cov([[0.1, 0.7, 0.3], [0.9, 0.3, 0.7]])}, "singular"),
    ],
)
def test_bad_parameters(metric, parameters, cause):
    with pytest.raises(ValueError, match=cause):
        mgknn.Index.build([[0, 1]], metric, metric_params=parameters)


def test_a_covariance_matrix_is_inverted():
    index = mgknn.Index.build([[0, 0]], "mahalanobis", metric_params={"V": np.diag([4, 16])})
    assert index.search([[6, 16]], 1)[0] == 5


def test_a_huge_column_with_no_weight(device):
    X, options = [[3, 1e200], [1, 1e200], [2, 0]], {"metric_params": {"VI": [[1, 0], [0, 0]]}}
    found = mgknn.Index.build(X, "mahalanobis", device=device, **options).search([[0, 0]], 3)
    assert [each.tolist() for each in found] == [[[1, 2, 3]], [[1, 2, 0]]]


def test_a_frames_variances_are_saved(tmp_path):
    frame = pd.DataFrame({"a": [0, 1, 5], "b": [0, 9, 1]})
    model = mgknn.NearestNeighbors(metric="seuclidean", metric_params={"V": frame.var()}).fit(frame)
    model.save(tmp_path)
    assert_identical(mgknn.load(tmp_path).kneighbors(frame, 2), model.kneighbors(frame, 2))
