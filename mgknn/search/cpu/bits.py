"""Screens that count 64 columns at a time: for sets, and for hamming on zeros and ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mgknn.arrays import Array
from mgknn.search import booleans
from mgknn.search.cpu.direct import HammingScreen, KeyScreen
from mgknn.search.cpu.pieces import columns_at, pieces
from mgknn.search.cpu.screens import Probe, Scores, Screen
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

_WORD = 64
#: Values that are packed at a time; and pairs in one piece of counting, which stays in the cache.
_PACKED, _PIECE = 2**20, 2**16
#: The counts of so many words fit in a byte.
_RUN = 255 // _WORD
#: Keys but yule's are fractions up to 1, with denominators up to twice the width. Two that differ
#: are then more than 2**-24 apart.
_MOST_IN_FLOAT32 = 2**11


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
    """Its scores are the negated keys themselves, in float32 where that keeps them all apart."""

    step_work = HammingScreen.step_work

    def __init__(self, rows: Array, metric: Metric, words: Array) -> None:
        super().__init__(rows, metric)
        self._width = metric.n_bits(rows.shape[1])
        narrow = self._width <= _MOST_IN_FLOAT32 and metric.name != "yule"
        self._dtype = np.float32 if narrow else np.float64
        self._words, self._sizes = words, np.bitwise_count(words).sum(axis=0, dtype=self._dtype)

    def probe(self, queries: Array) -> Probe:
        asked = _words(queries, metric := self._metric)
        sizes = np.bitwise_count(asked).sum(axis=0, dtype=self._dtype)[:, None]

        def scores(slots: slice | Array) -> Scores:
            both = _counts(np.bitwise_and, asked, self._words, slots).astype(self._dtype)
            row_sizes = self._sizes[slots]
            with _unbuffered():
                for some, part in pieces(len(both), both.shape[1], _PIECE):
                    counts = (piece := both[some, part]), sizes[some], row_sizes[part]
                    np.negative(booleans.keys(metric.name, *counts, self._width), out=piece)
            return Scores(both)

        def least(bounds: Array) -> Array:
            """Rounded as the keys are, none of which is above 2."""
            return -np.minimum(bounds, 2).astype(self._dtype).astype(np.float64)

        return Probe(scores, least, _packing(metric))


@contextmanager
def _unbuffered() -> Iterator[None]:
    """NumPy copies a broadcast row that is short beside its buffer, which triples the time."""
    with np.errstate():  # It restores the buffer's size.
        np.setbufsize(2**10)
        yield


def _counts(combine: np.ufunc, queries: Array, words: Array, slots: slice | Array) -> Array:
    """For each query and each of those slots, the bits that are set once they are combined."""
    rows = columns_at(words, slots)
    counts = np.zeros((queries.shape[1], rows.shape[1]), np.min_scalar_type(_WORD * len(words)))
    with _unbuffered():
        for some, part in pieces(len(counts), rows.shape[1], _PIECE):
            _count(combine, queries[:, some], rows[:, part], counts[some, part])
    return counts


def _count(combine: np.ufunc, queries: Array, rows: Array, counts: Array) -> None:
    combined = np.empty(counts.shape, np.uint64)
    for start in range(0, len(rows), _RUN):
        run = np.zeros(counts.shape, np.uint8)
        for word in range(start, min(start + _RUN, len(rows))):
            run += np.bitwise_count(combine(queries[word, :, None], rows[word], combined))
        counts += run
