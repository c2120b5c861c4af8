"""The forms that masks and positions take on the GPU. Each is made once, and kept by its source."""

from __future__ import annotations

from collections.abc import Callable

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import schedule
from mgknn.search.gpu.launch import kernel
from mgknn.search.mask import Mask, Positions
from mgknn.search.monitor import Monitor


class _Queued:
    """An array that the stream it was made on may not have filled yet."""

    def __init__(self, array: Array) -> None:
        self.array, self.nbytes = array, array.nbytes
        self.filled = cp.cuda.Event(disable_timing=True)
        self.filled.record()


def _kept(source: Mask | Positions, user: object, make: Callable[[], Array]) -> Array:
    kept = source.derived(user, lambda: _Queued(make()))
    cp.cuda.get_current_stream().wait_event(kept.filled)
    return kept.array


def by_row(mask: Mask, user: object) -> Array:
    return _kept(mask, user, lambda: cp.asarray(mask.bits))


def by_slot(mask: Mask, user: object, order: Array, monitor: Monitor) -> Array:
    """As ``kernels/order_mask.cu`` lays it out. `order` gives each slot's row."""

    def make() -> Array:
        words = cp.empty((schedule.tile_count(mask.n_rows), 4), np.uint32)
        kernel("order_mask", monitor=monitor)(
            len(words), schedule.TILE, cp.asarray(mask.bits), order, mask.n_rows, words
        )
        return words

    return _kept(mask, user, make)


def passing_rows(mask: Mask | None, user: object) -> Array | None:
    if mask is None:
        return None
    return _kept(mask, user, lambda: cp.asarray(mask.rows().astype(np.int32)))


def positions_on_gpu(positions: Positions | None, user: object) -> Array | None:
    if positions is None:
        return None
    return _kept(positions, user, lambda: cp.asarray(positions.array))
