"""Screens that count 64 columns at a time: for sets, and for hamming on zeros and ones."""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array
from mgknn.search import booleans
from mgknn.search.cpu.direct import HammingScreen, KeyScreen
from mgknn.search.cpu.screens import Probe, Scores, Screen
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

_WORD = 64
#: Values that are packed at a time; and pairs in one piece of counting, which stays in the cache.
_PACKED, _PIECE = 2**20, 2**15
#: The counts of so many words fit in a byte.
_RUN = 255 // _WORD


def _only_bits(vectors: Array) -> bool:
    return bool(np.count_nonzero(vectors == 1) == np.count_nonzero(vectors))


def _packing(metric: Metric) -> int:
    """The values of a row that make one word."""
    return _WORD // 8 if metric.packed else _WORD


def _words(vectors: Array, metric: Metric) -> Array:
    """One row for each word of the vectors. Unless they are packed, each value but 0 sets a bit."""
    packed = vectors if metric.packed else np.packbits(vectors != 0, axis=1)
    padded = np.zeros((len(packed), -(-packed.shape[1] // 8) * 8), np.uint8)
    padded[:, : packed.shape[1]] = packed
    return padded.view(np.uint64).T


def screen_for(rows: Array, metric: Metric, monitor: Monitor) -> Screen | None:
    """None if no such screen serves those rows."""
    if not metric.takes_bits:
        return None
    of_sets = metric.name in booleans.NAMES
    words = np.empty((-(-rows.shape[1] // _packing(metric)), len(rows)), np.uint64)
    step = max(1, _PACKED // rows.shape[1])
    for start in range(0, len(rows), step):
        if not (of_sets or metric.packed or _only_bits(rows[start : start + step])):
            return None
        words[:, start : start + step] = _words(rows[start : start + step], metric)
        monitor.step()
    return (SetScreen if of_sets else BitScreen)(rows, metric, words)


class BitScreen(HammingScreen):
    """A batch with other values than 0 and 1 is compared column by column."""

    def __init__(self, rows: Array, metric: Metric, words: Array) -> None:
        super().__init__(rows, metric)
        self._words = words

    def probe(self, queries: Array) -> Probe:
        if (metric := self._metric).packed and queries.max() > 255:
            return KeyScreen.probe(self, queries)
        if not (metric.packed or _only_bits(queries)):
            return super().probe(queries)
        asked = _words(queries, metric)

        def scores(slots: slice | Array) -> Scores:
            return self._scores(_counts(np.bitwise_xor, asked, self._words, slots))

        return Probe(scores, self._least, _packing(metric))


class SetScreen(KeyScreen):
    """Its scores are the negated keys themselves."""

    step_work = HammingScreen.step_work

    def __init__(self, rows: Array, metric: Metric, words: Array) -> None:
        super().__init__(rows, metric)
        self._words, self._sizes = words, np.bitwise_count(words).sum(axis=0, dtype=np.float64)

    def probe(self, queries: Array) -> Probe:
        asked, width = _words(queries, metric := self._metric), queries.shape[1]
        sizes = np.bitwise_count(asked).sum(axis=0, dtype=np.float64)[:, None]

        def scores(slots: slice | Array) -> Scores:
            both = _counts(np.bitwise_and, asked, self._words, slots) * 1.0
            keys = booleans.keys(metric.name, both, sizes, self._sizes[slots], metric.n_bits(width))
            return Scores(np.negative(keys, out=keys))

        return Probe(scores, np.negative, _packing(metric))


def _counts(combine: np.ufunc, queries: Array, words: Array, slots: slice | Array) -> Array:
    """For each query and each of those slots, the bits that are set once they are combined."""
    rows = words[:, slots] if isinstance(slots, slice) else words.take(slots, 1)
    counts = np.zeros((queries.shape[1], rows.shape[1]), np.min_scalar_type(_WORD * len(words)))
    n_rows = min(rows.shape[1], _PIECE)
    for start in range(0, rows.shape[1], n_rows):
        for first in range(0, len(counts), n_queries := _PIECE // n_rows):
            some, part = slice(first, first + n_queries), slice(start, start + n_rows)
            _count(combine, queries[:, some], rows[:, part], counts[some, part])
    return counts


def _count(combine: np.ufunc, queries: Array, rows: Array, counts: Array) -> None:
    combined = np.empty(counts.shape, np.uint64)
    for start in range(0, len(rows), _RUN):
        run = np.zeros(counts.shape, np.uint8)
        for word in range(start, min(start + _RUN, len(rows))):
            run += np.bitwise_count(combine(queries[word, :, None], rows[word], combined))
        counts += run
