"""What a screen on the GPU offers. docs/bound.md derives the bounds."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.frame import threshold_margin
from mgknn.search.gpu.compiler import C_TYPES
from mgknn.search.gpu.launch import TEAM, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.spaces import Space
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor

#: ``scan(grid, tiles)`` appends to the lists what those tiles hold of interest.
Scan = Callable[[tuple[int, int], Array], None]


class Scores(IntEnum):
    """What a screen's scores are, as in ``kernels/thresholds.cuh``."""

    PRODUCTS, DISTANCES, GROUPED_PRODUCTS = range(3)


class Screen(Protocol):
    name: str
    #: Queries that one thread block takes, and how many such blocks share a multiprocessor.
    query_block: int
    occupancy: int
    #: Queries x rows x columns that make one step.
    step_work: int
    space: Space
    scores: Scores
    #: Whether its thresholds may be guessed, and a query that fares badly early on should go to a
    #: finer screen at once.
    coarse: bool
    #: How far up its interval a score is nearly sure to be, as a share of the interval.
    trust: float
    #: If the lists hold slots of a sorted copy: each slot's row, and its bias.
    order: Array | None
    biases: Array | None

    def open(
        self, queries: Array, lists: Lists, monitor: Monitor, mask: Mask | None = None
    ) -> Scan:
        """Prepare C-ordered queries and open their lists, which no masked row will enter."""

    def slots_for(self, k: int) -> int:
        """How many of the first slots are sure to hold every query's best k, if none is masked."""


def set_thresholds(
    screen: Screen, queries: Array, bounds: Array, lists: Lists, monitor: Monitor
) -> None:
    """Close open lists to the rows whose keys exceed the last column of `bounds`."""
    with_bounds("set_thresholds", screen, queries, bounds, lists, monitor, lists.count_memory)


def with_bounds(
    name: str,
    screen: Screen,
    queries: Array,
    bounds: Array,
    lists: Lists,
    monitor: Monitor,
    *more: object,
) -> None:
    """Launch a kernel that turns the last column of `bounds` into the screen's scores."""
    queries = (space := screen.space).queries(queries, monitor)
    count, width = queries.shape
    kernel(name, space.defines | {"QUERY": C_TYPES[queries.dtype]}, monitor)(
        -(-count * TEAM // 256), 256, queries, count, width, space.centre, space.frame.scale,
        space.metric.p, threshold_margin(width), int(screen.scores), bounds, bounds.shape[1],
        lists.thresholds, *more,
    )  # fmt: skip


def widened(values: Array, monitor: Monitor) -> Array:
    if values.dtype == np.float64:
        return values
    wide = cp.empty(values.shape, np.float64)
    widen = kernel("widen", {"ROW": C_TYPES[values.dtype]}, monitor)
    widen(-(-values.size // 256), 256, values, np.int64(values.size), wide)
    return wide
