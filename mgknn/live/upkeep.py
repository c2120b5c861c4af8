"""What goes on behind the writes: merging segments, and freeing what old versions used."""

from __future__ import annotations

import copy
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from mgknn.errors import CLOSED
from mgknn.live import changes, history, policy, snapshot
from mgknn.live.host import State
from mgknn.live.writer import Writer, result
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.settings import Limits
from mgknn.storage.versions import Segment, Version, new_name

logger = logging.getLogger("mgknn")

#: Seconds with no commit after which an index is at rest, and between two rounds of tidying.
REST = 1.0


class Upkeep:
    """Owns the merges under way, and the versions that were superseded a moment ago.

    Small merges and large ones run side by side, so that a long one lets no segments pile up.
    """

    def __init__(self, writer: Writer, name: str, limits: Callable[[], Limits]) -> None:
        self._writer, self._host, self._name, self._limits = writer, writer.host, name, limits
        self._lock = threading.Lock()
        #: The names of the segments that each kind of merge has taken, by whether it is small.
        self._merging: dict[bool, set[str]] = {}
        self._compactions = 0
        self._committed_at, self._failed_until = time.monotonic(), {True: 0.0, False: 0.0}
        #: Calls that began on them, and loads of the folder, have one stall timeout to finish.
        self._recent = deque([(self._committed_at, writer.state.version)])
        #: The versions that merges are reading.
        self._sources: list[Version] = []
        self._tidying = self._untidy = False
        # A cycle would keep the rows on their device until the next collection.
        committed = weakref.WeakMethod(self._committed)
        writer.on_commit = lambda old: (committed() or id)(old)
        self.tidy_soon()

    def _committed(self, old: Version | None) -> None:
        if old is not None:
            self._committed_at = time.monotonic()
            self._recent.append((self._committed_at, old))
            self._start_merges()
        self.tidy_soon()

    def _start_merges(self) -> None:
        with self._lock:
            now, version = time.monotonic(), self._writer.state.version
            if self._writer.ended or self._compactions:
                return
            for small in (True, False):
                if small in self._merging or now < self._failed_until[small]:
                    continue
                busy, at_rest = (
                    set().union(*self._merging.values()),
                    now - self._committed_at >= REST,
                )
                if run := policy.next_merge(version, busy, small=small, at_rest=at_rest):
                    self._merging[small] = {segment.name for segment in run}
                    self._host.start("compact", partial(self._merge_behind, run, small))

    def _merge_behind(self, run: Sequence[Segment], small: bool, monitor: Monitor) -> None:
        try:
            self._merge(run, logging.DEBUG if small else logging.INFO, monitor)
        except Exception as error:
            limits = self._limits()
            self._failed_until[small] = time.monotonic() + (REST if small else limits.recovery)
            # On a cluster, the writer may be the last to hear that the index is closed.
            if not (self._writer.ended or CLOSED in str(error)):
                logger.warning(
                    "mgknn: could not compact %s, and will try again: %s", self._name, error
                )
        finally:
            with self._lock:
                del self._merging[small]
        self._start_merges()

    def compact(self, wholly: bool, monitor: Monitor) -> None:
        """Leave one segment with no deleted row, but for what is written meanwhile. Unless
        `wholly`, do only the merges that would be done at rest."""
        with self._alone(monitor):
            version = self._writer.state.version
            if wholly and (len(version.segments) > 1 or version.deleted):
                self._merge(version.segments, logging.INFO, monitor)
            for small in () if wholly else (True, False):
                self._merge_due(small, monitor)

    def finish(self, monitor: Monitor) -> None:
        """Before the writer ends, do the quick merges. Brief writers would let segments pile up."""
        with self._alone(monitor, kinds=(True,)):
            self._merge_due(True, monitor)

    def _merge_due(self, small: bool, monitor: Monitor) -> None:
        busy = set().union(*list(self._merging.values()))
        while run := policy.next_merge(self._writer.state.version, busy, small=small, at_rest=True):
            self._merge(run, logging.DEBUG if small else logging.INFO, monitor)

    @contextmanager
    def _alone(self, monitor: Monitor, kinds: Sequence[bool] = (True, False)) -> Iterator[None]:
        with self._lock:
            self._compactions += 1
        try:
            while not self._take(kinds):
                monitor.step()
                time.sleep(0.005)
            try:
                yield
            finally:
                with self._lock:
                    for small in kinds:
                        del self._merging[small]
        finally:
            with self._lock:
                self._compactions -= 1
            self.tidy_soon()

    def _take(self, kinds: Sequence[bool]) -> bool:
        with self._lock:
            if free := self._merging.keys().isdisjoint(kinds):
                self._merging.update({small: set() for small in kinds})
            return free

    def _merge(self, run: Sequence[Segment], level: int, monitor: Monitor) -> None:
        state, began = self._writer.state, time.monotonic()
        source, version = self._host.snapshot(state), state.version
        dropped = np.concatenate([version.deleted_in(segment) for segment in run])
        span, n_rows = range(run[0].start, run[-1].stop), sum(s.n_rows for s in run) - len(dropped)
        with ExitStack() as drafts, self._reading(version):
            new, rows = None, {}
            if n_rows:
                nbytes = sum(s.nbytes for s in run) * n_rows // (n_rows + len(dropped))
                columns = version.schema.names if version.schema else ()
                blocks = self._while_open(snapshot.blocks(source, span, columns, monitor, n_rows))
                blocks = map(snapshot.without_positions, blocks) if len(span) == n_rows else blocks
                planned = Segment(new_name(), span.start, span.stop, n_rows, nbytes)
                new, held = changes.new_segment(self._host, planned, blocks, drafts, monitor)
                rows[new.name] = held
                if nbytes > policy.SMALL_BYTES:
                    changes.sort_ids(self._host, new, held, version.schema, monitor)

            def step(state: State) -> State | None:
                after = history.merged(state.version, run, new, dropped)
                return state.advanced(after, rows) if after else None

            committed = self._writer.submit(step)
            # Its files are spared for as long as it may commit them, whoever stops waiting.
            spared = drafts.pop_all()
            committed.add_done_callback(lambda _: spared.close())
        result(committed, monitor)
        facts = len(run), self._name, n_rows, len(dropped), time.monotonic() - began
        logger.log(level, "mgknn: compacted %d segments of %s: %d rows, %d dropped, %.2f s", *facts)

    @contextmanager
    def _reading(self, version: Version) -> Iterator[None]:
        self._sources.append(version)
        try:
            yield
        finally:
            self._sources.remove(version)

    def _while_open(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            if ended := self._writer.ended:
                raise copy.copy(ended)
            yield block

    def tidy_soon(self) -> None:
        with self._lock:
            self._untidy = True
            if not (self._tidying or self._writer.ended):
                self._tidying = True
                self._host.start("tidy", self._tidy, REST)

    def _tidy(self, monitor: Monitor) -> None:
        """It runs again for as long as there is something to wait for."""
        self._untidy, more = False, True
        try:
            if not self._writer.ended:
                self._start_merges()
                now, limits = time.monotonic(), self._limits()
                while self._recent and now - self._recent[0][0] > limits.stall:
                    self._recent.popleft()
                # In this order, a version that is superseded meanwhile is in one of the two.
                kept = [*self._writer.needed, *(version for _, version in list(self._recent))]
                kept += self._sources
                more = self._host.tidy(kept, monitor) or bool(self._recent or self._merging)
                more = more or now < max(*self._failed_until.values(), self._committed_at + REST)
        except Exception as error:
            if not self._writer.ended:
                logger.warning(
                    "mgknn: could not tidy %s, and will try again: %s", self._name, error
                )
        finally:
            with self._lock:
                self._tidying = False
        if more or self._untidy:
            self.tidy_soon()
