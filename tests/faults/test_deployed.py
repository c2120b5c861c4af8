"""Faults on a ``dask scheduler`` deployment, of the client and the scheduler too."""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from functools import partial

import dask
import pytest
from distributed import Client

import mgknn
from tests import transports
from tests.faults import injection
from tests.faults.deployment import Deployment, environment
from tests.faults.problem import actions, wait_until_whole
from tests.support import wait_until

pytestmark = pytest.mark.parametrize("device", ["cpu"])

DOOMED_CLIENT = """
import sys, time, numpy, mgknn
index = mgknn.Index.build(numpy.eye(50), client=sys.argv[1], device="cpu")
print(flush=True)
time.sleep(600)
"""


@pytest.fixture
def deployed(tmp_path):
    with Deployment(tmp_path) as deployment:
        deployment.start_scheduler()
        deployment.workers = [deployment.start_worker() for _ in range(2)]
        with Client(
            deployment.address, set_as_default=False, loop=transports.loop()
        ) as deployment.client:
            deployment.client.wait_for_workers(2, timeout=120)
            yield deployment


@pytest.mark.comms
def test_workers_and_clients_fail(deployed, problem, trap):
    doomed = deployed.start("-c", DOOMED_CLIENT, deployed.address, stdout=subprocess.PIPE)
    assert doomed.stdout.readline() == b"\n"
    assert deployed.shard_files()
    doomed.kill()
    wait_until(lambda: not deployed.shard_files())

    model = problem.fit(deployed.client, replicas=1)
    for fault in injection.segfault, injection.stuck_with_gil:
        sprung = trap(deployed.client, "search", fault)
        problem.check(model)
        assert not injection.alive(sprung.pid)
        wait_until_whole(model, 2)
    assert "kill" in actions(model)

    deployed.workers[0].terminate()
    deployed.workers[0].wait(60)
    wait_until_whole(model, 1)
    problem.check(model)


@pytest.mark.comms
def test_the_scheduler_freezes_and_then_dies(deployed, problem):
    model = problem.fit(deployed.client)

    (searched := problem.fit(deployed.client)).publish("name")
    attached = mgknn.attach("name", client=deployed.client)
    problem.check(searched)
    problem.check(attached)

    def keep_asking(model=model):
        wait_until(lambda: problem.check(model))

    with dask.config.set({"mgknn.recovery-timeout": "3s"}):
        deployed.scheduler.send_signal(signal.SIGSTOP)
        # A route needs no scheduler, but a name does once the workers cannot vouch for it.
        by_name = partial(keep_asking, attached)
        for call in keep_asking, by_name, model.index_.status, lambda: problem.fit(deployed.client):
            with pytest.raises(mgknn.ClusterError, match=f"scheduler at {deployed.address}"):
                call()
        problem.check(searched)
    deployed.scheduler.send_signal(signal.SIGCONT)
    problem.check(model)
    deployed.scheduler.kill()
    with (
        dask.config.set({"mgknn.recovery-timeout": "3s"}),
        pytest.raises(mgknn.ClusterError, match="scheduler"),
    ):
        keep_asking()


def test_a_worker_is_cut_off_and_returns(device, tmp_path):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    near, far = (f"mgknn-{uuid.uuid4().hex[:8]}" for _ in range(2))
    if subprocess.run(["ip", "netns", "add", near], capture_output=True).returncode:
        pytest.skip("needs the privilege to make network namespaces")
    try:
        subprocess.run(["ip", "netns", "add", far], check=True)
        command = ["ip", "netns", "exec", near, sys.executable, "-m", "tests.faults.partition"]
        env = environment(tmp_path, stall_timeout="2s")
        done = subprocess.run([*command, far, tmp_path], env=env, timeout=200, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
    finally:
        for name in near, far:
            listed = subprocess.run(["ip", "netns", "pids", name], capture_output=True).stdout
            for pid in listed.split():
                os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name])
