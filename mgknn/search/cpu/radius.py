"""Radius search on the CPU: the same screens, with thresholds fixed at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.order import Visit
from mgknn.search.cpu.screens import Probe, Screen, worth_passing_on
from mgknn.search.hits import TooMany
from mgknn.search.monitor import Monitor


def verify_within(
    probe: Probe,
    visit: Visit,
    blocks: Iterable[slice],
    bounds: Array,
    verify: Callable[[Array, Array], tuple[Array, Array]],
    finer: Screen | None,
    most: int,
    monitor: Monitor,
) -> tuple[Array, Array, Array, Array]:
    """A batch's hits as counts, keys and rows, and the mask of the queries left to `finer`."""
    thresholds = probe.least(bounds)
    hits, doubts = np.zeros((2, len(bounds)), np.int64)
    given_up, parts, seen = np.zeros(len(bounds), bool), [], 0
    for places in blocks:
        with monitor.span("screen"):
            scores, size = probe.scores(visit.slots(places)), places.stop - places.start
            query, column = np.divmod(survivors := scores.reaching(thresholds), size)
        seen += size
        if finer and len(survivors) > size * finer.row_price:
            lower = scores.lower(query, column, scores.upper.ravel()[survivors])
            doubts += np.bincount(query[lower <= thresholds[query]], minlength=len(bounds))
            given_up |= worth_passing_on(doubts, seen, finer)
            thresholds[given_up], kept = np.inf, ~given_up[query]
            query, column = query[kept], column[kept]
        with monitor.span("verify"):
            keys, rows = verify(query, column + places.start)
        hit = keys <= bounds[query]
        parts.append((query[hit].astype(np.uint16), keys[hit], rows[hit]))
        hits += np.bincount(query[hit], minlength=len(bounds))
        if hits.sum() > most:
            raise TooMany
        monitor.step()
        if given_up.all():
            break
    query, keys, rows = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(query, kind="stable")
    order = order[~given_up[query[order]]]
    return np.where(given_up, 0, hits), keys[order], rows[order], given_up
