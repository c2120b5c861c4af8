"""What only the GPU path has: its screens' intervals, its memory, CuPy arrays and streams."""

import gc
from contextlib import contextmanager, suppress

import dask.config
import numpy as np
import pytest

import mgknn
from mgknn.search import devices, driver
from mgknn.search.block import Block
from mgknn.search.engine import open_searcher, search_all
from mgknn.search.gpu import schedule
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.query_types import Nearest
from tests.datasets import (
    HARD,
    far_blobs,
    gaussian,
    half_identical,
    pixels,
    rows_and_queries,
    trend,
)
from tests.oracle import assert_exact, assert_identical

pytestmark = pytest.mark.gpu
PRODUCT_METRICS = ["euclidean", "cosine", "inner_product"]


@pytest.fixture
def cp():
    import cupy

    return cupy


@pytest.fixture(params=["scan_wgmma", "scan_mma"])
def tensor_cores(request, cp, monkeypatch):
    capability = int(cp.cuda.Device().compute_capability)
    if capability < 80 or (request.param == "scan_wgmma" and capability != 90):
        pytest.skip("this GPU cannot run that kernel")
    if request.param == "scan_mma":
        pretend(monkeypatch, "sm_80")


@pytest.fixture
def other_gpu(monkeypatch):
    pretend(monkeypatch, "sm_75")


def pretend(monkeypatch, architecture):
    for module in "bits", "copies":
        monkeypatch.setattr(f"mgknn.search.gpu.{module}.architecture", lambda: architecture)


def answered(index):
    return index.status()["workers"]["this process"]["answered"]


@pytest.mark.parametrize("metric", PRODUCT_METRICS)
@pytest.mark.parametrize("maker", HARD)
def test_without_tensor_cores(other_gpu, tiles, maker, metric):
    X, Q = rows_and_queries(maker, 1, 2500, 40)
    index = mgknn.Index.build(X, metric, device="gpu")
    assert_exact(X, Q, 7, index.search(Q, 7), metric)
    assert "tensor-core" not in answered(index)


@pytest.mark.parametrize(
    ("maker", "width"),
    [
        *((gaussian, w) for w in (5, 9, 64, 100, 128, 129, 250, 300)),
        *((pixels, w) for w in (9, 256, 384, 400, 600)),
    ],
)
@pytest.mark.parametrize("n_queries", [70, 260])
def test_every_shape_of_the_tensor_core_kernels(tensor_cores, tiles, maker, width, n_queries):
    X, Q = rows_and_queries(maker, 7, 5001, width, n_queries)
    index = mgknn.Index.build(X, device="gpu")
    assert_exact(X, Q, 5, index.search(Q, 5))
    assert answered(index) == {"tensor-core": len(Q)}


@pytest.mark.parametrize("metric", PRODUCT_METRICS)
def test_many_identical_rows_stay_on_the_tensor_cores(tensor_cores, metric):
    X, Q = rows_and_queries(half_identical, 8, 30_000, 32)
    index = mgknn.Index.build(X, metric, device="gpu")
    for k in (1, 32, 33, schedule.DUPLICATES):
        assert_exact(X, Q, k, index.search(Q, k), metric)
    assert answered(index).keys() == {"tensor-core"}
    assert_exact(X, Q, 600, index.search(Q, 600), metric)


@pytest.mark.parametrize("room", [True, False])
def test_a_self_join_from_the_host_keeps_its_rows_on_the_gpu_if_there_is_room(monkeypatch, room):
    from mgknn.search.gpu.searcher import GpuSearcher

    X, _ = rows_and_queries(half_identical, 8, 700, 32)
    index, search, kinds = mgknn.Index.build(X, device="gpu"), GpuSearcher.search, []
    monkeypatch.setattr(GpuSearcher, "search", lambda *a: kinds.append(type(a[1])) or search(*a))
    monkeypatch.setattr("mgknn.search.driver.gpu_memory", lambda: (2**34 * room, 2**34))
    found = index.search(None, 3)
    assert [kind is np.ndarray for kind in kinds] == [not room]
    for got, wanted in zip(found, mgknn.Index.build(X, device="cpu").search(None, 3), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-12, strict=True)


