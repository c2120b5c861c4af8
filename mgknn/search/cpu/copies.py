"""Sets of identical rows. One row of each is searched, and the others then take its key."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from mgknn.arrays import Array
from mgknn.search.cpu.candidates import ranking
from mgknn.search.mask import Mask
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: Copies are searched like other rows, unless one row has so many or they are such a share of all.
MANY, SHARE = 64, 1 / 16
#: Values, or rows of a result, in one step.
_PIECE = 2**16


class Copies:
    """The sets, as far as their rows pass a mask. A set's *leader* is its first row that does."""

    def __init__(self, sets: Array, members: Array, flags: Array) -> None:
        """`sets` numbers each row's set from 1, with 0 for a row that has no copy. `members` are
        the others, by set and then ascending. `flags` say which rows pass, and are used up."""
        self._sets, self._members = sets, members[flags[members]]
        self._sizes = np.bincount(sets[self._members], minlength=sets[members[-1]] + 1)
        self._starts = self._sizes.cumsum() - self._sizes
        flags[self._members] = False
        flags[self._members[self._starts[self._sizes > 0]]] = True
        #: The rows to search: the leaders, and those that pass and have no copy.
        self.searched = Mask(np.packbits(flags, bitorder="little"), len(sets))

    @classmethod
    def among(cls, rows: Array, metric: Metric, monitor: Monitor) -> Copies | None:
        """None if there are too few to slow a search."""
        weighted = metric.name == "minkowski" and metric.weights
        columns = np.flatnonzero(metric.weights) if weighted else slice(None)
        step = max(1, _PIECE // rows.shape[1])
        # Adding 0.0 gives -0.0 its bits. Only a user's function could tell those apart.
        zero = rows.dtype.type(-0.0 if metric.function else 0.0)

        def words(which: slice | Array) -> Array:
            monitor.step()
            values = np.add(rows[which][:, columns], zero, order="C")
            return values.view(f"u{min(rows.itemsize, 4)}")

        pieces = (words(slice(start, start + step)) for start in range(0, len(rows), step))
        hashes = np.concatenate([_hashes(piece) for piece in pieces])
        with monitor.slow_step():
            ranked = np.sort(hashes)
            repeats = np.append(False, ranked[1:] == ranked[:-1])
            if repeats.mean() < SHARE and not (ranked[MANY:] == ranked[:-MANY]).any():
                return None
            order = np.argsort(hashes, kind="stable")
        later = np.flatnonzero(repeats)
        first = np.maximum.accumulate(np.where(repeats, 0, np.arange(len(rows))))[later]
        # A row that shares only its hash with the first stays a row like any other.
        same = np.empty(len(later), bool)
        for start in range(0, len(later), step):
            part = slice(start, start + step)
            same[part] = (words(order[later[part]]) == words(order[first[part]])).all(axis=1)
        if not same.any():
            return None
        kept = np.zeros(len(rows), bool)
        kept[later[same]] = kept[first[same]] = True
        sets = np.zeros(len(rows), np.min_scalar_type(len(rows)))
        sets[order[kept]] = np.cumsum(~repeats[kept])
        return cls(sets, order[kept], np.ones(len(rows), bool))

    @property
    def nbytes(self) -> int:
        arrays = self._sets, self._members, self._sizes, self._starts
        return sum(int(array.nbytes) for array in arrays) + self.searched.nbytes

    def passing(self, mask: Mask | None) -> Copies:
        if mask is None:
            return self

        def narrow() -> Copies:
            flags = np.unpackbits(mask.bits, count=mask.n_rows, bitorder="little").view(bool)
            return Copies(self._sets, self._members, flags)

        return mask.derived(self, narrow)

    def leaders(self, rows: Array) -> Array:
        """Of those rows' sets. A row that has no copy, or none that passes, stays as it is."""
        rows, sets = rows.copy(), self._sets[rows]
        led = self._sizes[sets] > 0
        rows[led] = self._members[self._starts[sets[led]]]
        return rows

    def sizes(self, rows: Array) -> Array:
        """How many rows each of those searched rows stands for."""
        return np.maximum(self._sizes[self._sets[rows]], 1)

    def restore_best(
        self, keys: Array, rows: Array, k: int, monitor: Monitor
    ) -> tuple[Array, Array]:
        """The best k rows from the best searched rows. A place with an infinite key holds none."""
        held = keys != np.inf
        counts, *found = self._restore(held.sum(axis=1), keys[held], rows[held], k, monitor)
        held = np.arange(k) < counts[:, None]
        keys, rows = np.full(held.shape, np.inf), np.zeros(held.shape, np.int64)
        keys[held], rows[held] = found
        return keys, rows

    def restore_all(
        self, counts: Array, keys: Array, rows: Array, monitor: Monitor
    ) -> tuple[Array, Array, Array]:
        """A radius search's hits, in order, from its hits among the searched rows."""
        order = ranking(np.arange(len(counts)).repeat(counts), keys, rows)
        return self._restore(counts, keys[order], rows[order], len(self._sets), monitor)

    def _restore(
        self, counts: Array, keys: Array, rows: Array, k: int, monitor: Monitor
    ) -> tuple[Array, Array, Array]:
        """Lists of searched rows, with their copies put back, and cut to `k`.

        Both lists are flat: so many entries a query, each query's sorted by (key, row).
        """
        offsets, entries = np.append(0, counts.cumsum()), np.arange(len(rows))
        query, sizes = np.arange(len(counts)).repeat(counts), self.sizes(rows)
        tied = np.zeros(len(rows), bool)
        tied[1:] = (keys[1:] == keys[:-1]) & (query[1:] == query[:-1])
        tie = np.maximum.accumulate(np.where(tied, 0, entries))
        # Ahead of a set come all rows with a smaller key, and the earlier leaders with the same.
        before = sizes.cumsum() - sizes
        taken = np.clip(k - (before[tie] - before[offsets[query]] + entries - tie), 0, sizes)
        ends = np.append(0, taken.cumsum())
        edges, counts = ends[offsets], np.minimum(np.diff(ends[offsets]), k)
        all_keys, all_rows = np.empty(counts.sum()), np.empty(counts.sum(), np.int64)
        first = filled = 0
        while first < len(counts):
            last = max(first + 1, int(edges.searchsorted(edges[first] + _PIECE, "right")) - 1)
            part, places = slice(offsets[first], offsets[last]), np.arange(*edges[[first, last]])
            entry = entries[part].repeat(taken[part])
            found = rows[entry]
            nth = places - ends[entry]
            later = np.flatnonzero(nth)
            found[later] = self._members[self._starts[self._sets[found[later]]] + nth[later]]
            if tied[part].any():
                order = np.argsort(tie[entry] * len(self._sets) + found, kind="stable")
                order = order[places - edges[query[entry]] < k]
                entry, found = entry[order], found[order]
            into = slice(filled, filled := filled + len(found))
            all_keys[into], all_rows[into], first = keys[entry], found, last
            monitor.step()
        return counts, all_keys, all_rows


def _hashes(words: Array) -> Array:
    return np.einsum("ij,j->i", words, _factors(words.shape[1]))


@lru_cache(1)
def _factors(count: int) -> Array:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
