"""Exact search on the GPU, within whatever memory there is."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import cupy as cp
import numpy as np

from mgknn import settings
from mgknn.arrays import Array, on_gpu, to_gpu, to_host
from mgknn.search import driver
from mgknn.search.block import Block, Chain
from mgknn.search.gpu import resident
from mgknn.search.gpu.nearest import NearestSearch, Part
from mgknn.search.gpu.radius import RadiusSearch
from mgknn.search.gpu.resident import Resident
from mgknn.search.gpu.streaming import stream
from mgknn.search.hits import Hits, TooMany, unite
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.searcher import F, Searcher

logger = logging.getLogger(__name__)

#: With less scratch than this, the rows make way.
_LEAST_BYTES = 2**20
#: Seconds before rows that had to leave the GPU are tried there again.
_RETURN_AFTER = 60.0


class GpuSearcher:
    """Keeps the rows on the GPU. Short of memory, it searches smaller batches, and then streams
    the rows from the host piece by piece. The answer is the same either way."""

    def __init__(
        self,
        block: Block,
        metric: Metric,
        monitor: Monitor,
        *,
        copy: bool,
        loaded: Resident | None = None,
    ) -> None:
        self._metric = metric
        self._device = cp.cuda.runtime.getDevice()
        self.answered: Counter[str] = Counter()
        self._evicted_at = 0.0
        # The host's rows if they are ours to keep; the resident ones if they fit; or both.
        self._host: Block | None = None if copy else block
        self._resident = loaded or self._try_resident(block, monitor)
        if self._resident is None and copy:
            self._host = block.map(lambda a: to_host(a) if on_gpu(a) else a.copy())

    @property
    def block(self) -> Block:
        kept = self._resident
        if self._host is None and kept is not None:
            return kept.block
        assert self._host is not None
        return self._host

    @property
    def rows_on_gpu(self) -> Array | None:
        return None if (kept := self._resident) is None else kept.block.rows

    def _try_resident(self, block: Block, monitor: Monitor) -> Resident | None:
        try:
            if len(block) <= resident.MAX_ROWS:
                rows = block.map(lambda array: _copy_to_gpu(array, monitor))
                return Resident(rows, self._metric, monitor)
        except MemoryError:
            logger.info("%d rows do not fit on the GPU; streaming them from the host.", len(block))
        self._evicted_at = time.monotonic()
        return None

    def search(
        self, queries: Array, k: int, monitor: Monitor, bounds: Array | None = None
    ) -> Neighbors:
        """It makes no use of `bounds`: `search_resident` passes them on within the GPU."""
        k = min(k, len(self.block))

        def attempt(rows: Resident) -> Neighbors | None:
            return _in_batches([Part(rows, 0, self.answered)], queries, k, monitor)

        with cp.cuda.Device(self._device):
            if (found := self._in_place(attempt, monitor)) is not None:
                return found
            # The rows pass once for each batch, which stays on the GPU with its best so far.
            size = max(1, settings.size("scratch") // 4 // (queries[0].nbytes + 64 * k))
            batches = (queries[start : start + size] for start in range(0, len(queries), size))
            parts = [self._stream_batch(batch, k, monitor) for batch in batches]
        return concatenate(parts).like(queries)

    def _stream_batch(self, queries: Array, k: int, monitor: Monitor) -> Neighbors:
        """The payload does not travel: the host looks up the neighbours' entries."""
        block = self.block

        def run(batch: Array) -> Neighbors:
            def advance(piece: Block, start: int, best: Neighbors | None) -> Neighbors | None:
                part = Part(Resident(piece, self._metric, monitor), start, self.answered)
                return _in_batches([part], batch, k, monitor, best)

            found = stream(Block(block.rows), advance, monitor).map(to_host)
            # A query that is about to be refused for a NaN has no positions.
            return Neighbors.within(block, found.keys, found.positions.clip(0, len(block) - 1))

        with suppress(MemoryError):
            return run(to_gpu(queries))
        return run(to_host(queries))

    def within(self, queries: Array, bounds: Array, most: int, monitor: Monitor) -> Hits:
        def attempt(rows: Resident) -> Hits | None:
            scratch = settings.size("scratch")
            while True:
                search = RadiusSearch(rows, queries, bounds, most, scratch, monitor)
                with suppress(MemoryError):
                    return search.run(self.answered)
                if not (scratch := _less(scratch)):
                    return None

        def advance(piece: Block, start: int, best: Hits | None) -> Hits | None:
            found = attempt(Resident(piece, self._metric, monitor))
            if found is None or best is None:
                return found
            if len(best.keys) + len(found.keys) > most:
                raise TooMany
            return unite([best, found.shifted(start)])

        with cp.cuda.Device(self._device):
            if (found := self._in_place(attempt, monitor)) is not None:
                return found
            return stream(self.block, advance, monitor).like(queries)

    def _in_place(self, attempt: Callable[[Resident], F | None], monitor: Monitor) -> F | None:
        """None if the rows have to be streamed. So does `attempt` say that it has no memory."""
        if self._resident is None and time.monotonic() > self._evicted_at + _RETURN_AFTER:
            self._resident = self._try_resident(self.block, monitor)
        if (kept := self._resident) is None:
            return None
        if (found := attempt(kept)) is None:
            logger.info("No GPU memory is left to search in; streaming the rows from the host.")
            self._host = self.block.map(to_host)
            self._resident, self._evicted_at = None, time.monotonic()
        return found


