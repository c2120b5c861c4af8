"""Every kernel on small, awkward inputs: what ``make sanitize`` runs under compute-sanitizer."""

from types import SimpleNamespace
from unittest.mock import patch

import cupy as cp
import numpy as np
from scipy import sparse

import mgknn
from mgknn.cluster.protocol.transports.nccl_binding import Binding
from mgknn.search.gpu import choice, clusters, compiler, copies, launch, schedule, streaming
from mgknn.search.merge import merge
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.view import Positions, View
from tests.datasets import (
    duplicates,
    far_blobs,
    gaussian,
    pixels,
    rows_and_queries,
    small_integers,
    sparse_rows,
    trend,
)
from tests.oracle import assert_exact, assert_within, form
from tests.search.test_masks import check, check_masked, mask_of, opened, scattered

CASES = [  # metric, data, rows, width, k
    ("euclidean", gaussian, 2001, 100, 10),
    ("euclidean", duplicates, 2001, 33, 3),
    ("euclidean", pixels, 900, 130, 3),
    ("euclidean", trend, 1001, 5, 3),
    ("cosine", gaussian, 700, 300, 70),
    ("cosine", small_integers, 700, 3, 2),
    ("inner_product", gaussian, 129, 2100, 129),
    ("inner_product", duplicates, 2001, 20, 1),
    ("manhattan", small_integers, 1100, 17, 5),
    ("chebyshev", gaussian, 1, 1, 1),
    ("euclidean", far_blobs, 1001, 70, 3),
    ("cosine", far_blobs, 1001, 20, 3),
    ("minkowski", gaussian, 700, 40, 300),
    ("sqeuclidean", gaussian, 4500, 12, 4400),
    ("correlation", gaussian, 300, 33, 4),
    ("hamming", small_integers, 300, 5, 4),
    ("canberra", small_integers, 300, 40, 4),
    ("braycurtis", gaussian, 300, 7, 4),
    ("haversine", gaussian, 300, 2, 4),
]


def predict_each_rows_number(X):
    model = mgknn.KNeighborsRegressor(1, device="gpu").fit(X, np.arange(len(X)))
    assert (model.predict(X) == np.arange(len(X))).all()


def search_under_masks():
    """Sparse rows are gathered, and the small blocks go without screens."""
    for metric, maker, n_rows, width, k in CASES[:9]:
        X, Q = rows_and_queries(maker, 0, n_rows, width, 5)
        flags, places = scattered(n_rows, 0.7), 3 * np.arange(n_rows)
        flags[: n_rows // 2] &= np.arange(n_rows // 2) % 5 == 0
        views = {}
        for rows in slice(0, n_rows // 2), slice(n_rows // 2, -30), slice(-30, None):
            searcher = opened(X[rows], "gpu", metric, lazily=rows.stop is None)
            views[places[rows][0]] = View(searcher, mask_of(flags[rows]), Positions(places[rows]))
        check(views, X[flags], places[flags], Q, k, metric)


def search_bits():
    X = np.random.default_rng(0).random((700, 1100)) < 0.3
    for metric, width in ("hamming", 13), ("jaccard", 1100):
        rows = X[:, :width]
        found = mgknn.Index.build(rows, metric, device="gpu").search(rows[:5], 1)
        assert not found[0].any()


def search_whitened_rows():
    for width in 3, 70:
        X, Q = rows_and_queries(gaussian, 0, 300, width, 5)
        index = mgknn.Index.build(X, "mahalanobis", metric_params={"VI": form(width)}, device="gpu")
        assert_exact(X, Q, 4, index.search(Q, 4), "mahalanobis")


def search_sparse_rows():
    """There are two spans of rows, and a query whose columns take several turns."""
    X, Q = sparse_rows("signed", 4500, 4, width=300)
    Q[0] = np.sin(1 + np.arange(300))
    for metric in "euclidean", "cosine":
        index = mgknn.Index.build(sparse.csr_array(X), metric, device="gpu")
        assert_exact(X, Q, 5, found := index.search(Q, 5), metric)
        radii = found[0][:, -1]
        assert_within(X, Q, radii, index.radius_search(Q, radii), metric)


def main():
    # With no pool, every array has bounds of its own for the sanitizer to guard.
    cp.cuda.set_allocator(None)
    schedule.FIRST_ROWS, schedule.GROWTH, schedule.LEAST_CAPACITY = 1, 4, 256
    schedule.FEW = 16
    schedule.GUESS_FROM = choice.LEAST_ROWS = clusters.LEAST_ROWS = 1
    for metric, maker, n_rows, width, k in CASES:
        X, Q = rows_and_queries(maker, 0, n_rows, width, 5)
        index = mgknn.Index.build(X, metric, p=3, device="gpu")
        assert_exact(X, Q, k, found := index.search(Q, k), metric)
        radii = found[0][:, -1]
        assert_within(X, Q, radii, index.radius_search(Q, radii), metric)
    search_under_masks()
    search_bits()
    search_whitened_rows()
    search_sparse_rows()
    with patch.object(copies, "architecture", lambda: "sm_80"):
        for maker, width in (gaussian, 100), (gaussian, 200), (pixels, 200), (far_blobs, 70):
            X, Q = rows_and_queries(maker, 0, 1500, width, 5)
            assert_exact(X, Q, 3, mgknn.Index.build(X, device="gpu").search(Q, 3))
            check_masked(opened(X, "gpu"), X, scattered(len(X), 0.5), Q, 3)
    sums = Binding.checksums(
        SimpleNamespace(xp=cp), cp.arange(15_003).astype(np.uint8), 3, Monitor()
    )
    assert len(set(sums)) == 3
    X, Q = rows_and_queries(gaussian, 0, 300, 33, 5)
    weights = np.arange(33.0)
    model = mgknn.NearestNeighbors(metric_params={"w": weights}, device="gpu").fit(X)
    assert_exact(X * weights**0.5, Q * weights**0.5, 5, model.kneighbors(Q))
    assert_within(X * weights**0.5, Q * weights**0.5, 25, model.radius_neighbors(Q, 25))
    predict_each_rows_number(X)
    with (
        patch("mgknn.search.gpu.resident.MAX_ROWS", 0),
        patch.object(streaming, "_PIECE_BYTES", 2**14),
    ):
        predict_each_rows_number(X)
    positions = np.tile(np.arange(12), (3, 1))
    parts = [Neighbors(p // 2 * 1.0, p, {}) for p in (positions[:, 1::2], positions[:, ::2])]
    assert (merge([p.map(cp.asarray) for p in parts], 9).positions.get() == np.arange(9)).all()
    unused = {n[:-3] for n in compiler._sources() if n.endswith(".cu")} - {
        k[1] for k in launch._loaded
    }
    # Only Hopper has wgmma.
    assert unused <= {"scan_wgmma"}, f"kernels that did not run: {sorted(unused)}"
    print("Kernels that did not run:", ", ".join(unused) or "none")


if __name__ == "__main__":
    main()
