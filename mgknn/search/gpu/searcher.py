"""Exact search on the GPU, within whatever memory there is."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import cupy as cp
import numpy as np

from mgknn import settings
from mgknn.arrays import Array, on_gpu, to_gpu, to_host
from mgknn.search import driver
from mgknn.search.block import Block, Chain
from mgknn.search.footprint import screening_bytes
from mgknn.search.gpu import resident
from mgknn.search.gpu.batches import in_batches, less_than
from mgknn.search.gpu.nearest import Part
from mgknn.search.gpu.radius import RadiusSearch
from mgknn.search.gpu.resident import Resident
from mgknn.search.gpu.streaming import stream
from mgknn.search.gpu.tensor import TensorScreen
from mgknn.search.hits import Hits, TooMany, unite
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.searcher import F, Searcher
from mgknn.search.view import View

logger = logging.getLogger(__name__)

#: So few passing rows are gathered at once, and opened lazily.
FEW_ROWS = 4096
#: Gathering more costs as much as so many of the tensor cores' terms, and so many queries of them.
_PRICE, _PRICE_IN_QUERIES = 2**40, 8192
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
        lazily: bool = False,
        loaded: Resident | None = None,
    ) -> None:
        self._metric = metric
        self._device = cp.cuda.runtime.getDevice()
        self.answered: Counter[str] = Counter()
        self._evicted_at = 0.0
        # The host's rows if they are ours to keep; the resident ones if they fit; or both.
        self._host: Block | None = None if copy else block
        self._resident = loaded or self._try_resident(block, monitor, lazily)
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

    @property
    def nbytes(self) -> int:
        return self._bytes_for(len(self.block))

    def _bytes_for(self, n_rows: int) -> int:
        width, size = self.block.rows.shape[1], self.block.rows.dtype.itemsize
        return n_rows * int(width * size + screening_bytes(self._metric, width, on_cpu=False))

    def gather(self, rows: Array, monitor: Monitor) -> GpuSearcher:
        """Raises `MemoryError` unless it leaves the searches their room."""
        source, few = (self._resident or self).block.rows, len(rows) <= FEW_ROWS
        with cp.cuda.Device(self._device):
            memory = None if few else driver.gpu_memory()
            if memory and memory[0] < 2 * self._bytes_for(len(rows)) + settings.size("scratch"):
                raise MemoryError("The GPU has no room for a copy of the passing rows.")
            with monitor.slow_step():
                block = Block(to_gpu(source.take(to_gpu(rows) if on_gpu(source) else rows, axis=0)))
            loaded = Resident(block, self._metric, monitor, lazily=few)
            gathered = GpuSearcher(block, self._metric, monitor, copy=True, loaded=loaded)
        gathered.answered = self.answered
        return gathered

    def gain(self, n_rows: int, n_queries: int) -> float:
        if n_rows <= FEW_ROWS or (kept := self._resident) is None:
            return 1
        if not kept.direct:
            return 0  # The sweep takes only the passing rows anyway.
        screen = TensorScreen if kept.copies else kept.direct[0]
        total, width = kept.block.rows.shape
        saved = max(n_queries, screen.query_block) * (total - n_rows) * max(width, 16)
        slowness = TensorScreen.step_work / screen.step_work
        return float(saved * slowness / (_PRICE + _PRICE_IN_QUERIES * n_rows * width))

    def _try_resident(
        self, block: Block, monitor: Monitor, lazily: bool = False
    ) -> Resident | None:
        try:
            if len(block) <= resident.MAX_ROWS:
                rows = block.map(lambda array: _copy_to_gpu(array, monitor))
                return Resident(rows, self._metric, monitor, lazily=lazily)
        except MemoryError:
            logger.info("%d rows do not fit on the GPU; streaming them from the host.", len(block))
        self._evicted_at = time.monotonic()
        return None

    def search(
        self,
        queries: Array,
        k: int,
        monitor: Monitor,
        bounds: Array | None = None,
        mask: Mask | None = None,
    ) -> Neighbors:
        """It makes no use of `bounds`: `search_resident` passes them on within the GPU."""
        k = min(k, len(self.block) if mask is None else mask.count)

        def attempt(rows: Resident) -> Neighbors | None:
            part = Part(rows, 0, self.answered, rows.block.payload, mask)
            return in_batches([part], queries, k, monitor)

        with cp.cuda.Device(self._device):
            if (found := self._in_place(attempt, monitor)) is not None:
                return found
            # The rows pass once for each batch, which stays on the GPU with its best so far.
            size = max(1, settings.size("scratch") // 4 // (queries[0].nbytes + 64 * k))
            batches = (queries[start : start + size] for start in range(0, len(queries), size))
            parts = [self._stream_batch(batch, k, mask, monitor) for batch in batches]
        return concatenate(parts).like(queries)

    def _stream_batch(
        self, queries: Array, k: int, mask: Mask | None, monitor: Monitor
    ) -> Neighbors:
        """The payload does not travel: the host looks up the neighbours' entries."""
        block = self.block

        def run(batch: Array) -> Neighbors:
            def advance(piece: Block, start: int, best: Neighbors | None) -> Neighbors | None:
                rows = Resident(piece, self._metric, monitor)
                part = Part(rows, start, self.answered, {}, _cut(mask, start, piece))
                return in_batches([part], batch, k, monitor, best)

            found = stream(Block(block.rows), advance, monitor).map(to_host)
            # A query that is about to be refused for a NaN has no positions.
            return Neighbors.within(block, found.keys, found.positions.clip(0, len(block) - 1))

        with suppress(MemoryError):
            return run(to_gpu(queries))
        return run(to_host(queries))

    def within(
        self, queries: Array, bounds: Array, most: int, monitor: Monitor, mask: Mask | None = None
    ) -> Hits:
        def attempt(rows: Resident, mask: Mask | None = mask) -> Hits | None:
            scratch = settings.size("scratch")
            while True:
                search = RadiusSearch(rows, mask, queries, bounds, most, scratch, monitor)
                with suppress(MemoryError):
                    return search.run(self.answered)
                rows.shed()
                if not (scratch := less_than(scratch)):
                    return None

        def advance(piece: Block, start: int, best: Hits | None) -> Hits | None:
            found = attempt(Resident(piece, self._metric, monitor), _cut(mask, start, piece))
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
    host = Block(Chain([block.rows for block in hosts]), payload, whole.table)
    return GpuSearcher(host, metric, monitor, copy=False, loaded=Resident(whole, metric, monitor))


def search_resident(
    searchers: list[tuple[int, Searcher | View]], queries: Array, k: int, monitor: Monitor
) -> tuple[list[Neighbors], list[tuple[int, Searcher | View]]]:
    """One search of the blocks that are on the current GPU, each with its `Part.start`: a result,
    if any, and the blocks it leaves. Short of memory it leaves all, and each can see to its own."""
    parts, left = [], []
    for start, each in searchers:
        view = each if isinstance(each, View) else View(each)
        searcher, mask = view.searcher, view.mask
        if not isinstance(searcher, GpuSearcher) or (rows := searcher._resident) is None:
            left.append((start, each))
            continue
        payload = {} if each is view else rows.block.payload
        parts.append(Part(rows, start, searcher.answered, payload, mask, view.positions))
    k = min(k, sum(part.rows.count(part.mask) for part in parts))
    found = in_batches(parts, queries, k, monitor) if parts else None
    return ([], searchers) if found is None else ([found], left)


def _cut(mask: Mask | None, start: int, piece: Block) -> Mask | None:
    return None if mask is None else mask[start : start + len(piece)]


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
