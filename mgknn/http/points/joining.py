"""Queries that arrive while others like them are searched wait, and go together as the next batch.

So a lone query waits for nothing, and batches grow with the load. Each batch begins after its
queries arrived, and so sees every write that they should.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Hashable
from functools import partial

import msgspec

from mgknn.http import models
from mgknn.http.collections.registry import Registry, Target
from mgknn.http.points import searching

_LARGEST = 256

#: In the order of arrival.
Waiting = dict[asyncio.Future[msgspec.Raw], models.Query]


class Joiner:
    def __init__(self, registry: Registry, observe: Callable[[int], None]) -> None:
        self._registry, self._observe = registry, observe
        self._lanes: dict[Hashable, tuple[Waiting, asyncio.Task[None]]] = {}

    async def answer(self, target: Target, query: models.Query) -> msgspec.Raw:
        lane = target, searching.likeness(query)
        if lane not in self._lanes:
            waiting: Waiting = {}
            self._lanes[lane] = waiting, asyncio.create_task(self._drive(lane, target, waiting))
        waiting = self._lanes[lane][0]
        reply: asyncio.Future[msgspec.Raw] = asyncio.get_running_loop().create_future()
        waiting[reply] = query
        try:
            return await reply
        finally:
            waiting.pop(reply, None)

    async def _drive(self, lane: Hashable, target: Target, waiting: Waiting) -> None:
        try:
            while waiting:
                batch = {
                    reply: waiting.pop(reply) for reply in [*itertools.islice(waiting, _LARGEST)]
                }
                self._observe(len(batch))
                work = asyncio.create_task(self._search(target, batch))
                await asyncio.wait(batch)  # Each is answered, or its client has gone.
                work.cancel()
        finally:
            del self._lanes[lane]

    async def _search(self, target: Target, batch: Waiting) -> None:
        outcomes: list[msgspec.Raw | Exception]
        try:
            work = partial(searching.answer_each, queries=[*batch.values()])
            outcomes = [*await self._registry.read(target, work)]
        except Exception as error:
            outcomes = [error] * len(batch)
        for reply, outcome in zip(batch, outcomes, strict=True):
            if reply.done():
                continue
            if isinstance(outcome, Exception):
                reply.set_exception(outcome)
            else:
                reply.set_result(outcome)
