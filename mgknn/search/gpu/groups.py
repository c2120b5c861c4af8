"""Centres of their own for rows that lie in clusters, far apart for their size.

The tensor cores' error grows with a row's distance from its centre. Around one centre it would hide
all that tells the rows of a cluster apart.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import clusters, schedule, spaces
from mgknn.search.gpu.launch import TEAM, kernel
from mgknn.search.gpu.ordering import Ordering, sort_rows
from mgknn.search.gpu.spaces import Space
from mgknn.search.monitor import Monitor

#: Between the keys of two groups. It is several times any row's distance from a centre.
_SPACING = 2.0**45
#: The size of the second sample, for each cluster that there may be; and in all.
_POINTS_FOR_ONE, _SAMPLED_VALUES = 6, 2**22


class Groups(NamedTuple):
    #: As `spaces.on_gpu` lays them out; and the number of each tile's.
    centres: Array
    of_tiles: Array


def group(rows: Array, space: Space, monitor: Monitor) -> tuple[Ordering, Groups] | None:
    """The rows in order of their groups, if they have any. A tile has its first row's centre."""
    # Whitening errs by a share of the distance from the one centre.
    pinned = space.metric.name == "inner_product" or space.whitening is not None
    if not (most := clusters.most(*rows.shape)) or pinned:
        return None
    with monitor.slow_step():
        if not (medians := _medians(space, most)):
            return None
    centres = spaces.on_gpu(np.array([*medians, space.frame.centre]), space.metric)
    keys = _keys(space, rows, space.directions, centres[:-1], monitor)
    ordering = sort_rows(rows, keys, monitor)
    # In a tile of two groups, the far rows would pass for near ones with half of all queries. So
    # the rows that fill no tile of their own make a last group, around the centre of all.
    with monitor.slow_step():
        order = ordering.rows[: ordering.ends[0]]
        if len(left := order[spare := _left_over(keys[order], len(medians))]):
            directions = None if space.directions is None else space.directions[left]
            last = _keys(space, rows[left], directions, centres[-1:], monitor)
            keys[left] = last + len(medians) * _SPACING
            order[:] = cp.concatenate([order[~spare], left[cp.argsort(last)]])
        of_tiles = cp.rint(keys[ordering.rows[:: schedule.TILE]] / _SPACING).astype(np.int32)
    return ordering, Groups(centres, of_tiles)


def _medians(space: Space, most: int) -> list[Array]:
    """Of the clusters that a sample shows, if any; and of those that a larger one adds."""
    sample = space.sample()
    if not (labels := clusters.labels(space.in_frame(sample))).any():
        return []
    medians = [spaces.median(sample[labels == label]) for label in np.unique(labels[labels >= 0])]
    known = space.in_frame(np.reshape(medians, (-1, width := sample.shape[1])))
    sample = space.sample(min(_POINTS_FOR_ONE * most, _SAMPLED_VALUES // width))
    missed = clusters.missed(known, space.in_frame(sample))
    medians += [spaces.median(sample[some]) for some in missed]
    return medians[:most]


def _keys(
    space: Space, rows: Array, directions: Array | None, centres: Array, monitor: Monitor
) -> Array:
    keys = cp.empty(len(rows))
    kernel("assign_groups", space.row_defines, monitor)(
        -(-len(rows) * TEAM // 256), 256, rows, *rows.shape, centres, len(centres),
        space.frame.scale, directions, _SPACING, keys,
    )  # fmt: skip
    return keys


def _left_over(keys: Array, n_groups: int) -> Array:
    """Which of the sorted keys come after their group's whole tiles."""
    between = cp.asarray((np.arange(n_groups + 1) - 0.5) * _SPACING)
    spare = np.zeros(len(keys), bool)
    for start, stop in pairwise(cp.searchsorted(keys, between).get()):
        spare[stop - (stop - start) % schedule.TILE : stop] = True
    return cp.asarray(spare)
