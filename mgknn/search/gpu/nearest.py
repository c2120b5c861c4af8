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
from mgknn.search.gpu.lists import ENTRY_BYTES, GIVEN_UP, MISSED, TIED, Lists, sorting
from mgknn.search.gpu.resident import Resident
from mgknn.search.gpu.screens import Screen, set_thresholds, widened, with_bounds
from mgknn.search.mask import Mask, Positions
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors

#: Up to so many rows are swept in one launch, where there are k-th keys to hold them against.
_AT_ONCE = 2**14


class Part(NamedTuple):
    rows: Resident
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


class _Try(NamedTuple):
    """One pass over a part. With no screen, every row is verified."""

    part: Part
    screen: Screen | None
    #: How many of the screen's guesses have failed: that of the rank, and then that of the scores.
    misses: int = 0
    #: Whether every row ties for these queries, so that the first k are the best.
    tied: bool = False

    def guesses(self, k: int) -> tuple[bool, float]:
        """Whether it guesses the rank of its thresholds, and how far it trusts its scores."""
        n_rows = self.part.rows.count(self.part.mask)
        if self.screen is None or n_rows < max(schedule.GUESS_FROM, schedule.GROWTH * k):
            return False, 0
        return self.screen.coarse and not self.misses, self.screen.trust * (self.misses < 2)


