"""What an index asks of its rows, whether they are in this process or on workers."""

from __future__ import annotations

from typing import Any, Protocol

from mgknn.arrays import Array
from mgknn.deadline import Deadline
from mgknn.search.block import Block
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F


class Rows(Protocol):
    """The part that a lazy result carries in its graph. It keeps the rows alive, and pickles."""

    #: While a scheduler has a task with this key, the rows outlive their owner's handle.
    lease: str

    def search(self, queries: Array, query_type: QueryType[F], deadline: Deadline) -> F:
        """What the search finds for each of at least one query, where the queries are."""

    def read(self, start: int, stop: int, deadline: Deadline) -> Block: ...


class Shards(Protocol):
    @property
    def rows(self) -> Rows: ...

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        """Compute Dask collections together, on the cluster if there is one."""

    def status(self) -> dict[str, Any]:
        """The ``state``, ``shards``, ``workers`` and ``events`` of `Index.status`."""

    def close(self) -> None: ...
