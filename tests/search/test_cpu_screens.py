"""The CPU's shortcuts: each bound holds, no bit changes, and little is left to verify."""

import numpy as np
import pytest

from mgknn.search import booleans
from mgknn.search.block import Block
from mgknn.search.cpu import bits, copies, grid, paths, searcher
from mgknn.search.cpu.distance import pair_keys
from mgknn.search.hits import TooMany
from mgknn.search.mask import Mask
from mgknn.search.metrics import NAMES, Metric
from mgknn.search.monitor import Monitor
from tests.datasets import HARD, gaussian, half_identical, rows_and_queries
from tests.oracle import assert_identical, form

WIDTH = 6
WEIGHTS = (0.0, 1e-9, 0.3, 1.0, 7.0, 1e6)
EUCLIDEAN, WEIGHTED = Metric("euclidean"), Metric("minkowski", 2.0, WEIGHTS)
HAMMING = Metric("hamming")
METRICS = [
    *(Metric(name) for name in NAMES if name not in ("minkowski", "mahalanobis")),
    Metric.resolve("mahalanobis", parameters={"VI": form(WIDTH)}),
    *(Metric("minkowski", p) for p in (0.25, 3.0, 32.0)),
    *(Metric("minkowski", p, WEIGHTS) for p in (1.0, 2.0, 2.5)),
]


def name_of(metric):
    return f"{metric.name}{metric.p or ''}{'w' * bool(metric.weights)}"


def width_for(metric):
    return 2 if metric.name == "haversine" else WIDTH


def all_keys(X, Q, metric):
    pairs = Q.astype(float).repeat(len(X), axis=0), np.tile(X.astype(float), (len(Q), 1))
    return pair_keys(*pairs, metric).reshape(len(Q), -1)


@pytest.fixture
def verified(monkeypatch):
    """The size of each batch of pairs that reaches the verify step."""

    def counting(queries, *rest):
        sizes.append(len(queries))
        return pair_keys(queries, *rest)

    sizes = []
    monkeypatch.setattr(searcher, "pair_keys", counting)
    return sizes


@pytest.fixture
def any_grid(monkeypatch):
    """A grid is used however coarse it is."""
    monkeypatch.setattr(grid, "_tells_apart", lambda *_: True)


def check(X, Q, k, metric, flags=None, radius=True):
    """Against the verify step applied to every row that passes, bit for bit."""
    opened = searcher.CpuSearcher(Block(X), metric, monitor := Monitor())
    mask = None if flags is None else Mask(np.packbits(flags, bitorder="little"), len(X))
    rows = np.arange(len(X)) if flags is None else np.flatnonzero(flags)
    keys = all_keys(X[rows], Q, metric)
    order = np.argsort(keys, axis=1, kind="stable")
    keys, rows = np.take_along_axis(keys, order, axis=1), rows[order]
    found = opened.search(Q, k, monitor, None, mask)
    assert_identical((found.keys, found.positions), (keys[:, :k], rows[:, :k]))
    if radius:
        bounds = found.keys[:, -1]
        hits = opened.within(Q, bounds, 10**9, monitor, mask).in_order(monitor)
        inside = keys <= bounds[:, None]
        assert_identical((hits.keys, hits.positions), (keys[inside], rows[inside]))
    return opened


@pytest.mark.parametrize("metric", METRICS, ids=name_of)
def test_every_bound_holds(metric, any_grid):
    for maker in HARD:
        X, Q = rows_and_queries(maker, 0, 60, width_for(metric), 6)
        keys, (query, column) = all_keys(X, Q, metric), np.indices((len(Q), len(X))).reshape(2, -1)
        for screen in paths.prepared(X, metric, Monitor()).screens:
            probe = screen.probe(Q.astype(float))
            scores = probe.scores(slots := slice(0, len(X)))
            ours, upper = keys[:, screen.order.rows(slots)], scores.upper.astype(float)
            lower = scores.lower(query, column, upper.ravel()).reshape(upper.shape)
            excludes = lower[:, :, None] > upper[:, None]
            assert (ours[:, :, None] < ours[:, None])[excludes].all(), maker
            for each in range(0, len(X), 10):
                assert (upper[:, each] >= probe.least(ours[:, each])).all(), maker


@pytest.mark.parametrize("metric", METRICS, ids=name_of)
def test_copies_that_tie_and_are_masked(metric, tiles):
    rng = np.random.default_rng(0)
    X = rng.integers(-1, 2, (25, width_for(metric)))[rng.geometric(0.15, 300) % 25].astype("f4")
    late = (np.arange(len(X)) > 100) & (rng.random(len(X)) < 0.5)
    for k, flags in (40, None), (3, late), (len(X), late):
        check(X, np.vstack([X[:8], X[:1] / 3, 0 * X[:1]]), k, metric, flags)


