"""In what order, and in what launches, a screen visits the tiles. No GPU is involved."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from mgknn.arrays import Array

TILE = 128
#: Each stage takes the tiles seen so far to this many times as many.
GROWTH = 4
#: The fewest rows in the first stage, which keeps every row.
FIRST_ROWS = 128
#: The fewest entries in a candidate list.
LEAST_CAPACITY = 4096
#: A batch of fewer queries than this spends its time on launches, so it takes fewer, longer stages.
FEW = 256
#: Identical rows tie, and the earliest win. So for k up to this, later copies need no screening.
DUPLICATES = 256
#: Among fewer rows than this, guessing thresholds saves less than confirming them costs.
GUESS_FROM = 2**15
#: If the rows are in random order, a guess is too high less often than e to the minus this.
_CONFIDENCE = 13


def tile_count(n_rows: int) -> int:
    return -(-n_rows // TILE)


def visiting_order(n_tiles: int) -> Array:
    """Bit-reversed order: every prefix is spread evenly, however the rows were sorted.

    It keeps away from the ends, whose rows are near so many queries that guesses would fail.
    """
    order = np.zeros(1, np.int32)
    while len(order) < n_tiles:
        order = np.concatenate([2 * order, 2 * order + 1])
    order ^= len(order) // 3
    return order[order < n_tiles]


def duplicate_limits() -> tuple[int, int]:
    """The numbers of a row's copies that a search may stop after, if its k is no more."""
    return DUPLICATES // 8, DUPLICATES


def boost(n_queries: int, k: int, batch_size: int) -> int:
    """How many times faster the stages may grow, in the room of a whole batch's lists."""
    wanted = max(2 * FEW // n_queries, 2 if n_queries <= 8 * FEW else 1)
    return max(1, min(wanted, batch_size // n_queries, 1024 // k, 64))


def _room(k: int) -> int:
    """For a stage, which adds about ``GROWTH * k`` rows, several times over."""
    return max(LEAST_CAPACITY, 4 * GROWTH * k)


def capacity(n_rows: int, k: int, boost: int = 1) -> int:
    return min(tile_count(n_rows) * TILE, boost * _room(k))


def most_survivors(k: int, seen: int, n_rows: int) -> int:
    """With more than this after `seen` of the rows, a query is better off on the next screen."""
    most = _room(k)
    # Among a few sparse rows, all may tie for want of k that share a column with the query.
    return most if seen < most else min(most, max(8 * k + 2 * TILE, 8 * most * seen // n_rows))


def batch_size(list_bytes: int, width: int, scratch: int) -> int:
    """How many queries fit in `scratch` bytes, if each one's lists take `list_bytes`."""
    size = min(max(1, scratch // (list_bytes + 28 * width + 256)), 2**16)
    return size - size % 256 if size > 256 else size


def stages(n_rows: int, k: int, boost: int) -> Iterator[tuple[int, int]]:
    """Ranges of the visiting order. Thresholds are tightened after each."""
    n_tiles = tile_count(n_rows)
    start, stop = 0, tile_count(max(FIRST_ROWS * min(boost, 32), 2 * k))
    while start < n_tiles:
        yield start, min(stop, n_tiles)
        start, stop = stop, stop * GROWTH * boost


@functools.lru_cache(maxsize=1024)
def rank(k: int, share: float) -> int:
    """A place, among a random `share` of the rows, that is nearly sure to be past the k-th of all.

    Chernoff's bound gives the chance that so many of the best k are in that share.
    """
    for place in range(math.floor(k * share) + 1, k):
        part = place / k
        divergence = part * math.log(part / share) + (1 - part) * math.log((1 - part) / (1 - share))
        if k * divergence >= _CONFIDENCE:
            return place
    return k


@functools.lru_cache(maxsize=1024)
def splits(query_blocks: int, n_tiles: int, slots: int) -> int:
    """Into how many blocks to split the tiles so that `slots` concurrent blocks finish soonest."""
    start_up = 3  # a block's fixed cost, in tiles
    return min(
        range(1, min(n_tiles, slots) + 1),
        key=lambda n: math.ceil(query_blocks * n / slots) * (math.ceil(n_tiles / n) + start_up),
    )
