"""Cutting a search into batches that fit the memory there is."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter

import numpy as np

from mgknn import settings
from mgknn.arrays import Array, to_host
from mgknn.search import driver
from mgknn.search.gpu.nearest import NearestSearch, Part
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors, concatenate

#: With less scratch than this, the rows make way.
_LEAST_BYTES = 2**20


def in_batches(
    parts: Sequence[Part],
    queries: Array,
    k: int,
    monitor: Monitor,
    earlier: Neighbors | None = None,
) -> Neighbors | None:
    """None if even the smallest batch runs out of memory."""
    if parts[0].rows.metric.ties_at_zero:
        host = to_host(queries)
        if len(zeros := np.flatnonzero(~host.any(axis=1))) > 1:
            # Every row is verified for such a query, so the first one stands for the others.
            asked = np.delete(sources := np.arange(len(host)), zeros[1:])
            sources[zeros] = zeros[0]
            best = earlier and earlier.map(lambda array: to_host(array)[asked])
            found = _in_batches(parts, host[asked], k, monitor, best)
            with suppress(MemoryError):
                return found and found.map(itemgetter(asked.searchsorted(sources))).like(queries)
            return None
    return _in_batches(parts, queries, k, monitor, earlier)


def _in_batches(
    parts: Sequence[Part], queries: Array, k: int, monitor: Monitor, earlier: Neighbors | None
) -> Neighbors | None:
    scratch, found, start = settings.size("scratch"), [], 0
    while start < len(queries):
        search = NearestSearch(parts, k, scratch, monitor)
        batch = slice(start, start + search.batch_size)
        with suppress(MemoryError):
            best = None if earlier is None else earlier.map(itemgetter(batch))
            some = queries if batch.stop >= len(queries) and not start else queries[batch]
            found.append(search.run(some, best).like(queries))
            start += len(found[-1])
            monitor.progress(start, len(queries))
            continue
        for part in parts:
            part.rows.shed()
        if not (scratch := less_than(scratch)):
            return None
    return concatenate(found)


def less_than(scratch: int) -> int:
    """What to try after `scratch` bytes were too many, or 0."""
    # Kernels are loaded into memory that is outside CuPy's pool.
    driver.release_memory()
    return scratch // 4 if scratch // 4 >= _LEAST_BYTES else 0
