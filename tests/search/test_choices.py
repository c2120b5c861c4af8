"""The GPU's choices that are made on the host: of a rank, of a copy, and of centres."""

import numpy as np
import pytest
from scipy import stats

from mgknn.search import forms
from mgknn.search.gpu import choice, clusters, schedule
from tests.datasets import far_blobs, gaussian, half_identical, outliers, trend


@pytest.mark.parametrize("k", [1, 2, 10, 100, 5000])
@pytest.mark.parametrize("share", [1e-5, 1 / 64, 1 / 4, 0.99, 1])
def test_a_guessed_rank_seldom_fails_and_is_not_much_too_safe(k, share):
    rank = schedule.rank(k, share)
    assert rank == k or stats.binom.sf(rank - 1, k, share) < 3e-6
    assert 1 <= rank <= min(k, stats.binom.isf(1e-9, k, share) + 1)


@pytest.mark.parametrize("n_tiles", [4096, 5000, 8192])
def test_the_early_stages_keep_away_from_the_ends(n_tiles):
    early = schedule.visiting_order(n_tiles)[:32]
    assert early.min() >= n_tiles // 200
    assert np.diff(np.sort(early)).max() <= n_tiles // 16


def test_int8_is_shunned_for_the_k_at_which_it_loses_and_tried_again():
    chosen = choice.Choice(2**20)
    for k, surplus in (10, 20), (1000, 3000):
        assert chosen.favours_int8(k, 10_000)
        chosen.record(k, 10_000, 10_000 * surplus)
    assert chosen.favours_int8(10, 10_000)
    assert not chosen.favours_int8(900, 10_000)
    assert not chosen.shuns_int8
    assert chosen.favours_int8(1000, choice.PATIENCE)


def test_one_hard_query_changes_nothing_but_a_run_of_them_does():
    chosen, favoured = choice.Choice(2**20), []
    for surplus in [4096, *[10] * 8, 4096, 4096, 4096, 4096]:
        favoured.append(chosen.favours_int8(10, 1))
        chosen.record(10, 1, surplus)
    assert favoured == [True] * 12 + [False]
    assert chosen.shuns_int8


@pytest.mark.parametrize(
    ("maker", "least", "most"),
    [
        (gaussian, 1, 1),
        (outliers, 1, 1),
        (half_identical, 1, 1),
        (far_blobs, 4, 4),
        (trend, 32, 64),
    ],
)
def test_only_rows_that_are_far_apart_in_a_few_ways_get_clusters(maker, least, most):
    points = maker(np.random.default_rng(0), 255, 64).astype(float)
    labels = clusters.labels(points - np.median(points, axis=0))
    assert least <= len(set(labels) - {-1}) <= most


def test_a_point_that_is_near_no_centre_joins_no_cluster():
    rng = np.random.default_rng(0)
    centres, blobs = 100 * rng.normal(size=(200, 64)), rng.integers(200, size=255)
    labels = clusters.labels(centres[blobs] + rng.normal(size=(255, 64)))
    assert len(set(labels)) > 50
    assert all(len(set(blobs[labels == label])) == 1 for label in set(labels) - {-1})


def test_a_larger_sample_shows_the_clusters_that_have_no_centre():
    rng = np.random.default_rng(0)
    centres, labels = 100 * rng.normal(size=(300, 64)), rng.integers(300, size=3000)
    points = np.vstack([centres[labels] + rng.normal(size=(3000, 64)), 1e6 * np.eye(5, 64)])
    found = clusters.missed(centres[:50], points)
    wanted = [np.flatnonzero(labels == label).tolist() for label in range(50, 300)]
    assert sorted(each.tolist() for each in found) == sorted(w for w in wanted if len(w) > 1)
    assert list(map(len, found)) == sorted(map(len, found), reverse=True)
    assert not clusters.missed(centres, points[:3000])
    assert not clusters.missed(centres[:50], centres[labels])


def test_a_root_is_refused_before_it_errs_by_more_than_the_screens_can_spare():
    rng, refused = np.random.default_rng(0), []
    axes = np.linalg.qr(rng.normal(size=(6, 6)))[0] * 10.0 ** rng.uniform(-9, 9, (6, 1))
    for least in 1, 1e-5, 1e-9, 0:
        form = axes * np.r_[least, np.ones(5)] @ axes.T
        refused.append((root := forms.root_of(tuple((form + form.T).flat))) is None)
        if root is not None:
            gaps = np.linalg.inv(axes).astype(np.longdouble)
            exact = np.einsum("ij,jk,ik->i", gaps, form + form.T, gaps)
            np.testing.assert_allclose(((gaps @ root) ** 2).sum(axis=1), exact, forms.ROOT_ERROR)
    assert refused == [False, False, True, True]


def test_the_float32_screens_power_is_within_its_bound():
    """``add_power`` of kernels/costs.cuh, for every fraction that its fixed point has."""
    fraction = np.arange(2**15) / 2**15
    m = (1 + fraction).astype(np.float32)
    power = m * ((np.float32(0.2337) * m - np.float32(0.69421163)) * m + np.float32(1.45706747))
    assert np.abs(power / 2**fraction - 1).max() < 0.0035
