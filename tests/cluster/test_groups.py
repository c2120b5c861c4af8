"""With whole copies on several workers, the queries are split and the answers stay the same."""

from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from distributed.protocol import dumps
from distributed.utils import nbytes

import mgknn
from mgknn.cluster.client import dispatch, shares
from mgknn.cluster.protocol import calls, costs, dask_internals
from tests import transports
from tests.datasets import gaussian, rows_and_queries
from tests.gate import searches_held
from tests.oracle import assert_identical, assert_same_lists
from tests.support import search_until_grouped, wait_until

X, Q = rows_and_queries(gaussian, 0, 1500, 12, 600)
X[1400:] = X[:100]
LABELS = np.arange(len(X)) % 7


@pytest.fixture
def client(shared_cluster):
    return shared_cluster(3)


@pytest.fixture
def model(client, device):
    """Each of three workers has a whole copy."""
    with mgknn.KNeighborsClassifier(client=client, device=device).fit(X, LABELS) as model:
        search_until_grouped(model.index_, Q, 3)
        yield model


def answered(index):
    return {name: sum(w["answered"].values()) for name, w in index.status()["workers"].items()}


def _is_one_block(index, dask_worker):
    loaded = dask_worker.plugins["mgknn"]._store._loaded[index]
    return bool(loaded.whole) and len(loaded.shards) == 2


@pytest.mark.comms
def test_every_answer_is_the_same_bit_for_bit(client, model, device, monkeypatch):
    monkeypatch.setattr(shares, "BATCH", 64)
    here, index = mgknn.KNeighborsClassifier(device=device).fit(X, LABELS), model.index_
    lazy = da.from_array(Q, (50, -1))

    def compare():
        for queries in Q, Q[:1], None:
            assert_identical(model.kneighbors(queries), here.kneighbors(queries))
            assert_identical([model.predict(queries)], [here.predict(queries)])
        for blocks in lazy, lazy.rechunk(-1):
            found = dask.compute(*model.kneighbors(blocks), scheduler=client)
            assert_identical(found, here.kneighbors(Q))
        assert_same_lists(index.radius_search(Q, 2.5), here.index_.radius_search(Q, 2.5))

    compare()
    # A worker that has every shard makes one block of them, once that pays.
    wait_until(
        lambda: (
            [model.predict(Q) for _ in range(5)]
            and all(client.run(_is_one_block, index._shards.id).values())
        )
    )
    compare()
    # Its own share stays loaded, for the few queries that are quicker on all the workers.
    monkeypatch.setattr(costs, "worth_spreading", lambda *_: True)
    compare()
    assert [event["action"] for event in index.status()["events"]] == ["cache"]


def test_status_shows_the_copies_and_a_setting_caps_them(client, model):
    index, workers = model.index_, sorted(client.nthreads())
    status = index.status()
    assert sorted(status["groups"]) == [[worker] for worker in workers]
    for shard in status["shards"]:
        assert sorted(shard["serving"]) == workers
        assert (len(shard["copies"]), len(shard["cached"])) == (2, 2)
    assert all(X.nbytes / 2 < w["cached_bytes"] < 9 * X.nbytes for w in status["workers"].values())
    assert (status["state"], status["events"][0]["action"]) == ("ok", "cache")
    assert "6 shards and 3 groups" in index._repr_html_()
    expected = index.search(Q, 3)
    with dask.config.set({"mgknn.cache-size": 0}):
        wait_until(lambda: all(len(s["serving"]) == 1 for s in index.status()["shards"]))
        assert_identical(index.search(Q, 3), expected)
        assert index.status()["groups"] == [workers]


def test_one_small_fit_and_search_makes_no_copy(client):
    with mgknn.Index.build(X, client=client, device="cpu") as index:
        index.search(Q)
        for status in index.status(), index.status():
            assert (len(status["groups"]), status["events"]) == (1, [])


