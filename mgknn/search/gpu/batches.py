"""Cutting a search into batches that fit the memory there is."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter

from mgknn import settings
from mgknn.arrays import Array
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
