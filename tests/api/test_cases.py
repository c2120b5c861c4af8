"""Failures that users of similar libraries have reported. L is the column 0, 1, ..., 11."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import neighbors

import mgknn
from mgknn.cluster.client import shares
from mgknn.cluster.scheduler import entry
from tests.datasets import gaussian
from tests.oracle import assert_identical
from tests.support import chunked

L = np.arange(12.0)[:, None]


def nearest(place, X, query, k, metric="euclidean"):
    return place.index(X, metric).search([[query]], k)[1].ravel().tolist()


def test_lazy_input_keeps_its_positions(place):
    assert nearest(place, da.arange(12.0, chunks=((5, 3, 4),))[:, None], 7.2, 3) == [7, 8, 6]


def test_empty_partitions(place):
    index = place.index(chunked(L, (0, 6, 0, 6)))
    assert index.search([[7.2]], 3)[1].tolist() == [[7, 8, 6]]
    lazy = index.search(chunked([[7.2], [0.1]], (0, 1, 0, 1, 0)), 3)[1]
    assert place.get(lazy)[0].tolist() == [[7, 8, 6], [0, 1, 2]]


def test_k_above_a_partitions_size(place):
    assert nearest(place, chunked(L, (2, 1, 9)), 0.1, 5) == [0, 1, 2, 3, 4]


def test_large_k(place):
    assert nearest(place, np.arange(6000)[:, None], -1, 2500) == list(range(2500))


def test_common_offset(place):
    X = np.array([[100003], [100001], [100002], [100000]], np.float32)
    distances, positions = place.index(X).search(X[-1:].repeat(100_000, axis=0), 4)
    assert positions.shape == (100_000, 4)
    assert (positions == [3, 1, 2, 0]).all()
    assert (distances == [0, 1, 2, 3]).all()


def test_distances_are_unsquared_and_ordered(either):
    distances, _ = either.index([[0, 0], [3, 4], [6, 8]]).search([[6, 8]], 3)
    assert distances.tolist() == [[0, 5, 10]]


def test_duplicates_do_not_hide_the_query_row(place):
    model = mgknn.NearestNeighbors(n_neighbors=1, **place.options)
    assert model.fit([[0], [0], [5], [7]]).kneighbors()[1].ravel().tolist() == [1, 0, 3, 2]
    assert model.fit([[0]] * 4).kneighbors()[1].ravel().tolist() == [1, 0, 0, 0]


def test_inner_products_merge_largest_first(place):
    index = place.index(chunked([[1], [2], [3], [4]], (2, 2)), "inner_product")
    products, positions = index.search([[1]], 2)
    assert (products.tolist(), positions.tolist()) == ([[4, 3]], [[3, 2]])


def test_memory_order(either):
    X = gaussian(np.random.default_rng(0), 300, 20)
    expected = either.index(X).search(X[:30], 4)
    for copy in np.asfortranarray(X), X.repeat(2, axis=1)[:, ::2], X.astype(">f4"):
        assert_identical(either.index(copy).search(copy[:30], 4), expected)


@pytest.mark.parametrize("classes", [[-1, 7, 2**40], ["a", "b", "c"]])
def test_a_class_missing_from_a_shard(place, classes):
    model = mgknn.KNeighborsClassifier(1, **place.options)
    model.fit(chunked(L[:6], (2, 2, 2)), chunked(np.repeat(classes, 2), (2, 2, 2)))
    assert model.classes_.tolist() == classes
    assert model.predict_proba([[4.9]]).tolist() == [[0, 0, 1]]
    assert model.predict([[4.9]]).tolist() == classes[-1:]


def test_outputs_after_the_first(place):
    model = mgknn.KNeighborsClassifier(1, **place.options).fit(L[:3], [[0, 5], [1, 6], [0, 7]])
    assert model.predict([[1.1]]).tolist() == [[1, 6]]


# Dask 2026.7.1 handles Parquet in a way that pandas 3.1 deprecates.
@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_x_and_y_from_one_parquet_set(either, tmp_path):
    rng, columns = np.random.default_rng(0), list("abcdef")
    frame = pd.DataFrame(rng.normal(size=(240, 6)), columns=columns).assign(y=rng.normal(size=240))
    dd.from_pandas(frame, npartitions=12).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    model = mgknn.KNeighborsRegressor(3, **either.options).fit(lazy[columns], lazy.y)
    expected = neighbors.KNeighborsRegressor(3).fit(frame[columns], frame.y).predict(frame[columns])
    np.testing.assert_allclose(model.predict(frame[columns]), expected, rtol=1e-12)
    np.testing.assert_allclose(*either.get(model.predict(lazy[columns])), expected, rtol=1e-12)


def test_embeddings_in_a_list_column(either, tmp_path):
    frame = pd.DataFrame({"embedding": [[x, -x] for x in L.ravel()]})
    frame.to_parquet(tmp_path / "rows.parquet")
    lazy = dd.read_parquet(tmp_path / "rows.parquet")
    assert either.index(lazy).search([[7.2, -7.2]], 3)[1].tolist() == [[7, 8, 6]]
    with pytest.raises(ValueError, match=r"'embedding'.*text.*convert-string"):
        either.index(dd.from_pandas(frame, npartitions=2))


def test_radius_with_no_hits(place):
    distances, positions = place.index(L).radius_search([[5], [50]], 1)
    assert [rows.tolist() for rows in positions] == [[5, 4, 6], []]
    assert [each.tolist() for each in distances] == [[0, 1, 1], []]


def test_a_worker_with_queries_but_no_rows(device, shared_cluster, monkeypatch):
    client, place = shared_cluster(2), entry.place
    first = min(nanny.address for nanny in client.cluster.workers.values())

    def only_on_the_first(previous, hosts, *rest):
        return place(previous, {first: "host"} if first in hosts else hosts, *rest)

    monkeypatch.setattr(entry, "place", only_on_the_first)
    monkeypatch.setattr(shares, "BATCH", 256)
    rng = np.random.default_rng(0)
    X, Q, y = rng.normal(size=(670, 30)), rng.normal(size=(330, 30)), rng.integers(5, size=(670, 2))
    with mgknn.KNeighborsClassifier(client=client, device=device, replicas=1) as model:
        model.fit(chunked(X, (335, 335)), chunked(y, (335, 335)))
        assert len({w for shard in model.index_.status()["shards"] for w in shard["copies"]}) == 1
        expected = neighbors.KNeighborsClassifier().fit(X, y).predict(Q)
        np.testing.assert_array_equal(model.predict(Q), expected)
        blocks = model.predict(chunked(Q, (165, 165))).blocks
        halves = [
            client.compute(b, workers=w) for b, w in zip(blocks, client.nthreads(), strict=True)
        ]
        np.testing.assert_array_equal(np.vstack(client.gather(halves)), expected)
