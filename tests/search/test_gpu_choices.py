"""What the GPU guesses and chooses changes the time of a search, and never its answer."""

import numpy as np
import pytest

import mgknn
from mgknn.search.gpu import choice, clusters, schedule
from tests.datasets import HARD, far_blobs, gaussian, rows_and_queries, small_integers
from tests.oracle import PLAIN_METRICS, assert_exact, assert_identical, assert_within
from tests.search.test_gpu import PRODUCT_METRICS, answered, cp, tensor_cores

pytestmark = pytest.mark.gpu
__all__ = ["cp", "tensor_cores"]


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(schedule, "GUESS_FROM", 1)
    monkeypatch.setattr(choice, "LEAST_ROWS", 1)
    monkeypatch.setattr(clusters, "LEAST_ROWS", 1)


def resident(index):
    return index._shards.rows._searcher._resident


def copies_of(index):
    return {name for name in ("int8", "fp16") if getattr(resident(index).copies, name)}


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, "correlation"])
@pytest.mark.parametrize("maker", HARD)
def test_guesses_that_are_far_too_high_are_found_out(as_if_large, monkeypatch, maker, metric):
    X, Q = rows_and_queries(maker, 3, 3000, 70)
    monkeypatch.setattr(schedule, "FEW", 1)
    monkeypatch.setattr(schedule, "rank", lambda *_: 1)
    index = mgknn.Index.build(X, metric, device="gpu")
    # Scores are taken to be at the very top of their intervals.
    index._shards.rows._searcher._resident.first_screen(1, 1, None, None).trust = 1
    assert_exact(X, Q, 9, index.search(Q, 9), metric)


def test_a_guess_that_fails_leaves_the_best_of_other_segments(as_if_large, monkeypatch):
    X, Q = rows_and_queries(gaussian, 3, 6000, 70)
    monkeypatch.setattr("mgknn.search.gpu.resident.MAX_ROWS", 0)
    monkeypatch.setattr("mgknn.search.gpu.streaming._PIECE_BYTES", 1500 * X[0].nbytes)
    monkeypatch.setattr(schedule, "rank", lambda *_: 1)
    assert_exact(X, Q, 20, mgknn.Index.build(X, device="gpu").search(Q, 20))


@pytest.mark.parametrize("metric", PRODUCT_METRICS)
def test_int8_alone_serves_plain_rows_and_unlike_queries(as_if_large, tensor_cores, metric):
    X, Q = rows_and_queries(gaussian, 4, 20_000, 100)
    Q = np.vstack([Q, Q[:3] + 1000, Q[:3] ** 3, np.eye(2, 100), Q[:2] / 1e6])
    index = mgknn.Index.build(X, metric, device="gpu")
    assert_exact(X, Q, 10, found := index.search(Q, 10), metric)
    assert (answered(index), copies_of(index)) == ({"tensor-core": len(Q)}, {"int8"})
    radii = found[0][:, -1]
    assert_within(X, Q, radii, index.radius_search(Q, radii), metric)


def test_fp16_takes_over_and_then_gives_way_again(as_if_large, monkeypatch):
    monkeypatch.setattr(clusters, "LEAST_ROWS", 10**6)
    monkeypatch.setattr(choice, "PATIENCE", 600)
    monkeypatch.setattr(choice, "_ROWS_FOR_ONE", 256)
    rng = np.random.default_rng(0)
    X = np.vstack([gaussian(rng, 20_000, 100), 1 + gaussian(rng, 9000, 100) / 16])
    plain, crowded = X[:4], X[-4:]
    index = mgknn.Index.build(X, device="gpu")
    assert_exact(X, crowded, 10, found := index.search(crowded, 10))
    assert (answered(index), copies_of(index)) == ({"tensor-core": 4}, {"int8", "fp16"})
    assert_identical(index.search(crowded, 10), found)
    assert copies_of(index) == {"fp16"}
    for _ in range(6):
        assert_exact(X, plain, 10, index.search(plain, 10))
    assert copies_of(index) == {"int8"}


