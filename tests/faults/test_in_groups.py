"""The same promises, with the workers arranged as groups of one or of two.

What a transport makes of each of these faults is in test_worker_faults.py and test_membership.py.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest

import mgknn
from mgknn.cluster.client import shares
from mgknn.cluster.protocol import costs, messages
from mgknn.cluster.protocol.faults import CRASH_BUDGET
from tests import transports
from tests.faults import injection as faults
from tests.faults.injection import alive, pids
from tests.faults.problem import wait_until_whole
from tests.gate import searches_held
from tests.oracle import assert_identical
from tests.support import plain_cluster, search_until_grouped, wait_until

REDUCING = "exchange" if transports.is_nccl() else "merge"


@pytest.fixture(scope="module")
def four_workers():
    with plain_cluster(4) as client:
        yield client


@pytest.fixture
def client(four_workers):
    yield four_workers
    faults.restore(four_workers)


@pytest.fixture(autouse=True)
def cheap_copies(monkeypatch):
    """A few searches then earn the copies, where it would take a hundred."""
    monkeypatch.setattr(costs, "LEAST_COPYING", 0.01)


@pytest.fixture
def grouped(client, problem):
    """``grouped(size)`` is a model on groups of that many workers."""
    with dask.config.set({"mgknn.cache-size": None}):

        def fit(size):
            model = problem.fit(client)
            if size == 2:
                dask.config.set({"mgknn.cache-size": problem.room_for_half(model)})
            search_until_grouped(model.index_, problem.Q, 4 // size)
            return model

        yield fit


@pytest.mark.parametrize(
    ("size", "phase", "fault"),
    [
        (1, "search", faults.segfault),
        (1, "search", faults.stuck),
        (1, "search", faults.exception),
        (2, "search", faults.freeze),
        (2, REDUCING, faults.kill),
    ],
)
def test_a_group_loses_a_worker(client, problem, grouped, trap, monkeypatch, size, phase, fault):
    model = grouped(size)
    monkeypatch.setattr(shares, "BATCH", 8)
    monkeypatch.setattr(messages, "SMALL", 0)
    sprung = trap(client, phase, fault)
    # For a second after their last batch, the ranks of the NCCL group before are not taken from it.
    wait_until(lambda: problem.check(model) or sprung.sprung)
    problem.check_lazy(client, problem.lazy_result(model, 5))
    if fault is not faults.exception:
        wait_until(lambda: not alive(sprung.pid))
    wait_until_whole(model, 4)
    search_until_grouped(model.index_, problem.Q, 4 // size)
    problem.check(model)


@pytest.mark.parametrize(
    ("phase", "fault"),
    [
        ("copy", faults.kill),
        ("repair", faults.exception),
        ("load", faults.segfault),
        ("combine", faults.segfault),
    ],
)
def test_a_fault_while_a_copy_is_being_cached(client, problem, trap, phase, fault):
    model = problem.fit(client)
    wait_until_whole(model, 4)
    sprung = trap(client, phase, fault)
    wait_until(lambda: problem.check(model) or sprung.sprung)
    for _ in range(3):
        problem.check(model)
    if fault is not faults.exception:
        wait_until(lambda: not alive(sprung.pid))
    assert all(len(shard["copies"]) >= 2 for shard in wait_until_whole(model, 4)["shards"])
    problem.check(model)


@pytest.mark.usefixtures("patient")
def test_an_idle_caller_does_not_wait_for_a_worker_that_froze_long_ago(client, problem, grouped):
    with dask.config.set({"mgknn.kill": False}):
        model = grouped(1)
        with searches_held(client, least=10**6) as gate:
            problem.check(model)
            frozen = max((sizes := gate.sizes()), key=lambda worker: len(sizes[worker]))
        began = time.time()
        os.kill(pid := pids(client)[frozen], signal.SIGSTOP)
        try:
            wait_until(lambda: model.index_.status()["workers"][frozen]["state"] != "up")
            problem.check(model)
        finally:
            os.kill(pid, signal.SIGCONT)
    events = [event for event in model.index_.status()["events"] if event["time"] > began]
    assert {event["action"] for event in events if frozen in event["message"]} >= {"evict"}
    assert not [e for e in events if e["action"] == "retry" and frozen in e["message"]]
    wait_until_whole(model, 4)


def test_a_query_that_crashes_every_group_takes_three_workers(client, problem, grouped, tmp_path):
    model, deaths = grouped(1), tmp_path / "deaths"
    client.register_plugin(faults.PoisonedQuery(deaths), name="poisoned")
    try:
        with pytest.raises(mgknn.WorkerCrashError):
            model.predict(np.full((1, 24), faults.POISON))
        assert len(deaths.read_text()) == CRASH_BUDGET
        problem.check(model)
    finally:
        faults.wait_for_replacements(client)
        client.unregister_worker_plugin("poisoned")


def test_a_worker_joins_during_a_search_and_shares_it(problem, monkeypatch):
    monkeypatch.setattr(shares, "BATCH", len(problem.Q))
    # Over NCCL a fresh GPU worker can stall for 2 s, and would then be replaced.
    patient = dask.config.set({"mgknn.stall-timeout": "10s"})
    with patient, plain_cluster(1) as client, ThreadPoolExecutor(1) as pool:
        model, copies = problem.fit(client), 40
        with searches_held(client) as gate:
            call = pool.submit(model.kneighbors, np.tile(problem.Q, (copies, 1)))
            wait_until(lambda: all(gate.sizes().values()))
            client.cluster.scale(2)
            wait_until_whole(model, 2)
        expected = [np.tile(part, (copies, 1)) for part in problem.neighbors]
        assert_identical(call.result(), expected)
        workers = model.index_.status()["workers"]
        assert set(gate.workers) < set(workers), "the first worker was replaced"
        assert all(w["answered"] for w in workers.values())
