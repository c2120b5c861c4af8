"""Slow is not stuck, and a worker is killed only when that is both warranted and allowed."""

import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest

from mgknn.cluster.client import link
from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.worker import coordinator, executor
from tests import transports
from tests.faults import injection
from tests.faults.injection import alive, pids
from tests.faults.problem import actions, wait_until_whole
from tests.support import addresses, comms, id_of, plain_cluster, wait_until

pytestmark = pytest.mark.parametrize("device", ["cpu"])


def _slow_down_searches(how, seconds):
    original = coordinator._search_shards

    def search(*arguments):
        monitor, end = arguments[-1], time.monotonic() + seconds
        if how == "compilation":
            with monitor.slow_step():
                time.sleep(seconds)
        while time.monotonic() < end:
            time.sleep(0.05)
            monitor.step()
        return original(*arguments)

    search.original = original
    coordinator._search_shards = search


def _restore():
    coordinator._search_shards = coordinator._search_shards.original


@pytest.mark.parametrize(
    ("how", "seconds", "callers"),
    [comms("search", 5, 1), ("compilation", 5, 1), ("queue", 0.7, 14)],
)
@pytest.mark.usefixtures("patient")
def test_long_work_is_left_alone(client, problem, how, seconds, callers):
    model, before = problem.fit(client), pids(client)
    client.run(_slow_down_searches, how, seconds)
    try:
        with ThreadPoolExecutor(callers) as pool:
            for found in pool.map(model.predict, [problem.Q] * callers):
                assert (found == problem.predictions).all()
    finally:
        client.run(_restore)
    assert (pids(client), actions(model)) == (before, [])


def _hog(marker, seconds):
    """Someone else's task, which takes the GIL while a search of ours is under way."""
    started, done = threading.Event(), threading.Event()
    executor.hooks.append(lambda phase: phase == "search" and (started.set(), done.wait()))
    marker.touch()
    started.wait()
    ctypes.PyDLL(None).sleep(seconds)
    done.set()


def test_a_worker_busy_with_someone_elses_task_is_routed_around(client, problem, tmp_path):
    model, before, marker = problem.fit(client), pids(client), tmp_path / "armed"
    task = client.submit(_hog, marker, 8, workers=addresses(client)[:1])
    wait_until(marker.exists)
    problem.check(model)
    task.result()
    wait_until_whole(model, 3)
    assert pids(client) == before
    assert {"evict", "return"} <= set(actions(model))


class _Hog:
    hog = staticmethod(_hog)


def test_so_is_one_busy_with_an_actor(client, problem, tmp_path):
    model, before, marker = problem.fit(client), pids(client), tmp_path / "armed"
    actor = client.submit(_Hog, actor=True).result()
    with client.as_current():
        call = actor.hog(marker, 5)
    wait_until(marker.exists)
    problem.check(model)
    call.result()
    wait_until_whole(model, 3)
    assert pids(client) == before


def test_it_is_killed_in_the_end(client, problem, tmp_path):
    model, marker, (worker, pid) = (
        problem.fit(client),
        tmp_path / "armed",
        min(pids(client).items()),
    )
    with dask.config.set({"mgknn.busy-timeout": "5s"}):
        task = client.submit(_hog, marker, 3600, workers=[worker])
        wait_until(marker.exists)
        problem.check(model)
        wait_until(lambda: not alive(pid))
    task.cancel()
    assert any("busy-timeout" in event["message"] for event in model.index_.status()["events"])


@pytest.mark.comms
def test_with_kills_off_a_frozen_worker_is_routed_around_until_it_returns(client, problem, trap):
    with dask.config.set({"mgknn.kill": False}):
        model, before = problem.fit(client), pids(client)
    sprung = trap(client, "search", injection.freeze)
    problem.check(model)
    wait_until(lambda: "repair" in actions(model))
    problem.check(problem.fit(client))
    os.kill(sprung.pid, signal.SIGCONT)
    wait_until_whole(model, 3)
    problem.check(model)
    assert pids(client) == before


@pytest.mark.filterwarnings("ignore:Couldn't detect a suitable IP")
@pytest.mark.skipif(transports.default() != "tcp", reason="its cluster uses in-process comms")
def test_a_worker_with_no_nanny_is_routed_around(problem):
    release = threading.Event()
    armed = iter([True])

    def hook(phase):
        if phase == "search" and next(armed, False):
            release.wait()

    with plain_cluster(
        2, processes=False, host=None, worker_dashboard_address="127.0.0.1:0"
    ) as client:
        model = problem.fit(client, lazy=True)
        executor.hooks.append(hook)
        try:
            problem.check(model)
            wait_until(lambda: "evict" in actions(model))
        finally:
            release.set()
            executor.hooks.remove(hook)
        wait_until_whole(model, 2)
        problem.check_lazy(client, problem.lazy_result(model))
        assert "kill" not in actions(model)


def test_one_callers_stall_is_routed_around_by_all_until_the_next_report(client, problem):
    model, catalog = problem.fit(client), client.cluster.scheduler.plugins["mgknn"]
    index, slow = id_of(model.index_), addresses(client)[0]

    def firsts(fault):
        return {workers[0] for workers in client.sync(catalog.route, index, fault).holders}

    assert slow in firsts(None)
    assert slow not in firsts(Fault(Kind.STALLED, slow))
    wait_until(lambda: slow in firsts(None))


@pytest.mark.comms
@pytest.mark.usefixtures("patient")
def test_one_slow_connection_diverts_calls_through_the_scheduler_only_briefly(
    client, problem, monkeypatch
):
    model, connect, dialled = problem.fit(client), dask_internals.comms._connect, []

    async def slow_at_first(pool, address, timeout):
        if pool is client.rpc and address != client.scheduler.address:
            dialled.append(address)
            if len(dialled) == 1:
                raise OSError("Timed out")
        return await connect(pool, address, timeout)

    monkeypatch.setattr(dask_internals.comms, "_connect", slow_at_first)
    wait_until(lambda: problem.check(model) or len(dialled) > 1, link._LONG_SPELL / 2)
    assert actions(model) == []
