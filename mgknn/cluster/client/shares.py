"""How the queries of one call are shared among groups. Pure: no clock, no I/O.

A group takes its next batch when it has room for one, so a slow group takes fewer. Its batches
begin small, since it is idle until the first has arrived, and its speed is not known. They end
small too, so that all the groups finish together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mgknn.cluster.protocol.messages import Group

#: Most batches of one call that are under way, in all.
_MOST_IN_FLIGHT = 128
#: The part of what a group has yet to do that it takes at once.
_BITE = 0.6


@dataclass(frozen=True)
class Sizes:
    """Queries in a batch: the fewest that are worth sending, and the most that fit."""

    least: int
    most: int
    #: Whether a batch has to travel before its search can begin.
    travels: bool = True
    #: Queries that may be under way at once; or, if they are more, those answered in `seconds`.
    #: Beyond that, a slow link could hold a batch up until its worker seems to be silent.
    window: float = math.inf
    seconds: float = math.inf
    #: Queries that a lone group gets as a last batch of their own.
    last: int = 0


@dataclass
class _Taker:
    """Owns the counts of what one group has been given, and has answered."""

    batches: int = 0
    taken: int = 0
    done: int = 0
    #: The seconds in which it did that, and when it began on what it has now.
    busy: float = 0.0
    since: float = 0.0

    @property
    def speed(self) -> float:
        """Queries a second, or 0 if that is not known yet."""
        return self.done / max(self.busy, 1e-6)


class Shares:
    """Owns the count of one call's queries that each group has taken and answered."""

    def __init__(self, total: int, now: float) -> None:
        self._began = now
        self.total, self.sent, self.answered, self._in_flight = total, 0, 0, 0
        self._takers: defaultdict[tuple[str, ...], _Taker] = defaultdict(_Taker)

    def next_batch(
        self, groups: Sequence[Group], sizes: Sizes, now: float
    ) -> tuple[Group, range] | None:
        """None if every group has enough for now. Ties go to the earlier group."""
        if self.sent == self.total or self._in_flight >= _MOST_IN_FLIGHT:
            return None
        recent = (
            self.answered * sizes.seconds / max(now - self._began, 1e-6) if self.answered else 0
        )
        window = max(sizes.window, recent)
        if self._in_flight and self.sent - self.answered + sizes.least > window:
            return None
        takers = [self._takers[tuple(group)] for group in groups]
        offers = zip(groups, takers, self._dues(takers, now), strict=True)
        for group, taker, due in sorted(offers, key=lambda offer: offer[1].batches):
            # One travels while another is searched; among several workers, a third is merged.
            if not taker.batches or (due > 0 and taker.batches < 2 + (len(group) > 1)):
                size = _BITE * due if len(groups) > 1 else self.total - self.sent - sizes.last
                if sizes.travels or len(groups) > 1:
                    # One link feeds them all, so with more groups their batches grow more slowly.
                    size = min(size, sizes.least + taker.taken * max(0.5, 4 / len(groups)))
                size = min(size, window / (2 * len(groups)), window - self.sent + self.answered)
                return group, self._take(taker, max(int(size), sizes.least), sizes, now)
        return None

    def _dues(self, takers: Sequence[_Taker], now: float) -> list[float]:
        """How many more queries each would have to take, for all to finish together."""
        known = [taker.speed for taker in takers if taker.done] or [1.0]
        # One that has yet to answer is taken to be as slow as the slowest that has.
        speeds = [taker.speed or min(known) for taker in takers]
        left = [
            max(0.0, taker.taken - taker.done - taker.speed * (now - taker.since))
            for taker in takers
        ]
        seconds = (self.total - self.sent + sum(left)) / sum(speeds)
        return [speed * seconds - has for speed, has in zip(speeds, left, strict=True)]

    def _take(self, taker: _Taker, size: int, sizes: Sizes, now: float) -> range:
        unsent = self.total - self.sent
        size = min(sizes.most, unsent if unsent < size + sizes.least // 2 else size)
        taker.since = taker.since if taker.batches else now
        taker.batches, taker.taken = taker.batches + 1, taker.taken + size
        self.sent, self._in_flight = self.sent + size, self._in_flight + 1
        return range(self.sent - size, self.sent)

    def finish(self, group: Group, queries: range, now: float) -> None:
        """The batch that was given to `group` has been answered, by whichever workers."""
        taker = self._takers[tuple(group)]
        taker.batches, taker.done = taker.batches - 1, taker.done + len(queries)
        taker.busy, taker.since = taker.busy + now - taker.since, now
        self.answered, self._in_flight = self.answered + len(queries), self._in_flight - 1
