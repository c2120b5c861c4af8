"""Bad input gets an error that names the cause, and costs the user nothing."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from sklearn.neighbors import KDTree

import mgknn
from mgknn.search import devices, driver
from tests.support import chunked

X = np.random.default_rng(0).normal(size=(40, 3))
y = np.arange(40) % 2


def spoiled(value):
    copy = X.copy()
    copy[25, 1] = value
    return copy


def narrowing():
    """Claims three columns throughout, but its second partition has two."""
    blocks = [dask.delayed(X[:20]), dask.delayed(X[20:, :2])]
    return da.concatenate([da.from_delayed(block, (20, 3), float) for block in blocks])


BAD_ROWS = [
    (spoiled(np.nan), "NaN, first at row 25, column 1"),
    (spoiled(-np.inf), "infinity .* row 25, column 1"),
    (chunked(spoiled(np.nan), (20, 20)), r"partition 1\) contains NaN, first at row 5"),
    (X[:0], "no rows"),
    (chunked(X[:0], (0, 0)), "no rows"),
    (X[:, :0], "0 feature"),
    (X[:, 0], "Expected 2D array, got 1D"),
    (X[:, :, None], "Expected 2D array, got 3D"),
    (X * 1j, "Complex"),
    (np.full((40, 3), "text"), "must be numeric"),
    ([[1, 2, 3], [1, 2]], "inhomogeneous.*row 1 has 2 values"),
    (np.ma.masked_less(X, 0), "masked"),
    (scipy.sparse.csr_array(spoiled(np.nan)), "NaN, first at row 25, column 1"),
    (narrowing(), "[Pp]artition 1"),
]


def test_bad_data_leaves_the_model_and_its_cluster_usable(either):
    model = mgknn.KNeighborsClassifier(1, **either.options).fit(X, y)
    errors = ValueError, TypeError
    for rows, cause in BAD_ROWS:
        with pytest.raises(errors, match=cause):
            model.fit(rows, y)
        with pytest.raises(errors, match=cause):
            either.get(model.predict(rows))
    with pytest.raises(TypeError, match="KDTree is not supported"):
        model.predict(KDTree(X))
    for labels, cause in [
        (y[:39], "X has 40 rows, but y has 39"),
        (chunked(y[:39], (20, 19)), "X has 40 rows, but y has 39"),
        (X[:, 0], "continuous"),
        (np.where(y, np.nan, 1), "y contains NaN"),
        (np.array(["a", None] * 20), "missing labels, first at row 1"),
        (np.zeros((40, 2, 2)), "one value, or one row"),
        (None, "requires y"),
    ]:
        for rows in X, chunked(X, (15, 25)):
            with pytest.raises(ValueError, match=cause):
                model.fit(rows, labels)
    for queries in X[:, :2], chunked(X[:, :2], (40,)):
        with pytest.raises(ValueError, match="2 features, but KNeighborsClassifier is expecting 3"):
            model.predict(queries)
    for queries, k, cause in [
        (X, 41, "n_neighbors = 41, n_samples_fit = 40"),
        (None, 40, "n_neighbors < n_samples_fit"),
        (X, 0, "n_neighbors > 0"),
        (X, 2.5, "integer"),
    ]:
        with pytest.raises(errors, match=cause):
            model.kneighbors(queries, k)
    assert model.score(X, y) == 1


def test_a_lazy_input_that_turns_out_to_have_no_rows(either):
    rows = chunked(X, (20, 20))
    with pytest.raises(ValueError, match="no rows"):
        either.index(rows[rows[:, 0] > 100])


def test_an_error_in_the_users_own_graph_comes_through(either):
    def fail(block):
        raise ZeroDivisionError("theirs")

    with pytest.raises(ZeroDivisionError, match="theirs"):
        either.index(chunked(X, (20, 20)).map_blocks(fail, meta=X[:0]))


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"metric": "eucledian"}, "metric 'eucledian'.*euclidean"),
        ({"metric": "precomputed"}, "Negative values.* row 0, column 1"),
        ({"metric": np.add, "device": "gpu"}, "only on the CPU"),
        ({"metric": "inner_product"}, "Index.build"),
        ({"metric_params": {"V": [1, 2, 3]}}, r"\['V'\] are not supported"),
        ({"metric": "cosine", "metric_params": {"w": [1, 2, 3]}}, r"\['w'\] are not supported"),
        ({"metric_params": {"w": [1, 2]}}, r"number of features \(3\), but len\(w\) = 2"),
        ({"metric_params": {"w": [1, -2, 3]}}, "negative weights"),
        ({"metric_params": {"w": [1, 2, 3]}, "p": np.inf}, "finite p"),
        ({"metric": "haversine"}, "2 dimensions"),
        ({"p": 0}, "'p' parameter"),
        ({"p": None}, "p greater than 0"),
        ({"weights": "nearest"}, "'weights' parameter"),
        ({"n_neighbors": 0}, "'n_neighbors' parameter"),
        ({"device": "cuda"}, "device must be"),
        ({"replicas": 0}, "replicas > 0"),
        ({"timeout": -1}, "timeout must be"),
        ({"client": 8786}, "client must be"),
    ],
)
def test_bad_parameters(parameters, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        mgknn.KNeighborsRegressor(**parameters).fit(X, y)


def test_a_bad_setting(shared_cluster):
    client = shared_cluster(1)
    with (
        dask.config.set({"mgknn.shard-size": "big"}),
        pytest.raises(ValueError, match="shard-size"),
    ):
        mgknn.Index.build(X, client=client)


def test_asking_for_a_gpu_where_there_is_none(monkeypatch):
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)
    with pytest.raises(ValueError, match="no GPU is visible"):
        mgknn.Index.build(X, device="gpu")


def test_a_gpu_that_cannot_be_used(monkeypatch):
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(devices, "gpu_problem", lambda: "No module named 'cupy'")
    with pytest.warns(RuntimeWarning, match="CPU.*cupy.*cuda12 or cuda13"):
        assert mgknn.Index.build(X).search(X[7:8], 1)[1] == 7
    with pytest.raises(ValueError, match="cannot be used"):
        mgknn.Index.build(X, device="gpu")