def test_each_query_goes_only_as_far_as_it_must(tensor_cores, monkeypatch):
    monkeypatch.setattr(schedule, "DUPLICATES", 10**6)
    monkeypatch.setattr("mgknn.search.gpu.clusters.LEAST_ROWS", 10**6)
    rng = np.random.default_rng(0)
    blob = gaussian(rng, 9000, 32) + 3000
    X = np.vstack([gaussian(rng, 20_000, 32), blob, np.full((9000, 32), -500, np.float32)])
    Q = X[[0, 1, 20_000, 20_001, 20_002, -1]]
    index = mgknn.Index.build(X, device="gpu")
    assert_exact(X, Q, 10, index.search(Q, 10))
    assert answered(index) == {"tensor-core": 2, "float32": 3, "float64": 1}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_tiles_out_of_reach_are_skipped(cp, other_gpu, monkeypatch, metric):
    monkeypatch.setattr(schedule, "FEW", 1)  # Or the first stage, which skips none, is a fifth.
    X, Q = rows_and_queries(trend, 1, 20_000, 3, 300)
    index = mgknn.Index.build(X := X + np.float32([9000, 0, 0]), metric, device="gpu")
    assert_exact(X, Q := Q + np.float32([9000, 0, 0]), 4, index.search(Q, 4), metric)
    # A far row that turns into the query is found only if its tile is looked at.
    rows = index._shards.rows._searcher.rows_on_gpu
    for far in range(1000, 9000, 1000):
        rows[far] = cp.asarray(Q[0])
    assert np.isin(index.search(Q[:1], 4)[1], range(1000, 9000, 1000)).sum() < 4


@pytest.mark.parametrize("span", [2**21, 1000])
@pytest.mark.parametrize("k", [4, 40, schedule.DUPLICATES + 1])
def test_rows_are_sorted_again_for_a_better_pivot(other_gpu, monkeypatch, span, k):
    monkeypatch.setattr("mgknn.search.gpu.pruned._SORTED", span)
    X, Q = rows_and_queries(trend, 1, 5001, 12, 300)
    X[::7], Q[0] = X[2500], X[2500]
    index = mgknn.Index.build(X, device="gpu")
    assert_exact(X, Q, k, index.search(Q, k))
    screen = index._shards.rows._searcher._resident.direct[0]
    assert screen._tiling.pivots[0].any()
    assert sorted(screen._tiling.order.tolist()) == list(range(len(X)))


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, "manhattan", "canberra"])
@pytest.mark.parametrize("maker", HARD)
def test_blocks_are_searched_as_one(cp, tiles, maker, metric):
    X, Q = rows_and_queries(maker, 3, 2000, 24)
    labels, monitor = np.arange(2 * len(X), dtype=np.int16).reshape(-1, 2), Monitor()
    whole, device = Block(X, {"y": labels}), devices.select("gpu")
    searchers = {
        start: open_searcher(whole[start:stop], Metric(metric), device, monitor, copy=False)
        for start, stop in [(1300, 1303), (700, 1300), (0, 700), (1303, 2000)]
    }
    found = search_all(Nearest(9), searchers, Q, monitor)
    distances = -found.keys if metric == "inner_product" else found.keys
    expected = mgknn.Index.build(X, metric, device="gpu").search(Q, 9)
    assert_identical((distances, found.positions), expected)
    np.testing.assert_array_equal(found.payload["y"], labels[found.positions])


