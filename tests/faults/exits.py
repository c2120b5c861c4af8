"""A user's script that does things in a seeded random order, and the check that it ends cleanly.

python -m tests.faults.exits SEED DEVICE
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

#: Dask keeps these two locks in its scratch folder for good.
DASKS_OWN = {"global.lock", "purge.lock"}


def ordinary_task(device):
    xp = __import__("cupy" if device == "gpu" else "numpy")
    return float(xp.ones(1000).sum())


def script(seed, device):
    import dask
    import dask.array as da
    import numpy as np
    from distributed import Client, LocalCluster

    import mgknn
    from tests import transports
    from tests.exchange.timelines import nccl_ranks, traced
    from tests.faults.injection import always, dissolve_group, is_setting_up

    rng, X = random.Random(seed), np.random.default_rng(0).normal(size=(2000, 24))
    transport = transports.default()
    options = {**transports.cluster_options(transport), "loop": None}
    dask.config.set(transports.settings(transport))
    count = 3 if transports.is_nccl() else 2
    if seed % 2 and transport != "tls":
        client = mgknn.local_cluster(count, device, options.get("protocol", "tcp"))
    else:
        where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        client = Client(LocalCluster(n_workers=count, **where, **options))
    cluster, indexes, pending = client.cluster, [], []

    def fit():
        rows = rng.choice([X, da.from_array(X, (500, -1))])
        indexes.append(
            mgknn.Index.build(rows, client=rng.choice([client, client, None]), device=device)
        )

    def query():
        assert rng.choice(indexes).search(X[:5], 1)[1].ravel().tolist() == [0, 1, 2, 3, 4]

    def lazy_query():
        pending.append(rng.choice(indexes).search(da.from_array(X, (500, -1)), 3)[1].compute())

    def task():
        assert client.submit(ordinary_task, device, pure=False).result() == 1000

    def form_a_group():
        with mgknn.Index.build(X, client=client, device=device) as index:
            assert len(nccl_ranks(traced(lambda: index.search(X[:5], 1)))) == count

    def tear_a_group_down():
        form_a_group()
        client.run(dissolve_group)

    def leave_a_group_forming():
        indexes.append(index := mgknn.Index.build(X, client=client, device=device))
        index.search(X[:5], 1)
        client.run(dissolve_group)
        # The first rank begins late, and the others wait for it.
        client.run(always, "join", partial(time.sleep, 2), workers=[min(client.nthreads())])
        index.search(X[:5], 1)
        assert any(client.run(is_setting_up).values())

    steps = [task, fit, fit, query, query, lazy_query, task]
    steps += [form_a_group, tear_a_group_down] * transports.is_nccl()
    rng.shuffle(steps)
    for step in steps:
        if not indexes and step in (query, lazy_query):
            fit()
        step()
    if transports.is_nccl() and seed % 4 < 2:
        leave_a_group_forming()
    closers = [index.close for index in indexes] + [client.close, cluster.close]
    for close in rng.sample(closers, rng.randint(0, len(closers))):
        close()
    return client, cluster, indexes


def run(seed, device, folder):
    """What was wrong with one run of the script, if anything."""
    from tests.faults.deployment import environment
    from tests.support import wait_until

    folder = Path(folder)
    env = {**environment(folder), "TMPDIR": str(folder)}
    command = [sys.executable, "-m", __spec__.name, str(seed), device]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(command, env=env, start_new_session=True, **pipes)
    try:
        output = process.communicate(timeout=180)[0]
        wait_until(lambda: not _group(process.pid), 10)
    except (subprocess.TimeoutExpired, AssertionError):
        os.killpg(process.pid, signal.SIGKILL)
        return f"it hung, or left a process behind:\n{process.communicate()[0]}"
    if process.returncode or "Traceback" in output:
        return f"exit code {process.returncode}:\n{output}"
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in DASKS_OWN]
    return f"it left {files}:\n{output}" if files else None


def _group(leader):
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


if __name__ == "__main__":
    # Kept until the interpreter ends, as a script's variables are.
    kept = script(int(sys.argv[1]), sys.argv[2])
