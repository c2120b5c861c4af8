"""Radius search on the CPU: the same screens, with thresholds fixed at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.screens import Probe
from mgknn.search.hits import TooMany
from mgknn.search.monitor import Monitor


def verify_within(
    probe: Probe,
    bounds: Array,
    blocks: Iterable[slice],
    verify: Callable[[Array, Array], tuple[Array, Array]],
    spare: float,
    most: int,
    monitor: Monitor,
) -> tuple[Array, Array, Array, Array]:
    """A batch's hits as counts, keys and rows, and the mask of the queries given up.

    A query is given up once the screen has let through `spare` more misses than hits.
    """
    thresholds = probe.least(bounds)
    hits, misses = np.zeros((2, len(bounds)), np.int64)
    given_up, parts = np.zeros(len(bounds), bool), []
    for slots in blocks:
        with monitor.span("screen"), np.errstate(over="ignore"):
            upper = probe.upper(slots)
            # Rounding to the nearest cannot pass over a value of the same type.
            survivors = np.flatnonzero(upper >= thresholds.astype(upper.dtype)[:, None])
        query, slot = np.divmod(survivors, upper.shape[1])
        with monitor.span("verify"):
            keys, rows = verify(query, slot + slots.start)
        hit = keys <= bounds[query]
        parts.append((query[hit].astype(np.uint16), keys[hit], rows[hit]))
        hits += np.bincount(query[hit], minlength=len(bounds))
        misses += np.bincount(query[~hit], minlength=len(bounds))
        if hits.sum() > most:
            raise TooMany
        given_up |= misses > hits + spare
        thresholds[given_up] = np.inf
        monitor.step()
        if given_up.all():
            break
    query, keys, rows = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(query, kind="stable")
    order = order[~given_up[query[order]]]
    return np.where(given_up, 0, hits), keys[order], rows[order], given_up
