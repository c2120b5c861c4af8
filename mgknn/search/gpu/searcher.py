"""Exact search on the GPU, within whatever memory there is."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import cupy as cp

from mgknn import settings
from mgknn.arrays import Array, on_gpu, to_gpu, to_host
from mgknn.search import devices
from mgknn.search.block import Block
from mgknn.search.goals import F
from mgknn.search.gpu import resident
from mgknn.search.gpu.nearest import NearestSearch, Part
from mgknn.search.gpu.radius import RadiusSearch
from mgknn.search.gpu.resident import Resident
from mgknn.search.gpu.streaming import stream
from mgknn.search.hits import Hits, TooMany, unite
from mgknn.search.merge import merge
from mgknn.search.metrics import Metric
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.pace import Pace
from mgknn.search.searcher import Searcher

logger = logging.getLogger(__name__)

#: With less scratch than this, the rows make way.
_LEAST_BYTES = 2**20
#: Seconds before rows that had to leave the GPU are tried there again.
_RETURN_AFTER = 60.0


class GpuSearcher:
    """Keeps the rows on the GPU. Short of memory, it searches smaller batches, and then streams
    the rows from the host piece by piece. The answer is the same either way."""

    def __init__(self, block: Block, metric: Metric, pace: Pace, *, copy: bool) -> None:
        self._metric = metric
        self._device = cp.cuda.runtime.getDevice()
        self.answered: Counter[str] = Counter()
        self._evicted_at = 0.0
        # The host's rows if they are ours to keep; the resident ones if they fit; or both.
        self._host: Block | None = None if copy else block
        self._resident = self._try_resident(block, pace)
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

    def _try_resident(self, block: Block, pace: Pace) -> Resident | None:
        try:
            if len(block) <= resident.MAX_ROWS:
                rows = block.map(lambda array: _copy_to_gpu(array, pace))
                return Resident(rows, self._metric, pace)
        except MemoryError:
            logger.info("%d rows do not fit on the GPU; streaming them from the host.", len(block))
        self._evicted_at = time.monotonic()
        return None

    def search(self, queries: Array, k: int, pace: Pace) -> Neighbors:
        with cp.cuda.Device(self._device):
            found = self._in_place(lambda rows: self._nearest(rows, queries, k, pace, None), pace)
            if found is not None:
                return found
            # The rows pass once for each batch, which stays on the GPU with its best so far.
            size = max(1, settings.size("scratch") // 4 // (queries[0].nbytes + 64 * k))
            batches = (queries[start : start + size] for start in range(0, len(queries), size))
            parts = [self._stream_batch(batch, k, pace).like(queries) for batch in batches]
        return concatenate(parts)

    def _nearest(
        self, rows: Resident, queries: Array, k: int, pace: Pace, best: Neighbors | None
    ) -> Neighbors | None:
        """The rows that could better `best`, and perhaps blanks that could not."""
        bounds = best.keys[:, -1] if best is not None and best.keys.shape[1] == k else None
        return _in_batches([Part(rows, 0, self.answered)], queries, k, pace, bounds)

    def _stream_batch(self, queries: Array, k: int, pace: Pace) -> Neighbors:
        def run(batch: Array) -> Neighbors:
            return self._streamed(
                lambda rows, best: self._nearest(rows, batch, k, pace, best),
                lambda parts: merge(parts, k),
                pace,
            )

        with suppress(MemoryError):
            return run(to_gpu(queries))
        return run(to_host(queries))

    def within(self, queries: Array, bounds: Array, most: int, pace: Pace) -> Hits:
        def attempt(rows: Resident) -> Hits | None:
            scratch = settings.size("scratch")
            while True:
                search = RadiusSearch(rows, queries, bounds, most, scratch, pace)
                with suppress(MemoryError):
                    return search.run(self.answered)
                if not (scratch := _less(scratch)):
                    return None

        def combine(parts: list[Hits]) -> Hits:
            if sum(len(part.keys) for part in parts) > most:
                raise TooMany
            return unite(parts)

        with cp.cuda.Device(self._device):
            if (found := self._in_place(attempt, pace)) is not None:
                return found
            return self._streamed(lambda rows, _: attempt(rows), combine, pace).like(queries)

    def _in_place(self, attempt: Callable[[Resident], F | None], pace: Pace) -> F | None:
        """None if the rows have to be streamed. So does `attempt` say that it has no memory."""
        if self._resident is None and time.monotonic() > self._evicted_at + _RETURN_AFTER:
            self._resident = self._try_resident(self.block, pace)
        if (kept := self._resident) is None:
            return None
        if (found := attempt(kept)) is None:
            logger.info("No GPU memory is left to search in; streaming the rows from the host.")
            self._host = self.block.map(to_host)
            self._resident, self._evicted_at = None, time.monotonic()
        return found

    def _streamed(
        self,
        attempt: Callable[[Resident, F | None], F | None],
        combine: Callable[[list[F]], F],
        pace: Pace,
    ) -> F:
        def advance(piece: Block, start: int, best: F | None) -> F | None:
            if (found := attempt(Resident(piece, self._metric, pace), best)) is None:
                return None
            return combine([found] if best is None else [best, found.shifted(start)])

        # Another thread may be bringing the rows back, but then the host keeps its copy.
        assert self._host is not None
        if (found := stream(self._host, advance, pace)) is None:
            raise MemoryError("The GPU has no memory left for even a small piece of the rows.")
        return found


def search_resident(
    searchers: Mapping[int, Searcher], queries: Array, k: int, pace: Pace
) -> tuple[Neighbors | None, list[int]]:
    """One search of the blocks that are on the current GPU, given by their first positions; and
    which of them it covers. If memory is short it covers none, and each can see to its own."""
    parts = [
        Part(rows, start, searcher.answered)
        for start, searcher in searchers.items()
        if isinstance(searcher, GpuSearcher) and (rows := searcher._resident) is not None
    ]
    found = _in_batches(parts, queries, k, pace, None) if parts else None
    return found, [] if found is None else [part.start for part in parts]


def _in_batches(
    parts: Sequence[Part], queries: Array, k: int, pace: Pace, bounds: Array | None
) -> Neighbors | None:
    """None if even the smallest batch runs out of memory."""
    scratch, found, start = settings.size("scratch"), [], 0
    while start < len(queries):
        search = NearestSearch(parts, k, scratch, pace)
        batch = slice(start, start + search.batch_size)
        with suppress(MemoryError):
            limits = None if bounds is None else bounds[batch]
            some = queries if batch.stop >= len(queries) and not start else queries[batch]
            found.append(search.run(some, limits).like(queries))
            start += len(found[-1])
            pace.progress(start, len(queries))
            continue
        if not (scratch := _less(scratch)):
            return None
    return concatenate(found)


def _less(scratch: int) -> int:
    """What to try after `scratch` bytes were too many, or 0."""
    # Kernels are loaded into memory that is outside CuPy's pool.
    devices.release_memory()
    return scratch // 4 if scratch // 4 >= _LEAST_BYTES else 0


def _copy_to_gpu(array: Array, pace: Pace) -> Array:
    if on_gpu(array):
        return cp.array(array, order="C")
    copy = cp.empty(array.shape, array.dtype)
    step = max(1, 2**26 // max(1, array[0].nbytes))
    for start in range(0, len(array), step):
        copy[start : start + step].set(array[start : start + step])
        pace.progress(start, len(array))
        pace.step()
    return copy
