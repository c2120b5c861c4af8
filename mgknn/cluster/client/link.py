"""A caller's way into the cluster, over the event loop and connections of a client or a worker."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar, cast

from distributed import Client, Reschedule, Worker

from mgknn import timeline
from mgknn.cluster.client.pending import Pending
from mgknn.cluster.protocol import calls, dask_internals
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.entry_points import PLUGIN, NewCatalog
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Attempt
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError, DeadlineError
from mgknn.settings import Limits

T = TypeVar("T")

#: Seconds for which calls go through the scheduler once a worker could be reached only that way.
#: The first spell is short, since a pause of this process looks just like a firewall.
_SHORT_SPELL, _LONG_SPELL = 1.0, 60.0

_of_clients: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()


def of_clients() -> list[Link]:
    """The links that this process's indexes use."""
    return [link for each in _of_clients.valuerefs() if (link := each()) and link.open]


def current_limits() -> Limits:
    limits, trace = Limits.current(), timeline.active
    return replace(limits, trace=trace.id) if trace else limits


class Link:
    """Owns the choice between calling a worker directly and through the scheduler."""

    def __init__(self, node: Any, limits: Limits | None = None) -> None:
        """A task passes the `limits` that came with it. Otherwise each call reads the settings."""
        self.node, self._fixed = node, limits
        self.limits = limits or current_limits()
        self.check_running()
        self.scheduler = dask_internals.scheduler_address(node)
        device_buffers.check_allowed(self.scheduler, node.security.require_encryption)
        self._relay_until = 0.0
        self._telling: set[asyncio.Future[Any]] = set()
        #: The workers that were last reached only through the scheduler.
        self._hidden: set[str] = set()
        if isinstance(node, Client):
            _of_clients[id(self)] = self
            if trace := timeline.active:
                trace.watch(self)

    def refresh(self) -> Limits:
        """Read the settings again, unless they came with a task."""
        self.limits = limits = self._fixed or current_limits()
        return limits

    @property
    def open(self) -> bool:
        return dask_internals.is_running(self.node)

    def check_running(self) -> None:
        if self.node in dask_internals.inherited:
            raise ClusterError(
                "A Dask client does not work in a forked process. Start the process with "
                '"spawn", and attach to the index there.'
            )
        if not self.open:
            raise ClusterError(
                "The Dask client is closed, or has lost its scheduler. Connect and fit again."
            )

    def run(self, work: Coroutine[Any, Any, T], deadline: Deadline) -> T:
        """Wait for `work` on the event loop. However the wait ends, the work is dropped."""
        pending: Pending[None, T] = Pending(self, deadline)
        with pending:
            pending.start(None, work)
            return pending.finished()[1]

    @contextmanager
    def counting_timeouts(self, index: str, deadline: object) -> Iterator[None]:
        """Tells the catalog if the call's timeout passes, without waiting for it."""
        try:
            yield
        except DeadlineError:
            if isinstance(deadline, Deadline) and deadline.passed:
                with suppress(RuntimeError):  # The loop has been closed.
                    dask_internals.event_loop(self.node).call_soon_threadsafe(
                        lambda: calls.in_background(
                            self.call_catalog("timed_out", index), self._telling
                        )
                    )
            raise

    @property
    def _agent(self) -> Any:
        """mgknn's plugin, if the node is a worker that has set it up."""
        plugin = getattr(self.node, "plugins", {}).get(PLUGIN)
        return plugin if getattr(plugin, "service", None) else None

    @property
    def worker(self) -> str | None:
        """The address of the worker that this caller runs on."""
        return self.node.address if self._agent else None

    @property
    def relaying(self) -> bool:
        return time.monotonic() < self._relay_until

    def waiting(self) -> AbstractContextManager[None]:
        """A task that only waits for us is no excuse for a stall of ours."""
        return agent.ledger.counting_others(-1) if (agent := self._agent) else nullcontext()

    def _to_scheduler(self, silence: float) -> Channel:
        # A large graph can keep a scheduler silent for a while, so it gets longer than a worker.
        seconds = silence or max(self.limits.recovery, self.limits.stall)
        return Channel(self.node, self.scheduler, self.limits, connect=seconds, silence=seconds)

    def _scheduler_error(self, fault: Fault) -> Exception:
        if fault.kind is Kind.REFUSED:
            return ValueError(fault.detail)
        # With a detail, it is the scheduler's own answer.
        if isinstance(self.node, Worker) and not fault.detail:
            # It may be this worker that is cut off, so Dask should run the task elsewhere.
            return cast(Exception, Reschedule())
        advice = fault.detail or "Check that it runs. A restart brings back only served indexes."
        return ClusterError(f"The scheduler at {self.scheduler} {fault.kind.value}. {advice}")

    async def install(self) -> None:
        """Start the catalog, unless it is running."""
        plugin = NewCatalog()
        try:
            channel = self._to_scheduler(0)
            await channel.use(
                lambda comm: dask_internals.add_scheduler_plugin(comm, plugin, PLUGIN)
            )
        except Fault as fault:
            raise self._scheduler_error(fault) from None

    async def call_catalog(self, op: str, *arguments: object, silence: float = 0) -> Any:
        """Call the catalog."""
        try:
            return await self._to_scheduler(silence).call(op, *arguments)
        except Fault as fault:
            raise self._scheduler_error(fault) from None

    async def call_worker(
        self, worker: str, attempt: Attempt, op: str, *arguments: object, **channel: Any
    ) -> Any:
        """Call a worker, directly if that works. Raises `Fault` if the worker is to blame.

        `channel` has further arguments for the `Channel`.
        """
        channel["connect"] = attempt.connect
        alone = attempt.alone and op == "coordinate"
        if worker == self.worker and not alone:
            return await self._agent.service.call(worker, self.limits.tick, op, *arguments)
        if alone or self.relaying:
            return await self._relayed(worker, channel, alone, op, arguments)
        try:
            reply = await Channel(self.node, worker, self.limits, **channel).call(op, *arguments)
            self._hidden.discard(worker)
        except Fault as fault:
            if fault.kind is not Kind.UNREACHABLE or fault.worker != worker:
                raise
            reply = await self._relayed(worker, channel, alone, op, arguments)
            if not self.relaying:
                spell = _LONG_SPELL if self._hidden else _SHORT_SPELL
                self._relay_until = time.monotonic() + spell
                self._hidden.add(worker)
        return reply

    async def _relayed(
        self, worker: str, channel: dict[str, Any], alone: bool, op: str, arguments: Iterable[Any]
    ) -> Any:
        channel = {**channel, "limits": self.limits, "outdated": None}
        try:
            return await self._to_scheduler(0).call("relay", worker, channel, alone, op, *arguments)
        except Fault as fault:
            if fault.worker == self.scheduler:
                raise self._scheduler_error(fault) from None
            raise