class NearestSearch:
    def __init__(self, parts: Sequence[Part], k: int, scratch: int, monitor: Monitor) -> None:
        self._parts, self._k, most = parts, k, max(len(part.rows.block) for part in parts)
        self._monitor, self._queue, self._swept = monitor, Queue(monitor), False
        each = schedule.capacity(most, k) * ENTRY_BYTES + 64 * k + 4 * len(parts)
        #: How many queries one call of `run` takes within `scratch` bytes.
        self.batch_size = min(part.rows.batch_size(each, scratch) for part in parts)

    def run(self, queries: Array, earlier: Neighbors | None = None) -> Neighbors:
        """The best k of these rows and an `earlier` result, which then must have no payload.

        Until there have been k rows, the last places are blank.
        """
        queries = cp.ascontiguousarray(to_gpu(queries))
        # Each type is one more compilation, and small parts would each widen them for their sweeps.
        if queries.dtype != np.float32 or len(self._parts) > 1:
            queries = widened(queries, self._monitor)
        best = None if earlier is None else _Best(to_gpu(earlier.keys), to_gpu(earlier.positions))
        tries = [
            _Try(part, part.rows.first_screen(len(queries), self._k, part.mask, self._monitor))
            for part in self._parts
        ]
        keys, positions = self._improve(best, tries, queries, first=True)
        payload = {n: self._gather(n, positions) for n in self._parts[0].payload}
        return Neighbors(keys, positions, payload, screened=not self._swept)

    def _improve(
        self, best: _Best | None, tries: Sequence[_Try], queries: Array, first: bool = False
    ) -> _Best:
        """Through those tries, and further ones for the queries that they leave."""
        memory = cp.cuda.alloc(4 * len(tries) * len(queries))
        for number, attempt in enumerate(tries):
            best = self._admit(best, attempt, queries, memory + 4 * number * len(queries))
        assert best is not None
        outcomes = cp.ndarray((len(tries), len(queries)), np.int32, memory).get()
        self._queue.drained()
        for (part, screen, misses, _), counts in zip(tries, outcomes, strict=True):
            left = np.count_nonzero(counts >= MISSED)
            if done := len(queries) - int(left):
                part.answered[screen.name if screen else "float64"] += done
            if screen is None:
                continue
            hard = counts == GIVEN_UP
            overflows.count(screen.name, n_hard := int(np.count_nonzero(hard)))
            if first:
                survivors = np.where(counts >= MISSED, self._k, counts) if left else counts
                surplus = int(survivors.sum()) + n_hard * schedule.LEAST_CAPACITY
                part.rows.record(screen, self._k, len(queries), surplus - len(queries) * self._k)
            if not left:
                continue
            # A pass costs the same for any few queries, so those that were missed go along.
            missed = counts == MISSED
            finer = part.rows.next_screen(screen, self._monitor) if n_hard else screen
            self._retry(best, _Try(part, finer, misses + missed.any()), queries, hard | missed)
            self._retry(best, _Try(part, None, tied=True), queries, counts == TIED)
        return best

    def _retry(self, best: _Best, attempt: _Try, queries: Array, wanted: Array) -> None:
        if not wanted.any():
            return
        which, whole = cp.asarray(np.flatnonzero(wanted)), [queries, *best]
        some = [cp.empty((len(which), array.shape[1]), array.dtype) for array in whole]
        for array, out in zip(whole, some, strict=True):
            self._copy(which, 0, array, out)
        for array, out in zip(
            best, self._improve(_Best(*some[1:]), [attempt], some[0]), strict=True
        ):
            self._copy(which, 0, array, out, back=True)

    def _admit(self, best: _Best | None, attempt: _Try, queries: Array, outcomes: object) -> _Best:
        """The best with this part's rows among them. A query's outcome is its list's count."""
        (part, screen, _, tied), monitor = attempt, self._monitor
        k, n_rows = min(self._k, len(part.rows.block)), part.rows.count(part.mask)
        positions, length = masks.positions_on_gpu(part.positions, part.rows), k
        guess_rank, trust = attempt.guesses(self._k)
        if screen:
            lists = self._screen(part, screen, queries, k, best, guess_rank, trust)
        else:
            with monitor.span("verify", gpu=True):
                n_rows = min(n_rows, k) if tied else n_rows
                lists = self._sweep(part, n_rows, widened(queries, monitor), k, best)
            length = lists.capacity if len(queries) <= schedule.FEW else k
        shape, (threads, room) = (len(queries), self._k), sorting(length)
        better = _Best(cp.empty(shape, np.float64), cp.empty(shape, np.int64))
        before = best or (None, None)
        kernel("admit", room, monitor)(
            len(queries), threads, self._k, np.int64(part.start), positions, *before, *better,
            outcomes, *lists.arguments,
        )  # fmt: skip
        if screen and (guess_rank or trust):
            # Where a guess has failed, this puts `before` back into `better`.
            more = better.positions, *before, outcomes
            with_bounds("confirm", screen, queries, better.keys, lists, monitor, *more)
        return better

    def _screen(
        self,
        part: Part,
        screen: Screen,
        queries: Array,
        k: int,
        best: _Best | None,
        guess_rank: bool,
        trust: float,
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
            for first, last in schedule.stages(slots, 1 if guess_rank else k, boost):
                rows.scan(screen, scan, lists, rows.tiles(screen, slots, first, last), self._queue)
                seen = min(last * schedule.TILE, slots) if screen.coarse else slots
                rank = schedule.rank(k, seen / slots) if guess_rank else k
                most = schedule.most_survivors(k, seen, slots)
                lists.tighten(rank, trust, screen.biases, n_rows, most)
        with monitor.span("verify", gpu=True):
            kernel("verify", rows.defines | {"QUERY": C_TYPES[queries.dtype]}, monitor)(
                count, 128 if count > schedule.FEW else 512, queries, rows.block.rows, width,
                *rows.parameters, screen.order, *lists.arguments,
            )  # fmt: skip
        return lists

    def _sweep(self, part: Part, n_rows: int, queries: Array, k: int, best: _Best | None) -> Lists:
        """A streaming float64 top-k over the first `n_rows` that pass. `admit` ranks them last."""
        rows, mask, count, queue = part.rows, part.mask, len(queries), self._queue
        boost = schedule.boost(count, k, self.batch_size)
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
        for part in self._parts if out.size else ():
            self._copy(positions, part.start, part.payload[name], out)
        return out

    def _copy(
        self, positions: Array, start: int, column: Array, out: Array, back: bool = False
    ) -> None:
        """``out[:] = column[positions - start]``, where that is in range; or the other way."""
        count, size = np.int64(positions.size), np.int64(column.nbytes // len(column))
        kernel("gather", monitor=self._monitor)(
            -(-out.nbytes // 256), 256, positions, count, np.int64(start), len(column), column,
            size, out, int(back),
        )  # fmt: skip
