"""What only the estimators take: precomputed distances, callables, and another estimator."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.exceptions import NotFittedError
from sklearn.metrics import DistanceMetric
from sklearn.model_selection import cross_val_score

import mgknn
from tests.oracle import assert_identical, assert_same_lists
from tests.support import Place, chunked

RNG = np.random.default_rng(0)
#: Small integers, so that distances are exact and often tie.
X, Q, y = RNG.integers(5, size=(40, 3)), RNG.integers(5, size=(9, 3)), RNG.integers(3, size=40)
AMONG, FROM = cdist(X, X, "cityblock"), cdist(Q, X, "cityblock")


@pytest.fixture(params=[0, 2], ids=["in-process", "2-workers"])
def cpu(request, shared_cluster):
    return Place("cpu", shared_cluster(request.param) if request.param else None)


def scaled(a, b, by=1):
    return by * np.abs(a - b).sum()


def reference():
    return mgknn.KNeighborsClassifier(p=1, device="cpu").fit(X, y)


def graphs():
    """Lists of 20 would be just as wide as the dense matrix."""
    return (reference().kneighbors_graph(rows, 20, "distance") for rows in (X, Q))


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_precomputed_distances_give_the_rows_own_answers(cpu, form, tmp_path):
    among, queries = graphs() if form == "sparse" else (AMONG, FROM)
    lazy = [da.from_array(each, (25, 40), asarray=False) for each in (among, queries)]
    model = mgknn.KNeighborsClassifier(metric="precomputed", **cpu.options)
    model.fit(lazy[0] if cpu.client else among, y).save(tmp_path)
    assert_identical(cpu.get(*model.kneighbors()), reference().kneighbors())
    assert_identical(cpu.get(model.predict(lazy[1])), [reference().predict(Q)])
    for twin in model, mgknn.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert twin.n_features_in_ == 40
        for given in queries, FROM:
            assert_identical(twin.kneighbors(given), reference().kneighbors(Q))
    ours = mgknn.NearestNeighbors(metric="precomputed", **cpu.options).fit(model)
    theirs, radii = mgknn.NearestNeighbors(p=1, device="cpu").fit(X), np.arange(9) % 3
    assert_same_lists(ours.radius_neighbors(queries, radii), theirs.radius_neighbors(Q, radii))
    assert_same_lists(cpu.get(*ours.radius_neighbors()), theirs.radius_neighbors())


def test_precomputed_distances_in_scikit_learns_hands():
    ours = mgknn.KNeighborsClassifier(metric="precomputed")
    scores = cross_val_score(ours, AMONG, y, cv=2), cross_val_score(reference(), X, y, cv=2)
    np.testing.assert_array_equal(*scores)
    graph = neighbors.KNeighborsTransformer(n_neighbors=6).fit_transform(RNG.normal(size=(30, 2)))
    fitted = (m.LocalOutlierFactor(6, metric="precomputed").fit(graph) for m in (mgknn, neighbors))
    np.testing.assert_allclose(*(model.negative_outlier_factor_ for model in fitted))


def test_bad_precomputed_distances():
    model, (among, queries) = mgknn.NearestNeighbors(metric="precomputed"), graphs()
    for given, cause in [
        (FROM, r"square .* \(9, 40\)"),
        (chunked(FROM, (4, 5)), "square"),
        (chunked(-AMONG, (40,)), r"Negative .* row 0, column 1 of X \(partition 0"),
        (-among, "Negative"),
        (among * np.nan, "NaN"),
        (sparse.dok_array(AMONG), "'dok'"),
        (reference(), "both estimators or on neither"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            model.fit(given)
    for given, k, cause in [
        (queries, 21, "21 neighbours are needed.* only 20"),
        (queries, 30, "30 neighbours are needed.* only 20"),
        (None, 20, "only 19 distances, apart from its own"),
        (queries[:, :39], 1, "39 features"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.fit(among).kneighbors(given, k)
    for metric in "precomputed", scaled:
        with pytest.raises(ValueError, match="only the estimators"):
            mgknn.Index.build(AMONG, metric)


@pytest.mark.parametrize(
    ("metric", "parameters"), [(scaled, {"by": 1}), (DistanceMetric.get_metric("manhattan"), None)]
)
def test_a_metric_of_ones_own(cpu, metric, parameters, tmp_path):
    model = mgknn.NearestNeighbors(metric=metric, metric_params=parameters, client=cpu.client)
    theirs = mgknn.NearestNeighbors(p=1, device="cpu").fit(X)
    for twin in model.fit(X), pickle.loads(pickle.dumps(model)):
        assert_identical(twin.kneighbors(Q), theirs.kneighbors(Q))
        assert_same_lists(twin.radius_neighbors(Q, 2), theirs.radius_neighbors(Q, 2))
    for kept in model, model.index_:
        with pytest.raises(TypeError, match=r"callable metric .* cannot be saved"):
            kept.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_a_callable_that_fails(cpu):
    def metric(a, b):
        return {0: b, 1: np.nan, 2: None}[a[0]]

    model = mgknn.NearestNeighbors(metric=metric, **cpu.options).fit(X)
    for first, cause in enumerate(["one number", "NaN", "gave None", "raised KeyError"]):
        with pytest.raises(ValueError, match=cause):
            model.kneighbors([[first, 0, 0]])


def test_fit_on_another_estimator(either):
    rows, queries = (pd.DataFrame(each, columns=[*"abc"]) for each in (X, Q))
    for source, asked in [
        (mgknn.NearestNeighbors(**either.options).fit(chunked(X, (15, 0, 25))), Q),
        (mgknn.NearestNeighbors(**either.options).fit(rows), queries),
        (neighbors.NearestNeighbors().fit(rows), queries),
        (neighbors.KDTree(X), Q),
        (neighbors.BallTree(X, metric="chebyshev"), Q),
    ]:
        model = mgknn.KNeighborsClassifier(p=1, device=either.device).fit(source, y)
        getattr(source, "close", int)()
        assert_identical(model.kneighbors(asked), reference().kneighbors(Q))
        assert hasattr(model, "feature_names_in_") == (asked is queries)
    with pytest.raises(NotFittedError):
        model.fit(mgknn.NearestNeighbors(), y)


def test_a_callable_may_tell_the_two_zeros_apart():
    model = mgknn.NearestNeighbors(metric=lambda a, b: abs(np.arctan2(*a) - np.arctan2(*b)))
    model.fit([[-0.0, -1]] * 70 + [[0.0, -1]] * 70)
    assert model.kneighbors([[0.0, -1]], 2)[1].tolist() == [[70, 71]]
