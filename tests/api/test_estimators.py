"""The estimators against scikit-learn's own."""

import inspect
import itertools
import pickle
from functools import partial

import dask.array as da
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import neighbors
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import mgknn
from tests.support import chunked

KINDS = ["Classifier", "Regressor", "Transformer"]
NAMES = ["NearestNeighbors", *(f"{r}Neighbors{kind}" for r in ("K", "Radius") for kind in KINDS)]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 10))
Q = np.vstack([RNG.normal(size=(40, 10)), X[:5]])


def gaussian_weights(distances):
    return np.exp(-(distances**2))


def pair(name, place, y, **parameters):
    # A tree, because scikit-learn's brute force does not give a row distance zero from itself.
    theirs = getattr(neighbors, name)(algorithm="ball_tree", **parameters).fit(X, y)
    return getattr(mgknn, name)(**parameters, **place.options).fit(X, y), theirs


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    "name", [*NAMES, "LocalOutlierFactor", "kneighbors_graph", "radius_neighbors_graph"]
)
def test_parameters_are_scikit_learns_and_four_more(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (mgknn, neighbors))
    assert list(ours) == [*theirs, "client", "device", "replicas", "timeout"]
    for key, parameter in theirs.items():
        assert (ours[key].default, ours[key].kind) == (parameter.default, parameter.kind)


@pytest.mark.parametrize("name", [*NAMES, "LocalOutlierFactor"])
def test_methods_and_fitted_attributes_are_scikit_learns(name):
    ours, theirs = (getattr(m, name)().fit(X, X[:, 0] > 0) for m in (mgknn, neighbors))
    for key in filter(partial(hasattr, theirs), dir(theirs)):
        # scikit-learn's base class gives each estimator both of these, and leaves one None.
        if key.startswith("_") or (key in ("radius", "n_neighbors") and not getattr(theirs, key)):
            continue
        mine, wanted = getattr(ours, key), getattr(theirs, key)
        if key == "negative_outlier_factor_":
            assert_close(mine, wanted)
            continue
        if not callable(wanted):
            np.testing.assert_equal(mine, wanted)
            continue
        signatures = (inspect.signature(f).parameters.values() for f in (mine, wanted))
        mine, wanted = ([(p.name, p.default, p.kind) for p in each] for each in signatures)
        assert mine == wanted, key


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("default")
def test_scikit_learns_checks_of_column_names(name):
    check_dataframe_column_names_consistency(name, getattr(mgknn, name)(device="cpu"))


@parametrize_with_checks(
    [
        *(getattr(mgknn, name)(device="cpu") for name in NAMES),
        *(mgknn.LocalOutlierFactor(9, novelty=novelty, device="cpu") for novelty in (False, True)),
        mgknn.KNNImputer(device="cpu"),
    ]
)
@pytest.mark.filterwarnings("default")
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def weights_and_outputs(*shapes):
    """Every pair in this process and on two workers. On one and on three, a few pairs."""
    pairs = list(itertools.product(["uniform", "distance", gaussian_weights], shapes))
    cases = [(n, *each) for n in (0, 2) for each in pairs]
    cases += [(1, *pairs[0]), (1, *pairs[-1]), (3, *pairs[1]), (3, *pairs[len(shapes)])]
    return pytest.mark.parametrize(("place", "weights", "outputs"), cases, indirect=["place"])


@weights_and_outputs((), (3,))
def test_classifier(place, weights, outputs):
    y = np.random.default_rng(1).integers(4, size=(300, *outputs)) * 5
    ours, theirs = pair("KNeighborsClassifier", place, y, n_neighbors=6, weights=weights)
    np.testing.assert_array_equal(ours.classes_, theirs.classes_)
    for queries in Q, None:
        np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries), strict=True)
        assert_close(ours.predict_proba(queries), theirs.predict_proba(queries))
    lazy = chunked(Q, (20, 0, 25))
    np.testing.assert_array_equal(*place.get(ours.predict(lazy)), ours.predict(Q), strict=True)
    shares = ours.predict_proba(lazy)
    shares = place.get(*shares) if outputs else place.get(shares)[0]
    np.testing.assert_array_equal(shares, ours.predict_proba(Q))
    right = (theirs.predict(X) == y).reshape(300, -1).all(axis=1).mean()
    assert ours.score(X, y) == pytest.approx(right)


