"""Holding searches up on the workers, and seeing which ones come."""

import threading
from contextlib import contextmanager

from mgknn.cluster.worker import coordinator


def _install(dask_worker, least):
    original = coordinator._search_shards
    dask_worker.sizes, dask_worker.gate = [], threading.Event()

    def search(batch, *rest):
        dask_worker.sizes.append(len(batch.queries))
        while len(batch.queries) >= least and not dask_worker.gate.wait(0.01):
            rest[-1].step()
        if not (batch.queries < 100).all():
            raise ArithmeticError("a query that is too large")
        return original(batch, *rest)

    search.original = original
    coordinator._search_shards = search


def _open(dask_worker):
    dask_worker.gate.set()


def _remove(dask_worker):
    dask_worker.gate.set()
    coordinator._search_shards = coordinator._search_shards.original


def _sizes(dask_worker):
    return dask_worker.sizes


class Gate:
    def __init__(self, client):
        self._client, self.workers = client, list(client.nthreads())

    def sizes(self):
        """For each worker, the number of queries in each search that has begun."""
        return self._client.run(_sizes, workers=self.workers)

    def open(self):
        self._client.run(_open, workers=self.workers)


@contextmanager
def searches_held(client, least=1):
    """Those of at least so many queries, until the gate opens. A value of 100 makes one raise."""
    gate = Gate(client)
    client.run(_install, least=least, workers=gate.workers)
    try:
        yield gate
    finally:
        client.run(_remove, workers=gate.workers)
