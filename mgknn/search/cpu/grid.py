"""A screen for manhattan and chebyshev: gaps between points of a grid, in 16-bit integers."""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.order import Order
from mgknn.search.cpu.pieces import columns_at, pieces
from mgknn.search.cpu.screens import Probe, Scores
from mgknn.search.frame import choose_centre, moderate, sample_of
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: How each metric joins the gaps of its columns.
_JOIN: dict[str, np.ufunc] = {"manhattan": np.add, "chebyshev": np.maximum}
#: Steps of the grid on either side of the centre.
_STEPS = 1023
#: The sum of so many gaps fits in 16 bits, and that of a whole row in float32.
_RUN, _MOST_COLUMNS = 2**16 // (2 * _STEPS), 2**24 // (2 * _STEPS)
#: Gaps in one piece of work, which then stays in the cache.
_PIECE = 2**17
#: Queries in the trial of a grid.
_TRIED = 9


def screen_for(rows: Array, metric: Metric, monitor: Monitor) -> GridScreen | None:
    """None if no such screen serves those rows."""
    if metric.name not in _JOIN or rows.shape[1] > _MOST_COLUMNS:
        return None
    centre, sample = choose_centre(rows, metric), sample_of(rows)
    with np.errstate(over="ignore"):
        spreads = np.abs(sample - centre).max(axis=1)
    spread = np.quantile(spreads, 0.99, method="lower")
    if not moderate(spread):
        return None
    grid = _JOIN[metric.name], centre, spread / _STEPS, monitor
    return GridScreen(rows, *grid) if _tells_apart(GridScreen(sample, *grid), sample) else None


def _tells_apart(screen: GridScreen, sample: Array) -> bool:
    """Whether most rows of the sample leave few others in doubt beside their nearest."""
    scores = screen.probe(sample[:_TRIED]).scores(slice(None))
    query = np.arange(len(upper := scores.upper))
    upper[query, query] = -np.inf
    nearest = upper.argmax(axis=1)
    doubts = (upper >= scores.lower(query, nearest, upper[query, nearest])[:, None]).sum(axis=1)
    return bool(np.median(doubts) <= 1 + len(sample) * screen.price)


class GridScreen:
    """A score is the negated distance in steps. Values beyond the grid move to its edge."""

    name = "int16"
    step_work, price, row_price = 2**27, 1 / 32, 0.0

    def __init__(
        self, rows: Array, join: np.ufunc, centre: Array, step: float, monitor: Monitor
    ) -> None:
        self._join, self._centre, self._step = join, centre, step
        self.order = Order(len(rows), shuffled=False)
        #: Rounding changes each gap by up to a step. One more covers float64's own errors.
        self._slack = 1 + join.reduce(np.ones(rows.shape[1]))
        self._points, self._moved = np.empty(rows.shape[::-1], np.int16), np.empty(len(rows))
        at_once = max(1, 2**16 // rows.shape[1])
        for start in range(0, len(rows), at_once):
            part = slice(start, start + at_once)
            self._points[:, part], self._moved[part] = self._on_grid(rows[part])
            monitor.step()

    def _on_grid(self, vectors: Array) -> tuple[Array, Array]:
        """Their points, as columns; and at least how far each was moved to the edge."""
        with np.errstate(over="ignore", under="ignore"):
            steps = (vectors - self._centre) / self._step
            inside = steps.clip(-_STEPS, _STEPS)
            moved = self._join.reduce(np.abs(steps - inside), axis=1) * (1 + 2.0**-20)
        return np.rint(inside).astype(np.int16).T, moved

    def _distances(self, queries: Array, rows: Array) -> Array:
        found = np.zeros((queries.shape[1], rows.shape[1]), np.float32)
        for some, part in pieces(len(found), rows.shape[1], _PIECE // min(_RUN, len(rows))):
            for column in range(0, len(rows), _RUN):
                run = slice(column, column + _RUN)
                gaps = rows[run, None, part] - queries[run, some, None]
                joined = self._join.reduce(np.abs(gaps, out=gaps).view(np.uint16), 0, np.uint16)
                self._join(found[some, part], joined, out=found[some, part])
        return found

    def probe(self, queries: Array) -> Probe:
        points, moved = self._on_grid(queries)

        def scores(slots: slice | Array) -> Scores:
            def lower(query: Array, columns: Array, upper: Array) -> Array:
                with np.errstate(over="ignore"):
                    return upper - 2 * self._slack - moved[query] - self._moved[slots][columns]

            found = self._distances(points, columns_at(self._points, slots))
            return Scores(np.negative(found, out=found), lower)

        def least(bounds: Array) -> Array:
            with np.errstate(over="ignore", under="ignore"):
                return -(bounds / self._step + self._slack)

        return Probe(scores, least)