def test_rows_that_share_only_a_hash_stay_apart(monkeypatch):
    X, Q = rows_and_queries(half_identical, 0, 200, WIDTH)
    monkeypatch.setattr(copies, "_hashes", lambda words: np.zeros(len(words), np.uint64))
    check(X, Q, 5, EUCLIDEAN)
    check(X[1:], Q, 5, EUCLIDEAN)
    check(gaussian(np.random.default_rng(0), 50, WIDTH), Q, 5, EUCLIDEAN)


@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize("first", [0, 3000])
def test_copies_are_verified_once(verified, width, first):
    X, _ = rows_and_queries(half_identical, 1, 9000, width)
    Q = np.vstack([X[:5], np.median(X, axis=0)])
    opened = check(X, Q, 5, EUCLIDEAN, np.arange(len(X)) >= first if first else None)
    assert sum(verified) < 30 * len(Q)
    assert ("tree" in opened.answered) == (width == 3)
    with pytest.raises(TooMany):
        opened.within(Q[-1:], np.zeros(1), 1000, Monitor())


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_columns_without_weight_do_not_tell_rows_apart(verified, weight):
    X = gaussian(np.random.default_rng(0), 500, 2) * [1, 0]
    check(X, X[:4] + 1, 3, Metric("minkowski", 2.0, (0.0, weight)))
    assert sum(verified) == 2 * 4


@pytest.mark.parametrize("name", ["cosine", "inner_product", "correlation"])
def test_a_query_with_no_direction_takes_the_first_rows(verified, name):
    X, Q = rows_and_queries(gaussian, 2, 500, WIDTH)
    Q[::2] = 5 * (name == "correlation")
    for flags in None, np.arange(len(X)) % 3 == 2:
        check(X, Q, 4, Metric(name), flags, radius=False)
    assert sum(verified) < 2 * 6 * len(Q)


