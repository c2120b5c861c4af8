"""Work on all of an index's own rows, done by tasks so that the rows stay on the workers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np

from mgknn.index.radius import Radius
from mgknn.index.request import Parts, Request
from mgknn.index.shards import Rows, Shards
from mgknn.inputs.dataset import Description
from mgknn.progress import Progress

#: Most rows that one task takes, and most bytes of them.
ROWS = 16384
_BYTES = 2**25


def tasks_over_rows(function: Callable[[int, int], Any], described: Description) -> list[Any]:
    """Delayed calls of ``function(start, stop)``, which between them cover every row."""
    step = max(1, min(ROWS, _BYTES // described.row_bytes))
    task, n_rows = dask.delayed(function, name="mgknn-self-join", pure=False), described.n_rows
    return [task(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def within(
    request: Request,
    shards: Shards,
    rows: Rows,
    described: Description,
    leave_out: bool,
    progress: Progress,
) -> Parts:
    """For a request with a radius."""
    tasks = tasks_over_rows(partial(_join, request, rows, leave_out), described)
    if isinstance(radius := request.reach, Radius) and request.keeps_hits:
        # Nothing comes here until a running count has shown that all of it fits.
        count, add = 0, partial(_add_hits, radius.room(), radius[:0])
        for task in tasks:
            count = dask.delayed(add, name="mgknn-count", pure=False)(count, task)
        tasks = [dask.delayed(_after, pure=False)(count, task) for task in tasks]
    return [part for parts in shards.compute(tasks, progress) for part in parts]


def _join(request: Request, rows: Rows, leave_out: bool, start: int, stop: int) -> Parts:
    return request.self_join_parts(
        rows, start, stop, leave_out, np.empty(0), Progress(request.timeout)
    )


def _add_hits(room: int, radius: Radius, count: int, parts: Parts) -> int:
    count += sum(len(part[0][0]) for part in parts)
    if count > room:
        raise radius.refusal(room)
    return count


def _after(count: int, parts: Parts) -> Parts:
    return parts
