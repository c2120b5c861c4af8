"""One answer over every transport, and the refusal of those that are absent or not allowed."""

import os
import signal
import subprocess
import sys

import dask
import numpy as np
import pytest

import mgknn
from mgknn.arrays import on_gpu
from mgknn.cluster.client import shares
from mgknn.cluster.protocol.transports import nccl_rule
from mgknn.cluster.protocol.transports.nccl_rule import Fabric, Offer
from mgknn.search import driver
from tests import transports
from tests.api import test_cases
from tests.datasets import half_identical, rows_and_queries
from tests.exchange.timelines import exchanges, nccl_ranks, traced
from tests.faults.deployment import environment
from tests.faults.injection import alive, nannies, pids
from tests.oracle import assert_exact, assert_identical
from tests.support import Place, chunked, id_of, patient_workers, plain_cluster, wait_until

X, Q = rows_and_queries(half_identical, 0, 2000, 24, 97)
SETTINGS = [
    pytest.param(
        (name, device),
        marks=[pytest.mark.gpu] * (device == "gpu") + [pytest.mark.comms] * (name == "ucx"),
    )
    for device, nccl in [("cpu", "fake-nccl"), ("gpu", "nccl")]
    for name in ("tcp", "tls", "ucx", nccl)
]


@pytest.fixture(scope="module", params=SETTINGS, ids="-".join)
def setting(request):
    name, device = request.param
    if problem := transports.obstacle(name):
        pytest.skip(problem)
    if device == "gpu" and not driver.gpu_count():
        pytest.skip("no usable GPU")
    with plain_cluster(3, transport=name) as client:
        yield name, Place(device, patient_workers(client))


def test_the_same_bits(setting, monkeypatch):
    _, place = setting
    monkeypatch.setattr(shares, "BATCH", 40)
    y = np.random.default_rng(0).normal(size=(len(X), 3)).astype(np.float32)
    # With 2 rows some ranks have none; with 2 queries some get none; 900 is above a rank's rows.
    for metric, n_rows, n_queries, k in [
        ("euclidean", 2000, 101, 7),
        ("cosine", 2000, 2, 900),
        ("manhattan", 2, 1, 2),
    ]:
        rows, queries = X[:n_rows], Q[:n_queries]
        here, there = (
            mgknn.KNeighborsRegressor(k, metric=metric, **at.options).fit(rows, y[:n_rows])
            for at in (Place(place.device), place)
        )
        expected = here.kneighbors(queries)
        assert_exact(rows, queries, k, expected, metric)
        assert_identical(there.kneighbors(queries), expected)
        assert_identical([there.predict(queries)], [here.predict(queries)])
        assert_identical(place.get(*there.kneighbors(chunked(queries, (n_queries,)))), expected)
        assert there.index_.status()["events"] == []


def test_the_transport_is_really_used(setting):
    name, place = setting
    index = place.index(X)
    for _ in range(3):
        index.search(Q, 3)
    events = traced(lambda: index.search(Q, 3))
    moves = [event["args"] for event in events if event["name"] in ("broadcast", "exchange")]
    assert {move["transport"] for move in moves} == {name.removeprefix("fake-")}
    if transports.is_nccl(name):
        assert len(nccl_ranks(events)) == 3
    else:
        direct = (name, place.device) == ("ucx", "gpu")
        assert {move["memory"] for move in moves} == {"device" if direct else "host"}
        assert [span["args"]["bytes"] for span in exchanges(events)] == [len(Q) * 3 * 16] * 2
        # A small batch is merged on the host, unless its parts arrive as device buffers.
        both = events + traced(lambda: index.search(Q, 50))
        merges = ["device ms" in event["args"] for event in both if event["name"] == "reduce"]
        assert merges == [direct, place.device == "gpu"]


def test_a_worker_with_queries_but_no_rows(setting, monkeypatch):
    name, place = setting
    with plain_cluster(2, transport=name) as client:
        case = test_cases.test_a_worker_with_queries_but_no_rows
        events = traced(lambda: case(place.device, lambda _: client, monkeypatch))
    assert len(nccl_ranks(events)) == 2 * transports.is_nccl(name)


def _configure(settings):
    dask.config.set(settings)


def test_nccl_needs_the_operators_leave_to_bypass_tls():
    with plain_cluster(1, transport="tls", preload=["tests.exchange.fake"]) as client:
        index = mgknn.Index.build(X, client=client, device="cpu")
        # The caller's own setting does not count.
        with dask.config.set({"mgknn.exchange": "nccl", "mgknn.allow-unencrypted": True}):
            with pytest.raises(ValueError, match=r"requires encryption.*allow-unencrypted"):
                index.search(Q, 3)
            client.run(_configure, {"mgknn.allow-unencrypted": True})
            assert nccl_ranks(traced(lambda: assert_exact(X, Q, 3, index.search(Q, 3))))


def _hide_nccl():
    sys.modules["nccl.core"] = None


