"""What a worker counts for Prometheus. The counts travel to the scheduler in its reports."""

from __future__ import annotations

import bisect
import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mgknn.search import overflows

#: The upper ends of the latency histogram's buckets, in seconds.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, math.inf)
#: Seconds between two readings of the GPU's memory on a worker that is never idle.
_READING_INTERVAL = 5.0


@dataclass(frozen=True)
class Usage:
    """Totals since the worker's process began."""

    queries: int = 0
    #: The batches that it coordinated, in each bucket, and the time that they took.
    batches: tuple[int, ...] = (0,) * len(BUCKETS)
    seconds: float = 0.0
    #: Searches of one shard for one query, by the screen that sufficed.
    answered: Mapping[str, int] = field(default_factory=dict)
    #: The same, by each screen that did not.
    overflowed: Mapping[str, int] = field(default_factory=dict)
    #: Bytes in use on its GPU, and in all.
    gpu_memory: tuple[int, int] | None = None


class Meter:
    def __init__(self) -> None:
        self._usage, self._due = Usage(), 0.0
        self._gpu_memory: tuple[int, int] | None = None

    def count(self, queries: int, seconds: float) -> None:
        old, batches = self._usage, list(self._usage.batches)
        batches[bisect.bisect_left(BUCKETS, seconds)] += 1
        self._usage = Usage(old.queries + queries, tuple(batches), old.seconds + seconds)

    def reading_is_due(self) -> bool:
        due = self._gpu_memory is not None and time.monotonic() >= self._due
        self._due = time.monotonic() + _READING_INTERVAL if due else self._due
        return due

    def read_gpu_memory(self) -> None:
        """From a lane, since a CUDA call can block. A worker that uses no GPU is left that way."""
        if cupy := getattr(sys.modules.get("mgknn.search.gpu.searcher"), "cp", None):
            free, total = cupy.cuda.runtime.memGetInfo()
            self._gpu_memory = total - free, total

    def usage(self, answered: Mapping[str, int]) -> Usage:
        usage = replace(self._usage, answered=dict(answered), overflowed=overflows.totals())
        return replace(usage, gpu_memory=self._gpu_memory)
