"""A worker fails, and the answer is the same."""

import gc
import logging
import os
import signal
import time
from contextlib import nullcontext
from types import SimpleNamespace

import dask
import pytest
from distributed import wait

import mgknn
from mgknn.cluster.client import link
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.worker import agent
from mgknn.settings import Limits
from tests import transports
from tests.datasets import gaussian, rows_and_queries
from tests.faults import injection as faults
from tests.faults.injection import alive, pids
from tests.faults.problem import Problem, actions, wait_until_whole
from tests.oracle import assert_exact
from tests.support import addresses, comms, plain_cluster, wait_until

REDUCING = "exchange" if transports.is_nccl() else "merge"


def survives(client, problem, trap, phase, fault):
    model, before = problem.fit(client), set(pids(client).values())
    sprung = trap(client, phase, fault)
    problem.check(model)
    assert sprung.sprung
    wait_until(lambda: not alive(sprung.pid))
    wait_until_whole(model, 3)
    problem.check(model)
    assert before - set(pids(client).values()) == {sprung.pid}
    return model


@pytest.mark.comms
@pytest.mark.parametrize(("phase", "fault"), [("search", faults.segfault), (REDUCING, faults.kill)])
def test_a_crash_in_a_query(client, problem, trap, caplog, phase, fault):
    with caplog.at_level(logging.INFO, "mgknn"):
        model = survives(client, problem, trap, phase, fault)
        events = model.index_.status()["events"]
    assert {"lost", "retry"} <= {event["action"] for event in events}
    for event in events:
        assert f"mgknn: {event['message']}" in caplog.messages
        assert event in [logged for _, logged in client.get_events("mgknn")]


def test_a_task_may_start_while_the_plugin_is_set_up():
    joining = SimpleNamespace(plugins={PLUGIN: agent.Agent(None, None, None, Limits.current())})
    (own := object.__new__(link.Link)).node = joining
    assert (type(own.waiting()), own.worker) == (nullcontext, None)


@pytest.mark.comms
def test_dead_workers_are_forgotten(client, problem):
    scheduler, model = client.cluster.scheduler, problem.fit(client)
    problem.check(model)
    victim = min(client.rpc.available.keys() & pids(client).keys())
    stealing = scheduler.extensions["stealing"]
    stealing.in_flight_tasks[scheduler.workers[victim]] += 0  # As balancing does.
    os.kill(pids(client)[victim], signal.SIGKILL)
    wait_until(lambda: victim not in scheduler.workers)
    faults.wait_for_replacements(client)
    # The pool is swept when a new address is dialled.
    wait_until(lambda: problem.check(problem.fit(client)) or victim not in client.rpc.available)
    assert victim not in [worker.address for worker in list(stealing.in_flight_tasks)]


@pytest.mark.parametrize(
    "fault", [comms(f) if f in (faults.freeze, faults.stuck) else f for f in faults.STALLS]
)
def test_a_stalled_worker_is_replaced(client, problem, trap, fault):
    assert {"evict", "kill"} <= set(actions(survives(client, problem, trap, "search", fault)))


@pytest.mark.comms
@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"])
@pytest.mark.parametrize("fault", faults.GPU_FAULTS)
def test_a_fault_on_the_gpu(client, problem, trap, fault):
    assert "kill" in actions(survives(client, problem, trap, "search", fault))


@pytest.mark.comms
@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"])
def test_a_context_ruined_by_someone_elses_task(client, problem):
    model, (victim, pid) = problem.fit(client), min(pids(client).items())
    task = client.submit(faults.illegal_access, workers=[victim], pure=False)
    wait_until(lambda: task.done() or not alive(pid))
    wait_until(lambda: not alive(pid))
    wait_until_whole(model, 3)
    problem.check(model)


def _limit_gpu_memory(size):
    import cupy as cp

    cp.get_default_memory_pool().free_all_blocks()
    cp.get_default_memory_pool().set_limit(size)


def _streamed_shards(dask_worker):
    loaded = dask_worker.plugins["mgknn"]._store._loaded.values()
    return sum(each.streams for each in loaded)


@pytest.mark.comms
@pytest.mark.gpu
@pytest.mark.usefixtures("patient")
def test_workers_short_of_gpu_memory(client):
    problem, before = Problem("gpu", n_rows=400_000), pids(client)
    client.run(_limit_gpu_memory, 12 * 2**20)
    try:
        model = problem.fit(client)
        problem.check(model)
        assert all(client.run(_streamed_shards).values())
        assert (pids(client), actions(model)) == (before, [])
    finally:
        client.run(_limit_gpu_memory, 0)
        problem.close()


