"""Graphs and transformers against scikit-learn's own."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from threadpoolctl import threadpool_limits

import mgknn
from tests.support import chunked

RNG = np.random.default_rng(0)
X, Q = RNG.normal(size=(120, 3)), RNG.normal(size=(20, 3))
FUNCTIONS = [("kneighbors_graph", 4), ("radius_neighbors_graph", 0.8)]
TRANSFORMERS = ["KNeighborsTransformer", "RadiusNeighborsTransformer"]


def assert_same_graph(ours, theirs, ordered=True):
    assert (type(ours), ours.shape) == (type(theirs), theirs.shape)
    if not ordered:
        ours, theirs = ours.sorted_indices(), theirs.sorted_indices()
    np.testing.assert_array_equal(ours.indptr, theirs.indptr)
    np.testing.assert_array_equal(ours.indices, theirs.indices)
    np.testing.assert_allclose(ours.data, theirs.data, rtol=1e-12, strict=True)


@pytest.mark.parametrize(("name", "reach"), FUNCTIONS)
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_methods_and_functions(either, name, reach, mode):
    ours = mgknn.NearestNeighbors(**either.options).fit(X)
    theirs = neighbors.NearestNeighbors().fit(X)
    ordered = name == "kneighbors_graph"
    for queries in Q, None:
        graphs = (getattr(model, name)(queries, reach, mode) for model in (ours, theirs))
        assert_same_graph(*graphs, ordered)
    for include_self in True, False, "auto":
        options = {"mode": mode, "include_self": include_self}
        expected = getattr(neighbors, name)(X, reach, **options)
        assert_same_graph(getattr(mgknn, name)(ours, reach, **options), expected, ordered)
    assert_same_graph(
        getattr(mgknn, name)(X, reach, **options, **either.options), expected, ordered
    )


@pytest.mark.parametrize(("name", "reach"), FUNCTIONS)
@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
def test_a_lazy_graph_keeps_its_order_and_its_zeros(either, name, reach, interface):
    options = {"mode": "distance", "include_self": True}
    with sklearn.config_context(sparse_interface=interface):
        lazy = getattr(mgknn, name)(chunked(X, (50, 0, 70)), reach, **options, **either.options)
        expected = getattr(mgknn, name)(X, reach, **options, device=either.device)
        assert type(expected) is type(getattr(neighbors, name)(X, reach))
    assert lazy.chunks == ((50, 0, 70), (120,))
    assert (expected.data[expected.indptr[:-1]] == 0).all()
    assert_same_graph(*either.get(lazy), expected)


def test_bad_arguments():
    model = mgknn.KNeighborsRegressor(device="cpu").fit(X, X[:, 0])
    for call, cause in [
        (lambda: model.kneighbors_graph(mode="dense"), "Unsupported mode"),
        (lambda: mgknn.kneighbors_graph(X, 3, include_self="yes"), "include_self must be"),
        (lambda: mgknn.kneighbors_graph(X, None), "must be a number"),
        (lambda: mgknn.radius_neighbors_graph(X, None), "must be a number"),
        (lambda: mgknn.kneighbors_graph(model, 3, p=1), "Got 1 for p"),
        (lambda: mgknn.kneighbors_graph(model, 3, device="gpu"), "Got gpu for device"),
        (lambda: mgknn.radius_neighbors_graph(model, 1), "has no radius_neighbors_graph"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            call()


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_transformers(either, name, mode):
    ours, theirs = (
        getattr(mgknn, name)(mode=mode, **either.options),
        getattr(neighbors, name)(mode=mode),
    )
    ordered = (name, mode) != ("RadiusNeighborsTransformer", "connectivity")
    assert_same_graph(ours.fit_transform(X), theirs.fit_transform(X), ordered)
    assert_same_graph(ours.transform(Q), theirs.transform(Q), ordered)
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_set_output_is_as_scikit_learns(name):
    model = getattr(mgknn, name)(device="cpu")
    for check in (
        "set_output_transform",
        "set_output_transform_pandas",
        "transformer_get_feature_names_out_pandas",
    ):
        getattr(estimator_checks, f"check_{check}")(name, model)
    with pytest.raises(ValueError, match="outputs a scipy sparse matrix"):
        model.set_output(transform="pandas").fit_transform(pd.DataFrame(X))


@pytest.mark.parametrize(
    ("name", "parameters", "consumer"),
    [
        ("KNeighborsTransformer", {"n_neighbors": 8}, Isomap(n_neighbors=8, eigen_solver="dense")),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 17},
            TSNE(perplexity=5, init="random", max_iter=250, random_state=0),
        ),
        ("RadiusNeighborsTransformer", {"radius": 0.5}, DBSCAN(0.5, min_samples=3)),
    ],
    ids=["Isomap", "TSNE", "DBSCAN"],
)
# One thread, since TSNE's spin against each other on a busy machine.
@threadpool_limits.wrap(1)
def test_feeding_other_estimators(here, name, parameters, consumer):
    def result(transformer):
        pipeline = make_pipeline(
            transformer, sklearn.clone(consumer).set_params(metric="precomputed")
        )
        return (
            pipeline.fit_predict(X) if isinstance(consumer, DBSCAN) else pipeline.fit_transform(X)
        )

    expected = result(getattr(neighbors, name)(**parameters))
    assert len(np.unique(expected)) > 2
    np.testing.assert_allclose(
        result(getattr(mgknn, name)(**parameters, **here.options)), expected, atol=1e-9
    )
