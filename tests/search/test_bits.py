"""Rows that are kept as packed bits, against SciPy."""

import itertools
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist

import mgknn
from mgknn.search import booleans
from tests.oracle import assert_identical
from tests.search.test_boolean_metrics import by_scipy, fingerprints
from tests.search.test_gpu import answered, cp, other_gpu, tensor_cores
from tests.support import Place, chunked

__all__ = ["cp", "other_gpu", "tensor_cores"]
METRICS = ["hamming", *booleans.NAMES]


def best(table, k):
    order = np.argsort(table, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(table, order, axis=1), order


def packed(rows):
    return np.packbits(rows, axis=1)


def stored(index):
    return index._shards.rows._searcher.block.rows


def check(index, Q, table, k):
    assert_identical(found := index.search(Q, k), best(table, k))
    radii = found[0][:, -1]
    for within, keys, radius in zip(index.radius_search(Q, radii)[1], table, radii, strict=True):
        assert within.tolist() == best(keys[None], (keys <= radius).sum())[1][0].tolist()
    passing = np.arange(table.shape[1]) % 3 > 0
    assert_identical(index.search(Q, k, where=passing), best(np.where(passing, table, 9), k))


@pytest.mark.parametrize("metric", METRICS)
def test_packed_rows_and_boolean_ones_give_scipys_answers(here, tiles, metric):
    X, Q = fingerprints(400, 72, 0.2)
    for rows, queries, options in (X, Q, {}), (packed(X), packed(Q), {"packed": True}):
        check(index := here.index(rows, metric, **options), queries, by_scipy(X, Q, metric), 7)
        assert stored(index).nbytes == 400 * 9
        assert index.status()["width"] == rows.shape[1]


@pytest.mark.parametrize("width", [3, 8, 77])
def test_a_value_that_is_neither_0_nor_1_differs_from_both(here, width):
    X, Q = fingerprints(300, width, 0.5)
    Q = Q * np.random.default_rng(0).choice([1, 1, 1, 2, -1, 0.5, 256, 1 + 1e-12], Q.shape)
    check(here.index(X, "hamming"), Q, cdist(Q, X * 1.0, "hamming"), 5)


@pytest.mark.parametrize("metric", METRICS)
def test_a_key_falls_with_the_shared_bits_and_rises_with_the_rows_own(metric):
    """So one key bounds those of a whole tile, in kernels/bit_scores.cuh."""
    width = 9
    counts = itertools.product(range(width + 1), repeat=3)
    possible = [(a, b, c) for a, b, c in counts if c <= min(a, b) and a + b - c <= width]
    keys = {
        (a, b, c): booleans.keys(metric, c, a, b, width) if metric != "hamming" else a + b - 2 * c
        for a, b, c in possible
    }
    for (a, b, c), key in keys.items():
        assert keys.get((a, b + 1, c), key) >= key >= keys.get((a, max(b, c + 1), c + 1), key)


@pytest.mark.parametrize("is_packed", [False, True])
def test_on_a_cluster_lazily_with_writes_a_save_and_a_pickle(
    device, shared_cluster, tmp_path, is_packed
):
    place, (X, Q) = (
        Place(device, shared_cluster(2)),
        fingerprints(300, 72 - 3 * (not is_packed), 0.2),
    )
    expected, own = best(by_scipy(X, Q, "jaccard"), 6), by_scipy(X, X, "jaccard")
    X, Q = (packed(X), packed(Q)) if is_packed else (X, Q)
    rows = chunked(X[:200], [120, 0, 80])
    with place.index(rows, "jaccard", ids=np.arange(200), packed=is_packed) as index:
        index.upsert(X[200:250].tolist(), range(200, 250))
        index.upsert(chunked(X[250:], [20, 30]), np.arange(250, 300))
        assert_identical(place.get(*index.search(chunked(Q, [5, 7]), 6)), expected)
        assert_identical(place.get(*index.search(None, 3)), best(own + 9 * np.eye(300), 3))
        assert index.get([7, 270])["vector"].to_pylist() == X[[7, 270]].tolist()
        index.save(tmp_path / "index")
        copy = pickle.loads(pickle.dumps(index))
    for again in copy, mgknn.load(tmp_path / "index", device=device):
        assert_identical(again.search(Q, 6), expected)
        assert repr(again) == f"<mgknn.Index: 300 x {X.shape[1]}, jaccard>"


def test_estimators_show_the_users_columns(shared_cluster):
    (X, Q), y = fingerprints(60, 13, 0.4), np.arange(60) % 3
    expected = mgknn.NearestNeighbors(metric="manhattan").fit(X).kneighbors(Q)
    for rows, client in (X, None), (chunked(X, [25, 35]), shared_cluster(2)):
        model = mgknn.KNeighborsClassifier(metric="dice", client=client, device="cpu").fit(rows, y)
        unpacked = mgknn.KNeighborsClassifier(metric="dice", device="cpu").fit(X * 1.0, y)
        assert model.n_features_in_ == 13
        np.testing.assert_array_equal(model.predict_proba(Q), unpacked.predict_proba(Q))
        refitted = mgknn.NearestNeighbors(metric="manhattan", device="cpu").fit(model)
        assert_identical(refitted.kneighbors(Q), expected)


def test_frames_of_booleans_are_packed_too(tmp_path):
    polars, (X, Q) = pytest.importorskip("polars"), fingerprints(60, 13, 0.4)
    frame = pd.DataFrame(X, index=np.arange(60) ** 2).add_prefix("c")
    frames = frame, frame.astype("boolean"), pa.table(frame), polars.from_pandas(frame)
    for rows in *frames, dd.from_pandas(frame, 3):
        index = mgknn.Index.build(rows, "dice", device="cpu")
        assert stored(index).tolist() == packed(X).tolist()
        index.save(tmp_path)
        loaded = mgknn.load(tmp_path, device="cpu")
        found = loaded.search(pd.DataFrame(Q).add_prefix("c"), 4)
        assert_identical(found, best(by_scipy(X, Q, "dice"), 4))
        for each in index, loaded:
            with pytest.raises(ValueError, match="same order"):
                each.search(frame.iloc[:, ::-1], 1)
            with pytest.raises(ValueError, match="column 'xc0'"):
                each.search(frame.add_prefix("x"), 1)
    assert stored(mgknn.Index.build(frame.assign(n=2), "dice", device="cpu")).shape == (60, 14)
    with pytest.raises(ValueError, match="'c0'"):
        mgknn.Index.build(frame.astype("boolean").shift(), "dice")
    with pytest.raises(ValueError, match="no rows"):
        mgknn.Index.build(frame[:0], "dice")


def test_what_cannot_be_bits_is_refused():
    X, Q = fingerprints(20, 12, 0.5)
    boolean = mgknn.Index.build(X, "hamming")
    of_bytes = mgknn.Index.build(packed(X), "hamming", packed=True)
    for call, message in [
        (lambda: mgknn.Index.build(packed(X), packed=True), "needs a metric of bits"),
        (lambda: mgknn.Index.build(X, "dice", packed=True), "but X is boolean"),
        (lambda: mgknn.Index.build([[256]], "dice", packed=True), "cannot hold 256"),
        (lambda: of_bytes.search([[0.5, 1]]), "cannot hold 0.5"),
        (lambda: of_bytes.search(Q), "has 12 features, but Index is expecting 2"),
        (lambda: boolean.search(Q[:, :11]), "has 11 features, but Index is expecting 12"),
        (lambda: boolean.search(Q * np.nan), "contains NaN"),
        (lambda: boolean.upsert(Q[:, :11]), "has 11 features, but the index has 12"),
        (lambda: boolean.upsert(2 * Q), "as bool, which cannot hold 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert boolean.count() == 20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("metric", "width", "density"),
    [
        *((metric, 300, 0.3) for metric in METRICS),
        *[("hamming", 20, 0.5), ("hamming", 1024, 0.5), ("jaccard", 2048, 0.05)],
        *[("hamming", 3000, 0.5), ("dice", 4200, 0.5)],
    ],
)
def test_the_one_bit_product_decides(tensor_cores, monkeypatch, metric, width, density):
    monkeypatch.setattr("mgknn.search.gpu.schedule.GUESS_FROM", 1)
    rng = np.random.default_rng(0)
    X, Q = (rng.random((n, width)) < density * rng.uniform(0.7, 1, (n, 1)) for n in (9001, 260))
    X[::50] = Q[0]
    both, sizes = (Q * 1.0) @ X.T, (Q.sum(axis=1)[:, None] * 1.0, X.sum(axis=1) * 1.0)
    apart = (sizes[0] + sizes[1] - 2 * both) / width
    table = apart if metric == "hamming" else booleans.keys(metric, both, *sizes, width)
    check(index := mgknn.Index.build(X, metric, device="gpu"), Q, table, 10)
    assert answered(index) == {"tensor-core": 3 * len(Q)}


@pytest.mark.gpu
def test_cupy_arrays_and_a_gpu_with_no_such_product(cp, other_gpu, monkeypatch):
    monkeypatch.setattr("mgknn.inputs.bits._PACKED_AT_ONCE", 1100)
    X, Q = fingerprints(500, 77, 0.3)
    Q, index = Q * np.r_[2, np.ones(76)], mgknn.Index.build(cp.asarray(X), "hamming")
    found = [array.get() for array in index.search(cp.asarray(Q), 4)]
    assert_identical(found, best(cdist(Q, X * 1.0, "hamming"), 4))
    assert answered(index) == {"float64": len(Q)}


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_a_subnormal_value_on_the_gpu_is_not_zero(cp, metric):
    X, Q = fingerprints(300, 40, 0.3)
    Q = np.where(Q, np.resize(np.float32([1, 1e-40, -1e-45]), Q.shape), np.float32(-0.0))
    index = mgknn.Index.build(X, metric, device="gpu")
    for order in "CF":
        found = [array.get() for array in index.search(cp.asarray(Q, order=order), 4)]
        assert_identical(found, index.search(Q, 4))


@pytest.mark.parametrize("packed", [False, True])
def test_an_index_of_bits_can_begin_empty(device, tmp_path, packed):
    X = np.random.default_rng(0).random((50, 21)) < 0.4
    rows = np.packbits(X, axis=1) if packed else X
    kind = {"packed": True} if packed else {"dtype": bool}
    expected = mgknn.Index.build(rows, "jaccard", packed=packed, device="cpu").search(rows, 3)
    with mgknn.Index.create(
        rows.shape[1], "jaccard", **kind, path=tmp_path, device=device
    ) as index:
        index.upsert(rows, np.arange(50))
        assert_identical(index.search(rows, 3), expected)
    with mgknn.load(tmp_path, device=device) as index:
        assert_identical(index.search(rows, 3), expected)
        assert index.get([7])["vector"].to_pylist() == [rows[7].tolist()]
    with pytest.raises(ValueError, match="metric of bits"):
        mgknn.Index.create(8, "cosine", **kind)