@pytest.mark.parametrize("k", [3, 400])
@pytest.mark.parametrize("maker", HARD)
def test_streaming_changes_nothing(monkeypatch, maker, k):
    X, Q = rows_and_queries(maker, 5, 1500, 24)
    model = mgknn.KNeighborsRegressor(k, device="gpu").fit(X, np.arange(len(X)))
    expected = *model.kneighbors(Q), model.predict(Q)
    monkeypatch.setattr("mgknn.search.gpu.resident.MAX_ROWS", 0)
    monkeypatch.setattr("mgknn.search.gpu.streaming._PIECE_BYTES", 290 * X[0].nbytes)
    monkeypatch.setattr("mgknn.search.gpu.streaming._STAGING_BYTES", 2000)
    model.fit(X, np.arange(len(X)))
    assert_identical((*model.kneighbors(Q), model.predict(Q)), expected)


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, "chebyshev", "hamming"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_few_queries_on_the_gpu_are_still_checked(cp, metric, value, word):
    X, Q = rows_and_queries(gaussian, 1, 5000, 20)
    Q[2], Q[2, 7] = 0, value
    with pytest.raises(ValueError, match=f"contains {word}.* row 2, column 7"):
        mgknn.Index.build(X, metric, device="gpu").search(cp.asarray(Q), 3)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_many_rows_on_the_gpu_are_checked(cp, value, dtype):
    for row in 0, 77_777, 99_999:
        X = np.ones((100_000, 3), dtype)
        X[row, 2] = value
        with pytest.raises(ValueError, match=f"row {row}, column 2"):
            mgknn.Index.build(cp.asarray(X))


def test_sparse_rows_and_small_counts_stay_on_the_tensor_cores(tensor_cores, monkeypatch):
    monkeypatch.setattr(schedule, "FEW", 1)
    rng, X = np.random.default_rng(0), np.zeros((2**16, 256), np.float32)
    np.put_along_axis(X, rng.integers(256, size=(len(X), 2)), rng.random((len(X), 2)), axis=1)
    counts = rng.poisson(1, (len(X), 64)).astype(np.uint8)
    counts[:, 0] = rng.integers(256, size=len(X))
    for rows, Q, metric in (X, X[:8], "cosine"), (counts, counts[:8] + 0.4, "euclidean"):
        index = mgknn.Index.build(rows, metric, device="gpu")
        assert_exact(rows, Q, 10, index.search(Q, 10), metric)
        assert answered(index) == {"tensor-core": 8}


def test_many_launches_a_stage(monkeypatch):
    for screen in ("tensor.TensorScreen", "direct.DirectScreen"):
        monkeypatch.setattr(f"mgknn.search.gpu.{screen}.step_work", 2**22)
    monkeypatch.setattr("mgknn.search.gpu.resident._SWEEP_WORK", 2**20)
    X, Q = rows_and_queries(far_blobs, 3, 30_000, 32)
    for metric in ("euclidean", "minkowski"):
        assert_exact(X, Q, 9, mgknn.Index.build(X, metric, p=3, device="gpu").search(Q, 9), metric)
    monkeypatch.setattr(Metric, "screened_as", None)
    assert_exact(X, Q, 9, mgknn.Index.build(X, device="gpu").search(Q, 9))


def test_offsets_past_32_bits(cp):
    if cp.cuda.runtime.memGetInfo()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    n, width = 2**22 + 300, 1024
    X = cp.empty((n, width), np.uint8)
    for start in range(0, n, 2**18):
        part = X[start : start + 2**18]
        part[:] = cp.random.default_rng(start).integers(0, 256, part.shape, dtype=np.int32)
    wanted = [0, 2**21 + 1, n - 1]
    for metric in ("euclidean", "manhattan"):
        with mgknn.Index.build(X, metric) as index:
            distances, positions = index.search(X[wanted], 1)
        assert positions.ravel().tolist() == wanted
        assert not distances.any()


@contextmanager
def memory_left(cp, size):
    pool = cp.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + size)
    try:
        yield
    finally:
        pool.set_limit(0)


def _use_up_free_blocks(cp):
    blocks = []
    with suppress(MemoryError):
        while True:
            blocks.append(cp.empty(2**16, np.uint8))
    return blocks


