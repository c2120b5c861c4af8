"""Masks in the GPU's kernels: the tests of test_masks.py, and what only a GPU has."""

import gc

import numpy as np
import pytest

from mgknn.search.view import Positions, View
from tests.datasets import gaussian, pixels, rows_and_queries
from tests.oracle import assert_identical
from tests.search.test_masks import (  # noqa: F401
    check,
    check_masked,
    gathered,
    mask_of,
    nearest,
    never_gathered,
    opened,
    scattered,
    test_a_lazy_searcher_gets_its_screens_when_they_pay,
    test_a_mask_owns_what_is_made_from_it,
    test_a_masked_row_raises_no_threshold,
    test_combined_searchers_keep_their_tables,
    test_every_way_gives_the_same_bits,
    test_hard_data,
    test_late_copies_of_a_row_stand_in_for_masked_ones,
    test_no_rows_give_no_columns,
    test_parts_of_any_width,
    test_threads_share_a_mask_and_a_lazy_searcher,
    test_views_are_searched_as_one,
    test_with_no_room_to_gather_the_mask_serves,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "gpu"


@pytest.fixture
def cp():
    import cupy

    return cupy


@pytest.mark.usefixtures("tiles", "never_gathered")
@pytest.mark.parametrize("architecture", [None, "sm_80", "sm_75"])
@pytest.mark.parametrize(("maker", "width"), [(gaussian, 100), (gaussian, 300), (pixels, 256)])
def test_every_scan_takes_a_mask(cp, monkeypatch, architecture, maker, width):
    if int(cp.cuda.Device().compute_capability) < 80 and architecture != "sm_75":
        pytest.skip("this GPU has no such kernel")
    if architecture:
        monkeypatch.setattr("mgknn.search.gpu.copies.architecture", lambda: architecture)
    X, Q = rows_and_queries(maker, 0, 3001, width, 70)
    for share in 0.9, 0.3, 0.002:
        searcher, flags = opened(X, "gpu"), scattered(len(X), share)
        check_masked(searcher, X, flags, Q, 5)
        assert searcher.answered.keys() == {"float32" if architecture == "sm_75" else "tensor-core"}


def test_masking_the_nearest_cluster_fills_no_list():
    X, Q = rows_and_queries(gaussian, 1, 30_000, 32, 3)
    own = scattered(len(X), 0.5)
    X[own] /= 100
    searcher = opened(X, "gpu")
    nearest({0: View(searcher, mask_of(~own))}, Q[:3], 10)
    assert searcher.answered == {"tensor-core": 3}
    check_masked(searcher, X, ~own, Q, 10)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
@pytest.mark.parametrize("share", [0.9, 0.1])
def test_streaming_changes_nothing(monkeypatch, metric, share):
    X, Q = rows_and_queries(gaussian, 2, 1500, 24)
    flags, places = scattered(len(X), share), 5 + 3 * np.arange(len(X))
    flags[:300] = flags[580:900] = False
    last = View(opened(X[1400:], "gpu", metric), mask_of(flags[1400:]), Positions(places[1400:]))
    monkeypatch.setattr("mgknn.search.gpu.resident.MAX_ROWS", 0)
    monkeypatch.setattr("mgknn.search.gpu.streaming._PIECE_BYTES", 290 * X[0].nbytes)
    first = View(opened(X[:1400], "gpu", metric), mask_of(flags[:1400]), Positions(places[:1400]))
    assert first.rows_on_gpu is None
    check({5: first, places[1400]: last}, X[flags], places[flags], Q, 4, metric)


@pytest.mark.parametrize("share", [0.9, 0.1])
def test_short_of_memory(cp, share):
    X, Q = rows_and_queries(gaussian, 3, 200_000, 64, 3000)
    searcher, flags = opened(X, "gpu"), scattered(len(X), share)
    expected = nearest({0: View(searcher, mask_of(flags))}, Q, 8)
    mask, pool = mask_of(flags), cp.get_default_memory_pool()
    mask.pay(1 - 1e-9)
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 2**22)
    try:
        assert_identical(nearest({0: View(searcher, mask)}, Q, 8), expected)
    finally:
        pool.set_limit(0)


def test_dropping_a_mask_frees_its_memory(cp):
    X, Q = rows_and_queries(gaussian, 4, 50_000, 64)
    searcher, pool = opened(X, "gpu"), cp.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    for mask in (
        mask_of(scattered(len(X), 0.9)),
        gathered(searcher, mask_of(scattered(len(X), 0.2))),
    ):
        nearest({0: View(searcher, mask, Positions(np.arange(len(X))))}, Q, 5)
    assert before < pool.used_bytes() <= before + mask.nbytes
    del mask
    assert pool.used_bytes() == before
