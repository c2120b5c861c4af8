"""Gathering a trace's spans from workers, and its marks from the scheduler's events."""

from __future__ import annotations

import asyncio
import logging
import threading
import uuid
from collections.abc import Coroutine
from typing import Any

from mgknn.cluster.client.link import Link
from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import Attempt
from mgknn.cluster.worker.span_exporter import TOPIC
from mgknn.deadline import Deadline
from mgknn.errors import DeadlineError
from mgknn.timeline import Span
from mgknn.tracing.writer import Writer

logger = logging.getLogger("mgknn")

#: Seconds that the start or the end of a trace waits for a cluster.
PATIENCE = 5.0


class Collector:
    """Owns one trace's subscriptions, one for each scheduler."""

    def __init__(self, writer: Writer) -> None:
        self.id, self._writer = uuid.uuid4().hex, writer
        self._links: dict[str, Link] = {}
        #: One for each scheduler, so that a frozen one holds up no call to another.
        self._locks: dict[str, threading.Lock] = {}
        #: Whose word has come that nothing of theirs is still on its way.
        self._heard: set[str] = set()

    def add(self, span: Span) -> None:
        self._writer.span("this process", span)

    def watch(self, link: Link) -> None:
        with self._locks.setdefault(link.scheduler, threading.Lock()):
            if link.scheduler not in self._links or not self._links[link.scheduler].open:
                self._heard.discard(link.scheduler)
                self._links[link.scheduler] = link
                self._try(link, self._subscribe(link))

    def _try(self, link: Link, work: Coroutine[Any, Any, None]) -> None:
        try:
            link.run(work, Deadline(PATIENCE))
        except Exception as error:
            late = isinstance(error, DeadlineError)
            cause = f"DeadlineError: no answer in {PATIENCE:g} s" if late else repr(error)
            logger.warning("mgknn: the trace may lack events of %s (%s)", link.scheduler, cause)

    def _receive(self, event: tuple[float, Any]) -> None:
        trace, sender, spans, dropped, last = event[1]
        if trace == self.id:
            for span in spans:
                self._writer.span(sender, Span(*span))
            self._writer.drop(dropped)
            if last:
                self._heard.add(sender)

    async def _subscribe(self, link: Link) -> None:
        """Returns once an event has made the round trip."""
        link.node.subscribe_topic(TOPIC, self._receive)
        while link.scheduler not in self._heard:
            await link.node.log_event(TOPIC, (self.id, link.scheduler, (), 0, True))
            await asyncio.sleep(0.01)

    async def _finish(self, link: Link) -> None:
        async def drain(worker: str) -> None:
            try:
                await link.call_worker(
                    worker, Attempt({}, alone=False, connect=0.5), "flush", self.id
                )
                while worker not in self._heard:
                    await asyncio.sleep(0.005)
            except Fault as fault:
                logger.warning("mgknn: the trace may lack the last spans: %s", fault.headline)

        async def marks() -> None:
            for _, event in await link.node.get_events("mgknn"):
                if event["time"] >= self._writer.began:
                    self._writer.mark(event["action"], event["time"], event["message"])

        try:
            await asyncio.gather(marks(), *map(drain, await link.node.nthreads()))
        finally:
            link.node.unsubscribe_topic(TOPIC)

    def close(self) -> None:
        for scheduler, lock in list(self._locks.items()):
            with lock:
                if (link := self._links.get(scheduler)) and link.open:
                    self._try(link, self._finish(link))