@pytest.mark.parametrize("name", ["canberra", "braycurtis"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_a_zero_query_takes_the_rows_with_the_most_zeros(verified, name, dtype):
    X = (100 * np.random.default_rng(0).uniform(-1, 1, (500, WIDTH))).astype(dtype)
    X[[401, 77]], X[300, 1:], X[200::9, 0] = 0, 0, -0.0
    for flags in None, np.arange(len(X)) % 3 == 2:
        check(X, np.zeros((3, WIDTH)), 5, Metric(name), flags, radius=False)
    assert sum(verified) == 2 * 3 * 5


@pytest.mark.parametrize("n_queries", [1, 2, 3])
def test_few_queries_among_rows_with_gaps(n_queries):
    X, Q = rows_and_queries(gaussian, 2, 5000, WIDTH)
    X[X > 0], X[20:, 0], Q[0, 1:] = np.nan, np.nan, np.nan
    check(X, Q[:n_queries], 30, Metric("nan_euclidean"))


@pytest.mark.parametrize(("name", "width"), [("cosine", 1), ("correlation", 2)])
def test_rows_that_differ_only_in_length(verified, name, width):
    X, Q = rows_and_queries(gaussian, 3, 2000, width)
    for flags in None, np.arange(len(X)) % 3 > 0:
        check(X, Q, 4, Metric(name), flags, radius=False)
    assert sum(verified) < 2 * 100 * len(Q)


@pytest.mark.parametrize("name", ["cosine", "correlation"])
def test_rows_that_are_parallel_but_for_rounding(name):
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 2, (300, 1)) * rng.normal(size=WIDTH)
    check(X, np.vstack([X[:2], rng.normal(size=WIDTH)]), 3, Metric(name))


@pytest.mark.parametrize("metric", METRICS, ids=name_of)
def test_every_metric_is_screened(verified, metric):
    X, Q = rows_and_queries(gaussian, 4, 1500, width_for(metric), 6)
    check(X, Q, 4, metric, radius=metric.name not in ("hamming", *booleans.NAMES))
    assert sum(verified) < 20 * len(Q)


@pytest.mark.parametrize("name", ["chebyshev", "hamming"])
def test_ties_of_exact_scores_are_not_verified(verified, name):
    X = np.random.default_rng(5).integers(2, size=(2000, 30), dtype=np.uint8)
    check(X, X[:9] * 2.0 + 2 * (name == "hamming"), 4, Metric(name), X[:, 0] > 0, radius=False)
    assert sum(verified) < 20 * 9


@pytest.mark.parametrize("name", ["manhattan", "chebyshev"])
class TestGrid:
    @pytest.mark.parametrize("width", [9, 32, 33, 100])
    def test_rows_and_queries_at_and_beyond_its_edge(
        self, tiles, monkeypatch, any_grid, name, width
    ):
        monkeypatch.setattr(grid, "_PIECE", 2000)
        rng = np.random.default_rng(0)
        X = rng.uniform(-1, 1, (300, width))
        X[:40:2], X[1:40:2] = 1 - rng.random((20, width)) / 1e3, rng.random((20, width)) / 1e3 - 1
        X[[41, 43, 45]] *= [[3], [1e9], [1e300]]
        Q = np.vstack([X[:2], X[40:46] * 1.001, X[50:52] * 4])
        for k, flags in (3, None), (len(X), None), (3, rng.random(len(X)) < 0.5):
            assert check(X, Q, k, Metric(name), flags).answered["int16"]

    def test_rounding_that_reverses_an_order(self, any_grid, name):
        """Its step is 1. The second row is the nearer, but rounds to farther in each column."""
        edges = (
            np.array([[-1023.0], [0], [1023]]).repeat(50, axis=0) + np.arange(150)[:, None] / 1e9
        )
        X = np.vstack([[[103.499]], [[96.499]], edges]).repeat(40, axis=1)
        X[1, :20] -= name == "manhattan"
        assert check(X, X[:1] * 0 + 99.501, 1, Metric(name)).answered == {"int16": 2}
        check(X, X[2:3], 60, Metric(name))  # From edge to edge, the largest sum.

    def test_one_that_cannot_tell_rows_apart_is_not_kept(self, name):
        X, Q = rows_and_queries(gaussian, 0, 1000, 20)
        assert check(X, Q, 3, Metric(name)).answered.keys() == {"int16"}
        X[:500] += 1e5
        assert [s.name for s in paths.prepared(X, Metric(name), Monitor()).screens] == ["float64"]

    def test_one_query_far_from_it_is_passed_on(self, verified, name):
        X, Q = rows_and_queries(gaussian, 0, 3000, 20)
        assert check(X, Q[:1] + 50, 3, Metric(name)).answered == {"float64": 2}
        assert sum(verified) < 20


@pytest.mark.parametrize("width", [1, 63, 64, 65, 256, 300])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_zeros_and_ones_are_counted_by_the_word(tiles, monkeypatch, width, dtype):
    monkeypatch.setattr(bits, "_PIECE", 48)
    monkeypatch.setattr(bits, "_PACKED", 1000)
    rng = np.random.default_rng(9)
    X = rng.integers(2, size=(130, width)).astype(dtype)
    # The farthest row of a negated one differs in every column.
    Q = np.vstack([1 - X[:3], rng.integers(2, size=(6, width))])
    for k, flags in (3, None), (len(X), None), (3, rng.random(len(X)) < 0.5):
        (screen,) = check(X, Q, k, HAMMING, flags)._paths.screens
    assert screen.probe(Q).packing == 64
    check(X, np.vstack([Q, Q[:1] / 2, -Q[:1]]), 3, HAMMING)
    X[-1, -1] = 2
    check(X, Q, len(X), HAMMING)


def test_rows_with_no_column_in_common_are_not_all_verified(verified):
    rng = np.random.default_rng(0)
    X, Q = rng.random((4000, 4)), rng.random((9, 4))
    X[:, :2] = Q[:, 2:] = np.nan
    X[[7, 3500], 0] = 0.5
    check(X, Q, 5, Metric("nan_euclidean"), np.arange(4000) > 1, radius=False)
    assert sum(verified) <= 9 * 20


def test_weights_get_the_tree_and_ignore_an_offset():
    X, Q = (a.astype(float) + 1e9 for a in rows_and_queries(gaussian, 6, 4096, WIDTH, 3))
    assert check(X, Q, 4, WEIGHTED).answered == {"tree": len(Q), "float32": len(Q)}


@pytest.mark.parametrize("weight", [1e-300, 1e300])
def test_extreme_weights(weight):
    X, Q = (a.astype(float) * [1e-170, 1] for a in rows_and_queries(gaussian, 7, 200, 2))
    for p in 2.0, 3.0:
        check(X, Q, 4, Metric("minkowski", p, (weight, 1e-60)))


@pytest.mark.parametrize("apart", [1e4, 1e12])
def test_far_clusters_reach_a_screen_that_resolves_them(verified, apart):
    X, Q = (
        a + apart * np.sign(a[:, :1], dtype=float) for a in rows_and_queries(gaussian, 8, 3000, 9)
    )
    check(X, Q, 4, EUCLIDEAN)
    assert sum(verified) < 20 * len(Q)
