"""Which groups a task's queries go to: its worker's own, and any others that have no task.

Dask places a block by its data and knows nothing of the devices, so some workers get too many.
Their blocks therefore take turns on their own group, and look for help while they wait.
"""

from __future__ import annotations

import asyncio
import math
import random
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from mgknn.cluster.client import retry
from mgknn.cluster.client.link import Link
from mgknn.cluster.protocol import calls, dask_internals
from mgknn.cluster.protocol.messages import Attempt, Group
from mgknn.deadline import Deadline

#: So many groups are asked first; and if one of them is idle, up to so many more.
_FIRST, _THEN = 2, 16
#: Seconds between two rounds of asking, and after which their answers are not believed.
_INTERVAL, _BELIEVED = 0.02, 0.1


class IdleGroups:
    """Owns one worker's questions to the other groups, and what they last answered."""

    def __init__(self, link: Link) -> None:
        self.link, self._random = link, random.Random()
        self._questions: set[asyncio.Future[Any]] = set()
        self._unanswered: set[str] = set()
        self._asked = self._answered = -math.inf
        self._idle: list[Group] = []

    def among(self, groups: Sequence[Group], deadline: Deadline) -> list[Group]:
        """Some of those whose workers have no task. It waits only if it knows nothing recent."""
        if (now := time.monotonic()) - self._asked >= _INTERVAL:
            self._asked = now
            some = self._random.sample(groups, min(len(groups), _FIRST + _THEN))
            if now - self._answered > _BELIEVED:
                self.link.run(self._find(some), deadline)
            else:
                dask_internals.event_loop(self.link.node).call_soon_threadsafe(
                    lambda: calls.in_background(self._find(some), self._questions)
                )
        recent = time.monotonic() - self._answered <= _BELIEVED
        return [group for group in self._idle if recent and group in groups]

    async def _find(self, groups: Sequence[Group]) -> None:
        if (idle := await self._ask(groups[:_FIRST])) and groups[_FIRST:]:
            idle += await self._ask(groups[_FIRST:])
        self._idle, self._answered = idle, time.monotonic()

    async def _ask(self, groups: Sequence[Group]) -> list[Group]:
        """A late answer counts as no. It is not cut short, which would close its connection."""
        answers = [calls.in_background(self._is_idle(min(g)), self._questions) for g in groups]
        done, _ = await asyncio.wait(answers, timeout=_INTERVAL)
        return [
            group
            for group, answer in zip(groups, answers, strict=True)
            if answer in done and not answer.exception() and answer.result()
        ]

    async def _is_idle(self, worker: str) -> bool:
        """A frozen worker is not asked again and again, which would use up the connections."""
        if worker in self._unanswered:
            return False
        self._unanswered.add(worker)
        try:
            attempt = Attempt({}, alone=False, connect=retry.FIRST_CONNECT)
            return bool(await self.link.call_worker(worker, attempt, "idle"))
        finally:
            self._unanswered.remove(worker)


class BlockTurn:
    """Owns one block's turn on its worker's own group, once it has it. Leaving gives it up."""

    def __init__(self, lock: threading.Lock, idle: IdleGroups, deadline: Deadline) -> None:
        """The blocks of one lazy result share the `lock`."""
        self._lock, self._idle, self._deadline, self.held = lock, idle, deadline, False

    def groups(self, own: Group, others: Sequence[Group]) -> list[Group]:
        """Waits until there is one. Whoever has the turn is in a search, which ends."""
        patience = 0.0
        while True:
            with self._idle.link.waiting():
                self.held = self.held or self._lock.acquire(timeout=patience)
            if found := [own] * self.held + self._idle.among(others, self._deadline):
                return found
            patience = _INTERVAL
            self._deadline.step()

    def give_up(self) -> None:
        if self.held:
            self.held = False
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.give_up()
