"""What a searcher offers, whichever device it is on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from mgknn.arrays import Array
from mgknn.search.block import Block
from mgknn.search.hits import Hits
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors


class Searchable(Protocol):
    def search(
        self, queries: Array, k: int, monitor: Monitor, bounds: Array | None = None
    ) -> Neighbors:
        """The best `k` rows for each query, or all if there are fewer, where the queries are.

        A row whose key exceeds its query's entry in `bounds`, on the host, may be left out. The
        last places then have an infinite key.
        """

    def within(self, queries: Array, bounds: Array, most: int, monitor: Monitor) -> Hits:
        """The rows whose keys are within each query's bound; `bounds` is on the host.

        Raises `TooMany` before it keeps much more than `most` of them.
        """


class Searcher(Searchable, Protocol):
    """Exact search of one block, or of those of its rows, at least one, that pass a mask. Any
    number of threads may search at once."""

    @property
    def answered(self) -> Counter[str]:
        """How many queries each path has answered."""

    @property
    def block(self) -> Block: ...

    @property
    def rows_on_gpu(self) -> Array | None: ...

    @property
    def nbytes(self) -> int:
        """About what its rows and their screens take."""

    def search(
        self,
        queries: Array,
        k: int,
        monitor: Monitor,
        bounds: Array | None = None,
        mask: Mask | None = None,
    ) -> Neighbors: ...

    def within(
        self, queries: Array, bounds: Array, most: int, monitor: Monitor, mask: Mask | None = None
    ) -> Hits: ...

    def gather(self, rows: Array, monitor: Monitor) -> Searcher:
        """A searcher of a copy of those ascending rows. Its answers count as this one's."""

    def gain(self, n_rows: int, n_queries: int) -> float:
        """What a search saves if so many rows are gathered, as a share of what that costs."""


class Found(Protocol):
    def map(self, function: Callable[[Array], Array]) -> Self:
        """With `function`, which only moves or copies, applied to each array."""

    def like(self, model: Array) -> Self: ...

    def shifted(self, start: int) -> Self:
        """With `start` added to each position."""


F = TypeVar("F", bound=Found)
