"""A search by name that has not asked the scheduler what the name stands for."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable

from mgknn.cluster.protocol import calls

#: Seconds after which a call holds its index. The catalog keeps a replaced one for longer.
_HOLD_AFTER = 0.5


class Superseded(Exception):
    """The name no longer stands for the edition that a call began on."""


class Claim:
    """Owns one call's belief that the name still stands for its index, and the hold it may take."""

    def __init__(self, epoch: int, take_hold: Callable[[str, bool], Awaitable[None]]) -> None:
        """``take_hold(hold, vouched)`` raises `Superseded` unless the belief is right."""
        #: The names' epoch in which it was right. None once someone has vouched for it.
        self.epoch: int | None = epoch
        #: What the call has to release, if anything.
        self.hold: str | None = None
        self._take_hold, self._tasks = take_hold, set[asyncio.Future[None]]()
        self._holding: asyncio.Future[None] | None = None
        self._timed = self._ended = self._held = False

    async def secure(self) -> None:
        """For a call that has met with trouble, and may have to wait."""
        await asyncio.shield(self._start())

    def secure_if_long(self) -> None:
        """From the event loop."""
        if not self._timed:
            self._timed = True
            asyncio.get_running_loop().call_later(_HOLD_AFTER, self._start)

    def _start(self) -> asyncio.Future[None]:
        # After one that failed, a worker may have vouched for the name.
        if (last := self._holding) is None or (last.done() and not self._held):
            last = self._holding = calls.in_background(self._secure(), self._tasks)
        return last

    async def _secure(self) -> None:
        # In this order, `end` sees the hold or this sees the end.
        self.hold, self._held = self.hold or uuid.uuid4().hex, False
        if not self._ended:
            await self._take_hold(self.hold, self.epoch is None)
            self.epoch, self._held = None, True

    def end(self) -> str | None:
        """Returns the hold to release."""
        self._ended = True
        return self.hold
