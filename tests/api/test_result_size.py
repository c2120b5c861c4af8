"""A result that cannot fit is refused before the search; one that can is found in batches."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest

import mgknn
from mgknn.cluster.client import shares
from mgknn.index import memory

MIB = 2**20
ROWS = np.random.default_rng(0).normal(size=(600, 3))
TOO_LARGE = "too large: .* Dask array, for a lazy result"


@pytest.fixture
def free(monkeypatch):
    def leave(size):
        monkeypatch.setattr(memory, "SMALL", 2**16)
        monkeypatch.setattr(memory, "free", lambda: size)
        monkeypatch.setattr(memory, "_swap", lambda: 0)

    return leave


@pytest.fixture(scope="module")
def huge():
    """Rows and queries whose whole result takes 3.6 TiB."""
    return np.arange(500_000, dtype=np.float32)[:, None]


def test_a_result_beyond_any_memory_is_refused(either, huge):
    with mgknn.NearestNeighbors(n_neighbors=len(huge) - 1, **either.options).fit(huge) as model:
        for call in model.kneighbors, model.kneighbors_graph:
            for queries in huge, None:
                with pytest.raises(ValueError, match=TOO_LARGE):
                    call(queries)
        with pytest.raises(ValueError, match=r"500,000 queries takes 3\.64 TiB"):
            model.index_.search(huge, len(huge))
        whose = "this worker" if either.client else "this process"
        with pytest.raises(ValueError, match=f"{whose} has only .* smaller partitions"):
            either.get(*model.kneighbors(da.from_array(huge, -1)))
        assert model.kneighbors(huge[:1], 1)[1].item() == 0


def test_transforms_and_probabilities_are_refused_too(free):
    nearest = mgknn.KNeighborsClassifier(1).fit(ROWS, range(600))
    within = mgknn.RadiusNeighborsClassifier(0.1).fit(ROWS, range(600))
    transformer = mgknn.KNeighborsTransformer(n_neighbors=500)
    free(MIB)
    for call in nearest.predict_proba, within.predict_proba, transformer.fit_transform:
        with pytest.raises(ValueError, match=TOO_LARGE):
            call(ROWS)
    assert nearest.predict(ROWS).tolist() == list(range(600))


def test_a_self_search_on_a_cluster_needs_room_for_its_result_once(
    shared_cluster, free, monkeypatch
):
    monkeypatch.setattr(shares, "BATCH", 100)
    with mgknn.Index.build(ROWS, client=shared_cluster(2), device="cpu") as index:
        free(MIB)
        assert index.search(None, 100)[1].shape == (600, 100)
        with pytest.raises(ValueError, match=TOO_LARGE):
            index.search(None, 120)


def as_bytes(result):
    if hasattr(result, "indptr"):
        result = result.data, result.indices, result.indptr
    arrays = result if isinstance(result, tuple | list) else [result]
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def test_batches_give_the_same_answers(either, free):
    labels = np.array([*"abc"])[np.arange(1200).reshape(600, 2) % 3]
    knn = mgknn.KNeighborsClassifier(50, weights="distance", **either.options).fit(ROWS, labels)
    mean = mgknn.KNeighborsRegressor(50, **either.options).fit(ROWS, ROWS)
    calls = knn.kneighbors, knn.kneighbors_graph, knn.predict, knn.predict_proba, mean.predict
    with knn, mean:
        expected = [as_bytes(call(queries)) for call in calls for queries in (ROWS + 0.1, None)]
        free(MIB)
        assert memory.batch_size(600, 50 * 16, 0, ROWS) < 600
        assert [as_bytes(call(q)) for call in calls for q in (ROWS + 0.1, None)] == expected


def test_errors_in_a_later_batch_name_the_right_row(free):
    index, queries = mgknn.Index.build(ROWS, "sqeuclidean"), ROWS.copy()
    queries[555] = 1e200
    free(MIB)
    with pytest.raises(ValueError, match="row 555 of X overflow"):
        index.search(queries, 50)


def test_predictions_never_hold_every_query_s_neighbours(free):
    model = mgknn.KNeighborsClassifier(100, device="cpu").fit(ROWS, np.arange(600) % 2)
    queries = np.tile(ROWS, (10, 1))
    free(4 * MIB)
    tracemalloc.start()
    try:
        assert len(model.predict(queries)) == 6000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6000 * 100 * 20


def test_a_small_search_does_not_ask_for_the_free_memory(monkeypatch):
    monkeypatch.delattr(memory, "free")
    assert mgknn.Index.build(ROWS).search(ROWS, 10)[1].shape == (600, 10)


@pytest.mark.gpu
def test_results_that_stay_on_the_gpu(huge, free):
    import cupy as cp

    with pytest.raises(ValueError, match="the GPU that holds the queries"):
        mgknn.Index.build(huge).search(cp.asarray(huge), len(huge))
    model = mgknn.KNeighborsClassifier(50).fit(ROWS, np.arange(600) % 3)
    queries = cp.asarray(ROWS)
    expected = [*model.kneighbors(queries), model.predict_proba(queries)]
    free(2**18)
    found = [*model.kneighbors(queries), model.predict_proba(queries)]
    assert all(isinstance(a, cp.ndarray) for a in found)
    assert all((a == b).all() for a, b in zip(found, expected, strict=True))