def combine(searchers: Sequence[Searcher], metric: Metric, monitor: Monitor) -> GpuSearcher:
    """One searcher of successive blocks that are on the host, made from their copies on the GPU."""
    parts = [each._resident if isinstance(each, GpuSearcher) else None for each in searchers]
    blocks = [part.block for part in parts if part is not None]
    if len(blocks) < len(parts) or sum(map(len, blocks)) > resident.MAX_ROWS:
        raise MemoryError("The rows do not fit on the GPU as one block.")
    hosts = [searcher.block for searcher in searchers]
    payload = {n: np.concatenate([b.payload[n] for b in hosts]) for n in hosts[0].payload}
    with monitor.slow_step():
        whole = Block.concatenate(blocks)
    host = Block(Chain([block.rows for block in hosts]), payload)
    return GpuSearcher(host, metric, monitor, copy=False, loaded=Resident(whole, metric, monitor))


def search_resident(
    searchers: Sequence[tuple[int, Any]], queries: Array, k: int, monitor: Monitor
) -> tuple[list[Neighbors], list[tuple[int, Any]]]:
    parts = [
        Part(rows, start, searcher.answered)
        for start, searcher in searchers
        if isinstance(searcher, GpuSearcher) and (rows := searcher._resident) is not None
    ]
    k = min(k, sum(len(part.rows.block) for part in parts))
    if not parts or (found := _in_batches(parts, queries, k, monitor)) is None:
        return [], list(searchers)
    return [found], [each for each in searchers if each[0] not in {part.start for part in parts}]


def _in_batches(
    parts: Sequence[Part],
    queries: Array,
    k: int,
    monitor: Monitor,
    earlier: Neighbors | None = None,
) -> Neighbors | None:
    """None if even the smallest batch runs out of memory."""
    scratch, found, start = settings.size("scratch"), [], 0
    while start < len(queries):
        search = NearestSearch(parts, k, scratch, monitor)
        batch = slice(start, start + search.batch_size)
        with suppress(MemoryError):
            best = None if earlier is None else earlier.map(itemgetter(batch))
            some = queries if batch.stop >= len(queries) and not start else queries[batch]
            found.append(search.run(some, best).like(queries))
            start += len(found[-1])
            monitor.progress(start, len(queries))
            continue
        if not (scratch := _less(scratch)):
            return None
    return concatenate(found)


def _less(scratch: int) -> int:
    """What to try after `scratch` bytes were too many, or 0."""
    # Kernels are loaded into memory that is outside CuPy's pool.
    driver.release_memory()
    return scratch // 4 if scratch // 4 >= _LEAST_BYTES else 0


def _copy_to_gpu(array: Array, monitor: Monitor) -> Array:
    if on_gpu(array):
        return cp.array(array, order="C")
    copy = cp.empty(array.shape, array.dtype)
    step = max(1, 2**26 // max(1, array[0].nbytes))
    for start in range(0, len(array), step):
        copy[start : start + step].set(array[start : start + step])
        monitor.progress(start, len(array))
        monitor.step()
    return copy
