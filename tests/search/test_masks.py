"""Searches of the rows that pass a mask. test_gpu_masks.py runs most of these on a GPU too."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from mgknn.arrays import to_host
from mgknn.search import devices, view
from mgknn.search.block import Block, Chain
from mgknn.search.engine import combine_searchers, open_searcher, search_all
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest, Within
from mgknn.search.view import Positions, View
from tests.datasets import HARD, duplicates, gaussian, rows_and_queries
from tests.oracle import METRICS, PLAIN_METRICS, P, assert_exact, assert_identical, assert_within


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def never_gathered(monkeypatch):
    monkeypatch.setattr(view, "MOST_GATHERED", 0)


def mask_of(flags):
    return Mask(np.packbits(flags, bitorder="little"), len(flags))


def scattered(n_rows, share):
    return np.random.default_rng(n_rows).random(n_rows) < share


def opened(X, device, metric="euclidean", lazily=False):
    block, place = Block(X, {"y": np.arange(len(X))}), devices.select(device)
    metric = Metric.resolve(metric, P)
    return open_searcher(block, metric, place, Monitor(), copy=False, lazily=lazily)


def nearest(views, Q, k):
    found = search_all(Nearest(k), views, Q, Monitor()).map(to_host)
    assert not found.payload
    return found.keys, found.positions


def check(views, X, positions, Q, k, metric="euclidean"):
    """Both kinds of search against the oracle, for which `X` holds the passing rows alone."""
    sign = -1 if metric == "inner_product" else 1
    keys, found = nearest(views, Q, k)
    assert np.isin(found, positions).all()
    assert_exact(X, Q, min(k, len(X)), (sign * keys, positions.searchsorted(found)), metric)
    bounded = np.column_stack([Q, keys[:, -1]])
    hits = search_all(Within(None, 10**9), views, bounded, Monitor()).in_order(Monitor())
    assert np.isin(hits.positions, positions).all()
    assert not hits.payload
    lists = [
        np.fromiter(np.split(column, hits.offsets[1:-1]), object)
        for column in (sign * hits.keys, positions.searchsorted(hits.positions))
    ]
    assert_within(X, Q, sign * keys[:, -1], lists, metric)
    return keys, found


def check_masked(searcher, X, flags, Q, k, metric="euclidean"):
    views = {0: View(searcher, mask_of(flags))}
    return check(views, X[flags], np.flatnonzero(flags), Q, k, metric)


def gathered(searcher, mask):
    assert View(searcher, mask).narrowed(10**12, Monitor()).searcher is not searcher
    return mask


@pytest.mark.parametrize("n_rows", [0, 1, 8, 63, 64, 65, 1001])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_spare_bits_do_not_count(n_rows, share):
    flags = scattered(n_rows, share)
    bits = np.packbits(np.append(flags, np.ones(99, bool)), bitorder="little")
    mask = Mask(np.frombuffer(bits.tobytes(), np.uint8), n_rows)
    assert (mask.n_rows, mask.count) == (n_rows, flags.sum())
    assert_identical([mask.rows()], [np.flatnonzero(flags)])
    assert_identical([mask[3:70].rows()], [np.flatnonzero(flags[3:70])])


@pytest.mark.parametrize("metric", METRICS + PLAIN_METRICS)
def test_every_way_gives_the_same_bits(device, tiles, monkeypatch, metric):
    X, Q = rows_and_queries(gaussian, 0, 900, 2 if metric == "haversine" else 12, 3)
    searcher, flags = opened(X, device, metric), scattered(len(X), 0.2)
    keys, rows = nearest({0: View(opened(X[flags], device, metric))}, Q, 5)
    expected = keys, np.flatnonzero(flags)[rows]
    views = {0: View(searcher, gathered(searcher, mask_of(flags)))}
    assert_identical(nearest(views, Q, 5), expected)
    monkeypatch.setattr(view, "MOST_GATHERED", 0)
    for each in searcher, opened(X, device, metric, lazily=True):
        assert_identical(check_masked(each, X, flags, Q, 5, metric), expected)


@pytest.mark.parametrize("maker", HARD)
def test_hard_data(device, tiles, never_gathered, maker):
    X, Q = rows_and_queries(maker, 1, 700, 12, 3)
    for metric, share in ("euclidean", 0.8), ("cosine", 0.5), ("inner_product", 0.1):
        check_masked(opened(X, device, metric), X, scattered(len(X), share), Q, 4, metric)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "canberra"])
def test_a_masked_row_raises_no_threshold(device, tiles, never_gathered, metric):
    X, Q = rows_and_queries(gaussian, 2, 3000, 12, 3)
    far = np.arange(len(X)) >= 2960
    X[far] += 50
    check_masked(opened(X, device, metric), X, far, Q[:3], 7, metric)


@pytest.mark.parametrize("width", [3, 12])
def test_late_copies_of_a_row_stand_in_for_masked_ones(device, tiles, never_gathered, width):
    X, Q = rows_and_queries(duplicates, 3, 2500, width, 3)
    check_masked(opened(X, device), X, np.arange(len(X)) >= 2000, Q, 3)


@pytest.mark.parametrize("k", [1, 9, 700])
@pytest.mark.parametrize("lazily", [False, True])
def test_views_are_searched_as_one(device, tiles, k, lazily):
    X, Q = rows_and_queries(duplicates if k == 9 else gaussian, 4, 1000, 12, 3)
    views, kept, positions = {}, [], []
    cases = [(3, 1, 1), (1, None, 2), (200, 0, 1), (300, 0.6, 3), (296, 0.1, 2), (200, 0.1, 1)]
    for number, (size, share, gap) in enumerate(cases):
        rows, X, places = X[:size], X[size:], 2**33 * number + gap * np.arange(size)
        searcher, flags = opened(rows, device, lazily=lazily), scattered(size, share or 0)
        mask = gathered(searcher, mask_of(flags)) if share == 0.1 else mask_of(flags)
        if share is None:
            mask, flags = None, ~flags
        views[int(places[0])] = View(searcher, mask, Positions(places) if gap > 1 else None)
        kept.append(rows[flags])
        positions.append(places[flags])
    check(views, np.concatenate(kept), np.concatenate(positions), Q, k)


def test_no_rows_give_no_columns(device):
    X, Q = rows_and_queries(gaussian, 5, 50, 4)
    Q = devices.select(device).put(Q)
    for views in {}, {7: View(opened(X, device), mask_of(np.zeros(50, bool)))}:
        assert_identical(nearest(views, Q, 3), [np.empty((len(Q), 0), t) for t in ("f8", "i8")])
        hits = search_all(within := Within(9.0, 10), views, Q, Monitor())
        assert within.merge([hits, hits]).counts.tolist() == [0] * len(Q)


def test_parts_of_any_width(device):
    def part(*positions):
        positions = np.array([positions], np.int64)
        return Neighbors(positions / 2, positions, {})

    parts, four = [part(), part(5), part(), part(1, 7)], Nearest(4)
    placed = [each.map(devices.select(device).put) for each in parts]
    assert four.merge(placed).positions.tolist() == [[1, 5, 7]]
    assert four.merge(placed[::2]).keys.shape == (1, 0)
    for whole in four.join(placed), four.gather(enumerate(parts), 4):
        assert whole.positions.tolist() == [[-1, -1], [5, -1], [-1, -1], [1, 7]]
        assert whole.keys[1].tolist() == [2.5, np.inf]


def test_a_mask_owns_what_is_made_from_it(device):
    X, Q = rows_and_queries(gaussian, 6, 4000, 32)
    searcher, mask = opened(X, device), mask_of(scattered(len(X), 0.1))
    bare, positions = mask.nbytes, Positions(2 * np.arange(len(X)))
    nearest({0: View(searcher, gathered(searcher, mask), positions)}, Q, 3)
    assert mask.nbytes > bare + mask.count * X[0].nbytes
    assert sum(searcher.answered.values()) == len(Q)
    copy = weakref.ref(View(searcher, mask).narrowed(1, Monitor()).searcher)
    gc.disable()
    try:
        del mask
        assert copy() is None
    finally:
        gc.enable()


def test_with_no_room_to_gather_the_mask_serves(device, monkeypatch):
    def full(*_):
        failures.append(1)
        raise MemoryError

    X, Q = rows_and_queries(gaussian, 7, 1000, 12)
    searcher, failures = opened(X, device), []
    monkeypatch.setattr(searcher, "gain", lambda *_: 1)
    monkeypatch.setattr(searcher, "gather", full)
    check_masked(searcher, X, scattered(len(X), 0.1), Q, 3)
    assert len(failures) == 2


def test_threads_share_a_mask_and_a_lazy_searcher(device):
    X, Q = rows_and_queries(gaussian, 8, 2000, 12)
    flags = scattered(len(X), 0.2)
    expected = check_masked(opened(X, device), X, flags, Q, 3)
    views = {0: View(opened(X, device, lazily=True), mask := mask_of(flags))}
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda _: nearest(views, Q, 3), range(40)):
            assert_identical(found, expected)
    assert mask.nbytes > X[flags].nbytes


def test_a_lazy_searcher_gets_its_screens_when_they_pay(device):
    X, Q = rows_and_queries(gaussian, 9, 1000, 32, 10_240 if device == "gpu" else 20)
    searcher = opened(X, device, lazily=True)
    first = nearest({0: View(searcher)}, Q[:1], 3)
    assert searcher.answered == {"float64": 1}
    assert_identical([array[:1] for array in nearest({0: View(searcher)}, Q, 3)], first)
    assert searcher.answered["float64"] == 1


def test_combined_searchers_keep_their_tables(device):
    X, Q = rows_and_queries(gaussian, 10, 300, 12)
    whole = Block(X, table=pa.table({"id": np.arange(len(X))}))
    place = Metric("euclidean"), devices.select(device), Monitor()
    blocks = whole[:1], whole[1:200], whole[200:]
    parts = [open_searcher(block, *place, copy=False, lazily=True) for block in blocks]
    assert all(part.block.table is block.table for part, block in zip(parts, blocks, strict=True))
    searcher = combine_searchers(parts, *place)
    assert searcher.block.table.equals(whole.table)
    check_masked(searcher, X, scattered(len(X), 0.1), Q, 3)


def test_rows_are_taken_from_a_chain():
    X, rows = np.arange(20).reshape(10, 2), np.array([0, 5, 9])
    assert_identical([Chain([Chain([X[:1], X[1:4]]), X[4:]]).take(rows, axis=0)], [X[rows]])


@pytest.mark.parametrize("share", [0.99, 0.5, 0.1])
def test_the_tree_serves_dense_masks(never_gathered, share):
    X, Q = rows_and_queries(gaussian, 11, 8000, 3)
    searcher, flags = opened(X, "cpu"), scattered(len(X), share)
    nearest({0: View(searcher, mask_of(flags))}, Q, 5)
    assert searcher.answered == {"tree": len(Q)}
    check_masked(searcher, X, flags & (X[:, 0] > 0), Q, 5)
