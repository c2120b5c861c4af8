"""Helpers for tests that run on clusters."""

import logging
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import mgknn
from mgknn.arrays import to_host
from mgknn.cluster.client import retry
from tests import transports

#: Seconds for a first connection, in tests that count attempts. The stall timeout still caps it.
PATIENCE = 60
#: Dask's own diagnostics keep a quarter of a core busy for each idle cluster of three workers.
QUIET = {
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.interval": "1s",
    "distributed.worker.memory.monitor-interval": "10s",
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def plain_cluster(n_workers, transport=None, **options):
    """A stock ``LocalCluster`` of processes, with none of mgknn's own set-up."""
    transport = transport or transports.default()
    options = {
        **transports.cluster_options(transport),
        "threads_per_worker": 2,
        "silence_logs": logging.CRITICAL,
        "host": "127.0.0.1",
        **options,
    }
    with (
        dask.config.set(transports.settings(transport)),
        LocalCluster(n_workers=n_workers, dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


class SharedClusters:
    """One of each size. An idle worker and its scheduler cost as much in half a minute as a new
    worker does, so a cluster is kept only while it is being used."""

    def __init__(self):
        self._clients, self._stacks, self._used = {}, {}, set()

    def get(self, n_workers):
        if n_workers not in self._clients:
            stack = self._stacks[n_workers] = ExitStack()
            client = stack.enter_context(plain_cluster(n_workers))
            _slow_heartbeats(client.cluster.scheduler)
            self._clients[n_workers] = patient_workers(client)
        self._used.add(n_workers)
        return self._clients[n_workers]

    def close_unused(self):
        """Those that nobody has asked for since the last call."""
        for n_workers in self._stacks.keys() - self._used:
            self._clients.pop(n_workers, None)
            self._stacks.pop(n_workers).close()
        self._used.clear()

    def close(self):
        self._used.clear()
        self.close_unused()


def _slow_heartbeats(scheduler):
    def answer(**beat):
        return {**scheduler.heartbeat_worker(**beat), "heartbeat-interval": 5}

    scheduler.handlers["heartbeat_worker"] = answer


@dataclass
class Place:
    """Where a test runs: on a device, in this process or on a cluster."""

    device: str
    client: Client | None = None

    @property
    def options(self):
        return {"device": self.device, "client": self.client}

    def index(self, X, metric="euclidean", **options):
        return mgknn.Index.build(X, metric, **self.options, **options)

    def get(self, *results):
        """Results of any kind as NumPy arrays; lazy ones are computed on the cluster."""
        return tuple(map(to_host, dask.compute(*results, scheduler=self.client or "threads")))


def comms(*values, **options):
    """A case of a parametrized test that has the mark `comms`, where the others do not."""
    return pytest.param(*values, marks=pytest.mark.comms, **options)


def chunked(array, sizes):
    array = np.asarray(array)
    return da.from_array(array, chunks=(tuple(sizes), *array.shape[1:]))


def another_client(client):
    shared = {"security": client.security, "loop": transports.loop()}
    return Client(client.scheduler.address, set_as_default=False, **shared)


def wait_until(condition, seconds=60):
    """The limit only turns a hang into a failure. Asking a cluster takes CPU, so it backs off."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.02 + waited / 8, 0.25))
    return result


def _be_patient():
    retry.FIRST_CONNECT = PATIENCE


def patient_workers(client):
    """Does for lazy results and fits what the fixture ``patient`` does for this process."""
    client.run(_be_patient)
    return client


def addresses(client):
    return sorted(client.nthreads())


def _holdings(dask_worker):
    plugin = dask_worker.plugins.get("mgknn")
    if plugin is None:
        return set()
    on_disk = {path.name for path in plugin.folder.iterdir() if path.is_dir()}
    return on_disk | plugin._store._loaded.keys()


def indexes_on_workers(client):
    """The ids of the indexes that take up any worker's memory or disk."""
    return set().union(*client.run(_holdings).values())


def id_of(index):
    return index._shards.id


def catalog_of(client):
    return client.cluster.scheduler.plugins["mgknn"]


def dispatcher_of(index):
    """Of an index that this process has searched."""
    (dispatcher,) = index._shards.rows._dispatchers.values()
    return dispatcher


def search_until_grouped(index, queries, n_groups):
    """Until the catalog has found it worth arranging so many groups. Returns the status."""

    def grouped():
        for _ in range(5):
            index.search(queries, 1)
        status = index.status()
        return len(status["groups"]) == n_groups == _disjoint(status["groups"]) and status

    status = wait_until(grouped)
    index._shards.rows.forget_route()  # The workers may not have heard yet.
    return status


def _disjoint(groups):
    workers = [worker for group in groups for worker in group]
    return len(groups) * (len(workers) == len(set(workers)))