@pytest.mark.usefixtures("patient")
def test_a_missing_nccl_names_its_extra(monkeypatch):
    with plain_cluster(2, transport="tcp") as client:
        client.run(_hide_nccl)
        index = mgknn.Index.build(X, client=client)
        with (
            dask.config.set({"mgknn.exchange": "nccl"}),
            pytest.raises(ValueError, match="nccl12 or nccl13 extra"),
        ):
            index.search(Q, 3)
        monkeypatch.setattr(nccl_rule, "LEAST_BATCH", 1)
        with dask.config.set({"mgknn.exchange": "auto"}):
            assert_exact(X, Q, 3, index.search(Q, 3))
        assert index.status()["events"] == []
        with (
            dask.config.set({"mgknn.exchange": "ucx"}),
            pytest.raises(ValueError, match="chosen by the cluster's protocol"),
        ):
            index.search(Q, 3)


@pytest.mark.comms
def test_a_missing_ucx_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed_ucxx", None)
    with pytest.raises(ValueError, match="ucx12 or ucx13 extra"):
        mgknn.local_cluster(1, protocol="ucx")


@pytest.mark.comms
def test_ucx_is_refused_where_encryption_is_required():
    with (
        dask.config.set({"distributed.comm.require-encryption": True}),
        pytest.raises(ValueError, match=r"requires encryption.*allow-unencrypted"),
    ):
        mgknn.local_cluster(1, protocol="ucx")


def run_with_ucx(folder, script, *arguments):
    if problem := transports.obstacle("ucx"):
        pytest.skip(problem)
    command = [sys.executable, "-m", f"tests.exchange.{script}", *arguments]
    subprocess.run(command, env=environment(folder), check=True, timeout=200)


@pytest.mark.comms
def test_a_local_ucx_cluster(device, tmp_path):
    run_with_ucx(tmp_path, "local_ucx", device)


@pytest.mark.comms
def test_a_ucx_handshake_can_be_given_up(tmp_path):
    run_with_ucx(tmp_path, "handshakes")


@pytest.mark.comms
def test_a_ucx_listener_can_be_stopped_while_it_is_dialled(tmp_path):
    run_with_ucx(tmp_path, "stopping")


@pytest.mark.comms
def test_ucx_can_be_imported_while_a_client_connects(tmp_path):
    run_with_ucx(tmp_path, "importing")


def offers(hosts, gpus, trusted=False):
    return {
        f"{h}{i}": Offer(h, g, "", trusted)
        for i, (h, g) in enumerate(zip(hosts, gpus, strict=True))
    }


@pytest.mark.parametrize(
    ("given", "auto", "forced"),
    [
        (offers("aa", "01"), Fabric(True, False), Fabric(True, False)),
        (offers("aa", "00"), None, Fabric(True, True)),
        (offers("ab", "01"), None, Fabric(False, False)),
        (offers("ab", "01", trusted=True), Fabric(False, False), Fabric(False, False)),
        (offers("a", "0", trusted=True) | offers("b", "1"), None, Fabric(False, False)),
    ],
)
def test_where_nccl_is_used(given, auto, forced):
    assert (nccl_rule.fabric_for("auto", given), nccl_rule.fabric_for("nccl", given)) == (
        auto,
        forced,
    )


def test_which_batches_ask_for_nccl():
    assert nccl_rule.worth_asking("auto", "auto", 4096, 2)
    assert nccl_rule.worth_asking("nccl", "cpu", 1, 1)
    for case in ("dask", "gpu", 10**6, 8), ("auto", "cpu", 10**6, 8), ("auto", "gpu", 4095, 8):
        assert not nccl_rule.worth_asking(*case)
    assert not nccl_rule.worth_asking("auto", "gpu", 10**6, 1)


def test_a_worker_that_freezes_before_its_first_handshake_is_replaced():
    with (
        dask.config.set({"mgknn.stall-timeout": "2s"}),
        plain_cluster(2, transport="tls") as client,
    ):
        os.kill(pid := min(pids(client).values()), signal.SIGSTOP)
        index = mgknn.Index.build(X, client=client, device="cpu")
        assert_exact(X, Q, 3, index.search(Q, 3))
        wait_until(lambda: not alive(pid))


def _note_pieces(dask_worker):
    files, dask_worker.pieces = dask_worker.plugins["mgknn"]._files, []
    original = files.write

    def write(spec, shard, transfer, piece, monitor):
        dask_worker.pieces.append(on_gpu(piece))
        original(spec, shard, transfer, piece, monitor)

    files.write = write


def test_shard_copies_travel_like_results(setting):
    name, place = setting
    index, nanny = place.index(X), nannies(place.client)[0]
    place.client.run(_note_pieces)
    spare = next(
        number
        for number, shard in enumerate(index.status()["shards"])
        if nanny.worker_address in {*shard["copies"]} - {*shard["serving"]}
    )
    (copy := nanny.plugins["mgknn"].folder / id_of(index) / str(spare)).unlink()
    wait_until(copy.exists)
    pieces = place.client.run(lambda dask_worker: dask_worker.pieces)[nanny.worker_address]
    assert pieces[0] == ((name, place.device) == ("ucx", "gpu"))
