"""Finding groups that could help with a task's queries. Dask has placed it by its data alone."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Sequence
from typing import Any

from mgknn.cluster.client import retry
from mgknn.cluster.client.link import Link
from mgknn.cluster.protocol import calls, dask_internals
from mgknn.cluster.protocol.messages import Attempt, Group
from mgknn.deadline import Deadline

#: So many groups are asked first; and if one of them is idle, up to so many more.
_FIRST, _THEN = 2, 16
#: Seconds that their answers are waited for, and for which "none is idle" is believed.
_PATIENCE, _BELIEVED = 0.02, 0.1


class IdleGroups:
    """Owns one worker's questions to the others, and the last answer."""

    def __init__(self, link: Link) -> None:
        self._link, self._random = link, random.Random()
        self._questions: set[asyncio.Future[Any]] = set()
        self._none_at = -math.inf

    def idle(self, groups: Sequence[Group], may_wait: bool, deadline: Deadline) -> list[Group]:
        """Some of those whose workers have no task.

        Unless it `may_wait`, as its own device has work, a recent "none" serves once more.
        """
        asked = self._random.sample(groups, min(len(groups), _FIRST + _THEN))
        if may_wait or time.monotonic() - self._none_at > _BELIEVED:
            return self._link.run(self._find(asked), deadline)
        loop = dask_internals.event_loop(self._link.node)
        loop.call_soon_threadsafe(lambda: calls.in_background(self._find(asked), self._questions))
        return []

    async def _find(self, groups: Sequence[Group]) -> list[Group]:
        if (idle := await self._ask(groups[:_FIRST])) and groups[_FIRST:]:
            idle += await self._ask(groups[_FIRST:])
        self._none_at = -math.inf if idle else time.monotonic()
        return idle

    async def _ask(self, groups: Sequence[Group]) -> list[Group]:
        """A late answer counts as no. It is not cut short, which would close its connection."""
        attempt = Attempt({}, alone=False, connect=retry.FIRST_CONNECT)
        asking = (self._link.call_worker(min(group), attempt, "idle") for group in groups)
        answers = [calls.in_background(each, self._questions) for each in asking]
        done, _ = await asyncio.wait(answers, timeout=_PATIENCE)
        return [
            group
            for group, answer in zip(groups, answers, strict=True)
            if answer in done and not answer.exception() and answer.result()
        ]
