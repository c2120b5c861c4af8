"""Who goes next on a worker: fair shares among callers, and turns on a GPU."""

from __future__ import annotations

import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """Owns the waiting jobs. The caller that has had least time goes next. Safe from any thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[str, deque[T]] = {}
        #: For each caller with a job waiting or running: how many, and the seconds that it has had.
        self._jobs: dict[str, int] = {}
        self._seconds: dict[str, float] = {}
        self._closed = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, caller: str, job: T) -> None:
        with self._changed:
            # A newcomer starts level with the others: it is owed nothing for having been away.
            self._seconds.setdefault(caller, min(self._seconds.values(), default=0.0))
            self._jobs[caller] = self._jobs.get(caller, 0) + 1
            self._waiting.setdefault(caller, deque()).append(job)
            self._changed.notify()

    def get(self) -> T | None:
        """Waits for a job, which `done` must follow. None once the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return None
            caller = min(self._waiting, key=self._seconds.__getitem__)
            job = (jobs := self._waiting.pop(caller)).popleft()
            if jobs:
                self._waiting[caller] = jobs  # At the end, which breaks ties.
            return job

    def done(self, caller: str, seconds: float) -> None:
        with self._changed:
            self._jobs[caller] -= 1
            self._seconds[caller] += seconds
            if not self._jobs[caller]:
                del self._jobs[caller], self._seconds[caller]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class Turns:
    """Owns the line of threads that want a device which serves one at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()

    @property
    def contended(self) -> bool:
        return len(self._line) > 1

    def take(self) -> None:
        """The wait is bounded, since a holder that stalls has its worker replaced."""
        with self._changed:
            self._line.append(me := threading.get_ident())
            self._changed.wait_for(lambda: self._line[0] == me)

    def give_up(self) -> None:
        with self._changed:
            self._line.popleft()
            self._changed.notify_all()
