"""Real faults in real worker processes, set off when a job of a named phase starts."""

import ctypes
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from distributed import Worker, WorkerPlugin

from mgknn.cluster.protocol.dask_internals import sending
from mgknn.cluster.worker import coordinator, executor
from tests.support import wait_until

POISON = 12345.0


def as_if_large():
    """This process's few queries leave through threads, as many do."""
    return patch.object(sending, "_LEAST_BYTES", 4096)


def _worker():
    (worker,) = Worker._instances
    return worker


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def stuck():
    time.sleep(3600)


def stuck_with_gil():
    """Once no task is running, since from outside that task would be as likely a culprit."""
    ledger, sleep = _worker().plugins["mgknn"].ledger, ctypes.PyDLL(None).sleep
    # Or a task could begin between the last look and the sleep.
    sys.setswitchinterval(3600)
    time.sleep(0.01)
    while ledger.foreign_code_runs:
        time.sleep(0.001)
    while True:
        sleep(3600)


def spin():
    while True:
        pass


def exception():
    raise ZeroDivisionError("injected")


def out_of_memory():
    """Outgrow a worker's memory limit, so that its nanny ends it."""
    _ballast = b"x" * _worker().memory_manager.memory_limit
    stuck()


def allocation_fails():
    """On the GPU, in a worker that uses one."""
    sys.modules.get("cupy", np).empty(2**50, np.uint8)


def _run_kernel(body):
    import cupy as cp

    cp.RawKernel(f'extern "C" __global__ void f() {{ {body} }}', "f")((1,), (1,), ())
    cp.cuda.get_current_stream().synchronize()


def illegal_access():
    _run_kernel("*(volatile int*)8 = 1;")


def endless_kernel():
    """Endless as far as any test goes, but a GPU is not left spinning if the test fails."""
    _run_kernel("const long long end = clock64() + 300000000000LL; while (clock64() < end);")


CRASHES = [segfault, kill]
STALLS = [freeze, stuck, stuck_with_gil, spin]
GPU_FAULTS = [illegal_access, endless_kernel]


def _arm(phase, fault, marker):
    def hook(current):
        if current == phase:
            try:
                with open(marker, "x") as file:
                    file.write(f"{os.getpid()} {time.monotonic()}")
            except FileExistsError:
                return
            fault()

    executor.hooks.append(hook)


class Trap:
    """Goes off once, on whichever of the workers first reaches the phase."""

    def __init__(self, client, folder, phase, fault, workers=None):
        self._marker = Path(folder, f"trap-{time.monotonic_ns()}")
        try:
            client.run(_arm, phase, fault, self._marker, workers=workers)
        except OSError:
            # On a busy worker it can go off before the reply has left.
            if not self.sprung:
                raise

    def _record(self):
        return self._marker.read_text().split() if self._marker.exists() else []

    @property
    def sprung(self):
        return bool(self._record())

    @property
    def pid(self):
        return int(self._record()[0])

    @property
    def time(self):
        return float(self._record()[1])

    def disarm(self):
        with suppress(FileExistsError):
            self._marker.touch(exist_ok=False)


class PoisonedQuery(WorkerPlugin):
    """A query with the value `POISON` segfaults. Being a plugin, it is on every replacement too."""

    def __init__(self, deaths):
        self.deaths = deaths

    def setup(self, worker):
        self._original = original = coordinator._search_shards

        def search(query, *rest):
            if (query.queries == POISON).any():
                with open(self.deaths, "a") as file:
                    file.write("x")
                segfault()
            return original(query, *rest)

        coordinator._search_shards = search

    def teardown(self, worker):
        coordinator._search_shards = self._original


def dissolve_group(dask_worker):
    """If this worker leads an NCCL group."""
    dask_worker.plugins["mgknn"]._coordinator._leader._dissolve()


def is_setting_up(dask_worker):
    """Whether this worker is forming an NCCL group."""
    return bool(dask_worker.plugins["mgknn"]._coordinator._leader._set_ups)


def always(phase, fault):
    """To be run on a worker."""
    executor.hooks.append(lambda current: current == phase and fault())


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def nannies(client):
    return list(client.cluster.workers.values())


def wait_for_replacements(client):
    wait_until(lambda: all(nanny.pid and alive(nanny.pid) for nanny in nannies(client)))
    wait_until(lambda: set(pids(client)) == set(client.nthreads()))


def _disarm():
    executor.hooks.clear()


def restore(client):
    """Every worker is back and disarmed."""
    wait_for_replacements(client)
    client.run(_disarm)


def pids(client):
    """Each worker's process id, learnt without asking it."""
    return {nanny.worker_address: nanny.pid for nanny in nannies(client)}
