"""Exact search on the GPU, within whatever memory there is."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import cupy as cp

from mgknn import settings
from mgknn.arrays import Array, beside, on_gpu, to_host
from mgknn.search import devices
from mgknn.search.block import Block
from mgknn.search.goals import F
from mgknn.search.gpu import resident
from mgknn.search.gpu.radius import RadiusSearch
from mgknn.search.gpu.resident import Resident
from mgknn.search.hits import Hits, TooMany, unite
from mgknn.search.merge import merge
from mgknn.search.metrics import Metric
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.pace import Pace

logger = logging.getLogger(__name__)

#: With less scratch than this, the rows make way; with fewer bytes of rows, the search fails.
_LEAST_BYTES = 2**20
#: Bytes of rows that are streamed at a time, at most.
_PIECE_BYTES = 2**28
#: Seconds before rows that had to leave the GPU are tried there again.
_RETURN_AFTER = 60.0

#: Searches some rows, or gives None for want of memory; joins the results of disjoint rows.
Attempt: TypeAlias = Callable[[Resident], F | None]
Combine: TypeAlias = Callable[[list[F]], F]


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
                return self._upload(block, pace)
        except MemoryError:
            logger.info("%d rows do not fit on the GPU; streaming them from the host.", len(block))
        self._evicted_at = time.monotonic()
        return None

    def _upload(self, block: Block, pace: Pace) -> Resident:
        return Resident(block.map(lambda array: _copy_to_gpu(array, pace)), self._metric, pace)

    def search(self, queries: Array, k: int, pace: Pace) -> Neighbors:
        return self._run(
            lambda rows: self._in_batches(rows, queries, k, pace),
            lambda parts: merge(parts, k),
            queries,
            pace,
        )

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

        return self._run(attempt, combine, queries, pace)

    def _run(self, attempt: Attempt[F], combine: Combine[F], queries: Array, pace: Pace) -> F:
        with cp.cuda.Device(self._device):
            if self._resident is None and time.monotonic() > self._evicted_at + _RETURN_AFTER:
                self._resident = self._try_resident(self.block, pace)
            if (kept := self._resident) is not None:
                if (found := attempt(kept)) is not None:
                    return found
                logger.info("No GPU memory is left to search in; streaming the rows from the host.")
                self._host = self.block.map(to_host)
                self._resident, self._evicted_at = None, time.monotonic()
                del kept
            return self._streamed(attempt, combine, pace).like(queries)

    def _in_batches(self, rows: Resident, queries: Array, k: int, pace: Pace) -> Neighbors | None:
        """None if even the smallest batch runs out of memory."""
        scratch, parts, start = settings.size("scratch"), [], 0
        while start < len(queries):
            batch = queries[start : start + rows.batch_size(k, scratch)]
            with suppress(MemoryError):
                parts.append(rows.search(batch, k, pace, self.answered).like(queries))
                start += len(batch)
                pace.progress(start, len(queries))
                continue
            if not (scratch := _less(scratch)):
                return None
        with beside(queries):
            return concatenate(parts)

    def _streamed(self, attempt: Attempt[F], combine: Combine[F], pace: Pace) -> F:
        block, piece_bytes, start = self.block, _PIECE_BYTES, 0
        best: list[F] = []
        while start < len(block):
            piece = block[start : start + max(1, piece_bytes // block.rows[0].nbytes)]
            try:
                found = attempt(self._upload(piece, pace))
            except MemoryError:
                found = None
            if found is not None:
                best = [combine([*best, found.shifted(start)])]
                start += len(piece)
            elif piece.rows.nbytes > _LEAST_BYTES and len(piece) > 1:
                piece_bytes = piece.rows.nbytes // 2
                devices.release_memory()
            else:
                raise MemoryError("The GPU has no memory left for even a small piece of the rows.")
        return best[0]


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
