"""The threads that do a worker's share of the work, apart from Dask's own.

A Dask task can therefore wait for a search without taking the thread that the search needs.
"""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from mgknn.cluster.protocol.calls import as_fault
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.ledger import MAX_THREADS, Ledger
from mgknn.search import driver
from mgknn.search.monitor import Monitor
from mgknn.timeline import Recorder, RecordingMonitor

T = TypeVar("T")

#: Each is called with a job's phase as the job starts. Tests and the demo inject faults here.
hooks: list[Callable[[str], None]] = []


class _Dropped(BaseException):
    """Nobody waits for the job any more."""


class _Job(RecordingMonitor):
    def __init__(
        self,
        phase: str,
        function: Callable[[Monitor], Any],
        ledger: Ledger,
        recorder: Recorder | None,
    ) -> None:
        super().__init__(recorder)
        self.phase, self.function, self._ledger = phase, function, ledger
        self.slot = 0
        #: The job's thread may only look at whether it has been cancelled.
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def report(self, setter: Callable[[Any], None], value: object) -> None:
        """From its thread: have the event loop set the outcome, unless nobody waits for it."""
        with suppress(RuntimeError):  # The loop has been closed.
            self.outcome.get_loop().call_soon_threadsafe(self._settle, setter, value)

    def _settle(self, setter: Callable[[Any], None], value: object) -> None:
        if not self.outcome.done():
            setter(value)

    def step(self) -> None:
        if self.outcome.cancelled():
            raise _Dropped
        super().step()
        self._ledger.mark(self.slot, self.phase)

    @contextmanager
    def slow_step(self) -> Iterator[None]:
        self._ledger.mark(self.slot, self.phase, slow=True)
        try:
            yield
        finally:
            self._ledger.mark(self.slot, self.phase)


class Executor:
    def __init__(self, count: int, ledger: Ledger, first: int = 1) -> None:
        self._ledger = ledger
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._jobs: set[_Job] = set()
        #: Set for good once the CUDA context is ruined.
        self.poisoned: Fault | None = None
        # Daemons, so that a stuck one cannot keep the process from ending.
        self._threads = [
            threading.Thread(target=self._serve, args=(slot,), name="mgknn-executor", daemon=True)
            for slot in range(first, min(first + count, MAX_THREADS))
        ]
        for thread in self._threads:
            thread.start()

    def apart(self) -> Executor:
        """The one further thread, for work that has to stay on one thread."""
        return Executor(1, self._ledger, first=0)

    @property
    def idle(self) -> bool:
        return not self._jobs

    async def run(
        self, phase: str, function: Callable[[Monitor], T], recorder: Recorder | None = None
    ) -> T:
        """Raises only `Fault`. If cancelled, the job stops at its next step."""
        job = _Job(phase, function, self._ledger, recorder)
        self._jobs.add(job)
        self._queue.put(job)
        try:
            result: T = await job.outcome
            return result
        finally:
            job.outcome.cancel()
            self._jobs.discard(job)

    def _serve(self, slot: int) -> None:
        while job := self._queue.get():
            job.slot = slot
            with suppress(_Dropped):
                self._do(job)
            del job
            self._ledger.clear(slot)

    def _do(self, job: _Job) -> None:
        try:
            job.step()
            for hook in list(hooks):
                hook(job.phase)
            result = job.function(job)
            job.step()
        except Exception as error:
            fault = self.check_context() or as_fault(error)
            job.report(job.outcome.set_exception, fault.located("", job.phase))
        else:
            job.report(job.outcome.set_result, result)

    def check_context(self) -> Fault | None:
        """From the executor, since a CUDA call can block."""
        if cause := driver.context_fault():
            self.poisoned = Fault(Kind.CRASHED, detail=f"Its CUDA context is ruined: {cause}")
        return self.poisoned

    def close(self) -> None:
        """Waits briefly, so that no thread is inside CUDA or BLAS when the interpreter goes."""
        for job in list(self._jobs):
            job.outcome.cancel()
        for _ in self._threads:
            self._queue.put(None)
        end = time.monotonic() + 1
        for thread in self._threads:
            thread.join(max(0, end - time.monotonic()))
