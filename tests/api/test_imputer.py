"""KNNImputer against scikit-learn's."""

import inspect
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import impute
from sklearn.base import clone

import mgknn
from mgknn.estimators import donors
from tests.support import chunked


def gappy(seed, n_rows):
    """Few rows have column 1, fewer than k have column 2, none has 3, and row 0 has nothing."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n_rows, 10))
    values[rng.random(values.shape) < [0.2, 0.9, 0, 1, *[0.2] * 5, 0]] = np.nan
    values[4:, 2] = values[0] = np.nan
    return values


X, Q = gappy(0, 150), gappy(1, 20)


def assert_agrees(found, rows, queries, **parameters):
    expected = impute.KNNImputer(**parameters).fit(rows).transform(queries)
    np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


def test_parameters_are_scikit_learns_and_four_more():
    ours, theirs = (inspect.signature(m.KNNImputer).parameters.values() for m in (mgknn, impute))
    ours, theirs = ([(p.name, p.default, p.kind) for p in each] for each in (ours, theirs))
    assert ours[:-4] == theirs


def test_it_agrees_with_scikit_learn(either):
    model = mgknn.KNNImputer(**either.options)
    assert_agrees(model.fit(X).transform(Q), X, Q)
    parameters = {"missing_values": -9, "weights": "distance", "n_neighbors": 4}
    parameters |= {"add_indicator": True, "keep_empty_features": True}
    rows, queries = (np.nan_to_num(each, nan=-9) for each in (X, Q))
    model.set_params(**parameters).fit(chunked(rows, (70, 0, 80)))
    found = either.get(model.transform(chunked(queries, (9, 0, 11))))
    assert_agrees(*found, rows, queries, **parameters)
    with pytest.raises(ValueError, match="contains NaN"):
        model.transform(Q)


def test_in_small_batches_and_in_float32(monkeypatch):
    monkeypatch.setattr(donors, "_AT_ONCE", 400)
    rows = X.astype(np.float32)
    assert_agrees(mgknn.KNNImputer(device="cpu").fit_transform(rows), rows, rows)


def test_two_sources_whose_columns_go_missing_together():
    X = np.random.default_rng(0).random((90, 6))
    X[:40, :2] = X[40:, 3:] = X[35:60, 2] = np.nan
    assert_agrees(mgknn.KNNImputer(device="cpu").fit_transform(X), X, X)


def test_a_callable_metric():
    def metric(a, b, missing_values):
        both = (a != missing_values) & (b != missing_values)
        return np.abs(a - b)[both].mean() if both.any() else np.nan

    rows = np.nan_to_num(X[:25], nan=-9)
    parameters = {"metric": metric, "missing_values": -9, "weights": lambda d: 1 / (1 + d)}
    assert_agrees(mgknn.KNNImputer(**parameters).fit_transform(rows), rows, rows, **parameters)


def test_frames_with_nulls_and_keeping_it(shared_cluster, tmp_path):
    rows, queries = (pd.DataFrame(each, columns=[*"abcdefghij"]) for each in (X, Q))
    model = mgknn.KNNImputer(missing_values=pd.NA, add_indicator=True, client=shared_cluster(2))
    model.fit(dd.from_pandas(rows.astype("Float64"), 2)).save(tmp_path)
    model.publish("gaps")
    attached = mgknn.attach("gaps", client=shared_cluster(2))
    theirs = impute.KNNImputer(add_indicator=True).set_output(transform="pandas").fit(rows)
    for twin in attached, mgknn.load(tmp_path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(twin.transform(queries), theirs.transform(queries))
    mgknn.unpublish("gaps", client=shared_cluster(2))
    framed = clone(twin).set_output(transform="pandas").fit(rows).transform(queries)
    pd.testing.assert_frame_equal(framed, theirs.transform(queries))


def test_extremes_and_changes_after_the_fit(tmp_path):
    model = mgknn.KNNImputer(missing_values=-1).fit([[0, 1.5e308], [1, 1.5e308], [2, -1]])
    assert mgknn.KNNImputer(missing_values=-1).fit(model).transform([[0, -1]])[0, 1] == 1.5e308
    with pytest.raises(ValueError, match="row 0, column 1 of X is too large for float32"):
        model.transform(np.array([[0, -1]], np.float32))
    model.set_params(add_indicator=True).save(tmp_path)
    assert mgknn.load(tmp_path).transform([[0, 1]]).shape == model.transform([[0, 1]]).shape
