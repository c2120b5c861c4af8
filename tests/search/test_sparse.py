"""The search of sparse rows in one process, against the float64 oracle."""

import tracemalloc

import dask
import numpy as np
import pytest
from scipy import sparse

import mgknn
from mgknn.search.cpu import overlap
from mgknn.search.cpu import sparse as cpu
from mgknn.search.metrics import SPARSE
from tests import oracle
from tests.datasets import SPARSE_KINDS, sparse_rows


@pytest.fixture(params=["tuned", "tiny"])
def pieces(request, monkeypatch, device):
    """With tiny steps, small inputs cross every boundary, and the CPU takes every rough table."""
    if request.param == "tuned":
        return
    if device == "gpu":
        monkeypatch.setattr("mgknn.search.gpu.sparse.GpuPiece.most_rows", 256)
        monkeypatch.setattr("mgknn.search.gpu.sparse.STEP", 16)
        monkeypatch.setattr("mgknn.search.gpu.sparse.ROOM", 8)
    monkeypatch.setattr(cpu, "TABLE", 2**11)
    monkeypatch.setattr(cpu, "POOL", 16)
    monkeypatch.setattr(cpu.CpuPiece, "most_rows", 256)
    monkeypatch.setattr(overlap, "_BLAS_PRICE", -1e9)


def radii(X, Q, metric):
    """One for each query, which is the distance of one of its rows."""
    return oracle.search(X, Q, 20, metric)[0][np.arange(len(Q)), np.arange(len(Q)) % 20].clip(
        -np.inf if metric == "inner_product" else 0
    )


@pytest.mark.parametrize("metric", SPARSE)
def test_searches_are_exact(here, pieces, metric):
    for kind in SPARSE_KINDS:
        X, Q = sparse_rows(kind, 600, 10)
        index, queries = here.index(sparse.csr_array(X), metric), sparse.csr_array(Q)
        for k in 7, len(X):
            oracle.assert_exact(X, Q, k, index.search(queries, k), metric)
        reach = radii(X, Q, metric)
        oracle.assert_within(X, Q, reach, index.radius_search(queries, reach), metric)
        if kind in ("counts", "flags"):  # All their sums are exact, so ties are ties.
            dense = mgknn.Index.build(X, metric, device="cpu")
            oracle.assert_identical(index.search(queries, 30), dense.search(Q, 30))


@pytest.mark.parametrize("metric", SPARSE)
def test_a_self_search_keeps_the_earlier_of_tied_rows(here, metric):
    X = sparse_rows("flags", 200, 4)[0]
    dense = mgknn.Index.build(X, metric, device="cpu")
    found = here.index(sparse.csr_array(X), metric).search(None, 3)
    oracle.assert_identical(found, dense.search(None, 3))


@pytest.mark.parametrize("metric", SPARSE)
def test_pieces_and_rough_tables_change_no_bit(here, metric, monkeypatch):
    X, Q = map(sparse.csr_array, sparse_rows("signed", 600, 16))
    whole = mgknn.Index.build(X, metric, device="cpu").search(Q, 9)
    monkeypatch.setattr(cpu.CpuPiece, "most_rows", 128)
    monkeypatch.setattr(overlap, "_BLAS_PRICE", -1e9)
    oracle.assert_identical(here.index(X, metric).search(Q, 9), whole)
    monkeypatch.setattr(overlap, "_fuses", lambda: True)
    oracle.assert_identical(here.index(X, metric).search(Q[3:4], 9), [a[3:4] for a in whole])


@pytest.mark.parametrize("metric", SPARSE)
def test_filters_hide_rows(here, pieces, metric):
    X, Q = sparse_rows("text", 600, 8)
    index = here.index(sparse.csr_array(X), metric)
    for passing in np.arange(0, 600, 2), np.arange(300, 420), np.array([5, 77, 599]):
        where, k = np.isin(np.arange(600), passing), min(5, len(passing))
        alone = here.index(sparse.csr_array(X[passing]), metric)
        distances, rows = alone.search(Q, k)
        oracle.assert_exact(X[passing], Q, k, (distances, rows), metric)
        oracle.assert_identical(index.search(Q, k, where=where), (distances, passing[rows]))
        reach = distances[:, -1]
        distances, rows = alone.radius_search(Q, reach)
        found = index.radius_search(Q, reach, where=where)
        oracle.assert_same_lists(found, (distances, [passing[each] for each in rows]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_rows_are_at_no_distance_from_themselves_at_any_scale(here, metric):
    X = sparse_rows("signed", 60, 1)[0]
    X = X[X.any(axis=1)]
    usual = here.index(sparse.csr_array(X), metric).search(X, 4)
    assert not usual[0][:, 0].any()
    for scale in 2.0**-900, 2.0**-300, 2.0**600:
        distances, rows = here.index(sparse.csr_array(X * scale), metric).search(X * scale, 4)
        np.testing.assert_array_equal(rows, usual[1])
        unit = 1 if metric == "cosine" else scale
        np.testing.assert_allclose(distances / unit, usual[0], rtol=1e-14)


@pytest.mark.parametrize("metric", ["sqeuclidean", "inner_product"])
def test_an_overflow_is_refused(here, metric):
    index = here.index(sparse.csr_array([[1e200, 1e200, 0], [0, 0, 1]]), metric)
    with pytest.raises(ValueError, match="row 1 of X overflow"):
        index.search([[0, 0, 2], [1e200, -1e200, 0]], 1)


def test_rows_with_no_values_tie(here):
    index = here.index(sparse.csr_array((5, 3)))
    oracle.assert_identical(index.search([[0, 3, 4]], 2), (np.full((1, 2), 5.0), [[0, 1]]))
    oracle.assert_identical(index.search(None, 1), (np.zeros((5, 1)), [[1], [0], [0], [0], [0]]))


def test_a_radius_result_has_its_limit(here):
    index = here.index(sparse.csr_array(sparse_rows("text", 600, 1)[0]))
    with dask.config.set({"mgknn.result-size": "1KiB"}), pytest.raises(ValueError, match="large"):
        index.radius_search(None, 5)


@pytest.mark.parametrize("width", [2**20, 2**31 - 1])
def test_memory_follows_the_stored_values(here, width):
    X, Q = sparse_rows("text", 600, 8)
    spread = np.linspace(0, width - 1, X.shape[1]).astype(np.int32)
    rows, queries = (
        sparse.csr_array((a.data, spread[a.indices], a.indptr), (a.shape[0], width))
        for a in map(sparse.csr_array, (X, Q))
    )
    (first := here.index(rows)).search(queries, 5)  # It imports and compiles.
    first.radius_search(queries, np.ones(8))
    tracemalloc.start()
    try:
        index = here.index(rows)
        found, near = index.search(queries, 5), index.radius_search(queries, np.ones(8))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20
    oracle.assert_exact(X, Q, 5, found)
    oracle.assert_within(X, Q, 1, near)
