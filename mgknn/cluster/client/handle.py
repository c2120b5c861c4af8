"""A handle on an index that lives on a cluster."""

from __future__ import annotations

import math
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from distributed import Client, KilledWorker

from mgknn.cluster.client import tasks
from mgknn.cluster.client.link import Link
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.client.snapshot import RemoteSnapshot
from mgknn.cluster.client.versions import Versions
from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.catalog_keys import RELEASE, lease_key
from mgknn.cluster.protocol.logs import UNWRITTEN_FOR
from mgknn.cluster.protocol.spec import Spec
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError, WorkerCrashError
from mgknn.live.snapshot import Summary
from mgknn.live.writes import Adopt, Receipt, Write
from mgknn.storage.contents import Excerpt, Header

T = TypeVar("T")

#: Seconds that a dropped index is kept, for a graph on its way from another client.
_GRACE = 2.0


class RemoteShards:
    """A client's handle. It owns the index if it made it, and else at most a hold on it."""

    rows: RemoteRows
    #: Releases the index, if this handle made it.
    _ownership: weakref.finalize[..., Any] | None = None
    #: Its rows from before the first write, if a hold depends on them.
    _held: RemoteRows | None = None
    #: Once the index takes writes.
    _versions: Versions | None = None
    #: Until when no other handle can have written to it. One that follows a name is told.
    _unwritten_until = math.inf

    def __init__(self, client: Client, deadline: Deadline) -> None:
        self.client, self.id = client, uuid.uuid4().hex
        self.link, self._changing = Link(client), threading.Lock()
        # First, since a scheduler without the catalog would hang up on a release.
        self.link.run(self.link.install(), deadline)

    def define(self, spec: Spec, deadline: Deadline, origin: Sequence[Excerpt] = ()) -> None:
        self.call_catalog("define", spec, origin, deadline=deadline)
        self.refer_to(spec)
        self._ownership = self.release_with_rows()

    def refer_to(self, spec: Spec, *, changes: bool = False) -> None:
        self._versions = Versions(self.link, spec.id) if changes else None
        self.id, self.spec = spec.id, spec
        self.rows = RemoteRows(spec, self.link.scheduler, self.link.limits, link=self.link)

    def release_with_rows(self, hold: str | None = None) -> weakref.finalize[..., Any]:
        """Not with this handle, since lazy results in this process refer to the rows too."""
        return self._release_with(self.rows, hold)

    def _release_with(self, user: object, hold: str | None) -> weakref.finalize[..., Any]:
        finalizer = weakref.finalize(user, _release, self.client, self.id, _GRACE, hold)
        finalizer.atexit = False
        return finalizer

    def handle(self, deadline: Deadline) -> RemoteShards:
        return self

    def share(self, writable: bool) -> None:
        """From now on, another handle may make the first write."""
        if writable:
            self._unwritten_until = 0.0

    def publish(self, name: str, header: Header, deadline: Deadline) -> None:
        self.share(not header.refusal)
        self.call_catalog("publish", name, self.id, header, deadline=deadline)

    @property
    def summary(self) -> Summary | None:
        return self._versions.latest.summary if self._versions and self._versions.latest else None

    @property
    def folder(self) -> str | None:
        return self.spec.origin or None if self._versions else None

    def open_log(self, header: Header, deadline: Deadline) -> Versions:
        """Have the catalog appoint a writer, unless the index has one."""
        if self._versions is None:
            owns = self._ownership is not None
            reply = self.call_catalog("open_log", self.id, header, owns, deadline=deadline)
            if isinstance(reply, Exception):
                raise reply
            self._become(reply)
        assert self._versions is not None
        return self._versions

    def _become(self, spec: Spec) -> None:
        """Its rows as they were fitted stay only while a version or a lazy result has them."""
        with self._changing:
            if self._versions is None and spec.id == self.id:
                self._versions = Versions(self.link, spec.id)
            elif self._versions is None:
                self._held = None if self._ownership else self.rows
                self.refer_to(spec, changes=True)
                if self._ownership and self._ownership.alive:
                    self._ownership = self.release_with_rows()

    def _check_unwritten(self, deadline: Deadline) -> None:
        if self._versions is None and (asked := time.monotonic()) > self._unwritten_until:
            owns = self._ownership is not None
            if spec := self.call_catalog("log_of", self.id, owns, deadline=deadline):
                self._become(spec)
            self._unwritten_until = asked + UNWRITTEN_FOR

    def read(
        self, function: Callable[[Any], T], first: Summary, deadline: Deadline, lasting: bool
    ) -> T:
        self._check_unwritten(deadline)
        with self._changing:
            rows, versions = self.rows, self._versions
        if versions is None:
            return function(RemoteSnapshot.first(rows, first))
        head = versions.head(rows.claim, deadline)
        if not lasting:
            try:
                return function(versions.snapshots.of(head, rows, rows.lease))
            except ValueError:
                # Parts of that version may have gone meanwhile.
                if (newest := versions.head(None, deadline)).stamp == head.stamp:
                    raise
                head = newest
        pin = uuid.uuid4().hex
        self._release_with(snapshot := versions.snapshots.of(head, rows, lease_key(pin)), pin)
        self.call_catalog("pin", self.id, head.serial, pin, self.client.id, deadline=deadline)
        return function(snapshot)

    def write(self, write: Write, header: Header, deadline: Deadline) -> Receipt:
        return self.open_log(header, deadline).write(write, deadline)

    def compact(self, wholly: bool, header: Header, deadline: Deadline) -> None:
        self.open_log(header, deadline).compact(wholly, deadline)

    def adoption(self, schema: Any) -> Adopt:
        """The write by which another index takes these rows as a segment."""
        return Adopt(
            _Staged(self.spec), self.spec.n_rows, self.spec.n_rows * self.spec.row_bytes, schema
        )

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

    def status(self, first: Summary) -> dict[str, Any]:
        found = dict(self.call_catalog("status", self.id, deadline=Deadline(None)))
        if head := found.pop("head", None):
            self._unwritten_until = 0.0
            self._check_unwritten(Deadline(None))
            assert self._versions is not None
            self._versions.note(head)
        return found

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

    def lend(self, writable: bool) -> tuple[bool, bool]:
        """The borrowers cannot be counted, so garbage collection no longer frees the index.

        Returns whether this handle made the index, and whether that has a writer.
        """
        if self._ownership:
            self._ownership.detach()
        self.share(writable)
        return bool(self._ownership), self._versions is not None

    def abandon(self, hold: str | None = None) -> None:
        """Have a failed fit's shards freed, or give up a hold, without waiting."""
        if self._ownership and not hold:
            self._ownership.detach()
        _release(self.client, self.id, 0.0, hold)


@dataclass(frozen=True)
class _Staged:
    """Has the writer adopt rows that were fitted for it. It owns nothing."""

    spec: Spec

    def __call__(self, host: Any, *arguments: object) -> Any:
        return host.adopt(self.spec, *arguments)


def call_catalog(client: Client, op: str, *arguments: object) -> Any:
    """About no index in particular."""
    return RemoteShards(client, Deadline(None)).call_catalog(
        op, *arguments, deadline=Deadline(None)
    )


def _release(client: Client, index: str, grace: float, hold: str | None = None) -> None:
    with suppress(Exception):  # The client can close at any moment, and that frees the index too.
        dask_internals.send_on_stream(client, RELEASE, index=index, grace=grace, hold=hold)
