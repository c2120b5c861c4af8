"""Search on one device, against the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mgknn.search.cpu.distance import pair_keys
from tests import oracle
from tests.datasets import HARD, duplicates, far_blobs, gaussian, rows_and_queries
from tests.oracle import METRICS, P, assert_exact, assert_identical
from tests.support import Place

every_metric = pytest.mark.parametrize("metric", METRICS)


def check(place, X, Q, k, metric="euclidean", p=P):
    with place.index(X, metric, p=p) as index:
        assert_exact(X, Q, k, index.search(Q, k), metric, p)
        return index.status()["workers"]["this process"]["answered"]


@every_metric
@pytest.mark.parametrize("maker", HARD)
def test_hard_data(here, tiles, maker, metric):
    check(here, *rows_and_queries(maker, 0, 2500, 40), 7, metric)


@every_metric
@settings(max_examples=40)
@given(
    maker=st.sampled_from(HARD),
    seed=st.integers(0, 2**32),
    n=st.integers(1, 1500),
    width=st.sampled_from([1, 2, 3, 9, 16, 33, 48]),
    k=st.integers(1, 300),
)
def test_any_shape(here, tiles, metric, maker, seed, n, width, k):
    check(here, *rows_and_queries(maker, seed, n, width, 4), min(k, n), metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "manhattan"])
@pytest.mark.parametrize("width", [1, 8, 9, 63, 64, 65, 128, 200, 256, 257, 784, 2100])
def test_widths(here, metric, width):
    check(here, *rows_and_queries(gaussian, width, 700, width), 5, metric)


def test_rows_too_wide_to_screen(here):
    check(here, *rows_and_queries(gaussian, 0, 20, 2**16 + 1, 2), 3)


@pytest.mark.parametrize("n_queries", [1, 127, 256, 257, 1300])
def test_query_counts(here, n_queries):
    X, Q = rows_and_queries(gaussian, 1, 900, 24, n_queries)
    check(here, X, Q[:n_queries], 4)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "minkowski"])
@pytest.mark.parametrize("k", [1, 128, 1000, 4999, 5000])
def test_k_up_to_the_row_count(here, metric, k):
    check(here, *rows_and_queries(gaussian, 2, 5000, 12, 2), k, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "chebyshev"])
@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_integer_types_at_their_limits(here, metric, dtype):
    rng, dtype = np.random.default_rng(3), np.dtype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    data = rng.integers(low, high, size=(620, 20), dtype=dtype, endpoint=True)
    check(here, data[:600], data[595:], 6, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "manhattan"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("end", ["max", "smallest_normal"])
def test_float_types_at_their_limits(here, metric, dtype, end):
    data = np.random.default_rng(4).uniform(-1, 1, (620, 20)) * float(getattr(np.finfo(dtype), end))
    check(here, data[:600].astype(dtype), data[595:].astype(dtype), 6, metric)


def test_queries_are_not_rounded_to_the_type_of_the_rows(here):
    X = np.arange(200, dtype=np.uint8)[:, None].repeat(16, axis=1)
    Q = np.array([[7.5 + 1e-11], [7.5 - 1e-11], [-3.25], [1000]]).repeat(16, axis=1)
    assert here.index(X).search(Q, 1)[1].ravel().tolist() == [8, 7, 0, 199]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev", "minkowski"])
@pytest.mark.parametrize("exponent", [-1000, -500, -290, -130, 130, 290, 500, 1000])
def test_any_scale(here, metric, exponent):
    X, Q = (a.astype(np.float64) for a in rows_and_queries(gaussian, 5, 700, 12))
    distances, positions = here.index(np.ldexp(X, exponent), metric, p=P).search(
        np.ldexp(Q, exponent), 5
    )
    unscaled = distances if metric == "cosine" else np.ldexp(distances, -exponent)
    assert_exact(X, Q, 5, (unscaled, positions), metric)


@every_metric
@pytest.mark.parametrize("scale", [1e-60, 1e-9, 1e9, 1e60])
def test_queries_on_another_scale_than_the_rows(here, metric, scale):
    X, Q = rows_and_queries(gaussian, 6, 700, 12)
    check(here, X, Q.astype(np.float64) * scale, 5, metric)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "sqeuclidean", "inner_product"])
def test_overflow_is_refused(here, metric):
    index = here.index([[1.5e308, 1.5e308], [1.0, 2.0]], metric)
    with pytest.raises(ValueError, match="overflow float64"):
        index.search([[-1.5e308, -1.5e308]], 2)


def test_a_huge_row_that_is_no_neighbour_does_no_harm(here):
    X, Q = (a.astype(np.float64) for a in rows_and_queries(gaussian, 7, 700, 12))
    found = here.index(np.vstack([X, np.full(12, 1e308)])).search(Q, 5)
    assert_exact(X, Q, 5, found)


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 7, 100])
def test_powers(here, p):
    check(here, *rows_and_queries(gaussian, 8, 700, 12), 5, "minkowski", p)


def test_a_power_whose_terms_overflow(here):
    X, Q = rows_and_queries(gaussian, 8, 700, 12)
    distances, positions = here.index(X * 1024, "minkowski", p=200).search(Q * 1024, 5)
    assert_exact(X, Q, 5, (distances / 1024, positions), "minkowski", 200)


@pytest.mark.parametrize(
    ("alias", "p", "metric"),
    [
        ("l2", 9, "euclidean"),
        ("l1", 9, "manhattan"),
        ("cityblock", 9, "manhattan"),
        ("infinity", 9, "chebyshev"),
        ("minkowski", np.inf, "chebyshev"),
        ("p", P, "minkowski"),
    ],
)
def test_aliases(here, alias, p, metric):
    X, Q = rows_and_queries(gaussian, 9, 50, 4)
    assert_exact(X, Q, 3, here.index(X, alias, p=p).search(Q, 3), metric)


def test_zero_vectors_are_at_cosine_distance_one(here, tiles):
    X = np.vstack([-np.ones((700, 12)), np.zeros((2, 12)), np.ones((1, 12))])
    X[:700] += np.random.default_rng(0).normal(size=(700, 12)) / 10
    distances, positions = here.index(X, "cosine").search([np.ones(12), np.zeros(12)], 3)
    assert distances.tolist() == [[0, 1, 1], [1, 1, 1]]
    assert positions.tolist() == [[702, 700, 701], [0, 1, 2]]


@pytest.mark.parametrize("metric", [m for m in METRICS if m != "inner_product"])
def test_a_row_is_at_distance_zero_from_itself(here, metric):
    X = gaussian(np.random.default_rng(10), 600, 50) + 1000
    distances, positions = here.index(X, metric, p=P).search(X, 1)
    assert not distances.any()
    assert (positions.ravel() == np.arange(600)).all()


@every_metric
def test_the_batch_does_not_change_a_bit(here, metric):
    X, Q = rows_and_queries(far_blobs, 11, 1500, 70, 40)
    index = here.index(X, metric, p=P)
    singly = [index.search(query[None], 6) for query in Q]
    assert_identical(map(np.vstack, zip(*singly, strict=True)), index.search(Q, 6))


def test_ordinary_data_needs_only_the_first_screen(here):
    X, Q = rows_and_queries(gaussian, 12, 60_000, 32)
    X[[5, 999]] *= 1e6
    answered = check(here, X + 1000, Q + 1000, 10)
    assert list(answered.values()) == [len(Q)]
    assert "float64" not in answered


def test_a_no_data_value_leaves_the_cpu_few_rows_to_verify(monkeypatch):
    def counting(queries, *rest):
        verified.append(len(queries))
        return pair_keys(queries, *rest)

    X, Q = rows_and_queries(gaussian, 12, 5000, 32)
    X[7, 3], verified = np.finfo(np.float32).max, []
    monkeypatch.setattr("mgknn.search.cpu.searcher.pair_keys", counting)
    check(Place("cpu"), X, Q, 10)
    assert sum(verified) < 20 * len(Q)


def test_products_whose_centre_is_too_small_for_its_norm(here):
    X = np.ldexp(
        1 + np.random.default_rng(0).integers(-1, 2, (3000, 4)) * [0, 0, 0, 2.0**-52], -545
    )
    X[-1] = -(2.0**-299)
    assert here.index(X, "inner_product").search([[1.0, 1, 1, 2.0**-30]], 3)[1].tolist() == [
        [0, 1, 2]
    ]


@pytest.mark.parametrize("spread", [0, 1])
def test_cosine_of_rows_that_are_all_parallel(here, spread):
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 1 + spread, (3000, 1)) * rng.normal(size=5)
    check(here, X, np.vstack([X[:3], rng.normal(size=(3, 5))]), 4, "cosine")


def test_mass_ties_reach_the_float64_path(here, monkeypatch):
    # Otherwise these rows are seen to be identical, and only a few of them are screened.
    monkeypatch.setattr("mgknn.search.cpu.copies.Copies.among", lambda *_: None)
    monkeypatch.setattr("mgknn.search.gpu.schedule.DUPLICATES", 10**6)
    X, Q = rows_and_queries(duplicates, 13, 30_000, 16)
    assert check(here, X, Q, 10) == {"float64": len(Q)}


def test_the_oracle_catches_a_missing_neighbour_and_a_lost_tie():
    X, Q = np.array([[0.0], [1], [1], [1 + 1e-10]]), np.zeros((1, 1))
    assert_exact(X, Q, 2, oracle.search(X, Q, 2))
    for rows, complaint in [([0, 3], "wrong neighbours"), ([0, 2], "tie lost")]:
        with pytest.raises(AssertionError, match=complaint):
            assert_exact(X, Q, 2, (X[rows].T, np.array([rows])))