@weights_and_outputs((), (1,), (3,))
def test_regressor(place, weights, outputs):
    y = np.random.default_rng(2).normal(size=(300, *outputs))
    ours, theirs = pair("KNeighborsRegressor", place, y, weights=weights, p=1)
    assert_close(ours.predict(Q), theirs.predict(Q))
    assert_close(ours.predict(None), theirs.predict(None))
    np.testing.assert_array_equal(*place.get(ours.predict(chunked(Q, (1, 44)))), ours.predict(Q))
    weight = np.arange(45.0)
    assert ours.score(Q, y[:45], weight) == pytest.approx(theirs.score(Q, y[:45], weight))


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([-2.0, 3.0], np.float32),
        np.array([2**63 + 1, 2**63 + 2], np.uint64),
        np.array(["naïve", "猫"]),
        np.array(["x", "yy"], object),
        np.array([b"x", b"yy"]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_any_label_type(either, classes):
    y = classes[(X[:, 0] > 0).astype(int)]
    model = mgknn.KNeighborsClassifier(1, **either.options)
    model.fit(chunked(X, (100, 200)), chunked(y, (0, 7, 293)))
    np.testing.assert_array_equal(model.classes_, classes, strict=True)
    np.testing.assert_array_equal(model.predict(X), y, strict=True)
    assert model.score(X, y) == 1


@pytest.mark.parametrize("lazy_x", [False, True])
@pytest.mark.parametrize("lazy_y", [False, True])
def test_any_mix_of_lazy_and_in_memory(either, lazy_x, lazy_y):
    y = (X[:, 0] > 0).astype(int)
    rows, labels = da.from_array(X, 70) if lazy_x else X, da.from_array(y, 110) if lazy_y else y
    score = mgknn.KNeighborsClassifier(**either.options).fit(rows, labels).score(rows, labels)
    assert type(score) is float
    assert score == neighbors.KNeighborsClassifier().fit(X, y).score(X, y)


def test_kneighbors_and_fitted_attributes(place):
    ours, theirs = pair("NearestNeighbors", place, None, p=3)
    assert_close(ours.kneighbors(Q, 8)[0], theirs.kneighbors(Q, 8)[0])
    np.testing.assert_array_equal(
        ours.kneighbors(Q, None, False), theirs.kneighbors(Q, None, False)
    )
    for name in "n_features_in_", "n_samples_fit_", "effective_metric_", "effective_metric_params_":
        assert getattr(ours, name) == getattr(theirs, name)
    assert isinstance(ours.index_, mgknn.Index)


def test_p_in_metric_params():
    with pytest.warns(SyntaxWarning, match="metric_params"):
        model = mgknn.NearestNeighbors(metric_params={"p": 1}, device="cpu").fit(X)
    assert model.effective_metric_ == "manhattan"


def test_a_power_below_one_is_warned_of():
    with pytest.warns(UserWarning, match="not distance metrics"):
        mgknn.NearestNeighbors(p=0.5, device="cpu").fit(X)


def test_feature_names(here):
    frame = pd.DataFrame(X, columns=list("abcdefghij"))
    model = mgknn.KNeighborsRegressor(**here.options).fit(frame, frame.a)
    assert model.feature_names_in_.tolist() == list(frame)
    assert isinstance(model.predict(frame), np.ndarray)
    with pytest.raises(ValueError, match="Column 0 of X is 'j', where 'a' was expected"):
        model.predict(frame[list(frame)[::-1]])


def test_model_selection_with_a_live_client(shared_cluster):
    y, client = X[:, 0] > 0, shared_cluster(2)
    assert clone(mgknn.NearestNeighbors(client=client)).client is client
    scores = [
        GridSearchCV(
            make_pipeline(StandardScaler(), model),
            {"kneighborsclassifier__n_neighbors": [1, 9]},
            cv=2,
        )
        .fit(X, y)
        .cv_results_["mean_test_score"]
        for model in (mgknn.KNeighborsClassifier(client=client), neighbors.KNeighborsClassifier())
    ]
    np.testing.assert_array_equal(*scores)


def test_cross_validation_with_a_live_client(shared_cluster):
    models = (
        mgknn.RadiusNeighborsRegressor(5, client=shared_cluster(2)),
        neighbors.RadiusNeighborsRegressor(5),
    )
    assert_close(*(cross_val_score(model, X, X[:, 0], cv=2) for model in models))


def test_an_unfitted_pickle_still_runs_on_its_cluster(shared_cluster):
    model = pickle.loads(pickle.dumps(mgknn.NearestNeighbors(client=shared_cluster(2))))
    assert model.client == shared_cluster(2).scheduler.address


@pytest.mark.parametrize("name", NAMES)
def test_joblib_holds_the_data(name, shared_cluster, tmp_path):
    method = "predict" if name.endswith(("Classifier", "Regressor")) else "transform"
    method = "kneighbors_graph" if name == "NearestNeighbors" else method
    with getattr(mgknn, name)(client=shared_cluster(2)) as model:
        expected = getattr(model.fit(chunked(X, (100, 200)), X[:, 0] > 0), method)(X)
        joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    assert loaded.client is None
    assert list(loaded.index_.status()["workers"]) == ["this process"]
    assert (getattr(loaded, method)(X) != expected).sum() == 0


def test_before_fit():
    with mgknn.KNeighborsClassifier() as model:
        for method in model.predict, model.predict_proba, model.kneighbors:
            with pytest.raises(NotFittedError):
                method(Q)
