"""Exact search on the CPU: screen block by block, then verify the survivors."""

from __future__ import annotations

import math
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.search import overflows
from mgknn.search.block import Block
from mgknn.search.cpu import paths, tree
from mgknn.search.cpu.copies import Copies
from mgknn.search.cpu.distance import pair_keys
from mgknn.search.cpu.nearest import shortlist
from mgknn.search.cpu.order import Visit
from mgknn.search.cpu.radius import verify_within
from mgknn.search.cpu.screens import Probe, Screen
from mgknn.search.cpu.spaces import blank
from mgknn.search.footprint import screening_bytes
from mgknn.search.hits import Hits, TooMany, unite
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors

#: Queries and rows in one block of scores.
BATCH = 512
BLOCK = 1024
#: Values in one piece of float64 work, which then stays in the cache.
_PIECE = 2**15
#: Preparing the screens costs as much as so many terms without them, and so many queries more.
_PRICE, _PRICE_IN_QUERIES = 2**17, 4
#: Gathering rows and preparing their screens costs as much as picking them out so many times.
_PRICE_IN_BATCHES = 32


class CpuSearcher:
    rows_on_gpu = None

    def __init__(
        self, block: Block, metric: Metric, monitor: Monitor, *, lazily: bool = False
    ) -> None:
        self.block, self._metric = block, metric
        self.answered: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._paths = paths.unprepared(block.rows, metric)
        #: Queries x rows x columns still to be searched before `_prepare` is worth its cost.
        self._unpaid: float = _PRICE + _PRICE_IN_QUERIES * block.rows.size
        if not lazily:
            self._prepare(monitor)

    def _prepare(self, monitor: Monitor) -> None:
        self._paths = paths.prepared(self.block.rows, self._metric, monitor)
        self._unpaid = math.inf

    def _paths_for(self, work: int, monitor: Monitor) -> paths.Paths:
        """Threads that race may each prepare them, which is quicker than going without."""
        if work >= self._unpaid:
            self._prepare(monitor)
        with self._counting:
            self._unpaid -= work
        return self._paths

    @property
    def nbytes(self) -> int:
        rows = self.block.rows
        each = screening_bytes(self._metric, rows.shape[1], on_cpu=True)
        return int(rows.nbytes) + len(rows) * each + self._paths.nbytes

    def gather(self, rows: Array, monitor: Monitor) -> CpuSearcher:
        with monitor.slow_step():
            block = Block(self.block.rows.take(rows, axis=0))
        gathered = CpuSearcher(block, self._metric, monitor)
        gathered.answered, gathered._counting = self.answered, self._counting
        return gathered

    def gain(self, n_rows: int, n_queries: int) -> float:
        """A mask's rows are picked out once a batch anyway. Gathered, they may also get a tree."""
        if self._paths.tree and n_rows >= tree.LEAST_ROWS:
            return n_queries / tree.PRICE_IN_QUERIES
        return -(-n_queries // BATCH) / _PRICE_IN_BATCHES

    def search(
        self,
        queries: Array,
        k: int,
        monitor: Monitor,
        bounds: Array | None = None,
        mask: Mask | None = None,
    ) -> Neighbors:
        n_rows = len(self.block) if mask is None else mask.count
        host, k = to_host(queries), min(k, n_rows)
        keys, rows = np.empty((len(host), k)), np.empty((len(host), k), np.int64)
        ways = self._paths_for(host.size * n_rows, monitor)
        asked: slice | Array = slice(None)
        if (tied := blank(host, self._metric)).any():
            asked, first = ~tied, self._nearest_to_blank(k, mask, monitor)
            keys[tied], rows[tied] = self._table(host[tied], first, monitor), first
            self._count(ways.screens[0].name, int(tied.sum()), 0)
        known = None if bounds is None else bounds[asked]
        copies = ways.copies.passing(mask) if ways.copies else None
        found = self._nearest(ways, copies, host[asked], k, known, mask, monitor)
        keys[asked], rows[asked] = copies.restore_best(*found, k, monitor) if copies else found
        return Neighbors.within(self.block, keys, rows).like(queries)

    def _nearest(
        self,
        ways: paths.Paths,
        copies: Copies | None,
        host: Array,
        k: int,
        bounds: Array | None,
        mask: Mask | None,
        monitor: Monitor,
    ) -> tuple[Array, Array]:
        """The keys and numbers of the best k rows, leaving out all but one of a set of copies."""
        mask = copies.searched if copies else mask
        shape = len(host), (k := k if mask is None else min(k, mask.count))
        keys, positions = np.full(shape, np.inf), np.zeros(shape, np.int64)
        left, screens = np.arange(len(host)), ways.screens
        batch = max(1, min(BATCH, 2**17 // k, 2**21 // host.shape[1]))
        if ways.tree and ways.tree.serves(mask):
            pairs = partial(self._keys, np.ascontiguousarray(host), monitor)
            left = ways.tree.search(host, k, pairs, keys, positions, monitor, mask, copies)
            self._count("tree", len(host) - len(left), len(left))
        for screen, finer in zip_longest(screens, screens[1:]):
            done = np.zeros(len(left), bool)
            for start in range(0, len(left), batch):
                which, visit = left[start : start + batch], screen.order.visit(mask)
                wide = np.ascontiguousarray(host[which], np.float64)
                verify = partial(self._verify, visit, wide, monitor)
                with monitor.span("screen"):
                    known = None if bounds is None else bounds[which]
                    blocks = _blocks(screen, probe := screen.probe(wide), visit, wide)
                    lists = shortlist(
                        probe, visit, blocks, (len(wide), k), known, verify, finer, monitor
                    )
                with monitor.span("verify"):
                    answered, (best_keys, best_rows) = ~lists.given_up, lists.settle(verify)
                query, place = np.nonzero(np.arange(k) < lists.counts[:, None])
                keys[which[query], place], positions[which[query], place] = best_keys, best_rows
                if self._metric.name in ("cosine", "correlation") and not answered.all():
                    hard = np.flatnonzero(~answered)
                    found, rows = self._parallel(wide[hard], k, mask, monitor)
                    hard = hard[found]
                    keys[which[hard]], positions[which[hard]], answered[hard] = 0, rows, True
                done[start : start + batch] = answered
                monitor.progress(start + len(which), len(left))
            left = left[~done]
            self._count(screen.name, int(done.sum()), len(left))
        return keys, positions

    def _parallel(
        self, queries: Array, k: int, mask: Mask | None, monitor: Monitor
    ) -> tuple[Array, Array]:
        """Which queries are at distance 0 from k of the first rows, and those rows.

        No screen can rank rows that differ only in length, but no later row can beat these.
        """
        first = self._first_rows(4 * k + 64, mask)
        zero = self._table(queries, first, monitor) == 0
        found = zero.sum(axis=1) >= k
        return found, first[np.argsort(~zero[found], axis=1, kind="stable")[:, :k]]

    def _nearest_to_blank(self, k: int, mask: Mask | None, monitor: Monitor) -> Array:
        if not self._metric.ties_at_zero:
            return self._first_rows(k, mask)
        rows, step = self._first_rows(len(self.block), mask), 1 + 2**20 // self.block.rows.shape[1]
        counts = np.empty(len(rows), np.int64)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            counts[part] = np.count_nonzero(self.block.rows.take(rows[part], axis=0), axis=1)
            monitor.step()
        keys = counts if self._metric.name == "canberra" else counts > 0
        return rows[np.argsort(keys, kind="stable")[:k]]

    def _first_rows(self, count: int, mask: Mask | None) -> Array:
        return np.arange(min(count, len(self.block))) if mask is None else mask.rows()[:count]

    def within(
        self, queries: Array, bounds: Array, most: int, monitor: Monitor, mask: Mask | None = None
    ) -> Hits:
        host, left, parts = to_host(queries), np.arange(len(queries)), []
        batch = max(1, min(BATCH, 2**21 // queries.shape[1]))
        n_rows = len(self.block) if mask is None else mask.count
        ways = self._paths_for(host.size * n_rows, monitor)
        copies = ways.copies.passing(mask) if ways.copies else None
        for screen, finer in zip_longest(ways.screens, ways.screens[1:]):
            hard = np.zeros(len(left), bool)
            for start in range(0, len(left), batch):
                which = left[start : start + batch]
                wide = np.ascontiguousarray(host[which], np.float64)
                visit = screen.order.visit(copies.searched if copies else mask)
                blocks = _blocks(screen, probe := screen.probe(wide), visit, wide)
                verify = partial(self._verify, visit, wide, monitor)
                counts, keys, rows, hard[start : start + batch] = verify_within(
                    probe, visit, blocks, bounds[which], verify, finer, most, monitor
                )
                if (most := most - int(copies.sizes(rows).sum() if copies else len(rows))) < 0:
                    raise TooMany
                if copies:
                    counts, keys, rows = copies.restore_all(counts, keys, rows, monitor)
                found = replace(Hits.within(self.block, counts, keys, rows), ordered=bool(copies))
                parts.append(found.spread(which, len(host)))
                monitor.progress(start + len(which), len(left))
            left = left[hard]
            self._count(screen.name, int((~hard).sum()), len(left))
        return unite(parts)

    def _count(self, path: str, answered: int, passed_on: int) -> None:
        overflows.count(path, passed_on)
        if answered:
            with self._counting:
                self.answered[path] += answered

    def _verify(
        self, visit: Visit, queries: Array, monitor: Monitor, query: Array, place: Array
    ) -> tuple[Array, Array]:
        rows = visit.rows(place)
        return self._keys(queries, monitor, query, rows), rows

    def _table(self, queries: Array, rows: Array, monitor: Monitor) -> Array:
        pairs = np.arange(len(queries)).repeat(len(rows)), np.tile(rows, len(queries))
        return self._keys(queries, monitor, *pairs).reshape(len(queries), len(rows))

    def _keys(self, queries: Array, monitor: Monitor, query: Array, rows: Array) -> Array:
        keys, step = np.empty(len(rows)), max(1, _PIECE // queries.shape[1])
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            values = self.block.rows.take(rows[part], axis=0).astype(np.float64, copy=False)
            asked = queries.take(query[part], axis=0).astype(np.float64, copy=False)
            keys[part] = pair_keys(asked, values, self._metric)
            monitor.step()
        return keys


def _blocks(screen: Screen, probe: Probe, visit: Visit, queries: Array) -> list[slice]:
    width = -(-queries.shape[1] // probe.packing)
    # Few queries take longer blocks, as long as the block's rows stay a modest size.
    size = max(BLOCK, min(BLOCK * BATCH // len(queries), 2**21 // width))
    return visit.blocks(max(1, min(size, screen.step_work // (len(queries) * width))))
