"""``Index``, with one test body for this process and for clusters of every size."""

import gc
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgknn
from tests.datasets import HARD, gaussian, half_identical, rows_and_queries
from tests.oracle import METRICS, P, assert_exact, assert_identical, search
from tests.support import Place, chunked


@pytest.mark.parametrize("metric", METRICS)
def test_every_metric(place, metric):
    X, Q = rows_and_queries(half_identical, 0, 1500, 24)
    assert_exact(X, Q, 9, place.index(X, metric, p=P).search(Q, 9), metric)


def split(data, total):
    cuts = sorted(data.draw(st.lists(st.integers(0, total), max_size=5)))
    return np.diff([0, *cuts, total]).tolist()


@settings(max_examples=12)
@given(
    data=st.data(),
    maker=st.sampled_from(HARD),
    metric=st.sampled_from(METRICS),
    n=st.integers(1, 900),
    width=st.sampled_from([1, 16, 40]),
)
def test_partitioning_never_changes_a_bit(place, data, maker, metric, n, width):
    X, Q = rows_and_queries(maker, n, n, width)
    k = data.draw(st.integers(1, min(n, 200)))
    expected = Place(place.device).index(X, metric, p=P).search(Q, k)
    with place.index(chunked(X, split(data, n)), metric, p=P) as index:
        assert_identical(index.search(Q, k), expected)
        assert_identical(place.get(*index.search(chunked(Q, split(data, len(Q))), k)), expected)


def test_a_dask_query_gives_lazy_arrays_partitioned_like_it(place):
    X, Q = rows_and_queries(gaussian, 1, 200, 10, 7)
    calls = []
    lazy = chunked(Q, (3, 0, 8)).map_blocks(lambda q: calls.append(1) or q, meta=Q[:0])
    distances, positions = place.index(X).search(lazy, 4)
    assert not calls
    assert distances.chunks == positions.chunks == ((3, 0, 8), (4,))
    assert (distances.dtype, positions.dtype) == (np.float64, np.int64)
    assert_exact(X, Q, 4, place.get(distances, positions))
    assert_exact(X, Q, 4, da.compute(distances, positions, scheduler="threads"))


def test_split_columns_and_unknown_chunk_sizes(either):
    X, Q = rows_and_queries(gaussian, 2, 300, 10)
    rows, queries = (da.from_array(a, chunks=(70, 4)) for a in (X, Q))
    found = either.index(rows[rows[:, 0] > 0]).search(queries[queries[:, 1] > 0], 3)
    assert_exact(X[X[:, 0] > 0], Q[Q[:, 1] > 0], 3, either.get(*found))


def test_with_no_query_the_result_has_the_fitted_kind(place):
    X = gaussian(np.random.default_rng(3), 90, 10)
    expected = [array[:, 1:] for array in search(X, X, 4)]
    np.testing.assert_array_equal(place.index(X).search(None, 3)[1], expected[1], strict=True)
    distances, positions = place.index(chunked(X, (50, 0, 40))).search(None, 3)
    assert positions.chunks == ((50, 0, 40), (3,))
    np.testing.assert_array_equal(*place.get(positions), expected[1])
    np.testing.assert_allclose(*place.get(distances), expected[0], rtol=1e-12)


def test_rows_stay_with_their_labels_when_the_input_differs_from_run_to_run(place):
    def draw(block):
        return np.random.default_rng(uuid.uuid4().int).normal(size=block.shape)

    source = da.zeros((120, 3), chunks=(30, 3)).map_blocks(draw, meta=np.empty((0, 3)))
    model = mgknn.KNeighborsRegressor(1, **place.options)
    model.fit(source[:, :1], source[:, 0].rechunk(50))
    # A row's target is its own value, so it is as far from the query as the row is.
    Q = np.linspace(-2, 2, 20)[:, None]
    np.testing.assert_array_equal(np.abs(model.predict(Q)[:, None] - Q), model.kneighbors(Q)[0])


