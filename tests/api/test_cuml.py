"""``mgknn.compat.cuml``: against scikit-learn everywhere, and against cuML where that imports."""

import inspect
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import neighbors

from mgknn.compat import cuml as compat
from tests.support import Place, chunked

RNG = np.random.default_rng(0)
X, Q = (RNG.normal(size=(n, 6)).astype(np.float32) for n in (200, 30))
Y = RNG.integers(3, size=(200, 2)).astype(np.int32)


def frame(array, partitions=3):
    table = pd.DataFrame(array).add_prefix("c") if array.ndim == 2 else pd.Series(array)
    return dd.from_pandas(table, npartitions=partitions)


def test_arguments():
    model = compat.KNeighborsRegressor(
        n_neighbors=3, batch_size=7, streams_per_handle=2, verbose=True
    )
    assert (model.get_neighbors(None), model.get_neighbors(9)) == (3, 9)
    assert compat.NearestNeighbors(n_neighbors=None).get_neighbors(None) == 5
    for method in model.predict, model.score, compat.KNeighborsClassifier().predict_proba:
        assert inspect.signature(method).parameters["convert_dtype"].default is True
    for call, cause in [
        (lambda: compat.NearestNeighbors(5), "positional"),
        (
            lambda: compat.KNeighborsClassifier(metrics="l1"),
            "unexpected keyword argument 'metrics'",
        ),
        (lambda: compat.NearestNeighbors(batch_size=0), "batch_size"),
        (lambda: compat.NearestNeighbors(algorithm="ivfpq").fit(X), "'algorithm' parameter"),
        (lambda: model.kneighbors(Q), "not fitted"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()


def test_the_default_client_is_used_whatever_the_input(shared_cluster):
    with shared_cluster(2).as_current(), compat.NearestNeighbors() as model:
        assert len(model.fit(X)._model.index_.status()["workers"]) == 2
        loaded = pickle.loads(pickle.dumps(model))
    assert loaded.client is None
    assert loaded.kneighbors(X[7:8], 1, return_distance=False) == 7


def test_a_frame_in_memory_keeps_its_index():
    table = pd.DataFrame(X).sample(frac=1, random_state=0)
    model = compat.KNeighborsClassifier(n_neighbors=1, device="cpu")
    assert not hasattr(model, "classes_")
    predicted = model.fit(table, table.index % 3).predict(table)
    assert predicted.sort_index().tolist() == [row % 3 for row in range(len(X))]
    assert model.classes_.tolist() == [0, 1, 2]


def test_kneighbors(either):
    model = compat.NearestNeighbors(n_neighbors=4, metric="manhattan", **either.options)
    theirs = neighbors.NearestNeighbors(n_neighbors=4, metric="manhattan").fit(X)
    found = model.fit(chunked(X, (150, 50))).kneighbors(chunked(Q, (10, 0, 20)))
    assert [(each.chunks, each.dtype) for each in found] == [
        (((10, 0, 20), (4,)), dtype) for dtype in (np.float32, np.int64)
    ]
    distances, positions = either.get(*found)
    np.testing.assert_allclose(distances, theirs.kneighbors(Q)[0], rtol=1e-6)
    np.testing.assert_array_equal(positions, theirs.kneighbors(Q)[1])
    model.fit(frame(X, 2))
    for queries, rows, partitions in (frame(Q), Q, 3), (None, X, 2):
        found = model.kneighbors(queries)
        assert [(type(each), each.npartitions) for each in found] == [
            (dd.DataFrame, partitions)
        ] * 2
        distances, positions = either.get(*found)
        np.testing.assert_array_equal(*either.get(found[1].to_dask_array()), positions)
        assert set(distances.dtypes) == set(found[0].dtypes) == {np.dtype(np.float32)}
        np.testing.assert_array_equal(positions, theirs.kneighbors(rows)[1])


def test_labels_keep_their_type(here):
    for labels in np.array(list("abc"))[Y[:, 0]], Y[:, 0].astype(object):
        model = compat.KNeighborsClassifier(n_neighbors=1, **here.options).fit(frame(X), labels)
        assert here.get(model.predict(frame(X)))[0].tolist() == labels.tolist()


def test_attributes_changed_after_the_fit_are_followed():
    model = compat.KNeighborsRegressor(device="cpu").fit(X, Y)
    model.n_neighbors, model.weights = 2, "distance"
    theirs = neighbors.KNeighborsRegressor(2, weights="distance").fit(X.astype(float), Y)
    np.testing.assert_allclose(model.predict(Q), theirs.predict(Q))


def test_k_has_no_limit(here):
    model = compat.NearestNeighbors(**here.options).fit(np.arange(3000)[:, None])
    assert model.kneighbors([[-1]], 2500)[1].tolist() == [list(range(2500))]


@pytest.mark.parametrize("wrap", [frame, lambda a: da.from_array(a, 70)], ids=["frames", "arrays"])
@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :1], Y], ids=["vector", "column", "two-outputs"])
def test_predictions(either, wrap, y):
    flat, frames = y.squeeze(), wrap is frame
    kind = (dd.Series, dd.DataFrame)[flat.ndim - 1] if frames else da.Array
    for name in "KNeighborsRegressor", "KNeighborsClassifier":
        model = getattr(compat, name)(weights="distance", **either.options).fit(wrap(X), wrap(y))
        theirs = getattr(neighbors, name)(weights="distance").fit(X.astype(float), flat)
        predicted, wanted = model.predict(wrap(Q), convert_dtype=False), theirs.predict(Q)
        assert isinstance(predicted, kind)
        np.testing.assert_allclose(*either.get(predicted), wanted)
        score = np.mean(wanted == flat[:30]) if "Classifier" in name else theirs.score(Q, flat[:30])
        assert model.score(wrap(Q), wrap(y[:30])) == pytest.approx(score)
    shares = model.predict_proba(wrap(Q))
    assert isinstance(shares, tuple if flat.ndim == 2 else da.Array)
    shares = either.get(*shares) if flat.ndim == 2 else either.get(shares)[0]
    np.testing.assert_allclose(shares, theirs.predict_proba(Q), rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("frames", [False, True], ids=["arrays", "frames"])
@pytest.mark.filterwarnings("default")
def test_parity_with_cuml(frames):
    theirs = pytest.importorskip("cuml.dask.neighbors")
    import cupy
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    def wrap(array):
        if frames:
            return frame(array, 2).to_backend("cudf")
        return da.from_array(cupy.asarray(array), (100, -1)[: array.ndim], asarray=False)

    def results(module):
        fitted = wrap(X), wrap(Y)
        search = module.NearestNeighbors(n_neighbors=4).fit(fitted[0])
        votes = module.KNeighborsClassifier(n_neighbors=1).fit(*fitted)
        means = module.KNeighborsRegressor(n_neighbors=4).fit(wrap(X), wrap(Y.astype(np.float32)))
        lazy = [*search.kneighbors(wrap(Q)), search.kneighbors(return_distance=False)]
        lazy += [votes.predict(wrap(Q)), *votes.predict_proba(wrap(Q)), means.predict(wrap(Q))]
        kinds = [(type(each), type(each._meta), each.npartitions) for each in lazy]
        values = [each.to_numpy() if frames else each for each in Place("gpu", client).get(*lazy)]
        return kinds, [*values, votes.score(wrap(Q), wrap(Y[:30]))]

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCUDACluster(**local) as cluster, Client(cluster) as client:
        (kinds, values), (their_kinds, their_values) = results(compat), results(theirs)
    assert kinds == their_kinds
    for ours, wanted in zip(values, their_values, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-4)
