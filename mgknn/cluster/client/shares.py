"""How the queries of one call are shared among groups. No clock, no I/O.

A group takes its next batch when it has room for one, so a slow group takes fewer. Its batches
begin small, since it is idle until the first has arrived, and its speed is not known. They end
small too, so that all the groups finish together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from mgknn import settings
from mgknn.cluster.protocol import costs, messages
from mgknn.cluster.protocol.messages import Batch, Group, Route

#: Most queries in one batch, unless the rows have to be brought to a GPU for each.
BATCH = 16384
#: Bytes of queries and results: that are always worth a batch, and that may be under way before
#: anything is known of the link.
_LEAST_BYTES, _FIRST_WINDOW_BYTES = 2**21, 2**24
#: A batch of more bytes than this holds up small queries as it travels. But a GPU needs so many
#: queries for its full speed.
_USUAL_BYTES, _FULL_SPEED = 12 * 2**20, 4096
#: Most batches of one call that are under way, in all.
_MOST_IN_FLIGHT = 128
#: The part of what a group has yet to do that it takes at once.
_SHARE_AT_ONCE = 0.6
#: So many batches for each group are enough for all to finish together.
_ENOUGH = 16


@dataclass(frozen=True)
class Sizes:
    """Queries in a batch: the fewest that are worth sending, and the most that fit."""

    least: int
    most: int
    #: Whether even a lone group gets a small batch first, since it is idle while that travels.
    begins_small: bool = True
    #: Queries that may be under way at once; or, if they are more, those answered in `seconds`.
    #: Beyond that, a slow link could hold a batch up until its worker seems to be silent.
    window: float = math.inf
    seconds: float = math.inf
    #: Queries that a lone group gets as a last batch of their own.
    last: int = 0


def batch_sizes(route: Route, whole: Batch, groups: Sequence[Group], here: str | None) -> Sizes:
    """For sharing the `whole` among these groups, from the worker `here` or from a client."""
    if route.streams:
        # As many as a GPU takes in one pass over the rows.
        each = whole.query_bytes + 4 * whole.reply_bytes
        most = max(1, settings.size("scratch") // 4 // each)
        return Sizes(max(1, min(most, -(-len(whole.queries) // len(groups)))), most)
    each, width = whole.query_bytes + whole.reply_bytes, max(1, len(groups[0]))
    fitting = messages.MESSAGE_BYTES // max(whole.query_bytes, whole.reply_bytes)
    most = max(1, min(BATCH, fitting, max(_USUAL_BYTES // each, _FULL_SPEED)))
    worth = partial(costs.least_batch, whole.searched, route.device)
    # A batch should last while the caller feeds all the groups, if that leaves enough batches.
    coarsest = len(whole.queries) // (_ENOUGH * len(groups))
    least = max(worth(width), min(worth(width * len(groups)), coarsest))
    least = min(least, most, 1 + _LEAST_BYTES // each)
    if len(groups) == 1 and [*groups[0]] == [here]:
        return Sizes(least, most, begins_small=False)
    # A task's own group is kept busy by other blocks, and each batch costs it a pass over its rows.
    begins_small = here not in groups[0] and not isinstance(whole.queries, range)
    return Sizes(least, most, begins_small, _FIRST_WINDOW_BYTES / each, whole.limits.stall / 4)


@dataclass
class _Tally:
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
        self._tallies: defaultdict[tuple[str, ...], _Tally] = defaultdict(_Tally)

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
        tallies = [self._tallies[tuple(group)] for group in groups]
        offers = zip(groups, tallies, self._dues(tallies, now), strict=True)
        for group, tally, due in sorted(offers, key=lambda offer: offer[1].batches):
            # One travels while another is searched; among several workers, a third is merged.
            if not tally.batches or (due > 0 and tally.batches < 2 + (len(group) > 1)):
                unsent = self.total - self.sent
                alone = unsent - sizes.last if unsent > sizes.last else unsent
                size = _SHARE_AT_ONCE * due if len(groups) > 1 else alone
                if sizes.begins_small or len(groups) > 1:
                    # One link feeds them all, so with more groups their batches grow more slowly.
                    grown = sizes.least + tally.taken * max(0.5, 4 / len(groups))
                    size = min(size, grown, window / (2 * len(groups)))
                size = min(size, window - self.sent + self.answered)
                return group, self._take(tally, max(int(size), sizes.least), sizes, now)
        return None

    def _dues(self, tallies: Sequence[_Tally], now: float) -> list[float]:
        """How many more queries each would have to take, for all to finish together."""
        known = [tally.speed for tally in tallies if tally.done] or [1.0]
        # One that has yet to answer is taken to be as slow as the slowest that has.
        speeds = [tally.speed or min(known) for tally in tallies]
        left = [
            max(0.0, tally.taken - tally.done - tally.speed * (now - tally.since))
            for tally in tallies
        ]
        seconds = (self.total - self.sent + sum(left)) / sum(speeds)
        return [speed * seconds - has for speed, has in zip(speeds, left, strict=True)]

    def _take(self, tally: _Tally, size: int, sizes: Sizes, now: float) -> range:
        unsent = self.total - self.sent
        size = min(sizes.most, unsent if unsent < size + sizes.least // 2 else size)
        tally.since = tally.since if tally.batches else now
        tally.batches, tally.taken = tally.batches + 1, tally.taken + size
        self.sent, self._in_flight = self.sent + size, self._in_flight + 1
        return range(self.sent - size, self.sent)

    def finish(self, group: Group, queries: range, now: float) -> None:
        """The batch that was given to `group` has been answered, by whichever workers."""
        tally = self._tallies[tuple(group)]
        tally.batches, tally.done = tally.batches - 1, tally.done + len(queries)
        tally.busy, tally.since = tally.busy + now - tally.since, now
        self.answered, self._in_flight = self.answered + len(queries), self._in_flight - 1
