"""Workers leave and join; copies are lost and restored."""

import os
import signal

import dask
import pytest

import mgknn
from tests.faults import injection
from tests.faults.injection import nannies, pids
from tests.faults.problem import actions, wait_until_whole
from tests.support import addresses, plain_cluster, wait_until

IMPATIENT = {"mgknn.recovery-timeout": "2s"}


def lose_for_good(client, nanny):
    """As when a machine goes: no notice, no restart, and nothing left on its disk."""
    address = nanny.worker_address
    client.sync(client.cluster.scheduler.rpc(nanny.address).close_gracefully)
    os.kill(nanny.pid, signal.SIGKILL)
    wait_until(lambda: address not in client.nthreads() and nanny.status.name == "closed")


@pytest.mark.comms
def test_copies_are_restored_and_a_new_worker_gets_its_share(problem):
    with plain_cluster(3) as client:
        model = problem.fit(client)
        lose_for_good(client, nannies(client)[0])
        problem.check(model)
        status = wait_until_whole(model, 2)
        assert all(len(shard["copies"]) == 2 for shard in status["shards"])
        assert "repair" in actions(model)
        client.cluster.scale(len(nannies(client)) + 1)
        wait_until_whole(model, 3)
        wait_until(lambda: all(len(s["copies"]) == 2 for s in model.index_.status()["shards"]))
        problem.check(model)


def test_a_crash_during_repair(problem, trap):
    with plain_cluster(3) as client:
        model, (gone, *staying) = problem.fit(client), nannies(client)
        sprung = trap(
            client, "repair", injection.segfault, workers=[n.worker_address for n in staying]
        )
        lose_for_good(client, gone)
        wait_until(lambda: sprung.sprung)
        problem.check(model)
        wait_until_whole(model, 2)


@pytest.mark.comms
def test_workers_that_are_retired_or_scaled_away_hand_over_their_last_copies(problem):
    with plain_cluster(3) as client:
        model = problem.fit(client, replicas=1)
        last = client.cluster.workers[2].worker_address
        assert list(client.retire_workers([last], close_workers=True)) == [last]
        problem.check(model)
        client.cluster.scale(1)
        wait_until(lambda: len(addresses(client)) == 1)
        wait_until_whole(model, 1)
        problem.check(model)


def test_lost_rows_are_named_and_so_is_an_empty_cluster(problem):
    with plain_cluster(2) as client:
        model, (first, second) = problem.fit(client, replicas=1), nannies(client)
        shards = model.index_.status()["shards"]
        start, stop = next(s["rows"] for s in shards if s["copies"] == [first.worker_address])
        lose_for_good(client, first)
        with dask.config.set(IMPATIENT):
            with pytest.raises(mgknn.DataLostError, match=f"rows {start} to {stop - 1}"):
                model.predict(problem.Q)
            assert model.index_.status()["state"] == "unavailable"
            with pytest.raises(mgknn.DataLostError):
                problem.check_lazy(client, problem.lazy_result(model))
        problem.check(model.fit(problem.X, problem.y))
        lose_for_good(client, second)
        with dask.config.set(IMPATIENT):
            with pytest.raises(mgknn.ClusterError, match=r"No healthy worker.*recovery-timeout"):
                model.predict(problem.Q)
            with pytest.raises(mgknn.ClusterError, match="No worker became available"):
                problem.fit(client, lazy=True)


def test_a_damaged_copy_is_never_used(client, problem):
    model, nanny = problem.fit(client), nannies(client)[0]
    copies = list(nanny.plugins["mgknn"].folder.glob(f"{model.index_._shards.id}/*"))
    os.kill(pid := nanny.pid, signal.SIGSTOP)
    for path in copies:
        path.write_bytes(bytes(100) + path.read_bytes()[100:])
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in pids(client).values())
    wait_until_whole(model, 3)
    problem.check(model)
    assert "repair" in actions(model)


@pytest.mark.comms
def test_a_restart_of_the_cluster_keeps_the_index(client, problem):
    model = problem.fit(client, replicas=1)
    client.restart()
    problem.check(model)


def test_a_fit_ends_although_no_copy_can_be_made(client, problem):
    problem.fit(client).close()  # New workers may take over a second to import mgknn.
    with dask.config.set({"mgknn.recovery-timeout": "1s"}):
        client.run(injection.always, "copy", injection.exception, workers=addresses(client)[:1])
        model = problem.fit(client)
        problem.check(model)
        assert "bar" in actions(model)
        client.run(injection.always, "copy", injection.exception)
        with pytest.raises(
            mgknn.ClusterError, match=r"(?s)raised an exception during copy.*injected"
        ):
            problem.fit(client)
