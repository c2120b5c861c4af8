"""Versions and merges as plain data: what a write costs does not grow with the index."""

import math

import numpy as np
import pytest

from mgknn.live import history, policy
from mgknn.live.writes import Receipt
from mgknn.storage.versions import Segment, Version, new_name

NONE = np.empty(0, np.int64)
ROW = 1536


def segment(start, n_rows):
    return Segment(new_name(), start, start + n_rows, n_rows, n_rows * ROW)


def settled(version, at_rest):
    """With every merge done, and the rows that those wrote."""
    written = 0
    while run := next(
        filter(None, (policy.next_merge(version, (), small=s, at_rest=at_rest) for s in (1, 0))), ()
    ):
        new = segment(run[0].start, sum(each.n_rows for each in run))
        version, written = history.merged(version, run, new, NONE), written + new.n_rows
    return version, written


@pytest.mark.parametrize("batch", [1, 300, 10_000])
def test_a_row_is_written_again_only_a_few_times(batch):
    base, count, written, most = segment(0, 10**9), 1500, 0, 0
    version = Version(n_positions=base.stop, segments=(base,))
    for _ in range(count):
        version = history.written(version, segment(version.n_positions, batch), NONE, None, {}, 0)
        version, more = settled(version, at_rest=False)
        written, most = written + more, max(most, len(version.segments))
    assert written * ROW <= count * (2**20 / 2 + math.log2(count) * batch * ROW)
    assert most <= 24
    assert version.segments[0] is base
    assert len(settled(version, at_rest=True)[0].segments) <= 8


def test_deletions_stay_in_few_runs_and_a_merge_drops_only_its_own():
    first, second = segment(0, 4000), segment(4000, 4000)
    version, rewritten = Version(n_positions=8000, segments=(first, second)), 0
    order = np.random.default_rng(0).permutation(8000)[:3000]
    for some in np.sort(order.reshape(-1, 10)):
        version = history.written(version, None, some, None, {}, 0)
        rewritten += len(version.deleted[-1].positions)
        assert len(version.deleted) <= 6
    assert rewritten <= 20 * len(order)
    assert policy.next_merge(version, [first.name], small=True, at_rest=True) == (second,)
    dropped = np.setdiff1d(version.deleted_in(second), order[-500:])  # The others came meanwhile.
    new = Segment(new_name(), 4000, 8000, 4000 - len(dropped), 0)
    after = history.merged(version, [second], new, dropped)
    assert (after.n_rows, after.number) == (5000, version.number)
    assert after.deleted_in(new).tolist() == sorted(p for p in order[-500:] if p >= 4000)
    assert history.merged(after, [second], new, dropped) is None


def test_a_version_says_which_receipts_it_has_forgotten():
    version = Version()
    for serial in range(1, history.MOST_RECEIPTS + 3):
        version = history.written(
            version, None, NONE, None, {str(serial): Receipt(serial, 0, 0)}, 0
        )
    assert (version.forgotten, min(map(int, version.receipts)), version.number) == (2, 3, 0)