@pytest.mark.parametrize("when", ["fit", "search", "scratch"])
def test_short_of_memory(cp, when):
    X, Q = rows_and_queries(gaussian, 4, 200_000, 64, 3000)
    y = np.arange(len(X), dtype=float)
    model = mgknn.KNeighborsRegressor(8, device="gpu").fit(X, y)
    expected = *model.kneighbors(Q), model.predict(Q)
    if when == "fit":
        model.close()
    # Below zero, there is room for nothing until the rows make way.
    with memory_left(cp, -(2**25) if when == "search" else 2**25):
        # What is left of blocks that are partly in use would otherwise serve as scratch.
        filler = _use_up_free_blocks(cp) if when == "search" else None
        if when == "fit":
            model.fit(X, y)
        assert_identical((*model.kneighbors(Q), model.predict(Q)), expected)
    del filler
    streamed = model.index_._shards.rows._searcher._resident is None
    assert streamed == (when != "scratch")


def test_no_room_for_a_kernel(cp, monkeypatch):
    X, Q = rows_and_queries(gaussian, 4, 3000, 16)
    index, load, failures = mgknn.Index.build(X, device="gpu"), cp.RawModule, [2, 2]

    def short_at_first(path):
        if failures:
            raise cp.cuda.driver.CUDADriverError(failures.pop())
        return load(path=path)

    monkeypatch.setattr("mgknn.search.gpu.launch._loaded", {})
    monkeypatch.setattr(cp, "RawModule", short_at_first)
    assert_exact(X, Q, 5, index.search(Q, 5))
    assert not failures


def test_a_self_join_of_rows_that_do_not_fit(cp):
    X = cp.asarray(gaussian(np.random.default_rng(0), 4096, 1024))
    with mgknn.Index.build(X) as index:
        expected = [array.get() for array in index.search(None, 2)]
    with memory_left(cp, X.nbytes * 3 // 4):
        found = mgknn.Index.build(X).search(None, 2)
    assert_identical([array.get() for array in found], expected)


@pytest.mark.parametrize("of_queries", [0, 1])
@pytest.mark.parametrize("current", [0, 1])
def test_data_on_another_gpu(cp, of_queries, current):
    if driver.gpu_count() < 2:
        pytest.skip("needs two GPUs")
    X, Q = rows_and_queries(gaussian, 6, 700, 20)
    y = np.arange(len(X)) % 3
    plain = mgknn.KNeighborsClassifier(device="gpu").fit(X, y)
    with cp.cuda.Device(1):
        rows = cp.asfortranarray(cp.asarray(X))
    with cp.cuda.Device(of_queries):
        queries = cp.asarray(Q)
    with cp.cuda.Device(current), mgknn.KNeighborsClassifier().fit(rows, y) as model:
        assert model.index_._shards.rows._searcher.rows_on_gpu.device.id == 1
        given, own = model.predict(queries), model.predict(None)
    assert given.device.id == of_queries
    assert_identical([given.get(), own.get()], [plain.predict(Q), plain.predict(None)])


def test_memory_is_bounded_and_freed(cp):
    pool = cp.get_default_memory_pool()
    X, Q = rows_and_queries(gaussian, 5, 2**17, 128, 20_000)
    gc.collect()
    before = pool.used_bytes()
    index = mgknn.Index.build(X, device="gpu")
    assert pool.used_bytes() - before <= len(X) * (4 * 128 + 128 + 16)
    pool.free_all_blocks()
    resident = pool.total_bytes()
    with dask.config.set({"mgknn.scratch": "64MiB"}):
        index.search(Q, 10)
    assert pool.total_bytes() - resident <= 64 * 2**20
    index.close()
    assert pool.used_bytes() == before


def test_the_current_stream_is_respected(cp):
    X, Q = rows_and_queries(gaussian, 6, 50_000, 64)
    with cp.cuda.Stream(non_blocking=True):
        rows = cp.asarray(X)
        for _ in range(200):
            rows = -rows
        found = [array.get() for array in mgknn.Index.build(rows).search(cp.asarray(Q), 5)]
    assert_exact(X, Q, 5, found)
