"""A handle on an index that lives on a cluster."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, KilledWorker, get_worker

from mgknn.cluster.client import connect, tasks
from mgknn.cluster.client.link import Link
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.catalog_keys import RELEASE
from mgknn.cluster.protocol.spec import Spec
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError, WorkerCrashError
from mgknn.storage.contents import Excerpt

#: Seconds that a dropped index is kept, for a graph on its way from another client.
_GRACE = 2.0


class RemoteShards:
    """A client's handle. It owns the index if it made it, and else at most a hold on it."""

    rows: RemoteRows
    #: Releases the index, if this handle made it.
    _ownership: weakref.finalize[..., Any] | None = None

    def __init__(self, client: Client, deadline: Deadline) -> None:
        self.client, self.id = client, uuid.uuid4().hex
        self.link = Link(client)
        # First, since a scheduler without the catalog would hang up on a release.
        self.link.run(self.link.install(), deadline)

    def define(self, spec: Spec, deadline: Deadline, origin: Sequence[Excerpt] = ()) -> None:
        self.call_catalog("define", spec, origin, deadline=deadline)
        self.refer_to(spec)
        self._ownership = self.release_with_rows()

    def refer_to(self, spec: Spec) -> None:
        self.id, self.spec = spec.id, spec
        self.rows = RemoteRows(spec, self.link.scheduler, self.link.limits, link=self.link)

    def release_with_rows(self, hold: str | None = None) -> weakref.finalize[..., Any]:
        """Not with this handle, since lazy results in this process refer to the rows too."""
        finalizer = weakref.finalize(self.rows, _release, self.client, self.id, _GRACE, hold)
        finalizer.atexit = False
        return finalizer

    def call_catalog(self, op: str, *arguments: object, deadline: Deadline) -> Any:
        self.link.refresh()
        return self.link.run(self.link.call_catalog(op, *arguments), deadline)

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        """Wait for Dask tasks, for as long as the cluster is fit to run them."""
        self.link.refresh()
        futures = self.client.compute(collections, optimize_graph=False)
        dask_internals.leave_room_for_tasks()
        try:
            return self.link.run(tasks.gather(self.link, futures, deadline), deadline)
        except KilledWorker as error:
            raise WorkerCrashError(str(error)) from error

    def status(self) -> dict[str, Any]:
        return dict(self.call_catalog("status", self.id, deadline=Deadline(None)))

    def close(self) -> None:
        """If the scheduler is out of reach, the index goes when the client does."""
        self.rows.forget_route()
        try:
            drop = self.link.call_catalog("drop", self.id, silence=self.link.refresh().stall)
            self.link.run(drop, Deadline(None))
        except ClusterError:
            self.abandon()

    def would_block(self) -> bool:
        """Whether this thread is one that a call would wait for."""
        return dask_internals.on_loop_of(self.client) or dask_internals.on_loop_of_cluster(
            self.link.scheduler
        )

    def lend(self) -> BorrowedShards:
        """The borrowers cannot be counted, so garbage collection no longer frees the index."""
        if self._ownership:
            self._ownership.detach()
        return BorrowedShards(self.rows, self.spec, self.link.scheduler, bool(self._ownership))

    def abandon(self, hold: str | None = None) -> None:
        """Have a failed fit's shards freed, or give up a hold, without waiting."""
        if self._ownership and not hold:
            self._ownership.detach()
        _release(self.client, self.id, 0.0, hold)


@dataclass(frozen=True)
class BorrowedShards:
    """A handle within a task. It owns nothing, and pickles as a reference to the rows."""

    rows: RemoteRows
    spec: Spec
    scheduler: str
    #: False for an attached index, which closing only detaches from.
    closes: bool

    def _handle(self, deadline: Deadline) -> RemoteShards:
        try:
            get_worker()
        except ValueError:
            client = connect.resolve(self.scheduler, deadline)
        else:
            client = connect.resolve(None, use_current=True)
        assert client is not None
        (shards := RemoteShards(client, deadline)).refer_to(self.spec)
        return shards

    def compute(self, collections: list[Any], deadline: Deadline) -> list[Any]:
        return self._handle(deadline).compute(collections, deadline)

    def status(self) -> dict[str, Any]:
        return self._handle(Deadline(None)).status()

    def close(self) -> None:
        if self.closes:
            with suppress(ClusterError):
                self._handle(Deadline(None)).close()

    def would_block(self) -> bool:
        return dask_internals.on_loop_of_cluster(self.scheduler)

    def lend(self) -> BorrowedShards:
        return self


def call_catalog(client: Client, op: str, *arguments: object) -> Any:
    """About no index in particular."""
    return RemoteShards(client, Deadline(None)).call_catalog(
        op, *arguments, deadline=Deadline(None)
    )


def _release(client: Client, index: str, grace: float, hold: str | None = None) -> None:
    with suppress(Exception):  # The client can close at any moment, and that frees the index too.
        dask_internals.send_on_stream(client, RELEASE, index=index, grace=grace, hold=hold)