def test_the_index_keeps_its_own_copy(either):
    X, Q = rows_and_queries(gaussian, 4, 200, 10)
    given_rows = X.copy()
    index = either.index(given_rows)
    given_rows[:] = 0
    assert_exact(X, Q, 3, index.search(Q, 3))


def test_a_lazy_result_outlives_refit_and_its_estimator(either):
    X, Q = rows_and_queries(gaussian, 5, 200, 10)
    model = mgknn.NearestNeighbors(**either.options).fit(X)
    lazy = model.kneighbors(chunked(Q, (len(Q),)))
    model.fit(-X)
    del model
    gc.collect()
    assert_exact(X, Q, 5, either.get(*lazy))


def test_after_close_everything_raises(either):
    X, Q = rows_and_queries(gaussian, 6, 200, 10)
    with either.index(X) as index:
        lazy = index.search(chunked(Q, (len(Q),)), 2)
    index.close()
    for call in (lambda: index.search(Q, 2), index.status, lambda: either.get(*lazy)):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_concurrent_threads_and_indexes(place):
    def work(seed):
        X, Q = rows_and_queries(gaussian, seed, 300 + seed, 10)
        for index, rows in (place.index(X), X), (shared, common):
            for k in (1, 5 + seed):
                assert_exact(rows, Q, k, index.search(Q, k))

    common = gaussian(np.random.default_rng(99), 500, 10)
    shared = place.index(common)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_pickle_holds_the_data(place):
    X, Q = rows_and_queries(gaussian, 7, 200, 10)
    with mgknn.KNeighborsClassifier(**place.options).fit(X, np.arange(200) % 7) as model:
        expected, stored = model.predict_proba(Q), pickle.dumps(model)
    np.testing.assert_array_equal(pickle.loads(stored).predict_proba(Q), expected)


def test_an_index_in_this_process_serves_a_query_computed_on_a_cluster(here, shared_cluster):
    X, Q = rows_and_queries(gaussian, 8, 200, 10)
    lazy = here.index(X).search(da.from_array(Q, chunks=5), 3)
    assert_exact(X, Q, 3, Place(here.device, shared_cluster(2)).get(*lazy))


def test_status(place):
    index = place.index(np.zeros((100, 3)), "cosine")
    status = index.status()
    assert [status[key] for key in ("state", "rows", "width", "metric")] == ["ok", 100, 3, "cosine"]
    assert sum(stop - start for start, stop in (s["rows"] for s in status["shards"])) == 100
    assert {w["device"] == "CPU" for w in status["workers"].values()} == {place.device == "cpu"}


@pytest.mark.gpu
def test_cupy_in_cupy_out(place):
    import cupy as cp

    X, Q = rows_and_queries(gaussian, 9, 400, 20)
    y = np.arange(400) % 3
    host = mgknn.KNeighborsClassifier(weights="distance", **place.options).fit(X, y)
    expected = *host.kneighbors(Q), host.predict(Q), host.predict_proba(Q)
    for wrap in cp.asarray, lambda a: da.from_array(cp.asarray(a), chunks=150, asarray=False):
        model = mgknn.KNeighborsClassifier(weights="distance", **place.options)
        model.fit(wrap(X), wrap(y))
        found = *model.kneighbors(wrap(Q)), model.predict(wrap(Q)), model.predict_proba(wrap(Q))
        for array in (*found, *model.kneighbors()):
            assert isinstance(getattr(array, "_meta", array), cp.ndarray)
        assert_identical(place.get(*found), expected)
        assert model.score(wrap(X), wrap(y)) == 1
        assert isinstance(model.predict(Q), np.ndarray)
    words = mgknn.KNeighborsClassifier(1, **place.options).fit(X, np.array(list("abc"))[y])
    assert words.predict(cp.asarray(X[:3])).tolist() == list("abc")
    means = mgknn.KNeighborsRegressor(**place.options).fit(cp.asarray(X), cp.asarray(X[:, :2]))
    np.testing.assert_array_equal(means.predict(cp.asarray(Q)).get(), means.predict(Q), strict=True)
    with pytest.raises(ValueError, match="NaN, first at row 0, column 0"):
        means.predict(cp.asarray(Q) * np.nan)
