"""The masks that filters and deletions have made of one block, kept for the next search."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from mgknn.filters.tree import Filter, evaluate
from mgknn.live.lookup import Lookup
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor
from mgknn.storage.versions import Deletions

#: Most masks of a block. With the rows gathered for them they may take this share of the block's
#: size, or else this many bytes; but the latest always stays.
_MOST, _SHARE, _LEAST_BYTES = 1024, 1 / 4, 2**24
#: Adding up their sizes takes a while, so it is done at every so many uses.
_USES_BETWEEN_COUNTS = 16


class Masks:
    """Owns the masks, the longest unused first."""

    def __init__(self, lookup: Lookup, row_bytes: int) -> None:
        self._lookup, self._room = lookup, max(_LEAST_BYTES, _SHARE * lookup.n_rows * row_bytes)
        self._masks: OrderedDict[Hashable, Mask] = OrderedDict()
        self._lock, self._uses = threading.Lock(), 0

    def get(
        self, where: Filter | None, deleted: Sequence[Deletions], start: int, monitor: Monitor
    ) -> Mask | None:
        """None if every row passes."""
        positions = self._lookup.positions(start)
        runs = [run for run in deleted if len(run.between(positions[0], positions[-1] + 1))]
        if where is None and not runs:
            return None
        mask = self._mask(where, runs, start, monitor)
        return None if mask.count == mask.n_rows else mask

    def _mask(
        self, where: Filter | None, runs: Sequence[Deletions], start: int, monitor: Monitor
    ) -> Mask:
        """From the mask without the last run, since a write changes only that."""
        key, lookup = (where, start, *(run.name for run in runs)), self._lookup
        if (mask := self._masks.get(key)) is None:
            if runs:
                bits = self._mask(where, runs[:-1], start, monitor).bits.copy()
                rows = lookup.rows_at(runs[-1].positions, start)
                np.bitwise_and.at(bits, rows >> 3, ~np.left_shift(1, rows & 7).astype(np.uint8))
            elif where is None:
                bits = np.full(-(-lookup.n_rows // 8), 0xFF, np.uint8)
            else:
                with monitor.slow_step():
                    bits = evaluate(where, lookup.table, lookup.positions(start))
            mask = Mask(bits, lookup.n_rows)
        self._remember(key, mask)
        return mask

    def _remember(self, key: Hashable, mask: Mask) -> None:
        with self._lock:
            self._masks[key], self._uses = mask, self._uses + 1
            self._masks.move_to_end(key)
            if len(self._masks) <= _USES_BETWEEN_COUNTS or not self._uses % _USES_BETWEEN_COUNTS:
                sizes = np.cumsum([each.nbytes for each in reversed(self._masks.values())])
                kept = min(_MOST, max(1, int(np.searchsorted(sizes, self._room, "right"))))
                while len(self._masks) > kept:
                    self._masks.popitem(last=False)
