"""What a screen on the GPU offers. docs/bound.md derives the bounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.frame import Frame, threshold_margin
from mgknn.search.gpu.compiler import C_TYPES
from mgknn.search.gpu.launch import kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.measures import TEAM
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor

#: ``scan(grid, tiles)`` appends to the lists what those tiles hold of interest.
Scan = Callable[[tuple[int, int], Array], None]


class Screen(Protocol):
    name: str
    #: Queries that one thread block takes, and how many such blocks share a multiprocessor.
    query_block: int
    occupancy: int
    #: Queries x rows x columns that make one step.
    step_work: int
    #: Its coordinates, with their centre on the GPU, and whether a score is a negated distance.
    frame: Frame
    centre: Array
    scores_distances: bool
    #: Whether a query that fares badly early on should go to a finer screen at once.
    coarse: bool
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
    (count, width), frame = queries.shape, screen.frame
    kernel("set_thresholds", {"METRIC": frame.metric.name.upper()}, monitor)(
        -(-count * TEAM // 256), 256, widened(queries, monitor), count, width, screen.centre,
        frame.scale, bounds, bounds.shape[1], threshold_margin(width),
        int(screen.scores_distances), lists.count_memory, lists.thresholds,
    )  # fmt: skip


def widened(values: Array, monitor: Monitor) -> Array:
    if values.dtype == np.float64:
        return values
    wide = cp.empty(values.shape, np.float64)
    widen = kernel("widen", {"ROW": C_TYPES[values.dtype]}, monitor)
    widen(-(-values.size // 256), 256, values, np.int64(values.size), wide)
    return wide
