"""What a searcher offers, whichever device it is on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from mgknn.arrays import Array
from mgknn.search.block import Block
from mgknn.search.hits import Hits
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors


class Searcher(Protocol):
    """Exact search of one block. Any number of threads may search at once."""

    #: How many queries each path has answered.
    answered: Counter[str]

    @property
    def block(self) -> Block: ...

    @property
    def rows_on_gpu(self) -> Array | None: ...

    def search(
        self, queries: Array, k: int, monitor: Monitor, bounds: Array | None = None
    ) -> Neighbors:
        """The best ``min(k, len(block))`` rows for each query, where the queries are.

        A row whose key exceeds its query's entry in `bounds`, on the host, may be left out. The
        last places then have an infinite key.
        """

    def within(self, queries: Array, bounds: Array, most: int, monitor: Monitor) -> Hits:
        """The rows whose keys are within each query's bound; `bounds` is on the host.

        Raises `TooMany` before it keeps much more than `most` of them.
        """


class Found(Protocol):
    def map(self, function: Callable[[Array], Array]) -> Self:
        """With `function`, which only moves or copies, applied to each array."""

    def like(self, model: Array) -> Self: ...

    def shifted(self, start: int) -> Self:
        """With `start` added to each position."""


F = TypeVar("F", bound=Found)
