"""Radius search and its estimators, in this process and on a cluster."""

import tracemalloc

import dask
import numpy as np
import pytest
from sklearn import neighbors

import mgknn
from mgknn.cluster.client.rows import RemoteRows
from mgknn.index import radius, self_join
from tests.datasets import rows_and_queries, small_integers
from tests.oracle import assert_same_lists, assert_within
from tests.support import Place, chunked

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
Q = np.vstack([RNG.normal(size=(40, 4)) / 2, X[:5], np.full((1, 4), 50)])


def falling(distances):
    return 1 / (1 + distances)


def pair(name, place, y, **parameters):
    theirs = getattr(neighbors, name)(algorithm="ball_tree", **parameters).fit(X, y)
    return getattr(mgknn, name)(**parameters, **place.options).fit(X, y), theirs


@pytest.mark.parametrize(("metric", "reach"), [("euclidean", 3), ("inner_product", 3)])
def test_partitioning_and_batching_never_change_a_bit(place, monkeypatch, metric, reach):
    rows, queries = rows_and_queries(small_integers, 0, 500, 12, 300)
    expected = Place(place.device).index(rows, metric).radius_search(queries, reach)
    assert_within(rows, queries, reach, expected, metric)
    index = place.index(chunked(rows, (3, 0, 497)), metric)
    lazy = index.radius_search(chunked(queries, (100, 0, len(queries) - 100)), reach)
    assert lazy[0].chunks == ((100, 0, len(queries) - 100),)
    assert_same_lists(place.get(*lazy), expected)
    monkeypatch.setattr(radius, "BATCH_BYTES", 16 * 12_000)
    assert_same_lists(index.radius_search(queries, reach), expected)


def test_radius_neighbors(either, monkeypatch):
    monkeypatch.setattr(self_join, "ROWS", 128)
    ours, theirs = pair("NearestNeighbors", either, None, radius=0.9)
    for queries, reach in (Q, None), (None, 0.5), (None, np.linspace(0, 1, 300)), (Q, 0):
        distances, positions = ours.radius_neighbors(queries, reach)
        expected = theirs.radius_neighbors(queries, reach, sort_results=True)
        assert_same_lists([positions], expected[1:])
        np.testing.assert_allclose(*map(np.concatenate, (distances, expected[0])), rtol=1e-12)
    lazy = ours.fit(chunked(X, (100, 0, 200))).radius_neighbors(return_distance=False)
    assert_same_lists(either.get(lazy), theirs.radius_neighbors(sort_results=True)[1:])


def test_a_row_is_left_out_but_its_duplicates_are_not(either):
    positions = either.index([[0], [0], [5]]).radius_search(None, 1)[1]
    assert [rows.tolist() for rows in positions] == [[1], [0], []]


def test_the_rows_of_a_self_join_stay_on_the_workers(shared_cluster, monkeypatch):
    options, y = {"client": shared_cluster(2), "device": "cpu"}, X[:, 0] > 0
    # The workers are other processes, and keep their method.
    monkeypatch.setattr(RemoteRows, "read", None)
    model = mgknn.KNeighborsClassifier(**options).fit(X, y)
    theirs = neighbors.KNeighborsClassifier().fit(X, y)
    np.testing.assert_array_equal(model.kneighbors()[1], theirs.kneighbors()[1])
    assert model.score(None, y) == theirs.score(None, y)
    model = mgknn.RadiusNeighborsClassifier(outlier_label="most_frequent", **options).fit(X, y)
    theirs = neighbors.RadiusNeighborsClassifier(outlier_label="most_frequent").fit(X, y)
    assert model.score(None, y) == theirs.score(None, y)


def test_a_result_that_is_too_large_is_refused(either, monkeypatch):
    monkeypatch.setattr(self_join, "ROWS", 100)
    model = mgknn.NearestNeighbors(radius=100, **either.options).fit(X)
    with dask.config.set({"mgknn.result-size": 16 * 300 * 150}):
        assert len(model.radius_neighbors(X[:150])[1]) == 150
        for call in (
            lambda: model.radius_neighbors(X[:151]),
            lambda: model.radius_neighbors_graph(X),
            lambda: model.radius_neighbors(),
            lambda: either.get(*model.radius_neighbors(chunked(X, (100, 200)))),
        ):
            with pytest.raises(ValueError, match=r"more than 45,000 .*mgknn\.result-size"):
                call()
        # Votes keep no neighbours.
        votes = mgknn.RadiusNeighborsRegressor(100, **either.options).fit(X, np.ones(300))
        assert (votes.predict(X) == 1).all()


