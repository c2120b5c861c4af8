"""``local_cluster(protocol="ucx")`` in a process of its own, since it has its own event loop."""

import sys
import time
from unittest import mock

import dask
import pytest

import mgknn
from mgknn.cluster.client.connect import connect
from tests import transports
from tests.datasets import gaussian, rows_and_queries
from tests.exchange.timelines import exchanges, traced
from tests.oracle import assert_exact


def require_encryption(dask_worker):
    dask_worker.security.require_encryption = True


def allow():
    dask.config.set({"mgknn.allow-unencrypted": True})


def connect_slowly(address):
    """Starting UCX holds up the event loop, for seconds on a busy GPU."""
    with (
        dask.config.set({"mgknn.stall-timeout": "0.2s"}),
        mock.patch("distributed_ucxx.ucxx.init_once", side_effect=lambda: time.sleep(0.5)),
        connect(address) as client,
    ):
        assert client.status == "running"


def main(device):
    X, Q = rows_and_queries(gaussian, 0, 2000, 24)
    dask.config.set(transports.settings("ucx"))
    with pytest.warns(UserWarning, match="every network interface"):
        client = mgknn.local_cluster(2, device, "ucx")
    with client:
        assert all(worker.startswith("ucx://") for worker in client.nthreads())
        connect_slowly(client.scheduler.address)
        client.run(require_encryption)
        with pytest.raises(mgknn.ClusterError, match="requires encryption"):
            mgknn.Index.build(X, client=client)
        client.run(allow)
        index = mgknn.Index.build(X, client=client)
        events = traced(lambda: assert_exact(X, Q, 3, index.search(Q, 3)))
        assert exchanges(events)[0]["args"]["memory"] == {"cpu": "host", "gpu": "device"}[device]


if __name__ == "__main__":
    main(sys.argv[1])
