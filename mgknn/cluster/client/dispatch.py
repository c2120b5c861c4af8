"""A search on a cluster, from its caller's side: batches out to the groups, and results back."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mgknn.arrays import Array, all_finite
from mgknn.cluster.client.claim import Claim
from mgknn.cluster.client.nccl_choice import NcclChoice
from mgknn.cluster.client.pending import Pending
from mgknn.cluster.client.retry import History
from mgknn.cluster.client.router import Router, Routing
from mgknn.cluster.client.shares import Shares, Sizes, batch_sizes
from mgknn.cluster.client.work_sharing import BlockTurn, IdleGroups
from mgknn.cluster.protocol import costs
from mgknn.cluster.protocol.batching import Batcher
from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import Answer, Attempt, Batch, Group, Route
from mgknn.deadline import Deadline

#: Values that are shown finite at a time, between two looks at the batches under way.
_CHECKED_AT_ONCE = 2**19


@dataclass(frozen=True)
class Call:
    """One search, before it is cut into batches. It owns nothing."""

    whole: Batch
    #: Shared with the other blocks, if it is one of a lazy result.
    turn: threading.Lock
    claim: Claim | None = None
    #: Called if the queries, which nobody has checked, prove not to be finite. It raises.
    refuse: Callable[[], None] | None = None


class Dispatcher:
    """Owns the batches that one process has under way for one index."""

    def __init__(self, router: Router) -> None:
        self.router, self._link, self._spec = router, router.link, router.spec
        #: Decides which group gets this process's small queries, so that processes spread out.
        self._home = secrets.randbits(48)
        self._rotation = itertools.count(self._home)
        self._load: Counter[tuple[str, ...]] = Counter()
        #: Joins the small queries of a client's threads, which spares each a round trip of its own.
        self._batcher = Batcher(self._send)
        self._nccl = NcclChoice()
        self._idle = IdleGroups(self._link)

    def search(self, call: Call, deadline: Deadline) -> Any:
        whole = call.whole
        try:
            if whole.joinable or whole.has_table:
                return self._small(call, deadline)
            with closing(self._answers(call, deadline)) as answers:
                return whole.query_type.gather(answers, len(whole.queries))
        finally:
            self._nccl.call_ended()

    def _route(self, deadline: Deadline) -> Route:
        return self.router.cached() or self._link.run(self.router.fetch(), deadline)

    def _small(self, call: Call, deadline: Deadline) -> Any:
        """As one batch. Sharing it out would take as long as searching it."""
        if call.refuse and not all_finite(call.whole.queries):
            call.refuse()
        group = self._groups(self._route(deadline), call)[0]
        return self._link.run(self._retrying(call, call.whole, group), deadline)

    def _answers(self, call: Call, deadline: Deadline) -> Generator[tuple[int, Any], None, None]:
        """Each batch's first query and its result, as they come."""
        queries, checks, checked = call.whole.queries, _checks(call), 0
        pending: Pending[tuple[Group, range], Any] = Pending(self._link, deadline)
        with pending, BlockTurn(call.turn, self._idle, deadline) as turn:
            route, shares = self._route(deadline), Shares(len(queries), time.monotonic())
            while shares.answered < shares.total:
                if shares.sent < shares.total:
                    groups, sizes = self._offer(route := self.router.route or route, call, turn)
                elif sizes.last and sum(self._link.worker in g for g, _ in pending.labels) < 2:
                    turn.give_up()
                while given := shares.next_batch(groups, sizes, time.monotonic()):
                    group, some = given
                    while checked < some.stop:
                        checked = next(checks)
                    part, rest = queries[some.start : some.stop], shares.total - some.stop
                    batch = replace(call.whole, queries=part, remaining=rest)
                    pending.start(given, self._retrying(call, batch, group))
                while checked < shares.total and not pending.any_finished:
                    checked = next(checks)
                (group, some), found = pending.finished()
                shares.finish(group, some, time.monotonic())
                deadline.progress(shares.answered, shares.total)
                yield some.start, found

    def _offer(self, route: Route, call: Call, turn: BlockTurn) -> tuple[Sequence[Group], Sizes]:
        """Who may take the next batches, and how large."""
        own, *others = groups = self._groups(route, call)
        if (here := self._link.worker) in own and others:
            large = len(call.whole.queries) >= 2 * batch_sizes(route, call.whole, [own], here).least
            groups = turn.groups(own, others) if large else [own]
        sizes = batch_sizes(route, call.whole, groups, here)
        # The turn passes on while a last batch keeps the device busy. In a larger group the other
        # workers' blocks do that, so there is no such batch, and the turn is kept to the end.
        if turn.held and len(own) == 1:
            last = max(sizes.least, min(len(call.whole.queries), sizes.most) // 3)
            sizes = replace(sizes, last=last)
        return groups, sizes

    def _groups(self, route: Route, call: Call) -> Sequence[Group]:
        """Those to share the call among, best first."""
        groups, count, widest = route.groups, len(call.whole.queries), route.widest
        if len(groups) < 2:
            return groups or [{}]
        if widest and costs.worth_spreading(self._spec, route.device, count, len(widest)):
            return [widest]
        here = self._link.worker
        own = next((group for group in groups if here in group), None) if here else None
        if call.whole.small:
            return [own or groups[self._home % len(groups)]]
        return self._by_load(groups, own)

    def _by_load(self, groups: Sequence[Group], first: Group | None) -> list[Group]:
        start = self._home % max(1, len(groups))
        rotated = [*groups[start:], *groups[:start]]
        return sorted(rotated, key=lambda group: (group != first, self._load[tuple(group)]))

    async def _retrying(self, call: Call, batch: Batch, group: Group) -> Any:
        def groups(route: Route) -> Iterator[Group]:
            if group == route.widest or group in route.groups:
                yield group
            yield from self._by_load(route.groups, None)

        secure = call.claim.secure if call.claim else None
        routing = Routing(
            range(self._spec.n_shards), batch.limits, groups=groups, before_retry=secure
        )
        return await self.router.retrying(routing, partial(self._attempt, call.claim, batch))

    async def _attempt(
        self, claim: Claim | None, batch: Batch, attempt: Attempt, route: Route, history: History
    ) -> Any:
        first, key = history.last is None, tuple(attempt.shards_of)
        epoch = claim.epoch if claim else None
        batch = replace(batch, first=first, route=route.version, epoch=epoch)
        if first and (ranks := self._nccl.ranks(batch, attempt.shards_of, route)):
            batch = replace(batch, ranks=ranks, waits=self._nccl.waits(batch))
        if claim and not batch.joinable:
            claim.secure_if_long()
        self._load[key] += 1
        try:
            found = await (self._batcher.join if batch.joinable else self._send)(batch, attempt)
        finally:
            self._load[key] -= 1
            if not self._load[key]:
                del self._load[key]
        if claim:
            claim.epoch = None
        return found

    async def _send(self, batch: Batch, attempt: Attempt) -> Any:
        worker = self._coordinator(batch, attempt.shards_of)
        outdated = partial(self.router.has_dropped, batch.route)
        channel = {"silence": batch.silence, "outdated": outdated}
        try:
            answer: Answer = await self._link.call_worker(
                worker, attempt, "coordinate", batch, attempt, **channel
            )
        except Fault as fault:
            raise fault.located(worker, "search", attempt.shards_of.get(worker, ())) from None
        if answer.declined:
            self._nccl.declined(batch)
        return answer.found

    def _coordinator(self, batch: Batch, group: Group) -> str:
        if batch.ranks:
            return batch.ranks[0]
        workers = sorted(group)
        if batch.joinable:  # One worker joins all callers' small queries.
            return workers[zlib.crc32(self._spec.id.encode()) % len(workers)]
        if (here := self._link.worker) in group and batch.first:
            return str(here)
        return workers[next(self._rotation) % len(workers)]


def _checks(call: Call) -> Iterator[int]:
    """How many of the queries have been shown finite, after each step of doing so."""
    queries: Array = call.whole.queries
    if call.refuse:
        step = max(1, _CHECKED_AT_ONCE // queries.shape[1])
        for start in range(0, len(queries), step):
            if not all_finite(queries[start : start + step]):
                call.refuse()
            yield start + step
    yield len(queries)