def _count_passes(dask_worker):
    from mgknn.search.gpu import searcher, streaming

    dask_worker.passes = []
    searcher.stream = lambda block, *rest: (
        dask_worker.passes.append(1) or streaming.stream(block, *rest)
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("patient")
def test_a_shard_that_streams_crosses_the_bus_once_for_a_large_search(client):
    X, Q = rows_and_queries(gaussian, 0, 6_000_000, 24, 40_000)
    client.run(_limit_gpu_memory, 100 * 2**20)
    try:
        with mgknn.Index.build(X, client=client, device="gpu", replicas=1) as index:
            client.run(_count_passes)
            found = index.search(Q, 1)
            passes = client.run(lambda dask_worker: len(dask_worker.passes))
        assert set(passes.values()) == {2}
        assert_exact(X, Q[:3], 1, [part[:3] for part in found])
    finally:
        client.run(_limit_gpu_memory, 0)


def test_out_of_host_memory(problem, trap):
    limit = "3GB" if problem.device == "gpu" else "1500MB"  # CUDA and its compiler take over 1 GB.
    with (
        dask.config.set({"distributed.worker.memory.monitor-interval": "100ms"}),
        plain_cluster(2, memory_limit=limit) as client,
    ):
        model = problem.fit(client)
        with dask.config.set({"mgknn.kill": False}):
            sprung = trap(client, "search", faults.out_of_memory)
            problem.check(model)
            wait_until(lambda: not alive(sprung.pid))


@pytest.mark.parametrize(
    ("phase", "fault", "lazy"),
    [
        comms("store", faults.segfault, False),
        comms("store", faults.freeze, True),
        ("load", faults.kill, True),
        ("load", faults.stuck, False),
        comms("repair", faults.segfault, False),
        comms("copy", faults.stuck_with_gil, True),
        ("store", faults.exception, True),
        ("load", faults.exception, False),
    ],
)
def test_a_fault_in_a_fit(client, problem, trap, phase, fault, lazy):
    sprung = trap(client, phase, fault)
    model = problem.fit(client, lazy)
    assert sprung.sprung
    problem.check(model)
    if fault is not faults.exception:
        wait_until(lambda: not alive(sprung.pid))
        wait_until_whole(model, 3)


@pytest.mark.comms
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_fault_while_idle(client, problem, sent):
    model, pid = problem.fit(client), min(pids(client).values())
    os.kill(pid, sent)
    wait_until(lambda: not alive(pid))
    problem.check(model)
    wait_until_whole(model, 3)


@pytest.mark.usefixtures("patient")
def test_an_exception_is_retried_elsewhere(client, problem, trap):
    model, before = problem.fit(client), pids(client)
    sprung = trap(client, "search", faults.exception)
    problem.check(model)
    assert sprung.sprung
    assert (pids(client), actions(model)) == (before, ["retry"])


@pytest.mark.comms
def test_an_exception_with_no_other_copy_comes_with_its_traceback(client, problem, trap):
    model, worker = problem.fit(client, replicas=1), addresses(client)[0]
    # A failure within an NCCL group earns one more attempt, over Dask's comms.
    for _ in range(1 + transports.is_nccl()):
        trap(client, "search", faults.exception, workers=[worker])
    told = rf"(?s){worker} raised an exception during search of shards \d.*injection\.py.*injected"
    with pytest.raises(mgknn.ClusterError, match=told):
        model.predict(problem.Q)
    problem.check(model)


@pytest.mark.comms
@pytest.mark.parametrize("replicas", [1, 2])
def test_every_worker_segfaults_at_once(client, problem, trap, replicas):
    model = problem.fit(client, replicas=replicas)
    traps = [trap(client, "search", faults.segfault, workers=[w]) for w in addresses(client)]
    for pid in list(pids(client).values())[1:]:
        os.kill(pid, signal.SIGSEGV)
    problem.check(model)
    assert any(each.sprung for each in traps)


def test_the_only_worker_segfaults(problem, trap):
    with mgknn.local_cluster(1, problem.device) as client:
        model = problem.fit(client)
        sprung = trap(client, "search", faults.segfault)
        problem.check(model)
        assert sprung.sprung


@pytest.mark.parametrize(
    "fault", [comms(faults.segfault), comms(faults.freeze), faults.stuck_with_gil]
)
def test_a_lazy_result_survives_the_worker_running_a_block(client, problem, trap, fault):
    model = mgknn.NearestNeighbors(client=client, device=problem.device).fit(problem.X)
    result = problem.lazy_result(model)
    keeper = problem.fit(client)
    del model
    gc.collect()
    sprung = trap(client, "search", fault)
    problem.check_lazy(client, result)
    wait_until(lambda: not alive(sprung.pid))
    wait_until_whole(keeper, 3)


@pytest.mark.parametrize("block", [16, -1], ids=["blocks", "one-block"])
def test_a_persisted_result_survives_the_worker_holding_a_block(client, problem, block):
    model = mgknn.NearestNeighbors(client=client, device=problem.device).fit(problem.X)
    result = client.persist(list(problem.lazy_result(model, block)))
    with client.as_current():
        wait(result)
    catalog, index = client.cluster.scheduler.plugins["mgknn"], model.index_._shards.id
    del model
    gc.collect()
    # Only the scheduler's tasks refer to the index now, and its grace has run out.
    expires = wait_until(lambda: catalog.lifetimes.of[index].expires)
    wait_until(lambda: time.monotonic() > expires + 1)
    holder = next(iter(client.who_has(client.futures_of(result)).values()))[0]
    os.kill(pids(client)[holder], signal.SIGSTOP)
    problem.check_lazy(client, result)
    del result
    wait_until(lambda: index not in catalog.state.entries)
