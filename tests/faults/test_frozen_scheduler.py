"""A scheduler that takes connections and says nothing, through every way in by address."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.config
import numpy as np
import pytest
from click.testing import CliRunner

import mgknn
from mgknn.cli import main
from mgknn.cluster.client import connect
from mgknn.cluster.protocol import dask_internals
from mgknn.compat import cuml
from tests.faults.deployment import Deployment
from tests.support import wait_until

X = np.eye(3)
HASTY = {"mgknn.stall-timeout": "0.1s", "mgknn.recovery-timeout": "0.2s"}
#: Longer than a test may take, so that only a call's own timeout can end it.
PATIENT = {"mgknn.stall-timeout": "1h", "mgknn.recovery-timeout": "1h"}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("frozen")) as deployment:
        deployment.start_scheduler()
        mgknn.Index.build(X, device="cpu").save(deployment.folder / "index")
        np.save(deployment.folder / "rows.npy", X)
        yield deployment


@pytest.fixture
def freeze(deployment, monkeypatch):
    """Afterwards the scheduler thaws, and the connections that the test made are closed."""
    monkeypatch.setattr(connect, "_connections", connections := {})
    assert deployment.address
    yield lambda: deployment.scheduler.send_signal(signal.SIGSTOP)
    deployment.scheduler.send_signal(signal.SIGCONT)
    for attempt in connections.values():
        if not attempt.exception(60):
            attempt.result().close()


def calls(deployment, **options):
    options["client"] = deployment.address
    return [
        lambda: mgknn.attach("name", **options),
        lambda: mgknn.Index.build(X, **options),
        lambda: mgknn.load(deployment.folder / "index", **options),
        lambda: mgknn.KNeighborsClassifier(1, **options).fit(X, [0, 1, 2]),
        lambda: cuml.NearestNeighbors(**options).fit(X),
    ]


@pytest.mark.parametrize("connected", [False, True], ids=["new", "cached"])
def test_calls_end_by_their_timeout(deployment, freeze, connected):
    with dask.config.set(PATIENT):
        if connected:
            connect.resolve(deployment.address)
        freeze()
        for call in calls(deployment, timeout=0.05):
            with pytest.raises(mgknn.DeadlineError):
                call()


@pytest.mark.parametrize("connected", [False, True], ids=["new", "cached"])
def test_calls_without_one_end_by_the_settings(deployment, freeze, connected):
    address = deployment.address
    if connected:
        connect.resolve(address)
    freeze()
    by_name = lambda: mgknn.published(client=address), lambda: mgknn.unpublish("a", client=address)
    before = set(threading.enumerate())
    with dask.config.set(HASTY):
        for call in *calls(deployment), *by_name:
            with pytest.raises(mgknn.ClusterError, match=address):
                call()
    if not connected:
        wait_until(lambda: "IO loop" not in {t.name for t in set(threading.enumerate()) - before})


@pytest.mark.parametrize(
    "line",
    [
        "status",
        "doctor",
        "serve index --name a",
        "build rows.npy new",
        "search index rows.npy -k 1 -o found.npz",
    ],
)
def test_commands_end(deployment, freeze, monkeypatch, line):
    monkeypatch.chdir(deployment.folder)
    freeze()
    with dask.config.set(HASTY):
        done = CliRunner().invoke(main, [*line.split(), "--scheduler", deployment.address])
    assert (done.exit_code, "No scheduler answered" in done.output) == (3, True), done.output


def test_other_schedulers_are_not_held_up(deployment, freeze, shared_cluster):
    other = shared_cluster(1)
    if other.security.require_encryption:
        pytest.skip("an address alone does not carry the certificates")
    freeze()
    with dask.config.set(PATIENT), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(mgknn.published, client=deployment.address)
        try:
            wait_until(lambda: connect._connections)
            assert mgknn.published(client=other.scheduler.address) == mgknn.published(client=other)
            assert not waiting.done()
        finally:
            deployment.scheduler.send_signal(signal.SIGCONT)
        assert waiting.result() == []


def test_a_client_closes_although_its_last_bytes_are_not_taken(deployment, freeze):
    client = connect.connect(deployment.address)
    mgknn.published(client=client)
    freeze()
    dask_internals.send_on_stream(client, "keep-alive", ballast=bytes(2**25))
    wait_until(client.scheduler_comm.comm.stream.writing)
    client.close(timeout=0.1)
    assert client.status == "closed"
    assert client.loop.asyncio_loop.is_closed()


SCRIPT = """
import os, signal, sys, dask.config, mgknn
address, pid = sys.argv[1:]
dask.config.set({"mgknn.stall-timeout": "1h"})
mgknn.published(client=address)
os.kill(int(pid), signal.SIGSTOP)
for spelling in address, address.removeprefix("tcp://"):  # One is connected, and one is not.
    try:
        mgknn.attach("name", client=spelling, timeout=0.1)
    except mgknn.DeadlineError:
        print("in time")
"""


def test_the_interpreter_exits(deployment, freeze):
    arguments = deployment.address, str(deployment.scheduler.pid)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    script = deployment.start("-c", SCRIPT, *arguments, **pipes)
    assert (*script.communicate(timeout=120), script.returncode) == ("in time\n" * 2, "", 0)
