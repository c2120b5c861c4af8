"""A search's result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mgknn.arrays import Array, beside, like, namespace
from mgknn.search.block import Block


@dataclass(frozen=True)
class Neighbors:
    """One row a query, sorted by (key, position).

    A key is the float64 distance, or the negated inner product. Each payload column has the
    neighbours along its second axis.
    """

    keys: Array
    positions: Array
    payload: dict[str, Array]
    #: Whether a GPU's screens answered every query. Then the queries and the keys are all finite.
    screened: bool = False

    @classmethod
    def within(cls, block: Block, keys: Array, positions: Array) -> Neighbors:
        return cls(keys, positions, {n: column[positions] for n, column in block.payload.items()})

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def width(self) -> int:
        return int(self.keys.shape[1])

    @property
    def arrays(self) -> list[Array]:
        return [self.keys, self.positions, *self.payload.values()]

    def map(self, function: Callable[[Array], Array]) -> Neighbors:
        payload = {name: function(column) for name, column in self.payload.items()}
        return Neighbors(function(self.keys), function(self.positions), payload, self.screened)

    def like(self, model: Array) -> Neighbors:
        return self.map(lambda array: like(array, model))

    def shifted(self, start: int) -> Neighbors:
        with beside(self.positions):
            return replace(self, positions=self.positions + start) if start else self

    def padded(self, width: int) -> Neighbors:
        """At least so wide. A new place has an infinite key, the position -1 and no payload."""
        if width <= self.width:
            return self
        xp, shape = namespace(self.keys), (len(self), width)
        with beside(self.keys):
            keys, positions = xp.full(shape, math.inf), xp.full(shape, -1, "int64")
            keys[:, : self.width], positions[:, : self.width] = self.keys, self.positions
        return Neighbors(keys, positions, {})

    def take(self, columns: Array) -> Neighbors:
        """Each query's neighbours at its row of `columns`."""
        queries = namespace(columns).arange(len(columns))[:, None]
        return self.map(lambda array: array[queries, columns])

    def without_self(self, own: int | Array) -> Neighbors:
        """One neighbour fewer, for queries that are the rows at positions `own`, or from it on."""
        k, xp = self.keys.shape[1] - 1, namespace(self.keys)
        own = xp.arange(own, own + len(self)) if isinstance(own, int) else own
        itself = self.positions[:, :k] == own[:, None]
        # Duplicates can push a row out of its own list; then the last entry goes instead.
        moved = xp.flatnonzero(~itself[:, 0])
        columns = xp.arange(k) + itself[moved].cumsum(axis=1)

        def shorten(array: Array) -> Array:
            shorter = array[:, 1:].copy()
            shorter[moved] = array[moved[:, None], columns]
            return shorter

        return self.map(shorten)


def concatenate(parts: Sequence[Neighbors], axis: int = 0) -> Neighbors:
    """Join results for successive queries or, along axis 1, set them side by side."""
    if len(parts) == 1:
        return parts[0]
    join = namespace(parts[0].keys).concatenate
    with beside(parts[0].keys):
        return Neighbors(
            join([part.keys for part in parts], axis),
            join([part.positions for part in parts], axis),
            {name: join([p.payload[name] for p in parts], axis) for name in parts[0].payload},
            all(part.screened for part in parts),
        )
