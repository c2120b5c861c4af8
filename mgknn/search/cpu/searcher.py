"""Exact search on the CPU: screen block by block, then verify the survivors."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.search import overflows
from mgknn.search.block import Block
from mgknn.search.cpu import tree
from mgknn.search.cpu.candidates import Candidates
from mgknn.search.cpu.distance import pair_keys
from mgknn.search.cpu.order import Order, Visit
from mgknn.search.cpu.radius import verify_within
from mgknn.search.cpu.screens import DifferenceScreen, KeyScreen, Probe, ProductScreen, Screen
from mgknn.search.footprint import screening_bytes
from mgknn.search.frame import Frame, centred, choose_centre, norms
from mgknn.search.hits import Hits, unite
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors

#: Queries and rows in one block of scores.
BATCH = 512
BLOCK = 1024
#: Survivors a query may have beyond 2k before it goes to a finer screen, or is verified early.
SPARE = 1024
#: Values in one piece of float64 work, which then stays in the cache.
_PIECE = 2**16
#: Preparing the screens costs as much as so many terms without them, and so many queries more.
_PRICE, _PRICE_IN_QUERIES = 2**17, 4
#: Gathering rows and preparing their screens costs as much as picking them out so many times.
_PRICE_IN_BATCHES = 32
_DIFFERENCES = ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski")


class CpuSearcher:
    rows_on_gpu = None

    def __init__(
        self, block: Block, metric: Metric, monitor: Monitor, *, lazily: bool = False
    ) -> None:
        self.block, self._metric, self._order = block, metric, Order(len(block))
        self.answered: Counter[str] = Counter()
        self._counting = threading.Lock()
        differences = metric.name in _DIFFERENCES and not metric.weights
        plain = DifferenceScreen if differences else KeyScreen
        self._screens: list[Screen] = [plain(block.rows, self._order.rows, metric)]
        self._tree: tree.Tree | None = None
        #: Queries x rows x columns still to be searched before `_prepare` is worth its cost.
        self._unpaid: float = _PRICE + _PRICE_IN_QUERIES * block.rows.size
        if not lazily:
            self._prepare(monitor)

    def _prepare(self, monitor: Monitor) -> None:
        rows, order, metric = self.block.rows, self._order.rows, self._metric
        if metric.has_product_form and (frame := _frame(rows, metric, monitor)):
            kinds = (np.float32, np.float64)
            self._screens = [ProductScreen(rows, order, frame, t, monitor) for t in kinds]
        if tree.suits(rows, metric):
            self._tree = tree.Tree(rows, metric, monitor)
        self._unpaid = math.inf

    def _screens_for(self, work: int, monitor: Monitor) -> list[Screen]:
        """Threads that race may each prepare them, which is quicker than going without."""
        if work >= self._unpaid:
            self._prepare(monitor)
        with self._counting:
            self._unpaid -= work
        return self._screens

    @property
    def nbytes(self) -> int:
        rows = self.block.rows
        each = screening_bytes(self._metric, rows.shape[1], on_cpu=True)
        return int(rows.nbytes) + len(rows) * each + (self._tree.nbytes if self._tree else 0)

    def gather(self, rows: Array, monitor: Monitor) -> CpuSearcher:
        with monitor.slow_step():
            block = Block(self.block.rows.take(rows, axis=0))
        gathered = CpuSearcher(block, self._metric, monitor)
        gathered.answered, gathered._counting = self.answered, self._counting
        return gathered

    def gain(self, n_rows: int, n_queries: int) -> float:
        """A mask's rows are picked out once a batch anyway. Gathered, they may also get a tree."""
        if self._tree and n_rows >= tree.LEAST_ROWS:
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
        shape = len(queries), (k := min(k, n_rows))
        keys, positions = np.full(shape, np.inf), np.zeros(shape, np.int64)
        host, left = to_host(queries), np.arange(len(queries))
        batch = max(1, min(BATCH, 2**17 // k, 2**21 // queries.shape[1]))
        screens = self._screens_for(host.size * n_rows, monitor)
        if self._tree and self._tree.serves(mask):
            pairs = partial(self._keys, host, monitor)
            left = self._tree.search(host, k, pairs, keys, positions, monitor, mask)
            self._count("tree", len(host) - len(left), len(left))
        for screen in screens:
            done = np.zeros(len(left), bool)
            for start in range(0, len(left), batch):
                which, visit = left[start : start + batch], self._order.visit(mask)
                wide = np.ascontiguousarray(host[which], np.float64)
                verify = partial(self._verify, visit, wide, monitor)
                with monitor.span("screen"):
                    known = None if bounds is None else bounds[which]
                    settle = verify if screen is screens[-1] else None
                    lists = _screen(screen, visit, wide, k, known, settle, monitor)
                with monitor.span("verify"):
                    answered, (best_keys, best_rows) = ~lists.given_up, lists.settle(verify)
                query, place = np.nonzero(np.arange(k) < lists.counts()[:, None])
                keys[which[query], place], positions[which[query], place] = best_keys, best_rows
                done[start : start + batch] = answered
                monitor.progress(start + len(which), len(left))
            left = left[~done]
            self._count(screen.name, int(done.sum()), len(left))
        return Neighbors.within(self.block, keys, positions).like(queries)

    def within(
        self, queries: Array, bounds: Array, most: int, monitor: Monitor, mask: Mask | None = None
    ) -> Hits:
        host, left, parts = to_host(queries), np.arange(len(queries)), []
        batch = max(1, min(BATCH, 2**21 // queries.shape[1]))
        visit = self._order.visit(mask)
        screens = self._screens_for(host.size * len(visit), monitor)
        for screen in screens:
            spare = math.inf if screen is screens[-1] else SPARE
            hard = np.zeros(len(left), bool)
            for start in range(0, len(left), batch):
                which = left[start : start + batch]
                wide = np.ascontiguousarray(host[which], np.float64)
                probe, blocks = visit.probe(screen, wide), _blocks(screen, visit, wide)
                verify = partial(self._verify, visit, wide, monitor)
                counts, keys, rows, hard[start : start + batch] = verify_within(
                    probe, bounds[which], blocks, verify, spare, most, monitor
                )
                most -= len(keys)
                parts.append(Hits.within(self.block, counts, keys, rows).spread(which, len(host)))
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
        self, visit: Visit, queries: Array, monitor: Monitor, query: Array, slot: Array
    ) -> tuple[Array, Array]:
        rows = visit.rows(slot)
        return self._keys(queries, monitor, query, rows), rows

    def _keys(self, queries: Array, monitor: Monitor, query: Array, rows: Array) -> Array:
        keys, step = np.empty(len(rows)), max(1, _PIECE // queries.shape[1])
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            values = self.block.rows[rows[part]].astype(np.float64, copy=False)
            asked = queries[query[part]].astype(np.float64, copy=False)
            keys[part] = pair_keys(asked, values, self._metric)
            monitor.step()
        return keys


def _blocks(screen: Screen, visit: Visit, queries: Array) -> Iterator[slice]:
    # Few queries take longer blocks, as long as the block's rows stay a modest size.
    size = max(BLOCK, min(BLOCK * BATCH // len(queries), 2**21 // queries.shape[1]))
    size = max(1, min(size, screen.step_work // queries.size))
    return (slice(start, start + size) for start in range(0, len(visit), size))


def _screen(
    screen: Screen,
    visit: Visit,
    queries: Array,
    k: int,
    known: Array | None,
    verify: Callable[..., Any] | None,
    monitor: Monitor,
) -> Candidates:
    """The rows that this screen cannot exclude, for the queries that it does not give up.

    The last screen gives none up, and has `verify` to shorten their lists with.
    """
    probe, lists = visit.probe(screen, queries), Candidates(len(queries), k)
    if known is not None and np.isfinite(known).all():
        with np.errstate(all="ignore"):
            lists.thresholds = np.where((least := probe.least(known)) < np.inf, least, -np.inf)
    for slots in _blocks(screen, visit, queries):
        upper = probe.upper(slots)
        first = slots.start == 0 and upper.shape[1] > k
        hits = None if first and known is None else _passing(upper, lists.thresholds)
        if hits is None or (first and len(hits) > 2 * k * len(queries)):
            lists.thresholds = np.maximum(lists.thresholds, _first_thresholds(probe, upper, k))
            hits = _passing(upper, lists.thresholds)
        query, slot = np.divmod(hits, upper.shape[1])
        slot += slots.start
        bounds = upper.ravel()[hits].astype(np.float64)
        lists.add(query, slot, probe.lower(query, slot, bounds), bounds)
        monitor.step()
        if lists.pending < 2 * k * len(queries) and slots.stop < len(visit):
            continue
        lists.tighten()
        crowded = lists.counts() > 2 * k + SPARE
        if crowded.any() and verify:
            lists.settle(verify)
        elif crowded.any():
            lists.give_up(crowded)
            if lists.given_up.all():
                break
    return lists


def _frame(rows: Array, metric: Metric, monitor: Monitor) -> Frame | None:
    centre, largest = choose_centre(rows, metric), np.float64(0)
    step = max(1, _PIECE // rows.shape[1])
    for start in range(0, len(rows), step):
        piece = centred(rows[start : start + step], centre, metric)
        largest = np.maximum(largest, norms(piece).max())
        monitor.step()
    return Frame.around(centre, float(largest), metric)


def _passing(upper: Array, thresholds: Array) -> Array:
    """Rounding to the nearest cannot pass over a value of the same type."""
    with np.errstate(over="ignore"):
        return np.flatnonzero(upper >= thresholds.astype(upper.dtype)[:, None])


def _first_thresholds(probe: Probe, upper: Array, k: int) -> Array:
    """The least lower bound of each query's k most promising rows in the first block."""
    slots = np.argpartition(upper, -k, axis=1)[:, -k:]
    query = np.arange(len(upper)).repeat(k)
    bounds = np.take_along_axis(upper, slots, axis=1).ravel().astype(np.float64)
    return probe.lower(query, slots.ravel(), bounds).reshape(-1, k).min(axis=1)
