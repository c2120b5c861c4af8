"""What an index asks of its rows, whether they are in this process or on workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from mgknn.arrays import Array
from mgknn.deadline import Deadline
from mgknn.live.snapshot import Snapshot, Summary
from mgknn.live.writes import Receipt, Write
from mgknn.search.block import Block
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F
from mgknn.storage.contents import Header

T = TypeVar("T")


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

    def read(self, start: int, stop: int, deadline: Deadline) -> Block:
        """The rows at those positions. If some have none, its table has the others' positions."""


class Shards(Protocol):
    """`first` and `header` describe the index as it was built or read."""

    @property
    def rows(self) -> Rows:
        """Of an index that takes no writes."""

    @property
    def summary(self) -> Summary | None:
        """Of the latest version that this handle has seen, if it knows of any write."""

    @property
    def folder(self) -> str | None:
        """Where its writes are committed."""

    def read(
        self, function: Callable[[Snapshot], T], first: Summary, deadline: Deadline, lasting: bool
    ) -> T:
        """Call `function` on a version that has every write which has returned.

        Unless that is `lasting`, it may go while the call lasts, which then starts again.
        """

    def write(self, write: Write, header: Header, deadline: Deadline) -> Receipt: ...

    def compact(self, wholly: bool, header: Header, deadline: Deadline) -> None: ...

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        """Compute Dask collections together, on the cluster if there is one."""

    def status(self, first: Summary) -> dict[str, Any]:
        """The ``state``, ``shards``, ``groups``, ``workers`` and ``events`` of `Index.status`."""

    def close(self) -> None: ...
