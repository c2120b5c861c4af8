"""What a search looks for. The cluster carries a goal and its results without looking inside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

from mgknn.arrays import Array
from mgknn.search.merge import merge
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.pace import Pace
from mgknn.search.searcher import Searcher


class Found(Protocol):
    def map(self, function: Callable[[Array], Array]) -> Self:
        """With `function`, which only moves or copies, applied to each array."""

    def like(self, model: Array) -> Self: ...

    def shifted(self, start: int) -> Self:
        """With `start` added to each position."""


F = TypeVar("F", bound=Found)


class Goal(Protocol[F]):
    @property
    def per_query(self) -> int:
        """How many rows to expect for a query. Batches are sized by it."""

    def search(self, searcher: Searcher, queries: Array, pace: Pace) -> F: ...

    def merge(self, parts: Sequence[F]) -> F:
        """Results for the same queries over disjoint rows, in any order and on any device."""

    def join(self, parts: Sequence[F]) -> F:
        """Results for successive queries."""


@dataclass(frozen=True)
class Nearest:
    k: int

    @property
    def per_query(self) -> int:
        return self.k

    def search(self, searcher: Searcher, queries: Array, pace: Pace) -> Neighbors:
        return searcher.search(queries, self.k, pace)

    def merge(self, parts: Sequence[Neighbors]) -> Neighbors:
        return merge(parts, self.k)

    def join(self, parts: Sequence[Neighbors]) -> Neighbors:
        return concatenate(parts)
