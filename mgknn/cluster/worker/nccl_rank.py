"""A worker as a member of an NCCL group. It does only what the group's leader says, in order."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from mgknn import settings
from mgknn.cluster.protocol.calls import abandon, in_background
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Batch
from mgknn.cluster.protocol.transports import nccl_binding, nccl_rule
from mgknn.cluster.protocol.transports.nccl_group import Layout, NcclGroup, Slice
from mgknn.cluster.protocol.transports.nccl_rule import Fabric, Offer
from mgknn.cluster.worker.executor import Executor
from mgknn.cluster.worker.span_exporter import SpanExporter
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.settings import Limits

T = TypeVar("T")

#: Seconds after its last step for which a group keeps its ranks.
ENGAGED = 1.0


@dataclass(frozen=True)
class Step:
    """A place in one generation's schedule. Its step 0 is joining."""

    leader: str
    generation: int
    number: int
    limits: Limits

    @property
    def group(self) -> tuple[str, int]:
        return self.leader, self.generation

    @property
    def seconds(self) -> float:
        """NCCL's deadline. A kernel that waits for a peer can hold up this worker's other
        work, so a batch's ends before that would count as a stall."""
        return self.limits.stall * (0.75 if self.number else 3)


class Rank:
    """Owns this worker's communicator. From the event loop, it leaves NCCL to one thread."""

    def __init__(
        self,
        worker: Any,
        executor: Executor,
        span_exporter: SpanExporter,
        search: Callable[[Batch, tuple[int, ...]], Awaitable[Neighbors]],
    ) -> None:
        self._worker, self._executor, self._span_exporter, self._search = (
            worker,
            executor,
            span_exporter,
            search,
        )
        self._group: NcclGroup | None = None
        #: The last step that was taken on; None outside a group.
        self._at: Step | None = None
        #: Word that a group is dissolved can overtake the invitation to it.
        self._left: tuple[str, int] | None = None
        self._running: asyncio.Future[Any] | None = None
        self._aborts: set[asyncio.Future[None]] = set()
        self._partial: Neighbors | None = None
        #: The ranks of the group that it last joined, and when it last took a step.
        self._ranks: tuple[str, ...] = ()
        self._stepped = 0.0
        self._closed = False
        steps: list[Any] = [self.offer, self.engaged, self.member, self.join]
        steps += [self.broadcast, self.exchange, self.leave]
        self.handlers = {f"nccl-{step.__name__}": step for step in steps}

    async def offer(self, device: str) -> Offer:
        host = self._worker.ip
        if self._worker.security.require_encryption and not settings.flag("allow-unencrypted"):
            return Offer(host, obstacle=nccl_rule.unencrypted("NCCL"))

        def attach(monitor: Monitor) -> Offer:
            try:
                with monitor.slow_step():
                    self._group = self._group or NcclGroup(nccl_binding.Binding())
                    gpu = self._group.binding.attach(device)
            except nccl_binding.Unusable as reason:
                return Offer(host, obstacle=str(reason))
            bound = nccl_binding.environment.bound
            return Offer(host, gpu, trusts_fabric=settings.flag("trusted-fabric"), bound=bound)

        return await self._executor.run("offer", attach)

    async def engaged(self, ranks: tuple[str, ...]) -> bool:
        """Whether another group is using this worker. Forming groups in turn would cost seconds."""
        busy = self._running is not None or time.monotonic() - self._stepped < ENGAGED
        return self._at is not None and ranks != self._ranks and busy

    async def member(self, step: Step) -> bool:
        """Whether it is still in that step's group."""
        return self._at is not None and self._at.group == step.group

    @property
    def group(self) -> NcclGroup:
        assert self._group is not None, "A group is formed from offers."
        return self._group

    async def new_id(self, fabric: Fabric) -> bytes:
        def make(monitor: Monitor) -> bytes:
            with monitor.slow_step():
                self.group.binding.configure(fabric)
                return self.group.binding.new_id()

        return await self._executor.run("invite", make)

    async def join(self, step: Step, group: bytes, ranks: tuple[str, ...], fabric: Fabric) -> None:
        """A worker is in one group at most, so no two can wait for each other."""
        self._ranks = ranks
        place = ranks.index(self._worker.address), len(ranks)
        job = partial(self.group.join, group, *place, fabric, step.seconds)
        await self._take(step, self._executor.run("join", job))

    async def broadcast(
        self, step: Step, batch: Batch, shape: tuple[int, ...], dtype: Any, shards: tuple[int, ...]
    ) -> tuple[int, tuple[int, ...], int]:
        """Get the queries and search them. Returns their checksum, the shards searched, and how
        many neighbours a query has in those."""

        async def work() -> tuple[int, tuple[int, ...], int]:
            size = shape[0] * shape[1] * dtype.itemsize if batch.queries is None else 0
            job = partial(self.group.broadcast, batch.queries, shape, dtype, step.seconds)
            queries, checksum = await self._run("broadcast", job, step, size)
            self._partial = await self._search(batch.of(queries), shards) if shards else None
            return checksum, shards, 0 if self._partial is None else self._partial.width

        return await self._take(step, work())

    async def exchange(self, step: Step, layout: Layout, size: int) -> Slice:
        async def work() -> Slice:
            mine, self._partial = self._partial, None
            job = partial(self.group.exchange, mine, layout, step.seconds)
            return await self._run("exchange", job, step, size)

        return await self._take(step, work())

    async def _run(self, phase: str, job: Callable[[Monitor], T], step: Step, size: int) -> T:
        details = {"transport": "nccl", "generation": step.generation, "bytes": size}
        return await self._executor.run(
            phase, job, self._span_exporter.recorder(step.limits.trace, **details)
        )

    async def _take(self, step: Step, work: Coroutine[Any, Any, T]) -> T:
        """Do the work if it is next in the schedule. Unless it succeeds, the group is left."""
        at = self._at
        in_order = at is not None and (at.group, at.number + 1) == (step.group, step.number)
        if self._closed or step.group == self._left or (step.number and not in_order):
            work.close()
            raise Fault(Kind.UNGROUPED, detail="It is no longer in this group.")
        if not step.number:
            self._quit()
        self._at = step
        task: asyncio.Future[T] = asyncio.ensure_future(work)
        self._running = task
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise Fault(Kind.UNGROUPED, detail="The group was dissolved.")
            return task.result()
        except BaseException:
            abandon(task)
            await self.leave(step)
            raise
        finally:
            self._stepped = time.monotonic()
            if self._running is task:
                self._running = None

    async def leave(self, step: Step) -> None:
        self._left = step.group
        if self._at is not None and self._at.group == step.group:
            self._quit()

    def _quit(self) -> None:
        """Nothing waits for the abort. If it sticks, the worker stalls and is replaced."""
        if self._running is not None:
            abandon(self._running)
        if self._at is not None:
            in_background(self._executor.run("leave", self.group.leave), self._aborts)
        self._at = self._partial = None

    async def close(self) -> None:
        """A process that ends with NCCL under way can segfault."""
        self._closed = True
        self._quit()
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=3)
