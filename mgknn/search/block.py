"""Rows with their payload columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mgknn.arrays import Array, namespace


@dataclass(frozen=True)
class Block:
    """A C-ordered matrix of finite rows, and named columns (labels, targets) aligned with them."""

    rows: Array
    payload: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> Block:
        return self.map(lambda array: array[rows])

    @property
    def arrays(self) -> list[Array]:
        return [self.rows, *self.payload.values()]

    def map(self, function: Callable[[Array], Array]) -> Block:
        return Block(function(self.rows), {n: function(c) for n, c in self.payload.items()})

    @staticmethod
    def concatenate(blocks: Sequence[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        join = namespace(blocks[0].rows).concatenate
        payload = {name: join([b.payload[name] for b in blocks]) for name in blocks[0].payload}
        return Block(join([block.rows for block in blocks]), payload)