def test_with_no_room_for_both_copies_one_replaces_the_other(as_if_large, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.vstack([gaussian(rng, 20_000, 100), 1 + gaussian(rng, 9000, 100) / 16])
    index = mgknn.Index.build(X, device="gpu")
    free = lambda: 2**28 + len(X) * (300 - 132 * len(copies_of(index)))  # noqa: E731
    monkeypatch.setattr("mgknn.search.driver.gpu_memory", lambda: (free(), 2**34))
    for paths, kept in ({"float32": 4}, "int8"), ({"float32": 4, "tensor-core": 4}, "fp16"):
        assert_exact(X, X[-4:], 10, index.search(X[-4:], 10))
        assert (answered(index), copies_of(index)) == (paths, {kept})


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "weighted"])
@pytest.mark.parametrize("width", [32, 100])
def test_far_clusters_stay_on_the_tensor_cores(as_if_large, tensor_cores, metric, width):
    X, Q = rows_and_queries(far_blobs, 5, 30_000, width)
    roots = np.arange(width) % 3 if metric == "weighted" else 1
    options = {"metric_params": {"w": roots**2}} if metric == "weighted" else {"metric": metric}
    model = mgknn.NearestNeighbors(**options, device="gpu").fit(X)
    mapped = X.astype(float) * roots, Q.astype(float) * roots
    metric = "euclidean" if metric == "weighted" else metric
    assert_exact(*mapped, 5, found := model.kneighbors(Q), metric)
    assert answered(model.index_) == {"tensor-core": len(Q)}
    radii = found[0][:, -1]
    assert_within(*mapped, radii, model.index_.radius_search(Q, radii), metric)
    passing = np.arange(len(X)) % 3 > 0
    distances, positions = model.index_.search(Q, 5, where=passing)
    assert_exact(
        mapped[0][passing], mapped[1], 5, (distances, positions - positions // 3 - 1), metric
    )


def test_the_second_copy_goes_before_the_rows_do(as_if_large, monkeypatch):
    from mgknn.search.gpu.lists import Lists

    monkeypatch.setattr(choice, "_ROWS_FOR_ONE", 1)
    X, Q = rows_and_queries(gaussian, 4, 3000, 100)
    index, make, Q[0] = mgknn.Index.build(X, device="gpu"), Lists.__init__, 1e30
    index.search(Q, 3)
    assert copies_of(index) == {"int8", "fp16"}

    def only_beside_one_copy(*arguments):
        if len(copies_of(index)) > 1:
            raise MemoryError
        make(*arguments)

    monkeypatch.setattr(Lists, "__init__", only_beside_one_copy)
    assert_exact(X, Q[1:], 3, index.search(Q[1:], 3))
    assert copies_of(index) == {"int8"}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_hundreds_of_far_clusters_get_a_centre_each(monkeypatch, tensor_cores, metric):
    monkeypatch.setattr(clusters, "ROWS_FOR_ONE", 64)
    rng = np.random.default_rng(0)
    data = 100 * gaussian(rng, 200, 40)[rng.integers(200, size=40_300)] + gaussian(rng, 40_300, 40)
    X, Q = data[300:], data[:300]
    X[:100] = X[0]
    index = mgknn.Index.build(X, metric, device="gpu")
    assert 200 <= resident(index).copies.n_groups <= 200 + clusters.FIRST_CLUSTERS
    assert_exact(X, Q, 5, index.search(Q, 5), metric)
    assert answered(index) == {"tensor-core": len(Q)}


@pytest.mark.parametrize("n_near", [129, 513, 3000])
@pytest.mark.parametrize("k", [1, 64, 65])
@pytest.mark.parametrize("n_distinct", [3, 3000])
def test_a_long_list_of_rows_that_no_screen_tells_apart(monkeypatch, n_near, k, n_distinct):
    monkeypatch.setattr(schedule, "DUPLICATES", 10**6)
    X, Q = (array.astype(float) for array in rows_and_queries(gaussian, 0, 4000, 40, 5))
    X[:n_near] = (
        Q[0] + 1 / 8 + 1e-9 * np.random.default_rng(0).integers(n_distinct, size=(n_near, 1))
    )
    assert_exact(X, Q, k, mgknn.Index.build(X, device="gpu").search(Q, k))


@pytest.mark.parametrize("width", [8, 70])
def test_a_column_of_weight_zero_is_nothing_to_any_centre(as_if_large, width):
    X, Q = (array.astype(float) for array in rows_and_queries(far_blobs, 5, 3000, width))
    expected, weights = (X[:, 1:], Q[:, 1:], 5), 1.0 * (np.arange(width) > 0)
    X[:, 0], Q[:, 0] = 1e308 * np.sign(X[:, 1]) * (X[:, 2] > np.median(X[:, 2])), -1e308
    index = mgknn.Index.build(X, metric_params={"w": weights}, device="gpu")
    assert_exact(*expected, index.search(Q, 5))
    assert answered(index) == {"tensor-core": len(Q)}


@pytest.mark.parametrize("metric", [*PLAIN_METRICS, "minkowski"])
def test_every_metric_is_screened(metric):
    maker = small_integers if metric == "hamming" else gaussian
    X, Q = (v / 3 for v in rows_and_queries(maker, 6, 9000, 2 if metric == "haversine" else 40))
    X, Q = X.astype(np.float32), Q.astype(np.float32)
    index = mgknn.Index.build(X, metric, p=3, device="gpu")
    assert_exact(X, Q, 10, index.search(Q, 10), metric)
    assert answered(index) == {"tensor-core" if metric == "correlation" else "float32": len(Q)}


@pytest.mark.parametrize(
    ("width", "least", "path"),
    [(3, 1e-2, "float32"), (70, 1e-2, "tensor-core"), (70, 1e-9, "float64")],
)
def test_mahalanobis_is_screened_unless_nearly_singular(as_if_large, width, least, path):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(width, width)))[0]
    root = axes * np.r_[least**0.5, np.ones(width - 1)] * rng.uniform(1, 4, (width, 1))
    X, Q = (v + 1000.0 for v in rows_and_queries(gaussian, 6, 9000, width))
    index = mgknn.Index.build(X, "mahalanobis", metric_params={"VI": root @ root.T}, device="gpu")
    # BLAS rounds a row by its place, and so would part a query from the row that it equals.
    white = [np.einsum("ij,jk", v.astype(float) - 1000, root) for v in (X, Q)]
    assert_exact(*white, 10, found := index.search(Q, 10))
    assert answered(index) == {path: len(Q)}
    assert_within(*white, found[0][:, -1], index.radius_search(Q, found[0][:, -1]))


