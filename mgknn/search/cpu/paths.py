"""Which paths a block's queries take, for each metric."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu import bits, direct, grid, powers, tree
from mgknn.search.cpu.copies import Copies
from mgknn.search.cpu.order import Order
from mgknn.search.cpu.screens import ProductScreen, Screen
from mgknn.search.cpu.spaces import Space, space_of
from mgknn.search.frame import Frame, centred, norms
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

_PIECE = 2**16


@dataclass(frozen=True)
class Paths:
    """A query tries the tree, and then each screen, until one decides it."""

    screens: list[Screen]
    tree: tree.Tree | None = None
    copies: Copies | None = None

    @property
    def nbytes(self) -> int:
        """Beside the screens."""
        return sum(part.nbytes for part in (self.tree, self.copies) if part)


def unprepared(rows: Array, metric: Metric) -> Paths:
    return Paths([direct.screen_for(rows, metric)])


def prepared(rows: Array, metric: Metric, monitor: Monitor) -> Paths:
    space, screens = space_of(rows, metric), [direct.screen_for(rows, metric, monitor)]
    if space.metric.has_product_form and (frame := _frame(rows, space, monitor)):
        order, kinds = Order(len(rows), shuffled=True), (np.float32, np.float64)
        # Differences still tell apart rows that are too far from the centre for any product.
        finer = [screen for screen in screens if screen.price < 1]
        screens = [*(ProductScreen(rows, order, space, frame, t, monitor) for t in kinds), *finer]
    elif rounded := grid.screen_for(rows, metric, monitor):
        screens.insert(0, rounded)
    elif unit := powers.unit_for(rows, metric):
        screens = [powers.PowerScreen(rows, metric, unit)]
    elif packed := bits.screen_for(rows, metric, monitor):
        screens = [packed]
    copies = Copies.among(rows, metric, monitor)
    return Paths(screens, tree.grow(rows, space, copies, monitor), copies)


def _frame(rows: Array, space: Space, monitor: Monitor) -> Frame | None:
    largest, step = np.float64(0), max(1, _PIECE // rows.shape[1])
    for start in range(0, len(rows), step):
        piece = centred(space.vectors(rows[start : start + step]), space.centre, space.metric)
        largest = np.maximum(largest, norms(piece).max())
        monitor.step()
    return Frame.around(space.centre, float(largest), space.metric)
