"""An index among Dask's other features, each of which could leave a call waiting for ever."""

import gc
import multiprocessing
import pickle
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import get_client
from distributed.core import Status

import mgknn
from tests.faults.problem import Problem
from tests.oracle import assert_identical
from tests.support import id_of, indexes_on_workers, plain_cluster, wait_until


@pytest.fixture
def problem():
    problem = Problem("cpu", 300)
    yield problem
    problem.close()


@pytest.fixture(scope="module")
def one_thread():
    with plain_cluster(1, threads_per_worker=1, memory_limit=0) as client:
        yield client


def _use(model, Q):
    return model.predict(Q), model.kneighbors()[1], model.index_.status()["rows"]


@pytest.mark.parametrize("attached", [False, True])
def test_a_scattered_model_refers_to_the_same_rows(one_thread, problem, attached):
    model = problem.fit(one_thread)
    if attached:
        model.publish("scattered")
        model = mgknn.attach("scattered", client=one_thread)
    scattered = one_thread.scatter(model, hash=False)
    predicted, own, n_rows = one_thread.submit(_use, scattered, problem.Q).result()
    assert_identical([predicted, own], [problem.predictions, model.kneighbors()[1]])
    assert n_rows == 300

    borrowed = scattered.result()
    kept = pickle.dumps(borrowed)
    borrowed.close()
    if attached:
        problem.check(model)
        mgknn.unpublish("scattered", client=one_thread)
        problem.close()
    wait_until(lambda: not indexes_on_workers(one_thread))
    problem.check(pickle.loads(kept))


def test_a_scattered_index_outlives_its_first_handle(one_thread, problem):
    def build():
        return mgknn.Index.build(problem.X, client=one_thread, device="cpu")

    scattered, later = one_thread.scatter(build(), hash=False), id_of(build())
    gc.collect()
    wait_until(lambda: later not in indexes_on_workers(one_thread))
    with scattered.result() as index:
        assert_identical(index.search(problem.Q, 5), problem.neighbors)


def test_a_call_on_dasks_own_loop_is_refused(one_thread, problem):
    async def on_loop(call, *arguments):
        call(*arguments)

    model = problem.fit(one_thread)
    with pytest.raises(mgknn.ClusterError, match="while it blocks that loop"):
        one_thread.sync(on_loop, model.predict, problem.Q)
    one_thread.sync(on_loop, model.close)
    wait_until(lambda: not indexes_on_workers(one_thread))


def _fit(X):
    with mgknn.Index.build(da.from_array(X, (100, -1)), client=get_client(), device="cpu") as index:
        return index.status()["rows"]


def test_a_fit_in_the_only_thread_leaves_room_for_its_tasks(one_thread, problem):
    assert one_thread.submit(_fit, problem.X).result() == 300


def _set_status(status, dask_worker):
    dask_worker.status = status


def test_a_paused_worker_is_reported(one_thread, problem):
    one_thread.run(_set_status, Status.paused)
    try:
        (worker,) = one_thread.cluster.scheduler.workers.values()
        wait_until(lambda: worker.status == Status.paused and not worker.executing)
        with pytest.warns(RuntimeWarning, match="Dask has paused it"):
            model = problem.fit(one_thread)
        problem.check(model)
        assert model.index_.status()["workers"][worker.address]["state"] == "paused"
        with (
            dask.config.set({"mgknn.recovery-timeout": "1s", "mgknn.stall-timeout": "2s"}),
            pytest.raises(mgknn.ClusterError, match="Dask has paused it"),
        ):
            problem.fit(one_thread, lazy=True)
    finally:
        one_thread.run(_set_status, Status.running)


def test_a_lazy_result_on_another_cluster(one_thread, problem):
    lazy = problem.lazy_result(problem.fit(one_thread))
    with plain_cluster(1) as other:
        with pytest.raises(mgknn.ClusterError, match="on another cluster"):
            problem.check_lazy(other, lazy)
        assert mgknn.published(client=other) == []
        with pytest.raises(ValueError, match="on another cluster"):
            problem.check_lazy(other, problem.lazy_result(problem.fit(one_thread)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused(one_thread, problem):
    def child():
        for call in model.predict, partial(mgknn.Index.build, client=one_thread):
            try:
                call(problem.Q)
            except mgknn.ClusterError as error:
                theirs.send(str(error))

    model, (ours, theirs) = problem.fit(one_thread), multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        for _ in range(2):
            assert ours.poll(60)
            assert "forked process" in ours.recv()
    finally:
        process.kill()
        process.join()
    problem.check(model)


def test_an_adaptive_cluster_has_workers_for_as_long_as_it_has_an_index(problem):
    with plain_cluster(0) as client:
        client.cluster.adapt(minimum=0, maximum=2, interval="20ms", wait_count=1)
        model, scheduler = problem.fit(client), client.cluster.scheduler
        assert scheduler.adaptive_target() == 1
        problem.check(model)
        model.close()
        wait_until(lambda: not scheduler.workers)


def test_an_index_in_this_process_takes_persisted_inputs(one_thread, problem):
    X, y = one_thread.persist([da.from_array(problem.X, (100, -1)), da.from_array(problem.y, 70)])
    with one_thread.as_current():
        model = mgknn.KNeighborsRegressor(1, device="cpu").fit(problem.X, y)
        assert model.score(X, y) == model.score(X, problem.y) == 1
        frame = dd.from_array(np.column_stack([problem.X, problem.y]), chunksize=100)
        frame = frame.rename(columns=str)
        for source in one_thread.persist(frame), frame.shuffle("0", shuffle_method="p2p"):
            with pytest.warns(UserWarning, match="fitted without feature names"):
                assert model.score(source.iloc[:, :-1], source.iloc[:, -1]) == 1
    assert list(model.index_.status()["workers"]) == ["this process"]