def test_values_that_float32_would_confuse():
    X = np.random.default_rng(0).integers(2, size=(3000, 12)).astype(float)
    Q = np.vstack([X[:3] + 1e-12, X[:3] * 1e-70, X[:3]])
    for metric in "hamming", "canberra", "braycurtis":
        for rows in X, np.vstack([X, Q]):
            found = mgknn.Index.build(rows, metric, device="gpu").search(Q, 7)
            assert_exact(rows, Q, 7, found, metric)


@pytest.mark.parametrize("metric", ["cosine", "inner_product", "correlation"])
def test_a_query_with_no_direction_looks_at_only_k_rows(monkeypatch, metric):
    from mgknn.search.gpu.resident import Resident

    X, Q = rows_and_queries(gaussian, 7, 9000, 40)
    Q[::4], spans, sweep = 3 * (metric == "correlation"), [], Resident.sweep
    monkeypatch.setattr(Resident, "sweep", lambda *a: spans.append(a[4]) or sweep(*a))
    index = mgknn.Index.build(X, metric, device="gpu")
    assert_exact(X, Q, 6, index.search(Q, 6), metric)
    assert index.search(Q, 3, where=np.arange(9000) % 2 == 1)[1][0].tolist() == [1, 3, 5]
    assert spans == [range(6), range(3)]


@pytest.mark.parametrize("metric", ["canberra", "braycurtis"])
@pytest.mark.parametrize("streamed", [False, True])
def test_zero_queries_are_searched_once(cp, monkeypatch, metric, streamed):
    from mgknn.search.gpu.nearest import NearestSearch

    X, Q = rows_and_queries(gaussian, 7, 9000, 40)
    X[8000], X[7000, 3:], Q[1::4], sizes, run = 0, 0, 0, set(), NearestSearch.run
    monkeypatch.setattr(NearestSearch, "run", lambda *a: sizes.add(len(a[1])) or run(*a))
    if streamed:
        monkeypatch.setattr("mgknn.search.gpu.resident.MAX_ROWS", 0)
        monkeypatch.setattr("mgknn.search.gpu.streaming._PIECE_BYTES", 4000 * X[0].nbytes)
    index = mgknn.Index.build(X, metric, device="gpu")
    assert_exact(X, Q, 6, found := index.search(Q, 6), metric)
    assert_identical([array.get() for array in index.search(cp.asarray(Q), 6)], found)
    assert sizes == {len(Q) - len(Q[1::4]) + 1}
