"""A small regression problem whose answer is known, bit for bit, from a fit in this process."""

import copy
import functools

import dask
import dask.array as da
import numpy as np

import mgknn
from tests.datasets import gaussian, rows_and_queries
from tests.oracle import assert_exact, assert_identical
from tests.support import wait_until


@functools.lru_cache(8)
def _solved(device, n_rows, seed):
    X, Q = rows_and_queries(gaussian, seed, n_rows, 24, 60)
    y = np.arange(float(n_rows))
    with mgknn.KNeighborsRegressor(device=device).fit(X, y) as model:
        neighbors, predictions = model.kneighbors(Q), model.predict(Q)
    assert_exact(X, Q, 5, neighbors)
    return X, Q, y, neighbors, predictions


class Problem:
    def __init__(self, device, n_rows=3000, seed=0):
        self.device, self._models = device, []
        solved = copy.deepcopy(_solved(device, n_rows, seed))
        self.X, self.Q, self.y, self.neighbors, self.predictions = solved

    def fit(self, client, lazy=False, **options):
        model = mgknn.KNeighborsRegressor(client=client, device=self.device, **options)
        self._models.append(model)
        if lazy:
            return model.fit(da.from_array(self.X, (700, -1)), da.from_array(self.y, 1100))
        return model.fit(self.X, self.y)

    def check(self, model):
        assert_identical(model.kneighbors(self.Q), self.neighbors)
        assert_identical([model.predict(self.Q)], [self.predictions])

    def lazy_result(self, model, block=16):
        return model.kneighbors(da.from_array(self.Q, (block, -1)))

    def check_lazy(self, client, result):
        assert_identical(dask.compute(*result, scheduler=client), self.neighbors)

    @staticmethod
    def room_for_half(model):
        """The ``mgknn.cache-size`` with which a worker can serve half the shards, and no more."""
        spec, status = model.index_._shards.spec, model.index_.status()
        on_cpu = {worker["device"] for worker in status["workers"].values()} == {"CPU"}
        cached = -(-spec.n_shards // 2) - spec.n_shards // len(status["workers"])
        return cached * spec.loaded_bytes(on_cpu)

    def close(self):
        while self._models:
            self._models.pop().close()


def actions(model):
    """Those that follow from faults. Copies are cached whenever there are enough searches."""
    events = model.index_.status()["events"]
    return [event["action"] for event in events if event["action"] != "cache"]


def wait_until_whole(model, n_workers):
    """Until every worker is up and serves its even share, and every copy is made."""

    def whole():
        status = model.index_.status()
        durable = [{*shard["serving"]} - {*shard["cached"]} for shard in status["shards"]]
        served = [sum(w in servers for servers in durable) for w in status["workers"]]
        states = [worker["state"] for worker in status["workers"].values()]
        even = sum(served) == len(status["shards"]) and max(served) - min(served) <= 1
        return status["state"] == "ok" and states == ["up"] * n_workers and even and status

    return wait_until(whole)
