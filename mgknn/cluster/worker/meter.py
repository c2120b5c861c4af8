"""What a worker counts for Prometheus. The counts travel to the scheduler in its reports."""

from __future__ import annotations

import bisect
import sys
import time
from collections.abc import Mapping
from dataclasses import replace

from mgknn.cluster.protocol.messages import BUCKETS, Usage
from mgknn.search import overflows

#: Seconds between two readings of the GPU's memory on a worker that is never idle.
_READING_INTERVAL = 5.0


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
        """From the executor, since CUDA can block. A worker that uses no GPU is left that way."""
        if cupy := getattr(sys.modules.get("mgknn.search.gpu.searcher"), "cp", None):
            free, total = cupy.cuda.runtime.memGetInfo()
            self._gpu_memory = total - free, total

    def usage(self, answered: Mapping[str, int]) -> Usage:
        usage = replace(self._usage, answered=dict(answered), overflowed=overflows.totals())
        return replace(usage, gpu_memory=self._gpu_memory)
