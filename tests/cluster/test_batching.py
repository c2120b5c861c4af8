"""Small concurrent queries are searched together, and a coordinator's queue is bounded."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import dask
import pytest

import mgknn
from mgknn.cluster.protocol import batching
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Attempt, Batch
from tests import transports
from tests.datasets import gaussian, rows_and_queries
from tests.gate import searches_held
from tests.oracle import assert_identical
from tests.support import dispatcher_of, wait_until

X, Q = rows_and_queries(gaussian, 0, 1000, 12, 20)
pytestmark = pytest.mark.skipif(transports.is_nccl(), reason="NCCL takes each batch as it comes")


@pytest.fixture
def client(shared_cluster):
    with dask.config.set({"mgknn.cache-size": 0}):
        yield shared_cluster(2)


@pytest.fixture
def hold(client):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(searches_held(client))


def _limit_requests(most):
    batching.MOST_REQUESTS = most


def queued(client):
    counts = client.run(
        lambda dask_worker: dask_worker.plugins["mgknn"]._coordinator._queue._requests
    )
    return sum(counts.values())


def gathered(index):
    return sum(batch.callers for batch in list(dispatcher_of(index)._batcher._gathering.values()))


@pytest.mark.comms
@pytest.mark.parametrize("joined_by", ["the worker", "the client"])
def test_queries_that_wait_together_are_searched_together(client, hold, device, joined_by):
    index = mgknn.Index.build(X, client=client, device=device)
    expected, handles = [index.search(query[None], 3) for query in Q], [index] * len(Q)
    if joined_by == "the worker":
        index.publish("batched")
        handles = [mgknn.attach("batched", client=client) for _ in Q]
    gate = hold()
    with ThreadPoolExecutor(len(Q)) as pool:
        found = [pool.submit(handles[0].search, Q[:1], 3)]
        wait_until(lambda: all(gate.sizes().values()))
        found += [pool.submit(handles[i].search, Q[i : i + 1], 3) for i in range(1, len(Q))]
        waiting = (len(Q), 0) if joined_by == "the worker" else (1, len(Q) - 1)
        wait_until(lambda: (queued(client), gathered(index)) == waiting)
        # One caller's giving up does not harm those that it was joined with.
        with pytest.raises(mgknn.DeadlineError):
            index._neighbors(Q[:2], 3, 0.3, "Index")
        gate.open()
        for future, wanted in zip(found, expected, strict=True):
            assert_identical(future.result(), wanted)
    for sizes in gate.sizes().values():
        assert sizes in ([1, len(Q) - 1], [1, len(Q) + 1])
    if joined_by == "the worker":
        mgknn.unpublish("batched", client=client)


@pytest.mark.parametrize("when", ["at once", "after giving up"])
def test_a_bad_query_does_not_fail_those_that_it_was_joined_with(client, hold, when):
    index = mgknn.Index.build(X, client=client, device="cpu", replicas=1)
    expected, other = index.search(Q[:1], 3), Q[:1].copy()
    gate = hold()
    with ThreadPoolExecutor(3) as pool:
        found = [pool.submit(index.search, Q[:1], 3)]
        wait_until(lambda: queued(client) == 1)
        found.append(pool.submit(index.search, Q[:1], 3))
        wait_until(lambda: gathered(index) == 1)
        if when == "at once":
            bad = pool.submit(index.search, other + 1000, 3)
            wait_until(lambda: gathered(index) == 2)
        else:
            (bad := pool.submit(index._neighbors, other, 3, 0.3, "Index")).exception()
            other += 1000
        gate.open()
        for future in found:
            assert_identical(future.result(), expected)
    assert ("too large" in str(bad.exception())) == (when == "at once")
    assert ("several callers" in str(index.status()["events"])) == (when == "at once")


@pytest.mark.parametrize(
    ("failure", "passed_on"),
    [
        (Fault(Kind.SILENT, "a"), Fault(Kind.SILENT, "a")),
        (Fault(Kind.CRASHED, "a"), Fault(Kind.BUSY)),
        (no_scheduler := mgknn.ClusterError(), no_scheduler),
    ],
)
def test_batches_do_not_wait_out_one_failure_in_turn(failure, passed_on):
    sent = []

    async def send(query, attempt):
        sent.append(query)
        await asyncio.sleep(0)
        raise failure

    async def three_batches():
        batcher, attempt = batching.Batcher(send), Attempt({"a": (0,)}, False, 1)
        query = Batch(SimpleNamespace(id="index"), X[: batching.MOST_JOINED], None, None)
        joined = [batcher.join(query, attempt) for _ in range(3)]
        return await asyncio.gather(*joined, return_exceptions=True)

    assert asyncio.run(three_batches()) == [failure, passed_on, passed_on]
    assert len(sent) == 1


def test_a_full_queue_makes_callers_wait_and_then_says_so(client, hold, request):
    index = mgknn.Index.build(X, client=client, device="cpu")
    many = X[:100]  # Too many to be joined.
    expected = index.search(many, 3)
    gate = hold()
    client.run(_limit_requests, 1)
    request.addfinalizer(lambda: client.run(_limit_requests, batching.MOST_REQUESTS))
    with ThreadPoolExecutor(4) as pool:
        found = [pool.submit(index.search, many, 3) for _ in range(4)]
        wait_until(lambda: queued(client) == 2)
        with (
            dask.config.set({"mgknn.recovery-timeout": "0.3s"}),
            pytest.raises(mgknn.ClusterError, match="had a full queue"),
        ):
            index.search(many, 3)
        assert queued(client) == 2
        gate.open()
        for future in found:
            assert_identical(future.result(), expected)
