"""Candidate lists in GPU memory; ``kernels/lists.cuh`` describes an entry."""

from __future__ import annotations

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu.launch import kernel
from mgknn.search.gpu.schedule import FEW
from mgknn.search.monitor import Monitor

ENTRY_BYTES = 12
#: In place of a count, why a list has no answer. ``kernels/common.cuh`` has their meanings.
MISSED, TIED, GIVEN_UP = range(2**31 - 3, 2**31)


class Lists:
    """`capacity` entries for each query. The counts and thresholds run on to `padded` queries."""

    def __init__(
        self, n_queries: int, padded: int, capacity: int, k: int, monitor: Monitor
    ) -> None:
        self.n_queries, self.capacity, self.k, self._monitor = n_queries, capacity, k, monitor
        # Bare memory is quicker to come by than arrays are, which counts for a single query.
        self.padded, alloc = padded, cp.cuda.alloc
        self.count_memory, self.thresholds = alloc(4 * padded), alloc(4 * padded)
        rows, values = alloc(4 * n_queries * capacity), alloc(8 * n_queries * capacity)
        #: What every kernel that works on lists takes.
        self.arguments = self.count_memory, rows, values, capacity

    @property
    def counts(self) -> Array:
        return cp.ndarray((self.n_queries,), np.int32, self.count_memory)

    def tighten(
        self, rank: int, trust: float, biases: Array | None, n_rows: int, most: int
    ) -> None:
        """Drop the rows that `rank` others beat, if those score `trust` of the way up their
        intervals. A list that keeps more than `most` is given up."""
        threads = 1024 if self.n_queries <= FEW else 128
        kernel("tighten", monitor=self._monitor)(
            self.n_queries, threads, rank, np.float32(trust), most, biases, n_rows,
            self.thresholds, *self.arguments,
        )  # fmt: skip

    def sort(self, length: int = 0) -> None:
        """Sort the verified lists in place, and cut them to k.

        `length` is about how long they are, if that is not about k.
        """
        threads = sorting(length or self.k)[0]
        kernel("sort_lists", monitor=self._monitor)(
            self.n_queries, threads, self.k, *self.arguments
        )


def sorting(length: int) -> tuple[int, dict[str, int]]:
    """The threads that sort a list of about that length, and the defines of `admit` for it."""
    threads = 64 if length <= 64 else 256 if length <= 2048 else 1024
    return threads, {"ROOM": 512 if threads == 64 else 3072}
