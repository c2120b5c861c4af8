"""Labels and targets: their types, their scores, and their pairing with the rows."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.exceptions import DataConversionWarning

import mgknn
from mgknn.compat import cuml

X = np.random.default_rng(0).normal(size=(30, 2))
y = np.arange(30) % 3
TWO = np.column_stack([y, y])


def classifier():
    return mgknn.KNeighborsClassifier(1, device="cpu")


@pytest.mark.parametrize(
    "labels",
    [
        y.astype(object),
        (y == 1).astype(object),
        y.astype(np.dtypes.StringDType()),
        pd.cut(pd.Series(y), 3),
        pd.Series(pd.to_datetime(y, utc=True)),
        pd.DataFrame({"word": y.astype(str), "number": y}),
    ],
)
def test_any_label_that_fits_can_be_scored(labels):
    model, rows = classifier().fit(X, labels), X[[1, *range(1, 30)]]
    assert model.score(rows, labels) == pytest.approx(29 / 30)
    assert model.score(rows, labels, [29] + [1] * 29) == 0.5


def test_a_score_against_labels_of_another_sort_is_refused():
    for model in classifier(), cuml.KNeighborsClassifier(device="cpu"):
        for fitted, given, cause in [
            (y, y.astype(str), "Mix of label input types"),
            (y.astype(bytes), y.astype(str), "Mix of label input types"),
            (TWO, TWO.astype(str), "Mix of label input types"),
            (TWO, X, "continuous"),
            (TWO, y, r"y has shape \(30, 1\)"),
        ]:
            with pytest.raises(ValueError, match=cause):
                model.fit(X, fitted).score(X, given)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        classifier().fit(X, TWO).score(X, TWO, np.ones(29))


def test_what_is_no_label_or_target_is_refused():
    regressor = mgknn.KNeighborsRegressor(device="cpu")
    for model, values, cause in [
        (classifier(), X[:, 0].astype(object), "continuous"),
        (classifier(), ["a", np.nan] * 15, "missing value, first at row 1"),
        (classifier(), pd.Series(TWO.tolist()), "holds lists"),
        (regressor, pd.Series(TWO.tolist()), "holds lists"),
        (regressor, np.array(["NaT", "2020"] * 15, "M8[D]"), "numeric.*datetime64"),
        (regressor, y.astype("m8[s]"), "numeric.*timedelta64"),
        (regressor, y.astype(str), "row 0 holds the text"),
        (regressor, [1, None] * 15, "NaN, first at row 1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.fit(X, values)


def test_one_column_of_labels_in_any_container():
    for column in y[:, None].tolist(), pa.table({"y": y}):
        with pytest.warns(DataConversionWarning):
            classifier().fit(X, column)
        model = cuml.KNeighborsRegressor(n_neighbors=1, device="cpu").fit(X, column)
        np.testing.assert_array_equal(model.predict(X), y.astype(float), strict=True)
    assert classifier().fit(X, dask.delayed(y)).score(X, y) == 1


@pytest.mark.parametrize("method", ["disk", "p2p"])
def test_arrays_from_separate_runs_of_a_merge_are_warned_of(method, shared_cluster):
    client = shared_cluster(2) if method == "p2p" else None
    left = dd.from_pandas(pd.DataFrame({"x": X[:, 0], "y": X[:, 0], "key": y}), npartitions=2)
    right = dd.from_pandas(pd.DataFrame({"key": range(3)}), npartitions=2)
    merged = left.merge(right, on="key", shuffle_method=method)
    model = mgknn.KNeighborsRegressor(1, device="cpu", client=client)
    # As an error, the warning spares the computation.
    for call in model.fit, model.fit(X[:, :1], X[:, 0]).score:
        for pair in (
            (merged[["x"]].values, merged.y.values),
            (merged[["x"]].values, X[:, 0]),
            (X[:, :1], merged.y),
        ):
            with pytest.raises(RuntimeWarning, match="separate runs of a shuffle or a merge"):
                call(*pair)
    both = merged[["x", "y"]].values
    for *safe, queries in [
        (merged[["x"]], merged.y, pd.DataFrame({"x": X[:, 0]})),
        (both[:, :1], both[:, 1], X[:, :1]),
    ]:
        assert model.fit(*safe).score(*safe) == 1
        np.testing.assert_array_equal(model.predict(queries), X[:, 0])
