"""Where the rows go, how they get there, and that they go away again."""

import importlib
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
import psutil
import pytest

import mgknn
from mgknn.cluster.client import connect, link, shares
from mgknn.cluster.protocol import messages
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.deadline import Deadline
from tests import transports
from tests.datasets import gaussian, rows_and_queries
from tests.oracle import assert_exact
from tests.support import (
    another_client,
    catalog_of,
    chunked,
    comms,
    id_of,
    indexes_on_workers,
    plain_cluster,
    wait_until,
)

X, Q = rows_and_queries(gaussian, 0, 1000, 12)
COMMS = {"ucx": "distributed_ucxx.ucxx"}


@pytest.fixture
def client(shared_cluster):
    return shared_cluster(3)


@pytest.mark.parametrize("replicas", [1, 2, 9])
def test_lopsided_partitions_become_even_shards(client, device, replicas):
    index = mgknn.Index.build(
        chunked(X, (1, 0, 990, 9)), client=client, device=device, replicas=replicas
    )
    shards = index.status()["shards"]
    assert np.ptp([stop - start for start, stop in (shard["rows"] for shard in shards)]) <= 1
    assert sorted(w for shard in shards for w in shard["serving"]) == sorted(
        [*client.nthreads()] * 2
    )
    assert {len(set(shard["copies"])) for shard in shards} == {min(replicas, 3)}


@pytest.mark.comms
def test_small_shards_messages_and_batches(client, device, monkeypatch):
    monkeypatch.setattr(messages, "MESSAGE_BYTES", 1000)
    monkeypatch.setattr(shares, "BATCH", 3)
    with dask.config.set({"mgknn.shard-size": "4kB"}):
        index = mgknn.Index.build(X, client=client, device=device)
    assert len(index.status()["shards"]) == 12
    assert_exact(X, Q, 200, index.search(Q, 200))
    np.testing.assert_array_equal(index._shards.rows.read(7, 900, Deadline(None)).rows, X[7:900])


@pytest.mark.comms
def test_a_shard_larger_than_a_message(shared_cluster):
    client = shared_cluster(2)
    rows = np.random.default_rng(0).integers(256, size=(2**15, 2**12 + 99), dtype=np.uint8)
    with mgknn.Index.build(rows, "chebyshev", client=client, device="cpu") as index:
        assert index.search(rows[-1:], 1)[1] == len(rows) - 1


@pytest.mark.comms
def test_dask_data_does_not_pass_through_the_client(client, monkeypatch):
    comms = importlib.import_module(COMMS.get(transports.default(), "distributed.comm.tcp"))
    sizes, original = [], comms.from_frames

    def spy(frames, *arguments, **options):
        sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return original(frames, *arguments, **options)

    # The client and the scheduler both live in this process, so this sees what reaches either.
    monkeypatch.setattr(comms, "from_frames", spy)
    rows = da.random.default_rng(0).normal(size=(60_000, 100), chunks=(10_000, -1))
    model = mgknn.KNeighborsClassifier(client=client, device="cpu").fit(rows, rows[:, 0] > 0)
    assert model.n_samples_fit_ == 60_000
    assert 0 < max(sizes) < rows.nbytes / 200


@pytest.mark.parametrize("how", ["close", "refit", "collect", "failed fit", comms("disconnect")])
def test_the_workers_memory_and_files_are_freed(client, device, how):
    with another_client(client) as owner:
        model = mgknn.NearestNeighbors(client=owner, device=device).fit(chunked(X, (600, 400)))
        model.kneighbors(Q)
        index = id_of(model.index_)
        assert index in indexes_on_workers(client)
        if how == "close":
            model.close()
            assert index not in indexes_on_workers(client)
        elif how == "refit":
            model.fit(X)
        elif how == "collect":
            del model
        elif how == "disconnect":
            owner.close()
        else:
            lives = catalog_of(client).lifetimes.of
            with pytest.raises(ValueError, match="NaN"):
                model.fit(chunked(X * np.nan, (1000,)))
            wait_until(lambda: [i for i, e in [*lives.items()] if e.owner == owner.id] == [index])
            return
        wait_until(lambda: index not in indexes_on_workers(client))


