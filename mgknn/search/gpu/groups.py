"""Centres of their own for rows that lie in a few clusters, far apart for their size.

The tensor cores' error grows with a row's distance from its centre. Around one centre it would hide
all that tells the rows of a cluster apart.
"""

from __future__ import annotations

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


class Groups(NamedTuple):
    #: As `spaces.on_gpu` lays them out; and the number of each tile's.
    centres: Array
    of_tiles: Array


def group(rows: Array, space: Space, monitor: Monitor) -> tuple[Ordering, Groups] | None:
    """The rows in order of their groups, if they have any. A tile has its first row's centre."""
    n_rows, width = rows.shape
    # Whitening errs by a share of the distance from the one centre.
    pinned = space.metric.name == "inner_product" or space.whitening is not None
    if n_rows < clusters.LEAST_ROWS or pinned:
        return None
    with monitor.slow_step():
        sample, points = space.sample()
        labels = clusters.labels(points)
    if not labels.any():
        return None
    medians = [spaces.median(sample[labels == label]) for label in np.unique(labels)]
    centres, keys = spaces.on_gpu(np.array(medians), space.metric), cp.empty(n_rows)
    kernel("assign_groups", space.row_defines, monitor)(
        -(-n_rows * TEAM // 256), 256, rows, n_rows, width, centres, len(medians),
        space.frame.scale, space.directions, _SPACING, keys,
    )  # fmt: skip
    ordering = sort_rows(rows, keys, monitor)
    with monitor.slow_step():
        of_tiles = cp.rint(keys[ordering.rows[:: schedule.TILE]] / _SPACING).astype(np.int32)
    return ordering, Groups(centres, of_tiles)
