"""A caller's copy of an index's route, and the retries of each request that follows it."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from mgknn.cluster.client import retry
from mgknn.cluster.client.link import Link
from mgknn.cluster.client.retry import History
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.faults import PAUSE, Fault, Kind
from mgknn.cluster.protocol.messages import Attempt, Group, Route
from mgknn.cluster.protocol.spec import Spec
from mgknn.settings import Limits

T = TypeVar("T")

#: Seconds for which a route is trusted where no worker can refuse it.
FRESH = 1.0
_BLAMELESS = (Kind.UNGROUPED, Kind.SHARED, Kind.BUSY)


@dataclass(frozen=True)
class Routing:
    """Where one request may go. It owns nothing."""

    shards: Sequence[int]
    limits: Limits
    #: Whether it goes to the workers that are to have the shards, rather than those that do.
    storing: bool = False
    #: For a search: the groups to try, best first.
    groups: Callable[[Route], Iterable[Group]] | None = None
    #: Awaited before it is tried again, or waits.
    before_retry: Callable[[], Awaitable[None]] | None = None


class Router:
    """Owns the route, and keeps it until a worker refuses it. Searches spare the scheduler."""

    def __init__(self, link: Link, spec: Spec) -> None:
        self.link, self.spec = link, spec
        self.route: Route | None = None
        self._fetched = -math.inf
        self._fetching: set[asyncio.Future[Route]] = set()

    def forget(self) -> None:
        self.route = None

    def cached(self, *, searching: bool = True) -> Route | None:
        """A relayed call cannot tell a worker that is gone from one that is slow to answer."""
        route, recent = self.route, time.monotonic() - self._fetched < FRESH
        if searching:
            return route if route and route.groups and (recent or not self.link.relaying) else None
        return route if recent else None

    async def fetch(self, news: Fault | None = None) -> Route:
        """`news` is of an attempt that failed. Callers with none share one call."""
        return await (self._ask(news) if news else asyncio.shield(self._shared_fetch()))

    def _shared_fetch(self) -> asyncio.Future[Route]:
        under_way = next((each for each in self._fetching if not each.done()), None)
        return under_way or calls.in_background(self._ask(None), self._fetching)

    async def _ask(self, news: Fault | None) -> Route:
        asked = time.monotonic()
        route: Route = await self.link.call_catalog("route", self.spec.id, news)
        if asked > self._fetched:
            self.route, self._fetched = route, asked
        return route

    def has_dropped(self, version: float, worker: str) -> bool:
        """For a worker that is slow to take a call on. If dead or frozen, it cannot refuse."""
        if time.monotonic() - self._fetched >= FRESH:
            self._shared_fetch()
        route = self.route
        return route is not None and route.version > version and worker not in route.workers

    async def retrying(
        self, routing: Routing, try_once: Callable[[Attempt, Route, History], Awaitable[T]]
    ) -> T:
        """Carries out what `retry.decide` decides."""
        history, limits, news = History(), routing.limits, None
        route = None if routing.storing else self.cached(searching=routing.groups is not None)
        while True:
            began = time.monotonic()
            route = route or await self.fetch(news)
            step, news = self._decide(routing, route, history), None
            if isinstance(step, Attempt):
                try:
                    return await try_once(step, route, history)
                except Fault as fault:
                    news = fault.located("")
            if routing.before_retry:
                await routing.before_retry()
            if isinstance(step, Exception):
                raise step
            if news and news.kind is Kind.REFUSED:
                raise ValueError(f"Worker {news.worker}: {news.detail}")
            if news and news.kind in (Kind.REROUTED, Kind.RENAMED):
                later = self.route if self.route and self.route.version > route.version else None
                history, news, route = history.after_wait(0, limits), None, later
                continue
            route = None
            if news is None or news.kind in _BLAMELESS:
                # The pause lets word of any culprit reach the catalog first.
                await asyncio.sleep(PAUSE)
                history = history.after_wait(time.monotonic() - began, limits)
                history = replace(history, last=news or history.last)
                news = None if news and news.kind is Kind.BUSY else news
                continue
            repeated = history.last == news
            await asyncio.sleep(PAUSE * repeated)
            history = history.after_fault(news, time.monotonic() - began, limits)
            news = None if repeated else news

    def _decide(
        self, routing: Routing, route: Route, history: History
    ) -> Attempt | Exception | None:
        workers, missing = (
            (route.planned, {}) if routing.storing else (route.holders, route.missing)
        )
        choices = ((shard, workers[shard]) for shard in routing.shards)
        groups = routing.groups(route) if routing.groups else ()
        return retry.decide(
            history, choices, missing, len(route.workers), self.spec, routing.limits, groups
        )
