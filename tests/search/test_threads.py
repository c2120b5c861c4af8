"""Many queries on the CPU are shared among as many threads as BLAS has."""

import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import mgknn
from mgknn.deadline import Deadline
from mgknn.search import blas
from mgknn.search.cpu import threads
from mgknn.search.gpu import clusters
from mgknn.search.monitor import Monitor
from tests.datasets import gaussian
from tests.oracle import assert_exact, assert_identical

X = gaussian(np.random.default_rng(0), 700, 12)


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def three_threads():
    blas._libraries.cache_clear()  # Other tests may have loaded more libraries.
    with threadpool_limits(3, "blas"):
        if blas_threads() != {3}:
            pytest.skip("threadpoolctl cannot steer this BLAS")
        yield
        assert blas_threads() == {3}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mgknn_")]


def test_the_same_bits_as_on_one_thread(monkeypatch):
    monkeypatch.setattr(threads, "MOST_SHARE", 100)
    index = mgknn.Index.build(X, device="cpu")
    assert_exact(X, X, 4, found := index.search(X, 4))
    assert index.status()["workers"]["this process"]["answered"] == {"float32": len(X)}
    with threadpool_limits(1, "blas"):
        assert_identical(index.search(X, 4), found)


@pytest.mark.parametrize(("n_queries", "expected"), [(191, [{3}]), (192, [{1}] * 3)])
def test_too_few_queries_leave_the_threads_to_blas(n_queries, expected):
    assert threads.share_out(lambda *_: blas_threads(), X[:n_queries], Monitor()) == expected


def test_a_second_search_stays_on_its_own_thread():
    def second(*_):
        return len(threads.share_out(lambda *_: None, X, Monitor()))

    assert threads.share_out(second, X, Monitor()) == [1] * 3


def test_a_timeout_stops_every_thread():
    def endless(queries, monitor):
        while True:
            monitor.step()

    with pytest.raises(mgknn.DeadlineError):
        threads.share_out(endless, X, Deadline(0.01))


def test_looking_for_clusters_at_a_gpus_fit_wakes_no_thread():
    class Watched(np.ndarray):
        def __matmul__(self, other):
            seen.append(blas_threads())
            return np.asarray(self) @ np.asarray(other)

    seen = []
    clusters.apart(X.view(Watched))
    assert seen == [{1}]
