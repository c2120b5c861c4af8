"""Disk, memory or workers run short, and the call still ends."""

import os
import resource
import signal
from concurrent.futures import CancelledError, ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from distributed.core import Status

import mgknn
from mgknn.deadline import Deadline
from tests.faults import injection
from tests.faults.injection import nannies, pids
from tests.faults.problem import actions, wait_until_whole
from tests.oracle import assert_identical
from tests.support import addresses, catalog_of, plain_cluster, wait_until

pytestmark = pytest.mark.parametrize("device", ["cpu"])


def _limit_files(size):
    """As on a full disk, a write fails part of the way."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def _refuse_folders(dask_worker, refusing):
    """As on a read-only disk, which the superuser cannot get by changing permissions."""
    agent = dask_worker.plugins["mgknn"]
    agent._files._folder = agent.folder / "ledger" if refusing else agent.folder


@pytest.mark.parametrize("problem_with_disk", ["full", "read-only"])
@pytest.mark.parametrize("source", ["memory", "files"])
def test_a_scratch_folder_cannot_be_written(client, problem, tmp_path, problem_with_disk, source):
    problem.fit(client).save(tmp_path)
    problem.close()

    def spoil(workers, spoilt=True):
        if problem_with_disk == "full":
            client.run(_limit_files, 1000 if spoilt else resource.RLIM_INFINITY, workers=workers)
        else:
            client.run(_refuse_folders, refusing=spoilt, workers=workers)

    def fit():
        return mgknn.load(tmp_path, client=client) if source == "files" else problem.fit(client)

    try:
        spoil(addresses(client)[:1])
        with fit() as model:
            problem.check(model)
            shards = model.index_.status()["shards"]
            assert {tuple(sorted(shard["copies"])) for shard in shards} == {
                (*addresses(client)[1:],)
            }
        spoil(None)
        with pytest.raises(
            mgknn.ClusterError, match=r"scratch folder \S*mgknn-\S* cannot be written"
        ):
            fit()
    finally:
        spoil(None, spoilt=False)


def test_a_fit_that_the_workers_cannot_hold_is_refused(problem):
    with (
        dask.config.set({"distributed.worker.memory.monitor-interval": "100ms"}),
        plain_cluster(2, memory_limit="400MiB") as client,
    ):
        model, before, shape = problem.fit(client), pids(client), (750_000, 128)
        for rows in np.zeros(shape, np.float32), da.zeros(shape, dtype=np.float32, chunks=50_000):
            with pytest.raises(ValueError, match=r"does not fit.*366\.21 MiB.*has only.* MiB left"):
                mgknn.Index.build(rows, client=client, device="cpu")
            problem.check(model)
        assert (pids(client), actions(model)) == (before, [])


def _pause(dask_worker, paused):
    dask_worker.periodic_callbacks["memory_monitor"].stop()
    dask_worker.status = Status.paused if paused else Status.running


def test_a_lazy_result_with_no_worker_to_run_it_ends(problem):
    with plain_cluster(1) as client, dask.config.set({"mgknn.recovery-timeout": "1s"}):
        model = problem.fit(client)
        client.run(_pause, paused=True)
        others = client.submit(int, 7)
        with pytest.raises(CancelledError, match="Dask has paused it"):
            problem.check_lazy(client, problem.lazy_result(model))
        client.run(_pause, paused=False)
        assert others.result() == 7
        problem.check_lazy(client, problem.lazy_result(model))
        client.cluster.scale(0)
        wait_until(lambda: not client.nthreads())
        with pytest.raises(CancelledError, match="No worker became available"):
            problem.check_lazy(client, problem.lazy_result(model))


def _slowly(block, marker):
    wait_until(marker.exists)
    return block


def test_a_sick_worker_that_is_not_replaced_fails_no_healthy_call(client, problem, tmp_path):
    settings = {"mgknn.kill": False, "mgknn.busy-timeout": "0.2s", "mgknn.recovery-timeout": "0.3s"}
    with dask.config.set({"mgknn.kill": False}):
        model, (sick, *others) = problem.fit(client), addresses(client)
    expected, marker, asked = model.kneighbors(), tmp_path / "go", []
    os.kill(pid := pids(client)[sick], signal.SIGSTOP)
    try:
        wait_until(lambda: "evict" in actions(model))
        assert_identical(model.kneighbors(), expected)
        with dask.annotate(workers=others):
            slow = da.from_array(problem.X, -1).map_blocks(_slowly, marker, meta=problem.X[:0])
            total = dask.delayed(np.max)(slow.to_delayed(optimize_graph=False)[0, 0])
        with dask.config.set(settings), ThreadPoolExecutor(1) as pool:
            (watch := Deadline(None)).progress = lambda *_: asked.append(1)
            call = pool.submit(model.index_._shards.compute, [total], watch)
            # For longer than the two timeouts together.
            wait_until(lambda: len(asked) > 3 or call.done())
            marker.touch()
            assert call.result() == [problem.X.max()]
            stuck = dask.delayed(int)(client.submit(int, workers=[sick], pure=False))
            with pytest.raises(mgknn.ClusterError, match=f"held up, because worker {sick}"):
                model.index_._shards.compute([stuck], watch)
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_until_whole(model, 3)


def test_an_exception_does_not_end_the_catalogs_housekeeping(client, problem, monkeypatch, caplog):
    index, state, ticks = problem.fit(client).index_, catalog_of(client).state, []

    def failing(*arguments):
        ticks.append(arguments)
        raise ZeroDivisionError

    with monkeypatch.context() as patch, caplog.at_level("ERROR", "mgknn"):
        patch.setattr(state, "tick", failing)
        wait_until(lambda: len(ticks) > 1)
    assert "housekeeping failed" in caplog.text
    index._shards.abandon()
    wait_until(lambda: index._shards.id not in state.entries)


def test_an_exception_does_not_end_a_workers(client, problem, trap):
    model, nanny = problem.fit(client), nannies(client)[0]
    sprung = trap(client, "check", injection.exception, workers=[nanny.worker_address])
    wait_until(lambda: sprung.sprung)
    (copy := next(nanny.plugins["mgknn"].folder.glob(f"{model.index_._shards.id}/*"))).unlink()
    wait_until(copy.exists)
