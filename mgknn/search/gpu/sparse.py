"""A piece of sparse rows on the GPU. It needs no screen: the kernels work out every pair's key.

Those have the same bits as on the CPU, which therefore takes over whatever has no room here.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar

import cupy as cp
import numpy as np

from mgknn import settings
from mgknn.arrays import Array
from mgknn.search import hits
from mgknn.search.gpu.launch import kernel, multiprocessors
from mgknn.search.hits import Hits, TooMany
from mgknn.search.mask import Mask
from mgknn.search.metrics import NAMES
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.sparse.keys import Vectors
from mgknn.search.sparse.postings import Postings
from mgknn.search.sparse.searcher import Piece
from mgknn.search.sparse_rows import SparseRows, runs

logger = logging.getLogger(__name__)

#: As in sparse.cuh: the threads of a block, and the rows whose sums it holds at a time.
_THREADS, _SPAN = 256, 4096
#: Visits of a query's column to a span in one launch, for each multiprocessor.
STEP = 2**19
#: Blocks that keep a multiprocessor busy. Few queries make them up by splitting the rows.
BLOCKS = 6
#: Hits that a launch has room for at first.
ROOM = 2**18


class _Uploaded:
    """Owns compressed rows on the current GPU, and the `Sparse` of sparse.cuh that names them."""

    def __init__(self, rows: SparseRows, labels: Array) -> None:
        self._arrays = [cp.asarray(array) for array in (*rows.arrays, labels)]
        words = [*(array.data.ptr for array in self._arrays), len(rows)]
        self.struct = cp.asarray(np.array(words, np.uint64))


class GpuPiece:
    most_rows: ClassVar[int] = 2**20
    most_values: ClassVar[int] = 2**24
    price_in_queries: ClassVar[int] = 2**17

    def __init__(self, rows: SparseRows, metric: str, monitor: Monitor) -> None:
        self._rows, self._metric, self._device = rows, metric, cp.cuda.runtime.getDevice()
        self._spans = -(-len(rows) // _SPAN)
        self._resident: list[_Uploaded] = []
        self._spare: Piece | None = None
        vectors = Vectors.of(rows, metric)
        postings = Postings.of(vectors.rows)
        # Only direct differences read the rows themselves.
        entries = np.full(len(vectors.rows.values), metric not in ("cosine", "inner_product"))
        try:
            self._resident = [
                _Uploaded(vectors.rows.where(entries), vectors.sizes),
                _Uploaded(postings.lists, postings.used),
            ]
            cp.cuda.get_current_stream().synchronize()  # Searches may use other streams.
        except MemoryError:
            logger.warning("mgknn: %d sparse rows do not fit on the GPU. Using the CPU.", len(rows))

    def _on_cpu(self, monitor: Monitor) -> Piece:
        if self._spare is None:
            with monitor.slow_step():
                from mgknn.search.cpu.sparse import CpuPiece

                self._spare = CpuPiece(self._rows, self._metric, monitor)
        return self._spare

    def nearest(
        self, queries: Vectors, k: int, bounds: Array, mask: Mask | None, monitor: Monitor
    ) -> Neighbors:
        if self._resident:
            with suppress(MemoryError), cp.cuda.Device(self._device):
                batches = self._batches(queries, 12 * (3 * k + _THREADS), monitor)
                return concatenate([self._nearest(queries[b], k, mask, monitor) for b in batches])
        return self._on_cpu(monitor).nearest(queries, k, bounds, mask, monitor)

    def within(
        self, queries: Vectors, bounds: Array, most: int, mask: Mask | None, monitor: Monitor
    ) -> Hits:
        if self._resident:
            with suppress(MemoryError), cp.cuda.Device(self._device):
                parts, left = [], most
                for some in self._batches(queries, 8, monitor):
                    parts.append(self._within(queries[some], bounds[some], left, mask, monitor))
                    left -= len(parts[-1].keys)
                return hits.concatenate(parts)
        return self._on_cpu(monitor).within(queries, bounds, most, mask, monitor)

    def _batches(self, queries: Vectors, nbytes: int, monitor: Monitor) -> Iterator[slice]:
        """Each is one step, and fits the scratch memory if a query takes `nbytes` beside itself."""
        counts, step = queries.rows.counts, STEP * multiprocessors()
        by_room = (nbytes + 12 * counts) * step // settings.size("scratch")
        for some in runs(np.maximum(self._spans * (counts + 32), by_room), step):
            yield some
            monitor.step()

    def _split(self, n_queries: int) -> tuple[int, int]:
        """Into how many ranges the rows are split, and their length."""
        spans = -(-self._spans // -(-BLOCKS * multiprocessors() // n_queries))
        return -(-self._spans // spans), spans * _SPAN

    def _launch(
        self, name: str, queries: Vectors, mask: Mask | None, monitor: Monitor, *rest: object
    ) -> None:
        (ranges, length), launch = self._split(len(queries)), kernel(name, monitor=monitor)
        asked = _Uploaded(queries.rows, queries.sizes)
        structs = [each.struct for each in (asked, *self._resident)]
        bits, metric = None if mask is None else cp.asarray(mask.bits), NAMES.index(self._metric)
        with monitor.span("screen", gpu=True):
            launch((len(queries), ranges), _THREADS, *structs, bits, metric, length, *rest)
        cp.cuda.get_current_stream().synchronize()

    def _nearest(self, queries: Vectors, k: int, mask: Mask | None, monitor: Monitor) -> Neighbors:
        ranges, length = self._split(len(queries))
        each, kinds = int(min(k, length)), (np.int32, np.float64)
        lists = [cp.empty((len(queries), ranges * (2 * each + _THREADS)), kind) for kind in kinds]
        rows, keys = (cp.empty((len(queries), ranges * each), kind) for kind in kinds)
        self._launch("sparse_nearest", queries, mask, monitor, each, *lists, rows, keys)
        found = Neighbors(keys.get(), rows.get().astype(np.int64), {})
        if ranges == 1:
            return found
        return found.take(np.lexsort((found.positions, found.keys), axis=1)[:, :k])

    def _within(
        self, queries: Vectors, bounds: Array, most: int, mask: Mask | None, monitor: Monitor
    ) -> Hits:
        limits = cp.asarray(np.array(bounds, np.float64))
        room, count = 0, min(ROOM, len(queries) * len(self._rows))
        while count > room:
            room, total = count, cp.asarray(np.zeros(1, np.uint64))
            pairs, keys = cp.empty(2 * room, np.int32), cp.empty(room, np.float64)
            arguments = limits, np.int64(room), total, pairs, keys
            self._launch("sparse_radius", queries, mask, monitor, *arguments)
            if (count := int(total.get()[0])) > most:
                raise TooMany
        query, rows = pairs[: 2 * count].get().reshape(count, 2).T.astype(np.int64)
        counts, order = np.bincount(query, minlength=len(queries)), np.argsort(query)
        return Hits(counts, keys[:count].get()[order], rows[order], {})