def test_the_refusal_comes_before_the_memory_is_used(monkeypatch):
    index = mgknn.Index.build(np.zeros((100_000, 1)), device="cpu")
    monkeypatch.setattr("mgknn.index.memory.free", lambda: 3 * 2**20)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the free memory"):
            index.radius_search(None, 1)  # 160 GB
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_bad_radii():
    model = mgknn.NearestNeighbors(device="cpu").fit(X)
    for arguments, cause in [
        ((Q, -1), "negative"),
        ((Q, np.nan), "NaN"),
        ((Q, "far"), "must be a number"),
        ((Q, [1, 2]), "radius has 2 values.*46 rows"),
        ((chunked(Q, (46,)), np.ones(46)), "X is lazy"),
        ((Q, 1, False, True), "return_distance must be True"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            model.radius_neighbors(*arguments)


@pytest.mark.parametrize("weights", ["uniform", "distance", falling])
@pytest.mark.parametrize(("outputs", "label"), [((), "most_frequent"), ((2,), [5, 10])])
def test_classifier(either, weights, outputs, label):
    y = np.random.default_rng(1).integers(4, size=(300, *outputs)) * 5
    ours, theirs = pair(
        "RadiusNeighborsClassifier", either, y, weights=weights, outlier_label=label
    )
    assert ours.outlier_label_ == theirs.outlier_label_
    for queries in Q, None:
        np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries), strict=True)
        np.testing.assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries))
    np.testing.assert_array_equal(
        *either.get(ours.predict(chunked(Q, (6, 0, 40)))), ours.predict(Q)
    )


def test_outliers(either, monkeypatch):
    monkeypatch.setattr(radius, "BATCH", 16)
    y = np.arange(300) % 3
    model = mgknn.RadiusNeighborsClassifier(2, **either.options).fit(X, y)
    with pytest.raises(ValueError, match=r"No neighbors found for test samples array\(\[45\]\)"):
        model.predict(Q)
    model.set_params(outlier_label=-1).fit(X, y)
    assert -1 not in model.predict(Q[:-1])
    with pytest.warns(UserWarning, match="Outlier label -1 is not in training classes"):
        assert model.predict(Q)[-1] == -1
    with pytest.warns(UserWarning, match="Outlier label -1 is not in training classes"):
        assert not model.predict_proba(Q)[-1].any()
    for label, cause in ("a", "dtype"), ([1, 2], "length"), ([[1, 2]], "scalar"):
        with pytest.raises((ValueError, TypeError), match=cause):
            model.set_params(outlier_label=label).fit(X[:9], y[:9])
    assert model.n_samples_fit_ == 300


@pytest.mark.parametrize("weights", ["uniform", "distance", falling])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_regressor(either, weights, outputs):
    y = np.random.default_rng(2).normal(size=(300, *outputs))
    ours, theirs = pair("RadiusNeighborsRegressor", either, y, weights=weights, radius=1.2)
    for queries in Q, None:
        results = []
        for model in ours, theirs:
            with pytest.warns(UserWarning, match="no neighbors within specified radius"):
                results.append(model.predict(queries))
        np.testing.assert_allclose(*results, rtol=1e-10, strict=True)
    arguments = Q[:40], y[:40], np.arange(40.0)
    assert ours.score(*arguments) == pytest.approx(theirs.score(*arguments))


def test_bad_weights():
    for weights, cause in (
        (lambda d: d * 0, "zero weights"),
        (lambda d: d[:1], "one weight for each"),
    ):
        with pytest.raises(ValueError, match=cause):
            mgknn.RadiusNeighborsRegressor(weights=weights).fit(X, X[:, 0]).predict(X)
