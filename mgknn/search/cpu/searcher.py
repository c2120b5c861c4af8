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
from mgknn.search.cpu.radius import verify_within
from mgknn.search.cpu.screens import DifferenceScreen, KeyScreen, Probe, ProductScreen, Screen
from mgknn.search.frame import Frame, centred, choose_centre, norms
from mgknn.search.hits import Hits, unite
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
_DIFFERENCES = ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski")


class CpuSearcher:
    rows_on_gpu = None

    def __init__(self, block: Block, metric: Metric, monitor: Monitor) -> None:
        self.block, self._metric = block, metric
        self.answered: Counter[str] = Counter()
        self._counting = threading.Lock()
        rows = block.rows
        # Visited in random order, rows sorted along a trend tighten the threshold like any others.
        self._order = np.random.default_rng(0).permutation(len(rows))
        self._screens: list[Screen]
        if metric.has_product_form and (frame := _frame(rows, metric, monitor)):
            kinds = (np.float32, np.float64)
            self._screens = [ProductScreen(rows, self._order, frame, t, monitor) for t in kinds]
        elif metric.name in _DIFFERENCES and not metric.weights:
            self._screens = [DifferenceScreen(rows, self._order, metric)]
        else:
            self._screens = [KeyScreen(rows, self._order, metric)]
        self._tree = tree.Tree(rows, metric, monitor) if tree.suits(rows, metric) else None

    def search(
        self, queries: Array, k: int, monitor: Monitor, bounds: Array | None = None
    ) -> Neighbors:
        shape = len(queries), (k := min(k, len(self.block)))
        keys, positions = np.full(shape, np.inf), np.zeros(shape, np.int64)
        host, left = to_host(queries), np.arange(len(queries))
        batch = max(1, min(BATCH, 2**17 // k, 2**21 // queries.shape[1]))
        if self._tree:
            left = self._tree.search(
                host, k, partial(self._keys, host, monitor), keys, positions, monitor
            )
            self._count("tree", len(host) - len(left), len(left))
        for screen in self._screens:
            done = np.zeros(len(left), bool)
            for start in range(0, len(left), batch):
                which = left[start : start + batch]
                wide = np.ascontiguousarray(host[which], np.float64)
                verify = partial(self._verify, wide, monitor)
                with monitor.span("screen"):
                    known = None if bounds is None else bounds[which]
                    lists = self._screen(screen, wide, k, known, verify, monitor)
                with monitor.span("verify"):
                    answered, (best_keys, best_rows) = ~lists.given_up, lists.settle(verify)
                query, place = np.nonzero(np.arange(k) < lists.counts()[:, None])
                keys[which[query], place], positions[which[query], place] = best_keys, best_rows
                done[start : start + batch] = answered
                monitor.progress(start + len(which), len(left))
            left = left[~done]
            self._count(screen.name, int(done.sum()), len(left))
        return Neighbors.within(self.block, keys, positions).like(queries)

    def within(self, queries: Array, bounds: Array, most: int, monitor: Monitor) -> Hits:
        host, left, parts = to_host(queries), np.arange(len(queries)), []
        batch = max(1, min(BATCH, 2**21 // queries.shape[1]))
        for screen in self._screens:
            spare = math.inf if screen is self._screens[-1] else SPARE
            hard = np.zeros(len(left), bool)
            for start in range(0, len(left), batch):
                which = left[start : start + batch]
                wide = np.ascontiguousarray(host[which], np.float64)
                probe, verify = screen.probe(wide), partial(self._verify, wide, monitor)
                counts, keys, rows, hard[start : start + batch] = verify_within(
                    probe, bounds[which], self._blocks(screen, wide), verify, spare, most, monitor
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

    def _blocks(self, screen: Screen, queries: Array) -> Iterator[slice]:
        # Few queries take longer blocks, as long as the block's rows stay a modest size.
        size = max(BLOCK, min(BLOCK * BATCH // len(queries), 2**21 // queries.shape[1]))
        size = max(1, min(size, screen.step_work // queries.size))
        return (slice(start, start + size) for start in range(0, len(self.block), size))

    def _screen(
        self,
        screen: Screen,
        queries: Array,
        k: int,
        known: Array | None,
        verify: Callable[..., Any],
        monitor: Monitor,
    ) -> Candidates:
        """The rows that this screen cannot exclude, for the queries that it does not give up."""
        probe, lists = screen.probe(queries), Candidates(len(queries), k)
        if known is not None and np.isfinite(known).all():
            with np.errstate(all="ignore"):
                lists.thresholds = np.where((least := probe.least(known)) < np.inf, least, -np.inf)
        for slots in self._blocks(screen, queries):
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
            if lists.pending < 2 * k * len(queries) and slots.stop < len(self.block):
                continue
            lists.tighten()
            crowded = lists.counts() > 2 * k + SPARE
            if crowded.any() and screen is self._screens[-1]:
                lists.settle(verify)
            elif crowded.any():
                lists.give_up(crowded)
                if lists.given_up.all():
                    break
        return lists

    def _verify(
        self, queries: Array, monitor: Monitor, query: Array, slot: Array
    ) -> tuple[Array, Array]:
        rows = self._order[slot]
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
