"""Float64 screens that read the rows where they lie, so that a slot is a row's number."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from mgknn.arrays import Array
from mgknn.search.cpu.distance import pair_keys
from mgknn.search.cpu.order import Order
from mgknn.search.cpu.quadratic import FormScreen, GapScreen
from mgknn.search.cpu.screens import Probe, Scores, Screen
from mgknn.search.frame import verify_error
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

_POWERS = {"euclidean": 2, "sqeuclidean": 2, "manhattan": 1}
#: Values that are widened to float64 at a time, and then stay in the cache.
_PIECE = 2**16
#: So many queries repay turning a block into columns.
_MANY_QUERIES = 8
#: A sum of two values up to this is far from overflow.
_HUGE = 2.0**900


def screen_for(rows: Array, metric: Metric, monitor: Monitor | None = None) -> Screen:
    """With a monitor, it takes the time to work out now what it needs of each row."""
    if metric.function:
        return FunctionScreen(rows, metric)
    if metric.packed:
        return KeyScreen(rows, metric)
    if metric.name == "mahalanobis":
        return FormScreen(rows, np.reshape(metric.weights, (rows.shape[1], -1)))
    if metric.name in _PREPARING:
        return _PREPARING[metric.name](rows, metric, monitor)
    if metric.name in _POWERS or (metric.name == "minkowski" and not metric.weights):
        return DifferenceScreen(rows, metric)
    return _PLAIN.get(metric.name, KeyScreen)(rows, metric)


class KeyScreen:
    """The verify step's own keys: for metrics with no bound, and values too extreme for one."""

    name = "float64"
    step_work, price, row_price = 2**22, 1.0, 1 / 8

    def __init__(self, rows: Array, metric: Metric) -> None:
        self._rows, self._metric, self.order = rows, metric, Order(len(rows), shuffled=False)

    def _table(
        self, measure: Callable[[Array, Array], Array], queries: Array, slots: slice | Array
    ) -> Array:
        rows, step = self._rows[slots], max(1, _PIECE // queries.shape[1])
        pieces = (rows[start : start + step] for start in range(0, len(rows), step))
        parts = [measure(queries, piece.astype(np.float64, copy=False)) for piece in pieces]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def _keys(self, queries: Array, rows: Array) -> Array:
        keys, step = np.empty((len(queries), len(rows))), max(1, 2**15 // rows.size)
        for start in range(0, len(queries), step):
            some = queries[start : start + step]
            pairs = some.repeat(len(rows), axis=0), np.tile(rows, (len(some), 1))
            keys[start : start + step] = pair_keys(*pairs, self._metric).reshape(len(some), -1)
        return keys

    def probe(self, queries: Array) -> Probe:
        def scores(slots: slice | Array) -> Scores:
            return Scores(_negated(self._table(self._keys, queries, slots)), _same)

        return Probe(scores, _negated)


def _negated(keys: Array) -> Array:
    """Finite, because an infinite threshold closes a list."""
    return -np.nan_to_num(keys)


def _same(query: Array, columns: Array, upper: Array) -> Array:
    return upper


class FunctionScreen(KeyScreen):
    """The user's own distances, in short steps since each is a call into Python."""

    def __init__(self, rows: Array, metric: Metric) -> None:
        super().__init__(rows, metric)
        self.step_work = 2**12 * rows.shape[1]

    def _keys(self, queries: Array, rows: Array) -> Array:
        assert self._metric.function
        return self._metric.function.table(queries, rows)


class NanEuclideanScreen(KeyScreen):
    """For a query or two, verifying a row is quicker than getting it ready for a product."""

    step_work, price, row_price = GapScreen.step_work, GapScreen.price, GapScreen.row_price

    def __init__(self, rows: Array, metric: Metric) -> None:
        super().__init__(rows, metric)
        self._product = GapScreen(rows)

    def probe(self, queries: Array) -> Probe:
        return self._product.probe(queries) if len(queries) > 2 else super().probe(queries)


class DifferenceScreen(KeyScreen):
    """Bounds from SciPy's float64 distances, which are much quicker than the verify step's."""

    def __init__(self, rows: Array, metric: Metric) -> None:
        super().__init__(rows, metric)
        self._p = _POWERS.get(metric.name, metric.p or 1)
        if metric.name != "minkowski":
            self.step_work, self.price = 2**26, 1 / 16
        self._relative = (4 * verify_error(rows.shape[1]) + 2.0**-40) / min(self._p, 1)
        # Outside [1 / reach, reach], the powers behind a distance underflow or overflow.
        self._reach = 2.0 ** (900 / max(self._p, 1))

    def _distances(self, queries: Array, slots: slice | Array) -> Array:
        return self._table(partial(cdist, metric="minkowski", p=self._p), queries, slots)

    def probe(self, queries: Array) -> Probe:
        def scores(slots: slice | Array) -> Scores:
            found = self._distances(queries, slots)
            np.minimum(found, self._reach, out=found)
            found[found <= 1 / self._reach] = 0
            found *= min(self._relative, 1) - 1
            return Scores(found, lower)

        def lower(query: Array, columns: Array, upper: Array) -> Array:
            bound = np.minimum(upper, -1 / self._reach) * (1 + 4 * self._relative)
            return np.where((bound > -self._reach) & (self._relative < 0.25), bound, -np.inf)

        squared = self._metric.name == "sqeuclidean"
        return Probe(scores, lambda bounds: -(np.sqrt(bounds) if squared else bounds))


class CanberraScreen(DifferenceScreen):
    def _distances(self, queries: Array, slots: slice | Array) -> Array:
        # Only with a huge query can a denominator overflow.
        huge = np.abs(queries).max() > _HUGE
        return self._table(
            self._keys if huge else partial(cdist, metric="canberra"), queries, slots
        )


class BrayCurtisScreen(DifferenceScreen):
    def __init__(self, rows: Array, metric: Metric, monitor: Monitor | None) -> None:
        super().__init__(rows, metric)
        self._sizes = _per_row(_sizes, rows, monitor)

    def _distances(self, queries: Array, slots: slice | Array) -> Array:
        sizes, row_sizes = _sizes(queries), self._sizes(slots)
        if max(sizes.max(), row_sizes.max()) > _HUGE:
            return self._table(self._keys, queries, slots)
        found, both = super()._distances(queries, slots), sizes[:, None] + row_sizes
        with np.errstate(under="ignore"):
            return np.divide(found, both, out=found, where=sizes.all() or both > 0)


def _sizes(vectors: Array) -> Array:
    return cdist(np.zeros((1, vectors.shape[1])), vectors, "cityblock")[0]


def _per_row(
    function: Callable[[Array], Array], rows: Array, monitor: Monitor | None
) -> Callable[[slice | Array], Array]:
    """`function` of some slots' rows. With a monitor, it is applied to them all once."""

    def apply(slots: slice | Array) -> Array:
        return function(rows[slots].astype(np.float64, copy=False))

    if monitor is None:
        return apply
    parts, step = [], max(1, _PIECE // rows.shape[1])
    for start in range(0, len(rows), step):
        parts.append(apply(slice(start, start + step)))
        monitor.step()
    stored = np.concatenate(parts)
    return lambda slots: stored[slots]


class ChebyshevScreen(KeyScreen):
    """The largest gap is the same in any order, so SciPy's is the key itself."""

    step_work, price = 2**26, 1 / 16

    def probe(self, queries: Array) -> Probe:
        def scores(slots: slice | Array) -> Scores:
            found = self._table(partial(cdist, metric="chebyshev"), queries, slots)
            return Scores(np.negative(found, out=found))

        return Probe(scores, np.negative)


class HammingScreen(KeyScreen):
    """A score is the negated count of the columns that differ."""

    step_work = 2**27

    def probe(self, queries: Array) -> Probe:
        width = queries.shape[1]
        with np.errstate(all="ignore"):
            narrow = queries.astype(self._rows.dtype)
        # NumPy has no quick comparison of float16.
        fits = narrow.itemsize < 8 and narrow.dtype != np.float16 and (narrow == queries).all()
        asked = narrow if fits else queries

        def count(slots: slice | Array) -> Array:
            if len(queries) < _MANY_QUERIES:
                return np.rint(
                    self._table(partial(cdist, metric="hamming"), queries, slots) * width
                )
            columns = self._rows[slots].T.astype(asked.dtype, order="C")
            counts = np.zeros((len(queries), columns.shape[1]), np.min_scalar_type(width))
            for ours, theirs in zip(asked.T, columns, strict=True):
                counts += (ours[:, None] != theirs).view(np.uint8)
            return counts

        return Probe(lambda slots: self._scores(count(slots)), self._least)

    def _least(self, bounds: Array) -> Array:
        width = self._metric.n_bits(self._rows.shape[1])
        return 1.0 - np.searchsorted(np.arange(width + 1) / width, bounds, "right")

    @staticmethod
    def _scores(counts: Array) -> Scores:
        return Scores(np.negative(counts, dtype=np.result_type(counts, np.float32)))


class SphereScreen(KeyScreen):
    """The cosine of a haversine distance is the product of two points on the unit sphere."""

    step_work = 2**24

    def __init__(self, rows: Array, metric: Metric, monitor: Monitor | None) -> None:
        super().__init__(rows, metric)
        self._points = _per_row(_on_sphere, rows, monitor)

    def probe(self, queries: Array) -> Probe:
        # With its last two columns swapped, the product adds both parts of the error.
        asked = _on_sphere(queries)[:, [0, 1, 2, 4, 3]]

        def scores(slots: slice | Array) -> Scores:
            rows = self._points(slots)
            return Scores(
                asked @ rows.T,
                lambda query, columns, upper: upper - 2 * (asked[query, 3] + rows[columns, 4]),
            )

        return Probe(scores, lambda bounds: np.cos(np.clip(bounds, 0, np.pi)) - 2.0**-49)


def _on_sphere(angles: Array) -> Array:
    """Three coordinates, 1, and the point's part of a score's error, which at 4 excludes none."""
    north, east = angles.T
    errors = np.minimum(2.0**-45 + np.abs(angles) @ np.full(2, 2.0**-50), 4)
    ring = np.cos(north)
    point = np.sin(north), ring * np.cos(east), ring * np.sin(east)
    return np.column_stack([*point, np.ones(len(angles)), errors])


_PLAIN = {
    "canberra": CanberraScreen,
    "chebyshev": ChebyshevScreen,
    "hamming": HammingScreen,
    "nan_euclidean": NanEuclideanScreen,
}
_PREPARING: dict[str, Callable[[Array, Metric, Monitor | None], Screen]] = {
    "braycurtis": BrayCurtisScreen,
    "haversine": SphereScreen,
}
