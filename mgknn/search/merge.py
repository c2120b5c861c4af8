"""Merging results from different rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgknn.arrays import Array, beside, namespace, on_gpu, to_host
from mgknn.search.neighbors import Neighbors, concatenate


def merge(parts: Sequence[Neighbors], k: int) -> Neighbors:
    """The best `k` of results for the same queries over disjoint rows, in any order of parts.

    They are merged on the GPU if one of them is there and there is room.
    """
    parts = [part for part in parts if part.width] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    resident = [part for part in parts if on_gpu(part.keys)]
    if resident:
        try:
            best = parts[0].like(resident[0].keys)
            for part in parts[1:]:
                with beside(best.keys):
                    best = _merge_on_gpu(best, part.like(best.keys), k)
            return best
        except MemoryError:
            parts = [part.map(to_host) for part in parts]
    both = concatenate(parts, axis=1)
    return both.take(_best(both.keys, both.positions, k))


def _best(keys: Array, positions: Array, k: int) -> Array:
    """Sorting by keys alone is several times quicker, and right unless the best of them tie."""
    order = np.argsort(keys, axis=1)[:, : k + 1]
    best = np.take_along_axis(keys, order, axis=1)
    tied = np.flatnonzero(~(best[:, :-1] < best[:, 1:]).all(axis=1))
    order[tied] = np.lexsort((positions[tied], keys[tied]), axis=1)[:, : k + 1]
    return order[:, :k]


def _merge_on_gpu(left: Neighbors, right: Neighbors, k: int) -> Neighbors:
    from mgknn.search.gpu.launch import kernel

    both = concatenate([left, right], axis=1)
    xp = namespace(both.keys)
    n_queries, total = both.keys.shape
    order = xp.empty((n_queries, min(k, total)), np.int64)
    lists = map(xp.ascontiguousarray, (both.keys, both.positions))
    sizes = map(np.int64, (n_queries, left.keys.shape[1], total, order.shape[1]))
    kernel("merge")(-(-n_queries * total // 256), 256, *lists, *sizes, order)
    return both.take(order)
