"""The life of an NCCL group: with real NCCL on GPU workers, and a fake one on CPU workers."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import dask
import numpy as np
import pytest

import mgknn
from mgknn.cluster.client import shares
from mgknn.cluster.protocol.transports import nccl_binding, nccl_rule
from mgknn.cluster.worker import executor
from tests import transports
from tests.exchange import fake
from tests.exchange.timelines import exchanges, nccl_ranks, traced
from tests.faults import injection as faults
from tests.faults.injection import Trap, alive, pids
from tests.faults.problem import Problem, actions, wait_until_whole
from tests.oracle import assert_identical
from tests.support import (
    PATIENCE,
    addresses,
    another_client,
    patient_workers,
    plain_cluster,
    wait_until,
)

PHASES = ["join", "broadcast", "exchange", "leave"]
FAULTS = [faults.segfault, faults.freeze, faults.exception, faults.allocation_fails]


@pytest.fixture(scope="module")
def clusters():
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(plain_cluster(3, transport=name)))


def _tidy():
    executor.hooks.clear()
    fake.cues.clear()
    return fake.offences


@pytest.fixture
def client(clusters, device):
    name = {"cpu": "fake-nccl", "gpu": "nccl"}[device]
    if problem := transports.obstacle(name):
        pytest.skip(problem)
    # Real NCCL can take seconds to abort.
    stall = {"cpu": "2s", "gpu": "4s"}[device]
    limits = {"mgknn.stall-timeout": stall, "mgknn.kill-limit": 1000}
    client = clusters(name)
    with dask.config.set(limits | transports.settings(name)):
        yield client
    faults.wait_for_replacements(client)
    assert not any(client.run(_tidy).values())


@pytest.fixture
def problem(device):
    with closing(Problem(device)) as problem:
        yield problem


def generation(client, problem, model):
    """Wait until all three workers exchange over NCCL. Returns the leader and its count."""
    wait_until_whole(model, 3)

    def formed():
        ranks = nccl_ranks(traced(lambda: problem.check(model)))
        return sorted(ranks) == addresses(client) and (min(ranks), ranks[min(ranks)])

    return wait_until(formed)


def waiting_for_a_group(client, problem):
    """An index whose first search will wait for a new generation."""
    client.run(faults.dissolve_group)
    wait_until_whole(model := problem.fit(client), 3)
    return model


def matrix():
    """All of it on the GPU. On the CPU, each fault and each phase once."""
    for (i, phase), (j, fault) in itertools.product(enumerate(PHASES), enumerate(FAULTS)):
        yield pytest.param("gpu", phase, fault, (i + j) % 3, marks=pytest.mark.gpu)
        if (i + j) % 4 == 2:
            yield "cpu", phase, fault, i % 3


@pytest.mark.parametrize(("device", "phase", "fault", "rank"), list(matrix()))
def test_a_rank_fails(client, problem, tmp_path, phase, fault, rank):
    model = problem.fit(client)
    old, before = generation(client, problem, model), set(pids(client).values())
    trap = Trap(client, tmp_path, phase, fault, [addresses(client)[rank]])
    if phase == "leave":
        # The group is torn down in mid-query, because another rank fails.
        Trap(client, tmp_path, "exchange", faults.exception, [addresses(client)[rank - 1]])
    if phase == "join":
        model = waiting_for_a_group(client, problem)
    problem.check(model)
    wait_until(lambda: trap.sprung)
    fatal = fault in (faults.segfault, faults.freeze)
    wait_until(lambda: alive(trap.pid) != fatal)
    assert generation(client, problem, model) != old
    assert before - set(pids(client).values()) == ({trap.pid} if fatal else set())
    assert "retry" in actions(model)


def _hold_up(phase, gate):
    def hook(current):
        if current == phase:
            gate.touch()
            wait_until(lambda: not gate.exists())

    executor.hooks.append(hook)


@pytest.mark.parametrize("phase", ["offer", "join"])
@pytest.mark.usefixtures("patient")
def test_searches_go_on_while_a_generation_forms(client, problem, tmp_path, phase):
    dask.config.set({"mgknn.stall-timeout": PATIENCE})  # Until the end of the client's fixture.
    model, gate = problem.fit(client), tmp_path / "gate"
    old = generation(client, problem, model)
    client.run(_hold_up, phase, gate, workers=addresses(client)[1:2])
    client.run(faults.dissolve_group)
    problem.check(model)
    wait_until(gate.exists)
    moves = exchanges(traced(lambda: problem.check(model)))
    # Under auto, not even the first search of an index waits.
    with (
        dask.config.set({"mgknn.exchange": "auto"}),
        mgknn.Index.build(problem.X, client=client) as index,
    ):
        moves += exchanges(traced(lambda: index.search(np.zeros((nccl_rule.LEAST_BATCH, 24)), 2)))
    client.run(_tidy)
    gate.unlink()
    assert {move["args"]["transport"] for move in moves} == {"tcp"}
    assert generation(client, problem, model) == (old[0], old[1] + 1)
    assert actions(model) == []


@pytest.mark.parametrize("fault", [faults.segfault, faults.stuck, faults.exception])
def test_a_rank_fails_in_a_set_up_that_nobody_waits_for(client, problem, tmp_path, fault):
    model = problem.fit(client)
    old, before = generation(client, problem, model), set(pids(client).values())
    trap = Trap(client, tmp_path, "join", fault, addresses(client)[1:2])
    client.run(faults.dissolve_group)
    wait_until(lambda: problem.check(model) or trap.sprung)
    fatal = fault is not faults.exception
    wait_until(lambda: problem.check(model) or alive(trap.pid) != fatal)
    assert generation(client, problem, model) != old
    assert before - set(pids(client).values()) == ({trap.pid} if fatal else set())


def _requests(dask_worker):
    return dask_worker.plugins["mgknn"]._coordinator._queue._requests


def _rests(dask_worker):
    return dask_worker.plugins["mgknn"]._coordinator._leader._setbacks._rest


@pytest.mark.parametrize("device", ["cpu"])
def test_set_ups_that_keep_failing_are_rested(client, problem):
    model = problem.fit(client)
    leader, count = generation(client, problem, model)
    client.run(faults.always, "join", faults.exception, workers=addresses(client)[1:2])
    client.run(faults.dissolve_group)
    wait_until(lambda: problem.check(model) or client.run(_rests)[leader] >= 3)
    client.run(_tidy)
    assert generation(client, problem, model)[1] <= count + 4


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.usefixtures("patient")
def test_callers_that_wait_share_one_set_up(client, problem, tmp_path):
    dask.config.set({"mgknn.stall-timeout": PATIENCE})  # Until the end of the client's fixture.
    leader, _ = generation(client, problem, problem.fit(client))
    models, gate = [waiting_for_a_group(client, problem) for _ in range(4)], tmp_path / "gate"
    client.run(_hold_up, "offer", gate, workers=(second := addresses(client)[1:2]))
    client.run(faults.always, "offer", faults.exception, workers=second)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(model.kneighbors, problem.Q) for model in models]
        wait_until(lambda: gate.exists() and client.run(_requests)[leader] == 4)
        gate.unlink()
        for call in calls:
            assert_identical(call.result(), problem.neighbors)
    assert client.run(_rests)[leader] == 1


def _cue(**cues):
    fake.cues.update(cues)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("operation", "cue"),
    [
        ("join", "fail"),
        ("broadcast", "garbage"),
        ("broadcast", "stall"),
        ("all_to_all", "garbage"),
        ("all_to_all", "fail"),
    ],
)
@pytest.mark.usefixtures("patient")
def test_the_binding_misbehaves(client, problem, operation, cue):
    model = problem.fit(client)
    old, before = generation(client, problem, model), pids(client)
    if operation == "join":
        model = waiting_for_a_group(client, problem)
    client.run(_cue, **{operation: cue}, workers=addresses(client)[1:2])
    problem.check(model)
    assert generation(client, problem, model) > old
    assert (pids(client), actions(model)) == (before, ["retry"])


@pytest.mark.parametrize("device", ["cpu"])
def test_a_process_whose_abort_sticks_is_replaced(client, problem):
    model, worker = problem.fit(client), addresses(client)[2]
    old, pid = generation(client, problem, model), pids(client)[worker]
    client.run(_cue, all_to_all="fail", abort="stall", workers=[worker])
    problem.check(model)
    wait_until(lambda: not alive(pid))
    assert generation(client, problem, model) != old
    assert "kill" in actions(model)


@pytest.mark.usefixtures("patient")
def test_threads_clients_and_indexes_share_one_schedule(client, problem, device, monkeypatch):
    monkeypatch.setattr(shares, "BATCH", 25)
    shared = problem.fit(patient_workers(client))
    old = generation(client, problem, shared)

    def work(seed):
        own = Problem(device, 500 + 99 * seed, seed)
        with another_client(client) as other:
            model = own.fit(other, replicas=1)
            for _ in range(2):
                own.check(model)
                problem.check(shared)
                own.check_lazy(other, own.lazy_result(model, 31))
            assert actions(model) == []

    with ThreadPoolExecutor(4) as pool:
        events = traced(lambda: list(pool.map(work, range(4))))
    moves = [event["args"] for event in events if event["name"] == "exchange"]
    assert {(move["transport"], move.get("generation")) for move in moves} == {("nccl", old[1])}


def _obstruct(dask_worker):
    dask_worker.plugins["mgknn"]._coordinator._rank.group.binding.attach = _out_of_order


def _out_of_order(choice):
    raise nccl_binding.Unusable("it is out of order.")


def _mend(dask_worker):
    del dask_worker.plugins["mgknn"]._coordinator._rank.group.binding.attach


def test_a_refusal_reaches_a_caller_that_has_stopped_waiting(client, problem):
    model = problem.fit(client)
    generation(client, problem, model)
    client.run(_obstruct, workers=(second := addresses(client)[1:2]))
    try:
        client.run(faults.dissolve_group)
        with pytest.raises(ValueError, match="it is out of order"):
            wait_until(lambda: problem.check(model))
        with pytest.raises(ValueError, match="it is out of order"):
            problem.check(model)
    finally:
        client.run(_mend, workers=second)
    assert len(nccl_ranks(traced(lambda: problem.check(model)))) == 3


def test_auto_takes_nccl_for_large_batches_with_a_gpu_a_worker(client, problem, device):
    queries = np.zeros((nccl_rule.LEAST_BATCH, 24))

    def uses_nccl(queries):
        with mgknn.Index.build(problem.X, client=client) as index:
            index.search(queries, 2)
            wait_until(lambda: not any(client.run(faults.is_setting_up).values()))
            return bool(nccl_ranks(traced(lambda: index.search(queries, 2))))

    generation(client, problem, problem.fit(client))
    with dask.config.set({"mgknn.exchange": "auto"}):
        assert not uses_nccl(queries[1:])
        # The fake gives each worker a GPU of its own, and the test cluster has them share one.
        assert uses_nccl(queries) == (device == "cpu")
