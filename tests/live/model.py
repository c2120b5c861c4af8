"""What an index that changes should hold: a dictionary, searched by the float64 oracle."""

import operator
from typing import NamedTuple

import numpy as np

from mgknn.arrays import to_host
from mgknn.live import policy
from tests.oracle import assert_exact, assert_within

_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def shrink_segments(size):
    """Above so many bytes a segment is large, and on a cluster is cut into shards."""
    before, policy.SMALL_BYTES = policy.SMALL_BYTES, size
    return before


class Row(NamedTuple):
    position: int
    vector: np.ndarray
    attributes: dict


def holds(stored, op, value):
    if value is None:
        return (stored is None) == (op == "==")
    if stored is None:
        return False
    elements = stored if isinstance(stored, list) else [stored]
    if op in _ORDER:
        return any(_ORDER[op](each, value) for each in elements)
    found = any(each in (value if "in" in op else [value]) for each in elements)
    return found == (op in ("==", "in"))


class Model:
    def __init__(self, metric="euclidean"):
        self.metric, self.rows, self.n_positions = metric, {}, 0

    def copy(self):
        twin = Model(self.metric)
        twin.rows, twin.n_positions = dict(self.rows), self.n_positions
        return twin

    def upsert(self, X, ids=None, attributes=None):
        positions = range(self.n_positions, self.n_positions + len(X))
        given = zip(ids or positions, positions, X, attributes or [{}] * len(X), strict=True)
        self.rows |= {key: Row(*row) for key, *row in given}
        self.n_positions = positions.stop
        return list(positions)

    def delete(self, ids):
        return sum(self.rows.pop(key, None) is not None for key in list(ids))

    def passing(self, where=None):
        """Their ids, in the order of their positions."""

        def passes(key, row):
            if where is None or isinstance(where, np.ndarray):
                return where is None or where[row.position]
            values = {**row.attributes, "id": key, "position": row.position}
            options = where if isinstance(where[0], list) else [where]
            return any(all(holds(values.get(c), *test) for c, *test in each) for each in options)

        found = [key for key, row in self.rows.items() if passes(key, row)]
        return sorted(found, key=lambda key: self.rows[key].position)

    def _among(self, keys):
        rows = [self.rows[key] for key in keys]
        return np.array([r.vector for r in rows]), np.array([r.position for r in rows], np.int64)

    def check_nearest(self, Q, k, found, where=None, without=None):
        distances, positions, *ids = map(to_host, found)
        keys = [key for key in self.passing(where) if key != without]
        (X, at), n = self._among(keys), min(k, len(keys))
        assert distances.shape == positions.shape == (len(Q), k)
        assert (positions[:, n:] == -1).all()
        assert (distances[:, n:] == (-np.inf if self.metric == "inner_product" else np.inf)).all()
        assert np.isin(positions[:, :n], at).all()
        rows = np.searchsorted(at, positions[:, :n])
        if n:
            assert_exact(X, Q, n, (distances[:, :n], rows), self.metric)
        for named in ids:
            assert named.tolist() == [[keys[i] for i in row] + [None] * (k - n) for row in rows]

    def check_within(self, Q, radius, found, where=None, without=None):
        distances, positions, *ids = ([*map(to_host, part)] for part in found)
        keys = [key for key in self.passing(where) if key != without]
        X, at = self._among(keys)
        assert all(np.isin(some, at).all() for some in positions)
        rows = [np.searchsorted(at, some) for some in positions]
        if keys:
            ragged = [np.fromiter(part, object, len(Q)) for part in (distances, rows)]
            assert_within(X, Q, radius, ragged, self.metric)
        for named in ids:
            assert [some.tolist() for some in named] == [[keys[i] for i in some] for some in rows]

    def check_itself(self, check, reach, found, where=None):
        """`check` is one of the two above."""
        by_position = {row.position: (key, row) for key, row in self.rows.items()}
        assert {len(part) for part in found} == {self.n_positions}
        for position in range(self.n_positions):
            own = [part[position : position + 1] for part in found]
            if position in by_position:
                key, row = by_position[position]
                check([row.vector], reach, own, where, without=key)
            else:
                assert (to_host(own[1][0]) == -1).all()

    def check_rows(self, index):
        """That it has just these, with their positions, vectors and attributes."""
        assert index.count() == len(self.rows)
        keys = self.passing()[::-1]
        found = index.get(keys).to_pylist()
        assert [row.pop("id") for row in found] == keys
        for key, row in zip(keys, found, strict=True):
            position, vector, attributes = self.rows[key]
            assert (row.pop("position"), row.pop("vector")) == (position, vector.tolist())
            assert _present(row) == _present(attributes)


def _present(attributes):
    return {name: value for name, value in attributes.items() if value is not None}
