"""The metrics beyond norms and products, against the oracle and against scikit-learn."""

import numpy as np
import pytest
from sklearn import neighbors

import mgknn
from tests.datasets import duplicates, gaussian, offset, rows_and_queries, small_integers
from tests.oracle import PLAIN_METRICS, assert_exact, assert_identical, assert_within

WEIGHTS = np.arange(40.0) % 4


def data(maker, metric, width=40):
    if metric == "haversine":
        # Latitudes stay short of the poles.
        return tuple(array / 3 for array in rows_and_queries(maker, 0, 600, 2, 5))
    return rows_and_queries(maker, 0, 600, width, 5)


@pytest.mark.parametrize("metric", PLAIN_METRICS)
@pytest.mark.parametrize(("maker", "width"), [(gaussian, 40), (duplicates, 9), (small_integers, 3)])
def test_against_the_oracle(here, tiles, metric, maker, width):
    X, Q = data(maker, metric, width)
    index = here.index(X, metric)
    assert_exact(X, Q, 7, found := index.search(Q, 7), metric)
    assert_identical(map(np.vstack, zip(*(index.search([q], 7) for q in Q), strict=True)), found)
    radii = found[0][:, -1]
    assert_within(X, Q, radii, within := index.radius_search(Q, radii), metric)
    assert min(map(len, within[1])) >= 7


@pytest.mark.parametrize(
    "parameters",
    [
        *({"metric": metric} for metric in PLAIN_METRICS),
        *({"p": p, "metric_params": {"w": WEIGHTS}} for p in (1, 2, 3)),
    ],
    ids=lambda parameters: str(parameters.get("metric") or parameters["p"]),
)
def test_against_scikit_learn(here, parameters):
    maker = small_integers if parameters.get("metric") == "hamming" else gaussian
    X, Q = (a.astype(float) for a in data(maker, parameters.get("metric")))
    ours = mgknn.NearestNeighbors(**parameters, **here.options).fit(X)
    theirs = neighbors.NearestNeighbors(**parameters).fit(X)
    distances = theirs.kneighbors(Q)[0]
    np.testing.assert_allclose(ours.kneighbors(Q)[0], distances, rtol=1e-12, atol=1e-14)
    radius = distances.max() * 1.001
    found, expected = (model.radius_neighbors(Q, radius, False) for model in (ours, theirs))
    assert [sorted(rows) for rows in found] == [sorted(rows) for rows in expected]
    assert ours.effective_metric_ == theirs.effective_metric_
    np.testing.assert_equal(ours.effective_metric_params_, theirs.effective_metric_params_)


@pytest.mark.parametrize("metric", ["correlation", "canberra", "braycurtis"])
@pytest.mark.parametrize("exponent", [-1000, 1021])
def test_scale_does_not_matter(here, metric, exponent):
    X, Q = (a.astype(float) for a in data(gaussian, metric))
    found = here.index(np.ldexp(X, exponent), metric).search(np.ldexp(Q, exponent), 5)
    assert_exact(X, Q, 5, found, metric)


def test_correlation_of_offset_and_constant_rows(here):
    X, Q = (a.astype(float) for a in data(offset, "correlation"))
    assert_exact(X, Q, 5, here.index(X, "correlation").search(Q, 5), "correlation")
    index = here.index([[0.1, 0.1, 0.1], [1, 2, 3], [3, 2, 1]], "correlation")
    assert index.search([[0.1] * 3, [2, 4, 6]], 3)[0].tolist() == [[1, 1, 1], [0, 1, 2]]


@pytest.mark.parametrize("exponent", [-700, 0, 700])
def test_a_column_of_weight_zero_counts_for_nothing(here, exponent):
    X, Q = (a.astype(float) for a in data(gaussian, "minkowski"))
    rows, queries = np.ldexp(X, exponent), np.ldexp(Q, exponent)
    rows[:, 0], queries[:, 0] = 1.5e308, -1.5e308
    model = mgknn.NearestNeighbors(metric_params={"w": WEIGHTS}, **here.options).fit(rows)
    distances, positions = model.kneighbors(queries)
    assert_exact(X * WEIGHTS**0.5, Q * WEIGHTS**0.5, 5, (np.ldexp(distances, -exponent), positions))
