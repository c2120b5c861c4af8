"""A timeout or Ctrl-C ends the call, and the workers drop its work."""

import os
import signal
import threading
import time

import dask.array as da
import numpy as np
import pytest

import mgknn
from mgknn.cluster.worker import coordinator
from tests.faults.injection import pids
from tests.faults.problem import wait_until_whole
from tests.support import wait_until


def _make_searches_endless(folder):
    """Each leaves a file for as long as it runs. It takes steps, so it never looks stuck."""
    original = coordinator._search_shards

    def search(query, *rest):
        if query.query_type.k != 7:
            return original(query, *rest)
        marker = folder / f"running-{os.getpid()}"
        marker.touch()
        try:
            while True:
                time.sleep(0.02)
                rest[-1].step()
        finally:
            marker.unlink()

    coordinator._search_shards = search


@pytest.mark.comms
@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("how", ["timeout", "ctrl-c"])
def test_stopping_a_query(client, problem, tmp_path, request, how):
    model = problem.fit(client)
    problem.check(model)  # A worker that is still starting would be routed around.
    wait_until_whole(model, 3)
    before, seen = pids(client), []
    client.run(_make_searches_endless, tmp_path)

    def interrupt():
        try:
            seen.append(wait_until(lambda: len(list(tmp_path.iterdir())) == 3))
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if how == "timeout":
        with pytest.raises(mgknn.DeadlineError, match="timeout=1 s"):
            model.set_params(timeout=1).kneighbors(problem.Q, 7)
    else:
        # A job that a shell starts in the background has Ctrl-C ignored.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            model.kneighbors(problem.Q, 7)
        assert seen
    wait_until(lambda: not any(tmp_path.iterdir()))
    problem.check(model.set_params(timeout=None))
    assert pids(client) == before


def test_a_timeout_in_a_fit(client, problem, tmp_path):
    def slow(block):
        wait_until((tmp_path / "go").exists)
        return block

    model, rows = problem.fit(client), da.from_array(problem.X).map_blocks(slow, meta=problem.X[:0])
    with pytest.raises(mgknn.DeadlineError):
        model.set_params(timeout=0.5).fit(rows, problem.y)
    (tmp_path / "go").touch()
    problem.check(model.set_params(timeout=None))


def test_a_timeout_in_this_process(here):
    X = np.random.default_rng(0).normal(size=(2000, 50))
    model = mgknn.NearestNeighbors(**here.options).fit(X)
    with pytest.raises(mgknn.DeadlineError):
        model.set_params(timeout=1e-9).kneighbors(X)
    assert model.set_params(timeout=None).kneighbors(X[:1])[1][0, 0] == 0
