"""K-nearest search on the CPU: one screen's pass over the rows, raising thresholds as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.candidates import Candidates
from mgknn.search.cpu.order import Visit
from mgknn.search.cpu.screens import Probe, Scores, Screen, worth_passing_on
from mgknn.search.monitor import Monitor

#: Survivors a query may have beyond 2k before they are verified early.
SPARE = 1024
#: The fewest columns that a block of scores is folded into.
_FOLDED = 128


def shortlist(
    probe: Probe,
    visit: Visit,
    blocks: Iterable[slice],
    shape: tuple[int, int],
    known: Array | None,
    verify: Callable[[Array, Array], tuple[Array, Array]],
    finer: Screen | None,
    monitor: Monitor,
) -> Candidates:
    """The rows that a screen cannot exclude, for the queries that it does not leave to `finer`.

    `shape` is the number of queries, and k. Rows beyond the `known` keys need not be listed.
    """
    (n_queries, k), lists = shape, Candidates(*shape)
    if known is not None and np.isfinite(known).all():
        with np.errstate(all="ignore"):
            lists.thresholds = np.where((least := probe.least(known)) < np.inf, least, -np.inf)
    longest, seen = 2 * k + SPARE, 0
    for places in blocks:
        scores, size = probe.scores(visit.slots(places)), places.stop - places.start
        blind = not seen and size > k and known is None
        hits = None if blind else scores.reaching(lists.thresholds, k)
        if hits is None or len(hits) > 4 * k * n_queries:
            lists.thresholds = np.maximum(lists.thresholds, _reached(scores, k))
            hits = scores.reaching(lists.thresholds, k)
        query, column = np.divmod(hits, size)
        upper = scores.upper.ravel()[hits].astype(np.float64)
        lists.add(query, column + places.start, scores.lower(query, column, upper), upper)
        seen += size
        monitor.step()
        if (more := seen < len(visit)) and not lists.has_grown(longest):
            continue
        lists.tighten()
        doubts = lists.counts - 2 * k + (lists.misses if more else 0)
        if (loose := worth_passing_on(doubts, seen, finer)).any():
            lists.give_up(loose)
        if lists.given_up.all():
            break
        if more and lists.counts.max() > longest:
            lists.settle(verify)
    return lists


def _reached(scores: Scores, k: int) -> Array:
    """A score that k rows of this block reach, for each query.

    The block is folded, and the rows are the most promising of its k most promising columns.
    """
    upper = scores.upper
    folds = max(1, upper.shape[1] // max(8 * k, _FOLDED))
    width, query = upper.shape[1] // folds, np.arange(len(upper)).repeat(k)
    folded = upper[:, : folds * width].reshape(len(upper), folds, width)
    columns = np.argpartition(folded.max(axis=1), -k, axis=1)[:, -k:].ravel()
    if folds > 1:
        columns += width * folded[query, :, columns].argmax(axis=1)
    bounds = upper[query, columns].astype(np.float64)
    return scores.lower(query, columns, bounds).reshape(-1, k).min(axis=1)
