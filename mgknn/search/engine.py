"""Opening blocks on a device, and searching several of them as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from mgknn.arrays import Array, on_gpu, to_host
from mgknn.search.block import Block
from mgknn.search.devices import Device
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest, QueryType
from mgknn.search.searcher import F, Searcher


def open_searcher(
    block: Block, metric: Metric, device: Device, monitor: Monitor, *, copy: bool
) -> Searcher:
    """Prepare a block that is not empty. Without `copy`, the caller never changes it."""
    metric.check_width(block.rows.shape[1])
    if device.kind == "gpu":
        from mgknn.search.gpu.searcher import GpuSearcher

        return GpuSearcher(block, metric, monitor, copy=copy)
    with monitor.slow_step():
        from mgknn.search.cpu.searcher import CpuSearcher

        block = block.map(lambda a: host.copy() if (host := to_host(a)) is a and copy else host)
    return CpuSearcher(block, metric, monitor)


def search_all(
    query_type: QueryType[F], searchers: Mapping[int, Searcher], queries: Array, monitor: Monitor
) -> F:
    """Over several blocks on one device, given by the positions of their first rows."""
    best: list[Any] = []
    done: list[int] = []
    if isinstance(query_type, Nearest) and any(
        s.rows_on_gpu is not None for s in searchers.values()
    ):
        from mgknn.search.gpu.searcher import search_resident

        found, done = search_resident(searchers, queries, query_type.k, monitor)
        best = [found] if done else []
    for start, searcher in searchers.items():
        if start in done:
            continue
        if (
            isinstance(query_type, Nearest)
            and (bounds := _kth_keys(best, query_type.k)) is not None
        ):
            more: Any = searcher.search(queries, query_type.k, monitor, bounds)
        else:
            more = query_type.search(searcher, queries, monitor)
        best = [query_type.merge([*best, more.shifted(start)])]
    return cast(F, best[0])


def _kth_keys(best: Sequence[Neighbors], k: int) -> Array | None:
    """Of the result so far, if it is full and on the host. No row beyond them can count."""
    full = best and best[0].keys.shape[1] == k and not on_gpu(best[0].keys)
    return best[0].keys[:, -1] if full else None


def combine_searchers(
    searchers: Sequence[Searcher], metric: Metric, device: Device, monitor: Monitor
) -> Searcher:
    """One searcher of all their successive rows. They stay usable, so it takes as much again.

    Raises `MemoryError` if a GPU has no room for that.
    """
    if device.kind == "gpu":
        from mgknn.search.gpu.searcher import combine

        return combine(searchers, metric, monitor)
    with monitor.slow_step():
        block = Block.concatenate([searcher.block for searcher in searchers])
    return open_searcher(block, metric, device, monitor, copy=False)
