"""The metrics of sets, against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import neighbors

import mgknn
from mgknn.search import booleans
from mgknn.search.cpu import bits
from tests.oracle import assert_identical


def fingerprints(n_rows, width, density):
    """With empty and full sets among the rows, and among the queries."""
    rows = np.random.default_rng(width).random((n_rows + 12, width)) < density
    rows[[3, 9, -1]], rows[[5, -2]] = False, True
    return rows[:n_rows], rows[n_rows:]


def by_scipy(X, Q, metric):
    """It gives NaN for two empty sets."""
    return np.nan_to_num(cdist(Q, X, metric))


@pytest.mark.parametrize("metric", booleans.NAMES)
@pytest.mark.parametrize(("width", "density"), [(5, 0.5), (70, 0.1), (300, 0.9)])
def test_ties_go_to_the_earlier_row(here, tiles, metric, width, density):
    X, Q = fingerprints(700, width, density)
    index, table = here.index(X.astype(np.uint8), metric), by_scipy(X, Q, metric)
    order = np.argsort(table, axis=1, kind="stable")
    distances, positions = index.search(Q, 9)
    assert_identical((distances, positions), (np.sort(table)[:, :9], order[:, :9]))
    within = index.radius_search(Q, distances[:, -1])[1]
    for found, ranked, keys, radius in zip(within, order, table, distances[:, -1], strict=True):
        assert found.tolist() == ranked[: (keys <= radius).sum()].tolist()
    passing = np.arange(len(X)) % 3 == 1
    expected = order[passing[order]].reshape(len(Q), -1)[:, :4]
    np.testing.assert_array_equal(index.search(Q, 4, where=passing)[1], expected)


@pytest.mark.parametrize(
    ("alias", "name"), [("tanimoto", "jaccard"), ("sokalmichener", "rogerstanimoto")]
)
def test_any_value_but_zero_is_in_the_set(here, alias, name):
    X, Q = fingerprints(300, 40, 0.3)
    values = np.random.default_rng(0).choice([-2, 5e-324, 1e-60, 0.5, 7], X.shape)
    found = here.index(X * values, alias).search(Q * values[:12], 5)
    assert_identical(found, here.index(X, name).search(Q, 5))


@pytest.mark.parametrize("metric", booleans.NAMES)
def test_against_scikit_learn(metric):
    X, Q = (rows[10:-2] for rows in (fingerprints(200, 60, 0.3)[0], fingerprints(30, 60, 0.4)[0]))
    ours, theirs = (
        module.NearestNeighbors(metric=metric, algorithm="brute").fit(X).kneighbors(Q)[0]
        for module in (mgknn, neighbors)
    )
    np.testing.assert_array_equal(ours, theirs)


def test_on_a_cluster_with_writes_and_a_save(device, shared_cluster, tmp_path):
    X, Q = fingerprints(400, 100, 0.2)
    expected, client = mgknn.Index.build(X, "jaccard", device="cpu").search(Q, 6), shared_cluster(2)
    with mgknn.Index.build(
        X[:300], "jaccard", ids=range(300), client=client, device=device
    ) as index:
        index.upsert(X[300:], range(300, 400))
        assert_identical(index.search(Q, 6), expected)
        index.save(tmp_path / "index")
    assert_identical(mgknn.load(tmp_path / "index", device=device).search(Q, 6), expected)


@pytest.mark.parametrize("metric", booleans.NAMES)
@pytest.mark.parametrize("width", [2048, 2049])
def test_a_row_that_ties_with_one_of_a_later_segment_comes_first(metric, width):
    """The larger segment is searched first, and its k-th key must not exclude an equal one."""
    X, Q = fingerprints(300, width, 0.4)
    with mgknn.Index.build(X[:100], metric, device="cpu") as index:
        index.upsert(X)
        table = by_scipy(np.vstack([X[:100], X]), Q, metric)
        for k in 1, 2, 3, 9:
            expected = np.argsort(table, axis=1, kind="stable")[:, :k]
            np.testing.assert_array_equal(index.search(Q, k)[1], expected)


@pytest.mark.parametrize("metric", sorted({*booleans.NAMES} - {"yule"}))
def test_float32_keeps_the_keys_of_narrow_sets_apart(metric):
    width = bits._MOST_IN_FLOAT32
    both, apart = np.mgrid[: width + 1, : width + 1].reshape(2, -1)
    counts = np.array([both, both, both + apart])[:, both + apart <= width]
    wide, narrow = (booleans.keys(metric, *counts.astype(t), width) for t in ("f8", "f4"))
    assert narrow.dtype == np.float32
    np.testing.assert_array_equal(narrow, wide.astype(np.float32))
    assert len(np.unique(narrow)) == len(np.unique(wide))
