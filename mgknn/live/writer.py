"""An index's one writer: it puts the writes in order, and commits those that wait together."""

from __future__ import annotations

import copy
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from mgknn.errors import ClusterError
from mgknn.live import changes, history
from mgknn.live.host import Host, State
from mgknn.live.writes import Receipt, Write
from mgknn.search.monitor import Monitor
from mgknn.storage.epochs import Ousted
from mgknn.storage.versions import Version

T = TypeVar("T")

#: Receipts that are remembered for writes that are sent again.
_MOST_RECEIPTS = 2**16

#: Makes the next state of the present one, or None if there is nothing to commit.
Step: TypeAlias = Callable[[State], "State | None"]


def result(future: Future[T], monitor: Monitor) -> T:
    """If the monitor ends the wait, work that has not begun never does."""
    try:
        while not wait([future], timeout=0.02).done:
            monitor.step()
        return future.result()
    finally:
        future.cancel()


class Writer:
    """Owns the present state, the queue of writes, and their receipts. Safe from any thread.

    A write first becomes durable, then visible in `state`, and only then returns.
    """

    def __init__(self, host: Host, state: State) -> None:
        self.host, self.state = host, state
        #: Called with the version that a commit has superseded, or with None after a failure.
        self.on_commit: Callable[[Version | None], object] = id
        #: Why it takes no more writes.
        self.ended: Exception | None = None
        self._queue: deque[tuple[Write | Step, Future[Any]]] = deque()
        self._lock, self._idle = threading.Lock(), True
        #: By stamp, the commits that failed but may yet prove to have been made.
        self._in_doubt: dict[str, State] = {}
        self._receipts: OrderedDict[str, Receipt] = OrderedDict()
        self._forgotten = state.version.forgotten
        self._note_receipts(state.version)

    @property
    def needed(self) -> list[Version]:
        """The present version, and those that may turn out to follow it."""
        # In this order, one that is committed meanwhile is among them.
        in_doubt = [state.version for state in list(self._in_doubt.values())]
        return [self.state.version, *in_doubt]

    def submit(self, work: Write | Step) -> Future[Any]:
        """A write gives its `Receipt`."""
        future: Future[Any] = Future()
        with self._lock:
            if self.ended:
                raise copy.copy(self.ended)
            self._queue.append((work, future))
            if self._idle:
                self.host.start("commit", self._drain)
                self._idle = False
        return future

    def end(self, why: Exception) -> None:
        """The commit under way goes on. The writes that wait get the error."""
        with self._lock:
            self.ended = self.ended or why
            waiting, self._queue = self._queue, deque()
        for _, future in waiting:
            if future.set_running_or_notify_cancel():
                future.set_exception(why)

    def _drain(self, monitor: Monitor) -> None:
        while group := self._next_group():
            try:
                outcomes = self._apply([work for work, _ in group], monitor)
            except BaseException as error:
                if isinstance(error, Ousted):
                    self.end(error)
                outcomes = [error] * len(group)
                self.on_commit(None)
            for (_, future), outcome in zip(group, outcomes, strict=True):
                failed = isinstance(outcome, BaseException)
                (future.set_exception if failed else future.set_result)(outcome)

    def _next_group(self) -> list[tuple[Write | Step, Future[Any]]]:
        while True:
            with self._lock:
                if not self._queue:
                    self._idle = True
                    return []
                works = [work for work, _ in self._queue]
                step = next((i for i, w in enumerate(works) if not isinstance(w, Write)), None)
                count = max(1, changes.independent(works[:step]))  # type: ignore[arg-type]
                taken = [self._queue.popleft() for _ in range(count)]
            if group := [each for each in taken if each[1].set_running_or_notify_cancel()]:
                return group

    def _apply(self, works: list[Any], monitor: Monitor) -> list[Any]:
        if self._in_doubt:
            # A commit of nothing settles it, and each failure then leaves no more rows behind.
            nothing = self.state.advanced(history.following(self.state.version), {})
            self._commit(next(islice(self._in_doubt.values(), 1, None), nothing), monitor)
        with ExitStack() as drafts:
            if isinstance(works[0], Write):
                state, outcomes = self._planned(works, drafts, monitor)
            else:
                state, outcomes = works[0](self.state), [None]
            if state is not None:
                self._commit(state, monitor)
        return outcomes

    def _planned(
        self, writes: list[Write], drafts: ExitStack, monitor: Monitor
    ) -> tuple[State | None, list[Any]]:
        plan, outcomes = changes.Changes(self.host, self.state, drafts, monitor), list[Any]()
        for write in writes:
            if (known := self._receipts.get(write.token) or plan.receipts.get(write.token)) is None:
                try:
                    self._check_is_new(write)
                    plan.add(write)
                except (ValueError, TypeError, ClusterError) as error:
                    if isinstance(error, Ousted):
                        raise
                    outcomes.append(error)
                    continue
            outcomes.append(known or plan.receipts[write.token])
        return plan.finish() if plan.receipts else None, outcomes

    def _check_is_new(self, write: Write) -> None:
        if write.after is not None and write.after < self._forgotten:
            raise ClusterError(
                "The index's writer changed while this write was under way, and it is no longer "
                "known whether the write took effect. If it did, it did so whole."
            )

    def _commit(self, state: State, monitor: Monitor) -> None:
        """An earlier attempt may turn out to have come first."""
        self._in_doubt[state.version.stamp] = state
        winner = self._in_doubt[self.host.commit(state, monitor)]
        old, self.state, self._in_doubt = self.state.version, winner, {}
        self._note_receipts(winner.version)
        self.on_commit(old)

    def _note_receipts(self, version: Version) -> None:
        for token in sorted(
            (t for t in version.receipts if t not in self._receipts),
            key=version.receipts.__getitem__,
        ):
            self._receipts[token] = Receipt(*version.receipts[token])
        while len(self._receipts) > _MOST_RECEIPTS:
            self._forgotten = self._receipts.popitem(last=False)[1].serial
