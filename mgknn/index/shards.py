"""What an index asks of its rows, whether they are in this process or on workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from mgknn.arrays import Array
from mgknn.deadline import Deadline
from mgknn.search.block import Block
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F


class Rows(Protocol):
    """The part that a lazy result carries in its graph. It keeps the rows alive, and pickles."""

    @property
    def lease(self) -> str:
        """While a scheduler has a task with this key, the rows outlive their owner's handle."""

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        deadline: Deadline,
        refuse: Callable[[], None] | None = None,
    ) -> F:
        """What the search finds for each of at least one query, where the queries are.

        With `refuse`, the queries may not be finite. It is called unless they prove to be.
        """

    def search_rows(
        self, rows: range, k: int, leave_out: bool, model: Array, deadline: Deadline
    ) -> Neighbors:
        """The neighbours of some of these rows. They are on a GPU only if `model` is."""

    def read(self, start: int, stop: int, deadline: Deadline) -> Block: ...


class Shards(Protocol):
    @property
    def rows(self) -> Rows: ...

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        """Compute Dask collections together, on the cluster if there is one."""

    def status(self) -> dict[str, Any]:
        """The ``state``, ``shards``, ``groups``, ``workers`` and ``events`` of `Index.status`."""

    def close(self) -> None: ...
