"""What a searcher offers, whichever device it is on."""

from __future__ import annotations

from collections import Counter
from typing import Protocol

from mgknn.arrays import Array, to_host
from mgknn.search.block import Block
from mgknn.search.devices import Device
from mgknn.search.hits import Hits
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Pace
from mgknn.search.neighbors import Neighbors


class Searcher(Protocol):
    """Exact search of one block. Any number of threads may search at once."""

    #: How many queries each path has answered.
    answered: Counter[str]

    @property
    def block(self) -> Block: ...

    @property
    def rows_on_gpu(self) -> Array | None: ...

    def search(self, queries: Array, k: int, pace: Pace) -> Neighbors:
        """The best ``min(k, len(block))`` rows for each query, where the queries are."""

    def within(self, queries: Array, bounds: Array, most: int, pace: Pace) -> Hits:
        """The rows whose keys are within each query's bound; `bounds` is on the host.

        Raises `TooMany` before it keeps much more than `most` of them.
        """


def open_searcher(
    block: Block, metric: Metric, device: Device, pace: Pace, *, copy: bool
) -> Searcher:
    """Prepare a block that is not empty. Without `copy`, the caller never changes it."""
    metric.check_width(block.rows.shape[1])
    if device.kind == "gpu":
        from mgknn.search.gpu.searcher import GpuSearcher

        return GpuSearcher(block, metric, pace, copy=copy)
    with pace.slow_step():
        from mgknn.search.cpu.searcher import CpuSearcher

        block = block.map(lambda a: host.copy() if (host := to_host(a)) is a and copy else host)
    return CpuSearcher(block, metric, pace)
