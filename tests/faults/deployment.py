"""``dask scheduler`` and ``dask worker`` as a user starts them."""

import glob
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tests import transports
from tests.support import QUIET, wait_until

ROOT = Path(__file__).parents[2]

#: For children that are not there to try Dask's defaults.
QUIET_VARIABLES = {
    f"DASK_{name.upper().replace('.', '__').replace('-', '_')}": str(value)
    for name, value in QUIET.items()
}


def environment(folder, **settings):
    """For a child process that can import these tests, and keeps its files in `folder`."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    named = {f"DASK_MGKNN__{name.upper()}": value for name, value in settings.items()}
    return {**os.environ, "PYTHONPATH": path, "DASK_TEMPORARY_DIRECTORY": str(folder), **named}


class Deployment(ExitStack):
    """Every process gets a group of its own, which is killed at the end."""

    def __init__(self, folder, host="127.0.0.1"):
        super().__init__()
        self.folder, self._host = Path(folder), host

    def __exit__(self, kind, error, traceback):
        if error and (log := self.folder / "log").exists():
            error.add_note(f"The processes' log ends:\n{log.read_text(errors='replace')[-6000:]}")
        return super().__exit__(kind, error, traceback)

    def start(self, *command, prefix=(), **options):
        log = self.enter_context((self.folder / "log").open("a"))
        options = {"stdout": log, "stderr": log, "start_new_session": True, **options}
        env = environment(self.folder, stall_timeout="2s") | QUIET_VARIABLES
        process = subprocess.Popen([*prefix, sys.executable, *command], env=env, **options)
        self.callback(_kill_group, process)
        return process

    def _dask(self, *command, host, prefix=()):
        where = "--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0"
        if transports.default() == "ucx":
            where += "--protocol", "ucx", *(f"--preload={p}" for p in transports.ucx_preloads())
        file = "--scheduler-file", str(self.folder / "scheduler.json")
        return self.start("-m", "dask", *command, *where, *file, prefix=prefix)

    def start_scheduler(self, *options):
        self.scheduler = self._dask("scheduler", "--port", "0", *options, host=self._host)

    def start_worker(self, host=None, prefix=()):
        ucx = transports.ucx_preloads() if transports.default() == "ucx" else ()
        options = "--nthreads", "1", *(f"--preload-nanny={preload}" for preload in ucx)
        options += ("--preload=tests.exchange.fake",) * (transports.default() == "fake-nccl")
        return self._dask("worker", *options, host=host or self._host, prefix=prefix)

    @property
    def address(self):
        def read():
            with suppress(OSError, ValueError):
                return json.loads((self.folder / "scheduler.json").read_text())["address"]

        return wait_until(read)

    def shard_files(self):
        # Unlike Path.glob, it passes over a folder that is deleted under it.
        return glob.glob("*/mgknn-*/*/*", root_dir=self.folder)


def _kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
