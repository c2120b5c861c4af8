"""A radius search's result. It is ragged, and always on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor

#: Hits that are sorted at a time, unless one query has more.
_RUN = 2**16


class TooMany(Exception):
    """A search has found more hits than it may keep."""


@dataclass(frozen=True)
class Hits:
    """How many hits each query has, then flat arrays of them, query after query."""

    counts: Array
    keys: Array
    positions: Array
    payload: dict[str, Array]
    #: Whether each query's hits are sorted by (key, position).
    ordered: bool = False
    #: False if there were too many to keep. The arrays then mean nothing.
    whole: bool = True

    @classmethod
    def within(cls, block: Block, counts: Array, keys: Array, positions: Array) -> Hits:
        payload = {name: column[positions] for name, column in block.payload.items()}
        return cls(counts, keys, positions, payload).map(to_host)

    @classmethod
    def too_many(cls) -> Hits:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), {}, whole=False)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def offsets(self) -> Array:
        return np.concatenate([[0], self.counts.cumsum()])

    @property
    def queries(self) -> Array:
        """The query of each hit."""
        return np.arange(len(self)).repeat(self.counts)

    def _each_column(self, function: Callable[[Array], Array]) -> Hits:
        payload = {name: function(column) for name, column in self.payload.items()}
        keys, positions = function(self.keys), function(self.positions)
        return replace(self, keys=keys, positions=positions, payload=payload)

    def map(self, function: Callable[[Array], Array]) -> Hits:
        return replace(self._each_column(function), counts=function(self.counts))

    def like(self, model: Array) -> Hits:
        return self.map(to_host)

    def shifted(self, start: int) -> Hits:
        return replace(self, positions=self.positions + start) if start else self

    def spread(self, which: Array, n_queries: int) -> Hits:
        """As the result of `n_queries` queries, of which these were the ascending `which`."""
        counts = np.zeros(n_queries, np.int64)
        counts[which] = self.counts
        return replace(self, counts=counts)

    def where(self, kept: Array) -> Hits:
        counts = np.bincount(self.queries[kept], minlength=len(self))
        return replace(self._each_column(lambda column: column[kept]), counts=counts)

    def in_order(self, monitor: Monitor) -> Hits:
        if self.ordered:
            return self
        offsets, order, first = self.offsets, np.empty(len(self.keys), np.int64), 0
        while first < len(self):
            last = int(np.searchsorted(offsets, offsets[first] + _RUN, "right")) - 1
            last = min(max(last, first + 1), first + 2**16)
            run = slice(offsets[first], offsets[last])
            query = np.arange(last - first).astype(np.uint16).repeat(self.counts[first:last])
            order[run] = run.start + _sorting(query, self.keys[run], self.positions[run])
            first = last
            monitor.step()
        return replace(self._each_column(lambda column: column[order]), ordered=True)


def _sorting(query: Array, keys: Array, positions: Array) -> Array:
    # Several times quicker than lexsort, and the same unless a query has tied keys.
    order = np.argsort(keys)
    order = order[np.argsort(query[order], kind="stable")]
    ranked = keys[order]
    if ((ranked[1:] == ranked[:-1]) & (query[1:] == query[:-1])).any():
        return np.lexsort((positions, keys, query))
    return order


def _combined(parts: Sequence[Hits], join: Callable[[list[Array]], Array], counts: Array) -> Hits:
    payload = {name: join([part.payload[name] for part in parts]) for name in parts[0].payload}
    keys, positions = join([p.keys for p in parts]), join([p.positions for p in parts])
    return Hits(counts, keys, positions, payload, all(part.ordered for part in parts))


def concatenate(parts: Sequence[Hits]) -> Hits:
    """Join results for successive queries."""
    if len(parts) == 1:
        return parts[0]
    return _combined(parts, np.concatenate, np.concatenate([part.counts for part in parts]))


def unite(parts: Sequence[Hits]) -> Hits:
    """Join results for the same queries. Sorting is left to `Hits.in_order`, which takes steps."""
    if len(parts) == 1:
        return parts[0]
    counts = np.sum([part.counts for part in parts], axis=0)
    free, places = counts.cumsum() - counts, []
    for part in parts:
        places.append((free - part.offsets[:-1]).repeat(part.counts) + np.arange(len(part.keys)))
        free += part.counts

    def interleave(columns: list[Array]) -> Array:
        joined = np.empty((counts.sum(), *columns[0].shape[1:]), columns[0].dtype)
        for place, column in zip(places, columns, strict=True):
            joined[place] = column
        return joined

    united = _combined(parts, interleave, counts)
    apart = np.count_nonzero(counts) == sum(np.count_nonzero(part.counts) for part in parts)
    return replace(united, ordered=united.ordered and bool(apart))
