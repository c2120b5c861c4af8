"""Radius search on one device, against the oracle."""

import numpy as np
import pytest

from mgknn.search import hits
from mgknn.search.gpu import schedule
from tests.datasets import HARD, far_blobs, gaussian, rows_and_queries
from tests.oracle import METRICS, P, assert_same_lists, assert_within

every_metric = pytest.mark.parametrize("metric", METRICS)


def answered(index):
    return index.status()["workers"]["this process"]["answered"]


def check_at_the_boundary(index, X, Q, k, metric):
    """Each query's radius is its k-th distance to the last bit, so a bound has no room to spare."""
    distances, positions = index.search(Q, k)
    found = index.radius_search(Q, distances[:, -1])
    assert_within(X, Q, distances[:, -1], found, metric)
    assert_same_lists(([each[:k] for each in part] for part in found), (distances, positions))


@every_metric
def test_hard_data(here, tiles, metric):
    for maker in HARD:
        X, Q = rows_and_queries(maker, 0, 700, 40, 5)
        check_at_the_boundary(here.index(X, metric, p=P), X, Q, 7, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize(("n", "width"), [(1, 1), (129, 3), (5001, 9), (300, 300)])
def test_shapes(here, metric, n, width):
    X, Q = rows_and_queries(gaussian, 1, n, width)
    X[-1] = Q[0] = 0
    check_at_the_boundary(here.index(X, metric), X, Q, -(-n // 3), metric)


@every_metric
@pytest.mark.parametrize("scale", [1e-60, 1e-9, 1e9, 1e60])
def test_queries_on_another_scale_than_the_rows(here, metric, scale):
    X, Q = rows_and_queries(gaussian, 2, 300, 12, 3)
    check_at_the_boundary(here.index(X, metric, p=P), X, Q.astype(float) * scale, 5, metric)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("exponent", [-1000, -290, 290, 500])
def test_any_scale(here, metric, exponent):
    X, Q = (np.ldexp(a.astype(float), exponent) for a in rows_and_queries(gaussian, 3, 300, 12))
    index = here.index(X, metric)
    distances, positions = index.search(Q, 5)
    found = index.radius_search(Q, distances[:, -1])
    assert_same_lists(([each[:5] for each in part] for part in found), (distances, positions))


@every_metric
def test_radii_that_hold_nothing_and_everything(here, metric):
    X, Q = rows_and_queries(gaussian, 4, 300, 12)
    index, sign = here.index(X, metric, p=P), -1 if metric == "inner_product" else 1
    for radius in 0, 1e-300, 1e300, sign * np.inf:
        assert_within(X, Q, radius, found := index.radius_search(Q, radius), metric)
    assert {len(rows) for rows in found[1]} == {300}


def test_many_queries(here, monkeypatch):
    monkeypatch.setattr(hits, "_RUN", 100)
    X, Q = rows_and_queries(gaussian, 5, 300, 12, 1300)
    assert_within(X, Q, 3.5, here.index(X).radius_search(Q, 3.5))


def test_ordinary_data_needs_only_the_first_screen(here):
    X, Q = rows_and_queries(gaussian, 6, 30_000, 32)
    index = here.index(X + 1000)
    assert_within(X + 1000, Q + 1000, 5.5, index.radius_search(Q + 1000, 5.5))
    assert list(answered(index).values()) == [len(Q)]
    assert "float64" not in answered(index)


def test_a_loose_screen_passes_its_queries_on(here, monkeypatch):
    monkeypatch.setattr(schedule, "LEAST_CAPACITY", 256)
    X, Q = rows_and_queries(far_blobs, 0, 12_000, 16)
    X, Q = (a + 1e5 * np.sign(a[:, :1]) for a in (X, Q))
    index = here.index(X)
    assert_within(X, Q, 3, index.radius_search(Q, 3))
    assert sum(answered(index).values()) == len(Q)
    assert ("float64" if here.device == "cpu" else "float32") in answered(index)


def test_overflow_is_refused(here):
    index = here.index([[1.5e308, 1.5e308], [1.0, 2.0]], "inner_product")
    with pytest.raises(ValueError, match="row 1 of X overflow float64"):
        index.radius_search([[0, 0], [1.5e308, 1.5e308]], 0)


def test_the_oracle_catches_a_missing_row():
    X, Q = np.array([[0.0], [1], [2]]), np.zeros((1, 1))
    distances, positions = np.empty((2, 1), object)
    distances[0], positions[0] = np.zeros(1), np.zeros(1, np.int64)
    assert_within(X, Q, 0.5, (distances, positions))
    with pytest.raises(AssertionError, match="missing"):
        assert_within(X, Q, 1.5, (distances, positions))