async def _order_to_forget(index, age, dask_worker):
    """Returns whether the worker obeyed."""
    agent, obeyed = dask_worker.plugins["mgknn"], []
    with patch.object(agent._store, "obey", lambda *given: obeyed.append(given)):
        orders = messages.Orders(forget=frozenset([index]))
        await agent._sync(orders, time.monotonic() - age * agent._limits.stall, agent._limits)
    return bool(obeyed)


@pytest.mark.parametrize("late", [False, True])
def test_orders_that_come_late_are_void(client, late):
    with mgknn.Index.build(X, client=client, device="cpu") as index:
        obeyed = client.run(_order_to_forget, id_of(index), 2 * late)
    assert set(obeyed.values()) == {not late}


def _gpu_bytes():
    import cupy as cp

    return cp.get_default_memory_pool().used_bytes()


@pytest.mark.comms
@pytest.mark.gpu
def test_only_serving_copies_take_gpu_memory():
    """On a cluster of its own, since Dask's caches keep other tests' lazy results alive."""
    with plain_cluster(3) as client:
        rows, before = gaussian(np.random.default_rng(0), 2**16, 128), client.run(_gpu_bytes)
        with mgknn.Index.build(rows, client=client, device="gpu", replicas=3) as index:
            index.search(rows[:100], 5)
            assert sum(client.run(_gpu_bytes).values()) - sum(before.values()) < 1.6 * rows.nbytes
        wait_until(lambda: client.run(_gpu_bytes) == before)


def _mapped_bytes():
    return sum(part.rss for part in psutil.Process().memory_maps() if "/mgknn-" in part.path)


@pytest.mark.comms
@pytest.mark.gpu
def test_rows_on_the_gpu_take_no_host_memory(client):
    rows = gaussian(np.random.default_rng(0), 2**14, 128)
    with mgknn.Index.build(rows, client=client, device="gpu"):
        assert sum(client.run(_mapped_bytes).values()) < rows.nbytes / 4


@pytest.mark.comms
def test_concurrent_clients(client, device):
    def work(seed):
        rows, queries = rows_and_queries(gaussian, seed, 500, 12)
        with another_client(client) as own:
            for _ in range(2):
                with mgknn.Index.build(
                    chunked(rows, (200, 300)), client=own, device=device
                ) as index:
                    assert_exact(rows, queries, 4, index.search(queries, 4))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.comms
def test_a_scheduler_address_in_place_of_a_client(client):
    index = mgknn.Index.build(X, client=client.scheduler.address, device="cpu")
    try:
        assert index.status()["workers"].keys() == client.nthreads().keys()
        assert_exact(X, Q, 3, dask.compute(*index.search(da.from_array(Q), 3), scheduler=client))
    finally:
        index._shards.client.close()
    with pytest.raises(mgknn.ClusterError, match="client is closed"):
        index.search(Q, 3)


def test_a_client_whose_event_loop_has_ended(client):
    """Dask calls it "running" still, unless it was closed first."""
    (orphan := connect.connect(client.scheduler.address)).close()
    with (
        patch.object(orphan, "status", "running"),
        pytest.raises(mgknn.ClusterError, match="client is closed"),
    ):
        mgknn.Index.build(X, client=orphan, device="cpu")


def test_only_a_dask_input_goes_to_the_current_client(client):
    with client.as_current():
        places = [
            mgknn.Index.build(a, device="cpu").status()["workers"] for a in (X, da.from_array(X))
        ]
    assert [list(places[0]), places[1].keys()] == [["this process"], client.nthreads().keys()]


@pytest.mark.comms
def test_a_client_that_reaches_only_the_scheduler(client, monkeypatch):
    class Firewalled(link.Channel):
        async def use(self, exchange):
            if self._address != client.scheduler.address:
                raise Fault(Kind.UNREACHABLE, self._address)
            return await super().use(exchange)

    monkeypatch.setattr(link, "Channel", Firewalled)
    index = mgknn.Index.build(X, client=client, device="cpu")
    assert_exact(X, Q, 3, index.search(Q, 3))
    assert index.status()["events"] == []
