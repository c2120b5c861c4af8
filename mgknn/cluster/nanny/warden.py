"""The nanny plugin: it owns the folder that outlives the worker, and watches it from outside."""

from __future__ import annotations

import asyncio
import glob
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from distributed import NannyPlugin

from mgknn.cluster.protocol import dask_internals, transports
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.protocol.leaving import hand_over
from mgknn.cluster.protocol.ledger import Ledger
from mgknn.cluster.protocol.messages import Look
from mgknn.settings import Limits


class Warden(NannyPlugin):
    """Owns the scratch folder in which a nanny's successive workers keep their copies."""

    def setup(self, nanny: Any) -> None:
        transports.make_safe()
        self._directory = dask_internals.work_directory(nanny)
        self.folder = Path(self._directory.dir_path)

    async def teardown(self, nanny: Any) -> None:
        try:
            # Unlike Path.glob, this passes over an index that is being deleted.
            if await _off_loop(glob.glob, "*/*", root_dir=self.folder):
                await hand_over(nanny, Limits.current())
            for index in await _off_loop(glob.glob, "*/", root_dir=self.folder):
                # The worker may be deleting it too. Dask logs what is left when it is released.
                await _off_loop(shutil.rmtree, self.folder / index, ignore_errors=True)
        finally:
            self._directory.release()


async def _off_loop(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return await asyncio.to_thread(function, *arguments, **keywords)
    except RuntimeError:  # At the interpreter's exit no thread starts.
        return function(*arguments, **keywords)


# The functions below are run on the nanny, which Dask passes as `dask_worker`.


async def folder(dask_worker: Any) -> str:
    if not dask_internals.is_running(dask_worker):
        raise OSError("The nanny is closing.")
    if PLUGIN not in dask_worker.plugins:
        await dask_internals.add_plugin(dask_worker, Warden(), PLUGIN)
    return str(dask_worker.plugins[PLUGIN].folder)


def _process(nanny: Any, address: str) -> psutil.Process | None:
    """The worker at `address`, and never its replacement."""
    return psutil.Process(nanny.pid) if nanny.pid and nanny.worker_address == address else None


def kill(address: str, dask_worker: Any) -> bool:
    with suppress(psutil.Error):
        if process := _process(dask_worker, address):
            process.kill()
            return True
    return False


async def look(address: str, limits: Limits, dask_worker: Any) -> Look:
    """Only what holds on two looks a tick apart counts, so a worker that just resumed is spared."""
    with suppress(psutil.Error):
        if process := _process(dask_worker, address):
            ledger = _ledger(dask_worker, process)
            stopped = process.status() == psutil.STATUS_STOPPED
            before = ledger.overdue(limits.stall, limits.stall) if ledger else None
            await asyncio.sleep(limits.tick)
            stopped = stopped and process.status() == psutil.STATUS_STOPPED
            if ledger is None or before is None or before["since"] not in ledger.threads["since"]:
                return Look(stopped)
            excused = (
                before["slow"] or ledger.foreign_code_runs or _starved(process, before, limits)
            )
            age = time.monotonic() - float(before["since"])
            return Look(stopped, age, before["phase"].decode(), bool(excused))
    return Look()


def _ledger(nanny: Any, process: psutil.Process) -> Ledger | None:
    with suppress(KeyError, OSError):
        ledger = Ledger(nanny.plugins[PLUGIN].folder)
        return ledger if ledger.pid == process.pid else None
    return None


def _starved(process: psutil.Process, slot: np.void, limits: Limits) -> bool:
    """Whether the step's thread waits for the disk, or wants a CPU and has had little of one."""
    for thread in process.threads():
        if thread.id == slot["thread"] and psutil.LINUX:
            status = psutil.Process(thread.id).status()
            used = thread.user_time + thread.system_time - float(slot["cpu"])
            hungry = status == psutil.STATUS_RUNNING and used < limits.stall / 2
            return hungry or status == psutil.STATUS_DISK_SLEEP
    return False
