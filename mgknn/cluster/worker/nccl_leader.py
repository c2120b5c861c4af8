"""The one rank that orders a group's NCCL operations.

It runs one batch at a time, and begins a step only when every rank has ended the last. A batch
that does not end well ends its generation. So the ranks cannot disagree on the order.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Attempt, Batch, check_each_shard_once
from mgknn.cluster.protocol.transports import nccl_group, nccl_rule
from mgknn.cluster.protocol.transports.nccl_rule import Offer
from mgknn.cluster.worker.nccl_rank import ENGAGED, Rank, Step
from mgknn.cluster.worker.span_exporter import SpanExporter
from mgknn.search.neighbors import Neighbors, concatenate

logger = logging.getLogger("mgknn")

#: Most seconds that NCCL is rested after failing time and again.
_LONGEST_REST = 300.0
#: Faults that say that NCCL failed, and nothing against the worker.
_OF_THE_GROUP = (Kind.RAISED, Kind.UNGROUPED)


class Leader:
    """Owns the group that this worker leads: its generation, its ranks and its schedule."""

    def __init__(self, worker: Any, rank: Rank, span_exporter: SpanExporter) -> None:
        self._worker, self._rank, self._span_exporter = worker, rank, span_exporter
        self._one_batch = asyncio.Lock()
        self._generation = 0
        #: The group's last step and its ranks; None if there is no group.
        self._formed: tuple[Step, tuple[str, ...]] | None = None
        self._offers: tuple[object, dict[str, Offer]] = None, {}
        self._faults = 0
        self._rest = self._rest_until = self._ended = 0.0
        self._farewells: set[asyncio.Future[Any]] = set()

    async def run(self, batch: Batch, attempt: Attempt) -> Neighbors | None:
        """None if the batch should go over Dask's comms."""
        asked, faults = time.time(), self._faults
        async with self._one_batch:
            if recorder := self._span_exporter.recorder(batch.limits.trace):
                recorder.since("queue", asked)
            if self._faults != faults:
                # Its caller's list of workers is from before that fault.
                raise Fault(Kind.UNGROUPED, self._worker.address, "queue")
            if time.monotonic() < self._rest_until:
                return None
            try:
                offers = await self._ask_offers(batch, attempt)
                if (fabric := nccl_rule.fabric_for(batch.limits.exchange, offers)) is None:
                    return None
                if not await self._is_formed(batch, attempt):
                    asking = self._everyone("engaged", batch, attempt, lambda _: (batch.ranks,))
                    if any(await asking):
                        return None
                    await self._form(batch, attempt, fabric)
                found = await self._batch(batch, attempt)
            except asyncio.CancelledError:
                self._dissolve()
                raise
            except Fault as fault:
                raise self._failed(fault) from None
            self._rest, self._ended = 0, time.monotonic()
            return found

    async def _is_formed(self, batch: Batch, attempt: Attempt) -> bool:
        """Whether the batch's group is formed. While it is idle, another may take its ranks."""
        if self._formed is None or self._formed[1] != batch.ranks:
            return False
        step, lately = self._formed[0], time.monotonic() - self._ended < ENGAGED / 2
        return lately or all(await self._everyone("member", batch, attempt, lambda _: (step,)))

    def _failed(self, fault: Fault) -> Fault:
        self._dissolve()
        self._faults += 1
        if fault.kind not in _OF_THE_GROUP:
            return fault
        logger.warning("mgknn: NCCL generation %d has ended: %s", self._generation, fault.cause)
        self._rest_until = time.monotonic() + self._rest
        self._rest = min(_LONGEST_REST, 2 * self._rest + 1)
        return replace(fault, kind=Kind.UNGROUPED)

    async def _ask_offers(self, batch: Batch, attempt: Attempt) -> dict[str, Offer]:
        key = batch.ranks, batch.spec.device
        if self._formed is None or self._offers[0] != key:
            offers = await self._everyone("offer", batch, attempt, lambda _: (batch.spec.device,))
            self._offers = key, dict(zip(batch.ranks, offers, strict=True))
        return self._offers[1]

    async def _form(self, batch: Batch, attempt: Attempt, fabric: nccl_rule.Fabric) -> None:
        self._dissolve()
        self._generation += 1
        step = Step(self._worker.address, self._generation, 0, batch.limits)
        invitation = step, await self._rank.new_id(fabric), batch.ranks, fabric
        self._formed = step, batch.ranks
        await self._everyone("join", batch, attempt, lambda _: invitation)

    def _next_step(self, batch: Batch) -> Step:
        assert self._formed is not None
        step, ranks = self._formed
        self._formed = replace(step, number=step.number + 1, limits=batch.limits), ranks
        return self._formed[0]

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
                self._dissolve()

        echoes: list[Fault] = []
        replies = await calls.together(map(ask, batch.ranks))
        if echoes:
            raise echoes[0]
        return replies

    def _dissolve(self) -> None:
        if self._formed is None:
            return
        (step, ranks), self._formed = self._formed, None
        for worker in ranks:
            channel = Channel(self._worker, worker, step.limits, connect=1)
            calls.in_background(channel.call("nccl-leave", step), self._farewells)

    def close(self) -> None:
        for farewell in self._farewells:
            farewell.cancel()
