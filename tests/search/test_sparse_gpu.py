"""What only a GPU's search of sparse rows has: spans, ranges, CuPy's inputs, and no room."""

import importlib

import numpy as np
import pytest
from scipy import sparse

import mgknn
from mgknn.arrays import on_gpu, to_host
from mgknn.search.metrics import SPARSE
from tests import oracle
from tests.datasets import sparse_rows

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return importlib.import_module("mgknn.search.gpu.sparse")


def both(X, metric):
    return [mgknn.Index.build(sparse.csr_array(X), metric, device=d) for d in ("gpu", "cpu")]


@pytest.mark.parametrize("metric", SPARSE)
def test_several_spans_and_long_queries_give_the_cpus_bits(gpu, metric, monkeypatch):
    X, Q = sparse_rows("signed", 9000, 6, width=300)
    Q[0] = np.sin(1 + np.arange(300))
    (index, reference), where = both(X, metric), np.arange(len(X)) % 3 * np.arange(len(X)) > 4200
    monkeypatch.setattr(gpu.GpuPiece, "_on_cpu", None)
    oracle.assert_exact(X, Q, 10, index.search(Q, 10), metric)
    monkeypatch.setattr(gpu, "multiprocessors", lambda: 1)
    for blocks in 100, 1:  # A block for each span, and one for all.
        monkeypatch.setattr(gpu, "BLOCKS", blocks)
        for k, options in (1, {}), (10, {"where": where}), (5000, {}):
            oracle.assert_identical(
                index.search(Q, k, **options), reference.search(Q, k, **options)
            )
        reach = reference.search(Q, 50)[0][:, -1]
        found, expected = (i.radius_search(Q, reach, where=where) for i in (index, reference))
        oracle.assert_same_lists(found, expected)


def test_cupys_matrices_give_results_on_the_gpu():
    cupy, theirs = map(importlib.import_module, ("cupy", "cupyx.scipy.sparse"))
    X, Q = sparse_rows("text", 300, 8)
    host, reference = both(X, "cosine")
    expected = reference.search(Q, 5)
    for kind in "csr_matrix", "csc_matrix", "coo_matrix":
        rows, queries = (getattr(theirs, kind)(getattr(sparse, kind)(a)) for a in (X, Q))
        index = mgknn.Index.build(rows, "cosine", device="gpu")
        for found in (
            index.search(queries, 5),
            host.search(queries, 5),
            host.search(cupy.asarray(Q), 5),
        ):
            assert all(map(on_gpu, found))
            oracle.assert_identical(map(to_host, found), expected)
    found = index.search(None, 2)
    assert all(map(on_gpu, found))
    oracle.assert_identical(map(to_host, found), reference.search(None, 2))
    oracle.assert_identical(index.search(sparse.csr_array(Q), 5), expected)


@pytest.mark.parametrize("built", [False, True])
def test_without_room_the_cpu_answers(gpu, built, monkeypatch):
    def full(*arguments):
        raise MemoryError

    X, Q = sparse_rows("text", 300, 8)
    index, reference = both(X, "euclidean")
    monkeypatch.setattr(gpu, "_Uploaded", full)
    index = index if built else both(X, "euclidean")[0]
    oracle.assert_identical(index.search(Q, 5), reference.search(Q, 5))
    oracle.assert_same_lists(index.radius_search(Q, 1), reference.radius_search(Q, 1))


def test_a_worker_with_a_gpu_gives_the_same_bits(shared_cluster):
    X, Q = map(sparse.csr_array, sparse_rows("signed", 300, 8))
    reference = mgknn.Index.build(X, device="cpu")
    with mgknn.Index.build(X, device="gpu", client=shared_cluster(1)) as index:
        for each in index, reference:
            each.upsert(Q[:3])
            each.delete([5])
        for queries in Q, None:
            oracle.assert_identical(index.search(queries, 5), reference.search(queries, 5))
        oracle.assert_same_lists(index.radius_search(Q, 2), reference.radius_search(Q, 2))
