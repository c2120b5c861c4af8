"""The hamming screen for rows of zeros and ones, which counts 64 columns at a time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.direct import HammingScreen
from mgknn.search.cpu.screens import Probe, Scores
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

_WORD = 64
#: Values that are packed at a time; and pairs in one piece of counting, which stays in the cache.
_PACKED, _PIECE = 2**20, 2**15
#: The counts of so many words fit in a byte.
_RUN = 255 // _WORD


def _words(vectors: Array) -> Array | None:
    """One row for each word of the vectors. None if they hold anything but 0 and 1."""
    bits = vectors == 1
    if np.count_nonzero(bits) != np.count_nonzero(vectors):
        return None
    packed = np.packbits(bits, axis=1)
    padded = np.zeros((len(packed), -(-packed.shape[1] // 8) * 8), np.uint8)
    padded[:, : packed.shape[1]] = packed
    return padded.view(np.uint64).T


def screen_for(rows: Array, metric: Metric, monitor: Monitor) -> BitScreen | None:
    """None if this screen does not serve those rows."""
    if metric.name != "hamming":
        return None
    words = np.empty((-(-rows.shape[1] // _WORD), len(rows)), np.uint64)
    step = max(1, _PACKED // rows.shape[1])
    for start in range(0, len(rows), step):
        if (part := _words(rows[start : start + step])) is None:
            return None
        words[:, start : start + step] = part
        monitor.step()
    return BitScreen(rows, metric, words)


class BitScreen(HammingScreen):
    """A batch with other values than 0 and 1 is compared column by column."""

    def __init__(self, rows: Array, metric: Metric, words: Array) -> None:
        super().__init__(rows, metric)
        self._words = words

    def probe(self, queries: Array) -> Probe:
        by_column = super().probe(queries)
        if (asked := _words(queries)) is None:
            return by_column

        def scores(slots: slice | Array) -> Scores:
            rows = self._words[:, slots] if isinstance(slots, slice) else self._words.take(slots, 1)
            counts = np.zeros((len(queries), rows.shape[1]), np.min_scalar_type(queries.shape[1]))
            n_rows = min(rows.shape[1], _PIECE)
            for start in range(0, rows.shape[1], n_rows):
                for first in range(0, len(queries), n_queries := _PIECE // n_rows):
                    some, part = slice(first, first + n_queries), slice(start, start + n_rows)
                    _count(asked[:, some], rows[:, part], counts[some, part])
            return self._scores(counts)

        return replace(by_column, scores=scores, packing=_WORD)


def _count(queries: Array, rows: Array, counts: Array) -> None:
    differing = np.empty(counts.shape, np.uint64)
    for start in range(0, len(rows), _RUN):
        run = np.zeros(counts.shape, np.uint8)
        for word in range(start, min(start + _RUN, len(rows))):
            run += np.bitwise_count(np.bitwise_xor(queries[word, :, None], rows[word], differing))
        counts += run
