"""What a nanny makes of a step that is overdue, by the state of the step's thread."""

import asyncio
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from mgknn.cluster.nanny import warden
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.protocol.ledger import Ledger
from mgknn.settings import Limits


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux shows a thread's state")
@pytest.mark.parametrize(
    ("status", "cpu_seconds", "excused"),
    [
        pytest.param(psutil.STATUS_RUNNING, 0.1, True, id="starved"),
        pytest.param(psutil.STATUS_DISK_SLEEP, 0.1, True, id="slow disk"),
        pytest.param(psutil.STATUS_RUNNING, 0.9, False, id="spinning"),
        pytest.param(psutil.STATUS_SLEEPING, 0.1, False, id="blocked"),
    ],
)
def test_a_loaded_machine_is_an_excuse(tmp_path, monkeypatch, status, cpu_seconds, excused):
    ledger = Ledger(tmp_path, create=True)
    ledger.mark(1, "search")
    ledger.threads["since"][1] -= 2
    used = ledger.threads["cpu"][1] + cpu_seconds
    thread = SimpleNamespace(id=threading.get_native_id(), user_time=used, system_time=0)
    process = SimpleNamespace(pid=os.getpid(), status=lambda: status, threads=lambda: [thread])
    seen = {**vars(psutil), "Process": lambda pid: process}
    monkeypatch.setattr(warden, "psutil", SimpleNamespace(**seen))
    plugins = {PLUGIN: SimpleNamespace(folder=tmp_path)}
    nanny = SimpleNamespace(pid=os.getpid(), worker_address="worker", plugins=plugins)
    look = asyncio.run(warden.look("worker", replace(Limits.current(), stall=1), nanny))
    assert (look.phase, look.excused) == ("search", excused)
