"""A handle that Dask has pickled on its event loop, as for ``scatter``."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distributed import Client

from mgknn.cluster.client import connect
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.client.snapshot import RemoteSnapshot
from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.spec import Spec
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError
from mgknn.live.snapshot import Summary
from mgknn.live.writes import Receipt, Write
from mgknn.storage.contents import Header

T = TypeVar("T")


@dataclass(frozen=True)
class BorrowedShards:
    """A handle within a task. It owns nothing, and pickles as a reference to the rows."""

    rows: RemoteRows
    spec: Spec
    scheduler: str
    #: False for an attached index, which closing only detaches from.
    closes: bool
    #: Whether the index takes writes, and whether it had a writer when it was lent.
    writable: bool
    changes: bool
    _handles: list[RemoteShards] = field(default_factory=list, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return BorrowedShards, (
            self.rows,
            self.spec,
            self.scheduler,
            self.closes,
            self.writable,
            self.changes,
        )

    def handle(self, deadline: Deadline) -> RemoteShards:
        if not (self._handles and self._handles[0].link.open):
            node = connect.in_task(self.scheduler, deadline)
            client = node if isinstance(node, Client) else connect.resolve(None, use_current=True)
            assert client is not None
            (shards := RemoteShards(client, deadline)).refer_to(self.spec, changes=self.changes)
            shards.share(self.writable)
            self._handles[:] = [shards]
        return self._handles[0]

    @property
    def summary(self) -> Summary | None:
        return self._handles[0].summary if self._handles else None

    @property
    def folder(self) -> str | None:
        return self.spec.origin or None if self.changes else None

    def read(
        self, function: Callable[[Any], T], first: Summary, deadline: Deadline, lasting: bool
    ) -> T:
        if self.writable:
            return self.handle(deadline).read(function, first, deadline, lasting)
        return function(RemoteSnapshot.first(self.rows, first))

    def write(self, write: Write, header: Header, deadline: Deadline) -> Receipt:
        return self.handle(deadline).write(write, header, deadline)

    def compact(self, wholly: bool, header: Header, deadline: Deadline) -> None:
        self.handle(deadline).compact(wholly, header, deadline)

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        return self.handle(deadline).compute(collections, deadline)

    def status(self, first: Summary) -> dict[str, Any]:
        return self.handle(Deadline(None)).status(first)

    def close(self) -> None:
        if self.closes:
            with suppress(ClusterError):
                self.handle(Deadline(None)).close()

    def would_block(self) -> bool:
        return dask_internals.on_loop_of_cluster(self.scheduler)


def borrow(shards: RemoteShards | BorrowedShards, writable: bool) -> BorrowedShards:
    if isinstance(shards, BorrowedShards):
        return shards
    closes, changes = shards.lend(writable)
    return BorrowedShards(
        shards.rows, shards.spec, shards.link.scheduler, closes, writable, changes
    )
