"""The k nearest rows over any number of blocks that are in one GPU's memory.

Each block is screened against the best keys of those before it, and the host waits once, at the
end. So several blocks cost little more than one of their total size.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cupy as cp
import numpy as np

from mgknn.arrays import Array, to_gpu
from mgknn.search import overflows
from mgknn.search.gpu import masks, schedule
from mgknn.search.gpu.compiler import C_TYPES
from mgknn.search.gpu.launch import Queue, kernel
from mgknn.search.gpu.lists import ENTRY_BYTES, Lists, sorting_threads
from mgknn.search.gpu.resident import Resident
from mgknn.search.gpu.screens import Screen, set_thresholds, widened
from mgknn.search.mask import Mask, Positions
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors

#: Up to so many rows are swept in one launch, where there are k-th keys to hold them against.
_AT_ONCE = 2**14


class Part(NamedTuple):
    rows: Resident
    screens: Sequence[Screen]
    #: A row's position is this plus its number, or plus its entry in `positions`.
    start: int
    #: Counts the queries that each of its paths answers.
    answered: Counter[str]
    #: The columns to return, if it has no `positions`.
    payload: Mapping[str, Array]
    mask: Mask | None = None
    positions: Positions | None = None


class _Best(NamedTuple):
    keys: Array
    positions: Array


class NearestSearch:
    def __init__(self, parts: Sequence[Part], k: int, scratch: int, monitor: Monitor) -> None:
        self._parts, self._k, most = parts, k, max(len(part.rows.block) for part in parts)
        self._monitor, self._queue, self._swept = monitor, Queue(monitor), False
        each = schedule.capacity(most, k) * ENTRY_BYTES + 64 * k + len(parts)
        #: How many queries one call of `run` takes within `scratch` bytes.
        self.batch_size = schedule.batch_size(each, parts[0].rows.block.rows.shape[1], scratch)

    def run(self, queries: Array, earlier: Neighbors | None = None) -> Neighbors:
        """The best k of these rows and an `earlier` result, which then must have no payload.

        Until there have been k rows, the last places are blank.
        """
        queries = cp.ascontiguousarray(to_gpu(queries))
        # Each type is one more compilation, and `set_thresholds` would widen them for every part.
        if queries.dtype != np.float32 or len(self._parts) > 1:
            queries = widened(queries, self._monitor)
        best = None if earlier is None else _Best(to_gpu(earlier.keys), to_gpu(earlier.positions))
        keys, positions = self._improve(best, self._parts, queries, 0)
        payload = {n: self._gather(n, positions) for n in self._parts[0].payload}
        return Neighbors(keys, positions, payload, screened=not self._swept)

    def _improve(
        self, best: _Best | None, parts: Sequence[Part], queries: Array, level: int
    ) -> _Best:
        """Through each part's screen number `level`, and the next for the queries it gives up."""
        given_up = cp.cuda.alloc(len(parts) * len(queries))
        for number, part in enumerate(parts):
            best = self._admit(best, part, queries, level, given_up + number * len(queries))
        assert best is not None
        failures = cp.ndarray((len(parts), len(queries)), np.bool_, given_up).get()
        self._queue.drained()
        for part, failed in zip(parts, failures, strict=True):
            screens, (hard,) = part.screens[level:], failed.nonzero()
            if done := len(queries) - len(hard):
                part.answered[screens[0].name if screens else "float64"] += done
            if screens:
                overflows.count(screens[0].name, len(hard))
            if len(hard):
                hard = cp.asarray(hard)
                so_far = _Best(best.keys[hard], best.positions[hard])
                better = self._improve(so_far, [part], queries[hard], level + 1)
                best.keys[hard], best.positions[hard] = better
        return best

    def _admit(
        self, best: _Best | None, part: Part, queries: Array, level: int, given_up: object
    ) -> _Best:
        """The best with this part's rows among them. It flags the queries that are `given_up`."""
        rows, k = part.rows, min(self._k, len(part.rows.block))
        positions, length = masks.positions_on_gpu(part.positions, rows), k
        if level < len(part.screens):
            lists = self._screen(part, part.screens[level], queries, k, best)
        else:
            with self._monitor.span("verify", gpu=True):
                lists = self._sweep(part, widened(queries, self._monitor), k, best)
            length = lists.capacity if len(queries) <= schedule.FEW else k
        shape = len(queries), self._k
        better = _Best(cp.empty(shape, np.float64), cp.empty(shape, np.int64))
        kernel("admit", monitor=self._monitor)(
            len(queries), sorting_threads(length), self._k, np.int64(part.start), positions,
            *(best or (None, None)), *better, given_up, *lists.arguments,
        )  # fmt: skip
        return better

    def _screen(
        self, part: Part, screen: Screen, queries: Array, k: int, best: _Best | None
    ) -> Lists:
        rows, monitor, count = part.rows, self._monitor, len(queries)
        n_rows, width = rows.block.rows.shape
        # The surplus copies of a row count once its earlier copies may be masked.
        slots = screen.slots_for(k) if part.mask is None else n_rows
        boost = schedule.boost(count, k, self.batch_size)
        padded = -(-count // screen.query_block) * screen.query_block
        lists = Lists(count, padded, schedule.capacity(n_rows, k, boost), k, monitor)
        with monitor.span("screen", gpu=True):
            scan = screen.open(queries, lists, monitor, part.mask)
            if best is not None:
                set_thresholds(screen, queries, best.keys, lists, monitor)
            for first, last in schedule.stages(slots, k, boost):
                rows.scan(screen, scan, lists, rows.tiles(slots, first, last), self._queue)
                seen = last * schedule.TILE if screen.coarse else slots
                lists.tighten(screen.biases, n_rows, schedule.most_survivors(k, seen, slots))
        with monitor.span("verify", gpu=True):
            kernel("verify", rows.defines | {"QUERY": C_TYPES[queries.dtype]}, monitor)(
                count, 128 if boost == 1 else 512, queries, rows.block.rows, width, rows.metric.p,
                screen.order, *lists.arguments,
            )  # fmt: skip
        return lists

    def _sweep(self, part: Part, queries: Array, k: int, best: _Best | None) -> Lists:
        """A streaming float64 top-k over every row that passes. `admit` does the last ranking."""
        rows, mask, count, queue = part.rows, part.mask, len(queries), self._queue
        n_rows, boost = rows.count(mask), schedule.boost(count, k, self.batch_size)
        capacity = schedule.capacity(max(1, n_rows), k, boost if n_rows <= _AT_ONCE else 1)
        lists, self._swept = Lists(count, count, capacity, k, self._monitor), True
        lists.count_memory.memset_async(0, 4 * count, cp.cuda.get_current_stream())
        if best is not None and n_rows <= min(_AT_ONCE, capacity):
            cut = best.keys, self._k
            rows.sweep("sweep_within", queries, mask, range(n_rows), cut, lists, queue)
            return lists
        # A short sweep for a few queries would spend its time on launches, so it takes one span.
        short = count <= schedule.FEW and n_rows <= schedule.LEAST_CAPACITY
        start, least = 0, n_rows if short else schedule.TILE
        while start < n_rows:
            if start:
                lists.sort()
                queue.add(1 / 256)
            # Before a ranking, a list gains no more rows than it has room for. Growing spans keep
            # the rankings short.
            stop = min(n_rows, start + min(capacity - min(start, k), max(start, k, least)))
            rows.sweep("sweep", queries, mask, range(start, stop), (min(start, k),), lists, queue)
            start = stop
        return lists

    def _gather(self, name: str, positions: Array) -> Array:
        """The neighbours' entries in a payload column."""
        model = self._parts[0].payload[name]
        out = cp.empty(positions.shape + model.shape[1:], model.dtype)
        count, size = np.int64(positions.size), np.int64(model.nbytes // len(model))
        for part in self._parts if size else ():
            column, start = part.payload[name], part.start
            kernel("gather", monitor=self._monitor)(
                -(-out.nbytes // 256), 256, positions, count, np.int64(start), len(column), column,
                size, out,
            )  # fmt: skip
        return out