def _count_calls(dask_worker):
    dask_worker.calls, original = [], calls.Channel.call

    def call(self, op, *arguments, **options):
        dask_worker.calls.append(op)
        return original(self, op, *arguments, **options)

    call.original = original
    calls.Channel.call = call


def _calls_made(dask_worker):
    calls.Channel.call = calls.Channel.call.original
    return set(dask_worker.calls) - {"route", "idle", "nccl-leave"}


def test_a_query_and_its_result_cross_the_wire_once(client, model, monkeypatch):
    if transports.default() == "ucx":
        pytest.skip("it counts the bytes of Dask's own comms")
    index, traffic = model.index_, []
    queries, before, send = np.tile(Q, (30, 1)), answered(index), dask_internals.send

    async def counted_send(comm, message):
        traffic.append(sum(map(nbytes, dumps(message))) * (message["op"] == "mgknn-coordinate"))
        await send(comm, message)

    client.run(_count_calls)
    with monkeypatch.context() as patch:
        patch.setattr(dask_internals, "send", counted_send)
        index.search(queries, 2)
    assert queries.nbytes < sum(traffic) < 1.1 * queries.nbytes
    assert all(count > before[name] for name, count in answered(index).items())
    # Nor does a small block of a lazy result leave its worker.
    client.compute(index.search(da.from_array(Q, (50, -1)), 2)[1]).result()
    assert set().union(*client.run(_calls_made).values()) == set()


def test_the_queries_are_split_for_an_index_of_small_segments(client):
    rows, queries = np.tile(X, (20, 1)), np.tile(Q, (5, 1))
    with mgknn.Index.create(X.shape[1], client=client, device="cpu") as index:
        index.upsert(rows)
        expected = mgknn.Index.build(rows, device="cpu").search(queries, 2)
        assert_identical(index.search(queries, 2), expected)
        wait_until(lambda: sum(answered(index).values()) == len(queries))
        assert all(answered(index).values())


def test_idle_groups_help_with_a_large_block(client, model):
    index, queries = model.index_, np.tile(Q, (100, 1))
    before, lazy = answered(index), index.search(da.from_array(queries, -1), 2)

    def all_have_helped():
        assert_identical(dask.compute(*lazy, scheduler=client), expected)
        return all(count > before[name] for name, count in answered(index).items())

    expected = [
        np.tile(part, (100, 1)) for part in mgknn.Index.build(X, device=model.device).search(Q, 2)
    ]
    # On a busy machine, one may be slow to say that it is idle.
    wait_until(all_have_helped)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_small_query_does_not_wait_behind_a_large_one(client, device, grouped):
    with dask.config.set({"mgknn.exchange": "dask"}), ThreadPoolExecutor(4) as pool:
        index = mgknn.Index.build(X, client=client, device=device)
        search_until_grouped(index, Q, 3 if grouped else 1)
        expected = index.search(Q, 3)
        with searches_held(client, least=65) as gate:
            large = [pool.submit(index.search, np.tile(Q, (30, 1)), 3) for _ in range(2)]
            wait_until(lambda: all(gate.sizes().values()))
            assert_identical(index.search(Q[:1], 3), [part[:1] for part in expected])
            assert not any(future.done() for future in large)
        for future in large:
            assert_identical([part[-len(Q) :] for part in future.result()], expected)


def test_a_nan_is_found_wherever_it_is_and_reaches_no_worker(client, monkeypatch):
    monkeypatch.setattr(shares, "BATCH", 64)
    monkeypatch.setattr(dispatch, "_CHECKED_AT_ONCE", 100)
    with mgknn.Index.build(X, client=client, device="cpu") as index, searches_held(client, 10**6):
        for row in 0, 63, 64, len(Q) - 1:
            (queries := Q.copy())[row, 5] = np.nan
            with pytest.raises(ValueError, match=f"contains NaN, first at row {row}, column 5"):
                index.search(queries)
        assert index.status()["events"] == []
