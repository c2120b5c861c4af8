"""The one rank that orders a group's NCCL operations.

It runs one batch at a time, and begins a step only when every rank has ended the last. A batch
that does not end well ends its generation. So the ranks cannot disagree on the order. Setting up
the next generation can take seconds, and so goes on in the background.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Answer, Attempt, Batch, check_each_shard_once
from mgknn.cluster.protocol.transports import nccl_group, nccl_rule
from mgknn.cluster.protocol.transports.nccl_rule import Offer
from mgknn.cluster.worker.nccl_rank import ENGAGED, Rank, Step
from mgknn.cluster.worker.nccl_setbacks import Setbacks, wish
from mgknn.cluster.worker.span_exporter import SpanExporter
from mgknn.search.neighbors import Neighbors, concatenate

logger = logging.getLogger("mgknn")

#: The steps in which ranks wait for each other.
_COLLECTIVES = ("join", "broadcast", "exchange")
#: Faults that say that NCCL failed, and nothing against the worker.
_OF_THE_GROUP = (Kind.RAISED, Kind.UNGROUPED)
#: Those for which a set-up is to blame, having reached the worker.
_OF_A_SET_UP = (*_OF_THE_GROUP, Kind.CRASHED, Kind.STALLED)
_DECLINED = Answer(None, declined=True)


@dataclass
class _Generation:
    """One group, from its invitation until it is dissolved."""

    last: Step
    ranks: tuple[str, ...]
    #: The ranks' offers, by an index's ``device``. There are none until all have joined.
    offers: dict[str, dict[str, Offer]] = field(default_factory=dict)
    #: When its last batch ended, if it has had one.
    used: float | None = None


class Leader:
    """Owns the group that this worker leads: its generation, its ranks and its schedule."""

    def __init__(self, worker: Any, rank: Rank, span_exporter: SpanExporter) -> None:
        self._worker, self._rank, self._span_exporter = worker, rank, span_exporter
        self._one_batch, self._one_set_up = asyncio.Lock(), asyncio.Lock()
        self._generations = self._faults = 0
        self._current: _Generation | None = None
        self._setbacks = Setbacks()
        #: Batches with the same `wish` share one.
        self._set_ups: dict[Hashable, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Future[Any]] = set()
        self._closed = False

    async def run(self, batch: Batch, attempt: Attempt) -> Answer:
        """Nothing is found if the batch should go over Dask's comms, as while its group forms."""
        if answer := await self._if_formed(batch, attempt):
            return answer
        # A refusal has to reach a caller.
        waits = batch.waits or self._setbacks.was_refused(batch)
        if (set_up := self._set_ups.get(wish(batch))) is None:
            put_off = not waits and self._setbacks.was_just_declined(batch)
            if put_off or self._closed or self._setbacks.resting:
                return _DECLINED
            if self._set_ups and not waits:
                return Answer(None)
            set_up = self._start_set_up(batch.of(None), attempt)
        if not waits:
            return Answer(None)
        await asyncio.shield(set_up)
        return await self._if_formed(batch, attempt) or _DECLINED

    async def _if_formed(self, batch: Batch, attempt: Attempt) -> Answer | None:
        asked = time.time()
        async with self._turn(self._one_batch):
            if recorder := self._span_exporter.recorder(batch.limits.trace):
                recorder.since("queue", asked)
            with self._resting_after(_OF_THE_GROUP), self._at_stake():
                group = await self._formed(batch, attempt)
                if group is None or (offers := group.offers.get(batch.spec.device)) is None:
                    return None
                if nccl_rule.fabric_for(batch.limits.exchange, offers) is None:
                    return _DECLINED
                found = await self._batch(batch, attempt)
            if not group.used:
                self._setbacks.overcome()
            group.used = time.monotonic()
            return Answer(found)

    @asynccontextmanager
    async def _turn(self, lock: asyncio.Lock) -> AsyncIterator[None]:
        faults = self._faults
        async with lock:
            if self._faults != faults:
                # Its caller's list of workers is from before that fault.
                raise Fault(Kind.UNGROUPED, self._worker.address, "queue")
            yield

    @contextmanager
    def _at_stake(self) -> Iterator[None]:
        """The generation ends, unless the work within ends well."""
        try:
            yield
        except asyncio.CancelledError:
            self._dissolve()
            raise
        except Fault:
            self._dissolve()
            self._faults += 1
            raise

    async def _formed(self, batch: Batch, attempt: Attempt) -> _Generation | None:
        """The batch's group, if it is formed. While it is idle, another may take its ranks."""
        if (group := self._current) is None or group.ranks != batch.ranks or not group.offers:
            return None
        if group.used and time.monotonic() - group.used < ENGAGED / 2:
            return group
        members = await self._everyone("member", batch, attempt, lambda _: (group.last,))
        return group if all(members) else None

    def _start_set_up(self, batch: Batch, attempt: Attempt) -> asyncio.Future[None]:
        async def set_up() -> None:
            try:
                await self._set_up(batch, attempt)
            except Fault as fault:
                if fault.kind not in _OF_A_SET_UP:
                    logger.warning("mgknn: an NCCL group could not be set up: %s", fault.cause)
                    self._setbacks.declined(batch)
                raise
            finally:
                del self._set_ups[wish(batch)]

        self._set_ups[wish(batch)] = task = calls.in_background(set_up(), self._tasks)
        return task

    async def _set_up(self, batch: Batch, attempt: Attempt) -> None:
        """Form the batch's group, if the rule allows it and its ranks are free."""
        ranks, device = batch.ranks, batch.spec.device
        async with self._turn(self._one_set_up):
            with self._resting_after(_OF_A_SET_UP):
                replies = await self._everyone("offer", batch, attempt, lambda _: (device,))
                offers = dict(zip(ranks, replies, strict=True))
                with self._setbacks.noting_refusal(batch):
                    fabric = nccl_rule.fabric_for(batch.limits.exchange, offers)
                if (group := await self._formed(batch, attempt)) is None:
                    asking = partial(self._everyone, "engaged", batch, attempt, lambda _: (ranks,))
                    if fabric is None or any(await asking()):
                        return self._setbacks.declined(batch)
                    group = await self._form(batch, attempt, fabric)
                group.offers[device] = offers

    async def _form(self, batch: Batch, attempt: Attempt, fabric: nccl_rule.Fabric) -> _Generation:
        async with self._one_batch:
            if self._current and not self._current.used:
                # Or two groups could take turns to form, and neither ever be used.
                self._setbacks.rest()
            self._dissolve()
        self._generations += 1
        step = Step(self._worker.address, self._generations, 0, batch.limits)
        with self._at_stake():
            invitation = step, await self._rank.new_id(fabric), batch.ranks, fabric
            group = self._current = _Generation(step, batch.ranks)
            await self._everyone("join", batch, attempt, lambda _: invitation)
        return group

    @contextmanager
    def _resting_after(self, kinds: Collection[Kind]) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            if fault.kind in kinds:
                logger.warning("mgknn: an NCCL group has failed: %s", fault.cause)
                self._setbacks.rest()
            if fault.kind in _OF_THE_GROUP:
                raise replace(fault, kind=Kind.UNGROUPED) from None
            raise

    def _next_step(self, batch: Batch) -> Step:
        if (group := self._current) is None:
            raise Fault(Kind.UNGROUPED, self._worker.address, detail="The group was dissolved.")
        group.last = replace(group.last, number=group.last.number + 1, limits=batch.limits)
        return group.last

    async def _batch(self, batch: Batch, attempt: Attempt) -> Neighbors:
        queries: Array = batch.queries
        spec, k = batch.spec, batch.query_type.per_query
        step = self._next_step(batch)

        def for_broadcast(worker: str) -> tuple[object, ...]:
            own = batch if worker == self._worker.address else batch.of(None)
            return step, own, queries.shape, queries.dtype, attempt.shards_of.get(worker, ())

        replies = await self._everyone("broadcast", batch, attempt, for_broadcast)
        checksums, searched, widths = zip(*replies, strict=True)
        check_each_shard_once(spec, searched)
        self._check(len(set(checksums)) == 1, "broadcast")
        if not any(widths):
            return Neighbors(np.empty((len(queries), 0)), np.empty((len(queries), 0), np.int64), {})
        columns = {} if batch.scope else spec.payload
        payload = {name: (column.shape, column.dtype) for name, column in columns.items()}
        layout = nccl_group.Layout(len(queries), k, widths, payload)
        size = len(queries) * batch.reply_bytes * (len(widths) - 1) // len(widths)
        arguments = self._next_step(batch), layout, size
        slices = await self._everyone("exchange", batch, attempt, lambda _: arguments)
        self._check(nccl_group.intact(slices), "exchange")
        return concatenate([each.found for each in slices if len(each.found)])

    def _check(self, intact: bool, phase: str) -> None:
        if not intact:
            raise Fault(Kind.UNGROUPED, self._worker.address, phase, detail="The checksums differ.")

    async def _everyone(
        self, op: str, batch: Batch, attempt: Attempt, arguments: Callable[[str], Iterable[object]]
    ) -> list[Any]:
        """Each rank's reply. NCCL's errors are often echoes of a worker's crash or stall, so
        after one the other ranks are heard out."""

        async def ask(worker: str) -> Any:
            try:
                if worker == self._worker.address:
                    return await self._rank.handlers[f"nccl-{op}"](*arguments(worker))
                channel = Channel(self._worker, worker, batch.limits, connect=attempt.connect)
                return await channel.call(f"nccl-{op}", *arguments(worker))
            except Fault as fault:
                fault = fault.located(worker, op, attempt.shards_of.get(worker, ()))
                if fault.kind not in _OF_THE_GROUP:
                    raise fault from None
                echoes.append(fault)
                if op in _COLLECTIVES:
                    self._dissolve()

        echoes: list[Fault] = []
        replies = await calls.together(map(ask, batch.ranks))
        if echoes:
            raise echoes[0]
        return replies

    def _dissolve(self) -> None:
        group, self._current = self._current, None
        if group is None:
            return
        for worker in group.ranks:
            channel = Channel(self._worker, worker, group.last.limits, connect=1)
            calls.in_background(channel.call("nccl-leave", group.last), self._tasks)

    def close(self) -> None:
        """The ranks of a set-up leave when it hangs up on them."""
        self._closed, self._current = True, None
        for task in self._tasks:
            task.cancel()
