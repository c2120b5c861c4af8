"""The threads that do a worker's share of the work, apart from Dask's own.

A Dask task can therefore wait for a search without taking the thread that the search needs.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from mgknn.cluster.protocol.calls import as_fault
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.ledger import Ledger
from mgknn.cluster.worker.queues import FairQueue, Turns
from mgknn.search import driver
from mgknn.search.monitor import Monitor
from mgknn.timeline import Recorder, RecordingMonitor

T = TypeVar("T")

#: Each is called with a job's phase as the job starts. Tests and the demo inject faults here.
hooks: list[Callable[[str], None]] = []

#: Most threads in one executor, so that the ledger has a slot for each.
_MOST_THREADS = 64
#: Seconds for which a thread keeps a GPU that another waits for.
_QUANTUM = 0.005
#: For so many seconds after a small search, large ones take steps of this share of their length.
_ALERT, _SHORT_STEPS = 10.0, 1 / 32


class _Dropped(BaseException):
    """Nobody waits for the job any more."""


class _Thread:
    """Owns one thread's slot in the ledger, and its turn on the GPU if it has to take one."""

    def __init__(self, ledger: Ledger, slot: int, turns: Turns | None) -> None:
        self.ledger, self.slot, self._turns = ledger, slot, turns
        self._since: float | None = None

    def proceed(self) -> None:
        """Between steps. Waiting for a turn is no stall of this thread's."""
        if self._turns is None:
            return
        if self._since and self._turns.contended and time.monotonic() - self._since >= _QUANTUM:
            self.rest()
        if self._since is None:
            self._turns.take()
            self._since = time.monotonic()

    def rest(self) -> None:
        self.ledger.clear(self.slot)
        if self._turns and self._since:
            self._since = None
            self._turns.give_up()


class _Job(RecordingMonitor):
    """Owns one function's run, and the future that gets its outcome."""

    thread: _Thread

    def __init__(
        self, phase: str, function: Callable[[Monitor], Any], recorder: Recorder | None, caller: str
    ) -> None:
        super().__init__(recorder)
        self.phase, self.function, self.caller = phase, function, caller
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
        self.thread.proceed()
        self.last_step()

    def last_step(self) -> None:
        """It keeps the turn, since a result that is ready should not wait for another."""
        if self.outcome.cancelled():
            raise _Dropped
        super().step()
        self.thread.ledger.mark(self.thread.slot, self.phase)

    @contextmanager
    def slow_step(self) -> Iterator[None]:
        self.thread.ledger.mark(self.thread.slot, self.phase, slow=True)
        try:
            yield
        finally:
            self.thread.ledger.mark(self.thread.slot, self.phase)


class Executor:
    """Owns one queue of jobs, and the threads that it starts as they are needed."""

    def __init__(self, owner: Executors, count: int, turns: Turns | None = None) -> None:
        self._owner, self._count, self._turns = owner, min(count, _MOST_THREADS), turns
        self._queue: FairQueue[_Job] = FairQueue()
        self.jobs: set[_Job] = set()
        self.threads: list[threading.Thread] = []

    async def run(
        self,
        phase: str,
        function: Callable[[Monitor], T],
        recorder: Recorder | None = None,
        caller: str = "",
    ) -> T:
        """Raises only `Fault`. If cancelled, the job stops at its next step."""
        job = _Job(phase, function, recorder, caller)
        self.jobs.add(job)
        if len(self.threads) < min(self._count, len(self.jobs) + 1):
            thread = _Thread(self._owner.ledger, next(self._owner.slots), self._turns)
            # A daemon, so that a stuck one cannot keep the process from ending.
            self.threads.append(
                threading.Thread(None, self._serve, "mgknn-executor", (thread,), daemon=True)
            )
            self.threads[-1].start()
        self._queue.put(caller, job)
        try:
            result: T = await job.outcome
            return result
        finally:
            job.outcome.cancel()
            self.jobs.discard(job)

    def _serve(self, thread: _Thread) -> None:
        while job := self._queue.get():
            job.thread, began = thread, time.monotonic()
            job.step_share = self._owner.step_share
            with suppress(_Dropped):
                self._do(job)
            self._queue.done(job.caller, time.monotonic() - began)
            del job
            thread.ledger.clear(thread.slot)
            if not self._queue:
                thread.rest()
        thread.rest()

    def _do(self, job: _Job) -> None:
        try:
            job.step()
            for hook in list(hooks):
                hook(job.phase)
            result = job.function(job)
            job.last_step()
        except Exception as error:
            fault = self._owner.check_context() or as_fault(error)
            job.report(job.outcome.set_exception, fault.located("", job.phase))
        else:
            job.report(job.outcome.set_result, result)

    def close(self) -> None:
        for job in list(self.jobs):
            job.outcome.cancel()
        self._queue.close()


class Executors:
    """Owns a worker's executors: one for each sort of work, so that none queues behind another."""

    def __init__(self, n_threads: int, ledger: Ledger) -> None:
        self.ledger, self.slots = ledger, itertools.count()
        #: Set for good once the CUDA context is ruined.
        self.poisoned: Fault | None = None
        self._small_at = -math.inf
        #: For loading, copying and saving shards; for merging and reading; and for all of NCCL.
        self.background = Executor(self, min(max(4, n_threads), 16))
        self.merges = Executor(self, min(max(2, n_threads), 16))
        self.nccl = Executor(self, 1)
        # One large search at a time on a GPU, so that scratch memory is not multiplied.
        turns = Turns()
        self._on_gpu = Executor(self, 1, turns), Executor(self, 1, turns)
        self._on_cpu = Executor(self, n_threads), Executor(self, n_threads)
        #: For indexes that change: their small segments and selections; and their writers' commits
        #: and upkeep, which wait for the former.
        self.following = Executor(self, 4)
        self.commits, self.upkeep = Executor(self, 32), Executor(self, 32)
        self._all = [self.background, self.merges, self.nccl, *self._on_gpu, *self._on_cpu]
        self._all += [self.following, self.commits, self.upkeep]

    def for_search(self, on_cpu: bool, small: bool) -> Executor:
        """A small search has threads of its own. On a GPU it cuts in between two steps."""
        if small:
            self._small_at = time.monotonic()
        return (self._on_cpu if on_cpu else self._on_gpu)[small]

    @property
    def for_gpu_merge(self) -> Executor:
        """It cuts in too, or each of its copies would wait for a step of the next search."""
        return self._on_gpu[True]

    @property
    def step_share(self) -> float:
        return _SHORT_STEPS if time.monotonic() - self._small_at < _ALERT else 1.0

    @property
    def idle(self) -> bool:
        return not any(executor.jobs for executor in self._all)

    def check_context(self) -> Fault | None:
        """From an executor, since a CUDA call can block."""
        if cause := driver.context_fault():
            self.poisoned = Fault(Kind.CRASHED, detail=f"Its CUDA context is ruined: {cause}")
        return self.poisoned

    def close(self) -> None:
        """Waits briefly, so that no thread is inside CUDA or BLAS when the interpreter goes."""
        for executor in self._all:
            executor.close()
        end = time.monotonic() + 1
        for thread in itertools.chain.from_iterable(each.threads for each in self._all):
            thread.join(max(0, end - time.monotonic()))
