"""A folder that a real ``dask scheduler`` serves for writing, while its processes are killed."""

import os
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import mgknn
from mgknn.cluster.protocol.dask_internals import BoundedClient
from tests.faults.deployment import Deployment
from tests.faults.injection import Trap
from tests.live import traffic
from tests.support import wait_until


def _kill_groups(*leaders):
    for leader in leaders:
        with suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)


def one_life(scratch, folder, done, device, victims=(), phase=None):
    """Serve it and check it. Then have a client write, until the `victims` are killed in that
    phase; the other processes are killed afterwards. Returns the last step known to be there."""
    settings = {
        "DASK_MGKNN__SERVE": repr({"shop": {"path": str(folder), "writable": True}}),
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    Path(scratch).mkdir()
    with mock.patch.dict(os.environ, settings), Deployment(scratch) as cluster:
        cluster.start_scheduler("--preload=mgknn.preload")
        processes = {"scheduler": cluster.scheduler, "worker": cluster.start_worker()}
        with BoundedClient(cluster.address, set_as_default=False, timeout=30) as client:
            client.register_plugin(traffic.MorePhases())
            index = mgknn.attach("shop", client=client)
            done = _reached(index, done)
            if not victims:
                return done
            command = "-m", "tests.live.traffic", cluster.address, "shop", str(done + 1)
            processes["client"] = writing = cluster.start(*command, stdout=subprocess.PIPE)
            assert int(writing.stdout.readline()) == done + 1
            # The worker goes last, since it does the killing.
            fault = partial(_kill_groups, *(processes[n].pid for n in sorted(victims)))
            trap = Trap(client, scratch, phase, fault)
            wait_until(lambda: trap.sprung)
            wait_until(lambda: all(processes[name].poll() for name in victims))
            _kill_groups(writing.pid)
            done = max([done + 1, *map(int, writing.stdout.read().split())])
            if victims == ("client",):
                traffic.check(traffic.ask(index), [done], [done + 1])
            _kill_groups(*(process.pid for process in processes.values()))
    return done


def _reached(index, done):
    """The step after the last that returned may have taken effect too."""
    answers = traffic.ask(index)
    traffic.check(answers, [done], [done + 1])
    with suppress(AssertionError):
        traffic.check(answers, [done], [done])
        return done
    return done + 1
