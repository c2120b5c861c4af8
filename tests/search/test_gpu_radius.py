"""What only the GPU's radius search has: its three paths, its memory and CuPy results."""

import dask.config
import numpy as np
import pytest

import mgknn
from tests.datasets import HARD, gaussian, rows_and_queries
from tests.oracle import assert_same_lists, assert_within
from tests.search.test_gpu import answered, cp, memory_left, other_gpu, tensor_cores
from tests.search.test_radius import check_at_the_boundary

pytestmark = pytest.mark.gpu
__all__ = ["cp", "other_gpu", "tensor_cores"]


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "inner_product"])
def test_without_tensor_cores(other_gpu, metric):
    for maker in HARD:
        X, Q = rows_and_queries(maker, 1, 700, 40, 5)
        index = mgknn.Index.build(X, metric, device="gpu")
        check_at_the_boundary(index, X, Q, 7, metric)
        assert "tensor-core" not in answered(index)


def test_each_query_goes_only_as_far_as_it_must(tensor_cores):
    rng = np.random.default_rng(0)
    crowd, mass = gaussian(rng, 9000, 32) / 100 + 20, np.full((70_000, 32), -20, np.float32)
    X = np.vstack([gaussian(rng, 100_000, 32), crowd, mass])
    Q = X[[0, -1, 100_000, 1, 100_001, 2]]
    index = mgknn.Index.build(X, device="gpu")
    assert_within(X, Q, 4.5, index.radius_search(Q, 4.5))
    assert answered(index) == {"tensor-core": 3, "float32": 2, "float64": 1}


def test_short_of_memory(cp):
    X = gaussian(np.random.default_rng(2), 200_000, 64)
    model = mgknn.RadiusNeighborsRegressor(9.5, device="gpu").fit(X, np.arange(len(X)))
    Q = X[:1000]
    lists, means = model.radius_neighbors(Q, 8), model.predict(Q[:50])
    with dask.config.set({"mgknn.scratch": "4MiB"}):
        assert_same_lists(model.radius_neighbors(Q, 8), lists)
    model.close()
    with memory_left(cp, 2**25):
        model.fit(X, np.arange(len(X)))
        assert_same_lists(model.radius_neighbors(Q, 8), lists)
        np.testing.assert_array_equal(model.predict(Q[:50]), means)
    assert model.index_._shards.rows._searcher._resident is None


def test_cupy_in_cupy_out(cp, shared_cluster):
    X, Q = rows_and_queries(gaussian, 3, 400, 20)
    for client in None, shared_cluster(2):
        model = mgknn.RadiusNeighborsClassifier(6, outlier_label=0, client=client, device="gpu")
        model.fit(cp.asarray(X), cp.arange(400) % 3)
        found = model.radius_neighbors(cp.asarray(Q))
        assert_same_lists(([a.get() for a in part] for part in found), model.radius_neighbors(Q))
        assert isinstance(model.radius_neighbors()[1][0], cp.ndarray)
        np.testing.assert_array_equal(model.predict(cp.asarray(Q)).get(), model.predict(Q))
        graph = model.radius_neighbors_graph(cp.asarray(Q))
        np.testing.assert_array_equal(graph.indices, np.concatenate([a.get() for a in found[1]]))
        graph = mgknn.kneighbors_graph(cp.asarray(X), 3, client=client, device="gpu")
        assert (graph != mgknn.kneighbors_graph(X, 3, device="gpu")).nnz == 0
