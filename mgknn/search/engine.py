"""Opening blocks on a device, and searching several of them as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

from mgknn.arrays import Array, on_gpu, to_host
from mgknn.search.block import Block
from mgknn.search.coded import CodedSearcher, is_coded
from mgknn.search.devices import Device
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest, QueryType
from mgknn.search.searcher import F, Searcher
from mgknn.search.sparse.searcher import SparseSearcher
from mgknn.search.sparse_rows import is_sparse
from mgknn.search.view import View

#: A block of more values than this is never opened lazily, so that no search waits for long.
MOST_LAZY = 2**24


def open_searcher(
    block: Block,
    metric: Metric,
    device: Device,
    monitor: Monitor,
    *,
    copy: bool,
    lazily: bool = False,
) -> Searcher:
    """Prepare a block that is not empty. Without `copy`, the caller never changes it.

    `lazily`, a small block gets its screens only once searches have lost as much without them.
    """
    metric.check_width(width := block.rows.shape[1])
    lazily = lazily and len(block) * width <= MOST_LAZY
    if is_sparse(block.rows):
        return _open_sparse(_on_host(block, copy, monitor), metric, device, monitor)
    if metric.keeps_integers and is_coded(block.rows.dtype):
        open_codes = partial(
            open_searcher, metric=metric, device=device, monitor=monitor, copy=False, lazily=lazily
        )
        return CodedSearcher.of(_on_host(block, copy, monitor), open_codes, monitor)
    if device.kind == "gpu":
        from mgknn.search.gpu.searcher import GpuSearcher

        return GpuSearcher(block, metric, monitor, copy=copy, lazily=lazily)
    with monitor.slow_step():
        from mgknn.search.cpu.searcher import CpuSearcher
    return CpuSearcher(_on_host(block, copy, monitor), metric, monitor, lazily=lazily)


def _on_host(block: Block, copy: bool, monitor: Monitor) -> Block:
    with monitor.slow_step():
        return block.map(lambda a: host.copy() if (host := to_host(a)) is a and copy else host)


def _open_sparse(block: Block, metric: Metric, device: Device, monitor: Monitor) -> Searcher:
    metric.check_sparse()
    if device.kind == "gpu":
        from mgknn.search.gpu.sparse import GpuPiece

        return SparseSearcher(block, metric, GpuPiece, monitor)
    with monitor.slow_step():
        from mgknn.search.cpu.sparse import CpuPiece
    return SparseSearcher(block, metric, CpuPiece, monitor)


def search_all(
    query_type: QueryType[F],
    searchers: Mapping[int, Searcher | View],
    queries: Array,
    monitor: Monitor,
) -> F:
    """Over blocks on one device, or else views of them, given by their first positions."""
    best: list[Any] = []
    left = _prepared(searchers, len(queries), monitor)
    if isinstance(query_type, Nearest) and any(s.rows_on_gpu is not None for _, s in left):
        from mgknn.search.gpu.searcher import search_resident

        best, left = search_resident(left, queries, query_type.k, monitor)
    for start, searcher in left:
        if (
            isinstance(query_type, Nearest)
            and (bounds := _kth_keys(best, query_type.k)) is not None
        ):
            more: Any = searcher.search(queries, query_type.k, monitor, bounds)
        else:
            more = query_type.search(searcher, queries, monitor)
        best = [query_type.merge([*best, more.shifted(start)])]
    return cast(F, best[0]) if best else query_type.nothing(queries)


def _prepared(
    searchers: Mapping[int, Searcher | View], n_queries: int, monitor: Monitor
) -> list[tuple[int, Searcher | View]]:
    """What to search, each with the number to add to the positions that it finds."""
    views = [(start, view) for start, view in searchers.items() if isinstance(view, View)]
    if not views:
        return list(searchers.items())
    # The largest goes first, since its k-th keys leave the others the least to do.
    return [
        (start if view.positions is None else 0, view.narrowed(n_queries, monitor))
        for start, view in sorted(views, key=lambda each: -len(each[1]))
        if len(view)
    ]


def _kth_keys(best: Sequence[Neighbors], k: int) -> Array | None:
    """Of the result so far, if it is full and on the host. No row beyond them can count."""
    full = best and best[0].width == k and not on_gpu(best[0].keys)
    return best[0].keys[:, -1] if full else None


def combine_searchers(
    searchers: Sequence[Searcher], metric: Metric, device: Device, monitor: Monitor
) -> Searcher:
    """One searcher of all their successive rows. They stay usable, so it takes as much again.

    Raises `MemoryError` if a GPU has no room for that.
    """
    rows = searchers[0].block.rows
    if device.kind == "gpu" and not (is_sparse(rows) or is_coded(rows.dtype)):
        from mgknn.search.gpu.searcher import combine

        return combine(searchers, metric, monitor)
    with monitor.slow_step():
        block = Block.concatenate([searcher.block for searcher in searchers])
    return open_searcher(block, metric, device, monitor, copy=False)
