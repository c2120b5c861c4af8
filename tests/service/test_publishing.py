"""Named indexes, and seeing them in a notebook and in Prometheus."""

import gc
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client
from sklearn.base import clone

import mgknn
from mgknn.cluster.client import handle, link, router, shares
from mgknn.cluster.scheduler import lifetimes
from mgknn.index import display, radius
from mgknn.index.models import estimator_class
from mgknn.progress import Progress
from tests.gate import searches_held
from tests.oracle import assert_exact, assert_identical, assert_same_lists
from tests.service.scraping import scrape
from tests.support import catalog_of, chunked, id_of, indexes_on_workers, wait_until


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    """So that nothing but a name or a hold keeps an index."""
    monkeypatch.setattr(handle, "_GRACE", 0.0)


def entries(client):
    return catalog_of(client).state.entries


def housekeeping(client):
    """Returns once the catalog has had its chance to free whatever was let go of before."""
    index = id_of(mgknn.Index.build([[0]], client=client, device="cpu"))
    wait_until(lambda: gc.collect() is not None and index not in entries(client))


def publish(client, name, X, y=None, **options):
    kind = mgknn.NearestNeighbors if y is None else mgknn.KNeighborsClassifier
    with kind(client=client, **options).fit(X, y) as model:
        model.publish(name)
    return id_of(model.index_)


def test_it_outlives_its_client_until_it_is_unpublished(client, data, device):
    (X, Q), name = data, "<b>é/ x"
    with Client(client.scheduler.address, set_as_default=False) as publisher:
        index = mgknn.Index.build(X, "cosine", client=publisher, device=device)
        index.publish(name)
    housekeeping(client)
    assert mgknn.published(client=client) == [name]
    with mgknn.attach(name, client=client) as first:
        assert isinstance(first, mgknn.Index)
        assert_exact(X, Q, 3, first.search(Q, 3), "cosine")
    with pytest.raises(ValueError, match="closed"):
        first.search(Q)
    with client.as_current():
        second = mgknn.attach(name)
    assert second.status()["state"] == "ok"
    mgknn.unpublish(name, client=client)
    for call in second.status, lambda: mgknn.unpublish(name, client=client):
        with pytest.raises(ValueError, match=f"No index is published as '{name}'"):
            call()
    wait_until(lambda: id_of(index) not in indexes_on_workers(client))


def test_the_publisher_keeps_its_own_index(client, data):
    X, Q = data
    with mgknn.Index.build(X, client=client) as index:
        index.publish("a")
        index.publish("b")
        publish(client, "a", X[:9])
        mgknn.unpublish("b", client=client)
        housekeeping(client)
        assert_exact(X, Q, 10, index.search(Q))


def test_a_handle_follows_the_name_and_keeps_its_own_settings(client, data):
    X, Q = data
    old = publish(client, "knn", X, ["old"] * 300, n_neighbors=3)
    knn = mgknn.attach("knn", client=client)
    predict, index = knn.predict, knn.index_
    assert isinstance(knn, mgknn.KNeighborsClassifier)
    assert knn.set_params(weights="distance") is knn
    assert set(predict(Q)) == {"old"}

    publish(client, "knn", X[:100], [1, 2] * 50, n_neighbors=4)
    # An idle handle does not keep the old one.
    wait_until(lambda: old not in indexes_on_workers(client))
    expected = mgknn.KNeighborsClassifier(4, weights="distance").fit(X[:100], [1, 2] * 50)
    assert knn.classes_.tolist() == [1, 2]
    assert index.status()["rows"] == 100
    assert "100 rows of 8" in knn._repr_mimebundle_()["text/html"]
    assert_identical([predict(Q)], [expected.predict(Q)])
    assert_identical([knn.predict_proba(Q)], [expected.predict_proba(Q)])
    assert clone(knn).get_params() == knn.get_params() == expected.get_params() | {"client": client}

    for copied in pickle.loads(pickle.dumps(knn)), clone(knn).fit(X[:100], [1, 2] * 50):
        assert type(copied) is mgknn.KNeighborsClassifier
        assert_identical([copied.predict(Q)], [expected.predict(Q)])
        copied.close()
    assert pickle.loads(pickle.dumps(index)).status()["workers"].keys() == {"this process"}
    with mgknn.attach("knn", client=client) as refitted:
        assert set(refitted.fit(X, ["mine"] * 300).predict(Q)) == {"mine"}
    assert knn.n_samples_fit_ == 100

    publish(client, "knn", X)
    with pytest.raises(ValueError, match=r"anew as NearestNeighbors.*Attach again"):
        knn.predict(Q)


def test_calls_under_way_finish_on_the_old_index(client, data, tmp_path):
    X, Q = data
    old = publish(client, "nn", X)
    nn = mgknn.attach("nn", client=client)
    lazy = nn.kneighbors(chunked(Q, (7, 13)))
    with ThreadPoolExecutor() as pool, searches_held(client, least=len(X)) as gate:
        call = pool.submit(nn.kneighbors, X)
        wait_until(lambda: all(gate.sizes().values()))
        new = publish(client, "nn", X[::-1])
        assert_exact(X[::-1], Q[:3], 5, nn.kneighbors(Q[:3]))
        assert_exact(X, Q, 5, dask.compute(*lazy, scheduler=client))
        del lazy
        housekeeping(client)
        gate.open()
        assert_exact(X, X, 5, call.result())

    lazy = nn.kneighbors(chunked(Q, (7, 13)))
    nn.save(tmp_path)
    mgknn.unpublish("nn", client=client)
    housekeeping(client)
    for found in dask.compute(*lazy, scheduler=client), mgknn.load(tmp_path).kneighbors(Q):
        assert_exact(X[::-1], Q, 5, found)
    del lazy
    wait_until(lambda: gc.collect() is not None and not {old, new} & indexes_on_workers(client))


def test_a_long_call_outlasts_its_name(client, data, monkeypatch):
    (X, Q), pauses = data, []
    index = publish(client, "nn", X)
    nn, life = mgknn.attach("nn", client=client), catalog_of(client).lifetimes.of[index]
    monkeypatch.setattr(radius, "BATCH", 10)
    monkeypatch.setattr(lifetimes, "_LINGER", 0)

    def between_batches(self, start, *_):
        if start:
            wait_until(lambda: client.id in life.holds.values() and len(life.holds) == 2)
            mgknn.unpublish("nn", client=client)
            housekeeping(client)
            pauses.append(start)

    wait_until(lambda: gc.collect() is not None and len(life.holds) == 1)
    monkeypatch.setattr(Progress, "narrow", between_batches)
    found = nn.radius_neighbors(Q, 2.0)
    assert pauses == [10]
    monkeypatch.undo()
    assert_same_lists(found, mgknn.NearestNeighbors().fit(X).radius_neighbors(Q, 2.0))
    wait_until(lambda: index not in entries(client))


def test_a_search_by_name_costs_the_scheduler_nothing(client, data, monkeypatch):
    (X, Q), calls, original = data, [], link.Link.call_catalog
    publish(client, "nn", X)
    (nn := mgknn.attach("nn", client=client)).kneighbors(Q)
    monkeypatch.setattr(router, "FRESH", np.inf)
    monkeypatch.setattr(
        link.Link,
        "call_catalog",
        lambda self, op, *rest, **options: calls.append(op) or original(self, op, *rest, **options),
    )
    for _ in range(3):
        assert_exact(X, Q, 5, nn.kneighbors(Q))
        assert_exact(X, Q, 2, nn.index_.search(Q, 2))
    assert calls == []


def test_the_first_call_after_a_publish_sees_it(client, data):
    """Also if the old edition would have refused it, or another name was published."""
    X, Q = data
    publish(client, "nn", X)
    nn = mgknn.attach("nn", client=client)
    for rows in X, X[::-1], X[:, :3], X[:3, :3], X:
        publish(client, "other", X[:1])
        publish(client, "nn", rows)
        queries, k = Q[:, : rows.shape[1]], min(len(rows), 5)
        assert_exact(rows, queries, k, nn.kneighbors(queries, k))
        publish(client, "other", X[:1])
        assert_exact(rows, queries, k, nn.kneighbors(queries, k))
    with pytest.raises(ValueError, match="X has 3 features"):
        nn.kneighbors(Q[:, :3])
    mgknn.unpublish("nn", client=client)
    with pytest.raises(ValueError, match="No index is published as 'nn'"):
        nn.kneighbors(Q)


def test_serving_something_else_under_a_name_gets_a_warning(client, data, cli):
    X, where = data[0], f"--name a --scheduler {client.scheduler.address}"
    pq.write_table(pa.table({"v": X.tolist(), "sku": range(len(X))}), "rows.parquet")
    cli("build rows.parquet first --id-column sku --metric cosine")
    cli("build rows.parquet second --column v")
    assert "Warning" not in cli(f"serve first {where}") + cli(f"serve first {where}")
    said = cli(f"serve second {where}")
    assert "its metric is euclidean, where it was cosine" in said
    assert "its kind of ids is none, where it was integer" in said


def test_no_answer_mixes_two_editions(client, data, monkeypatch):
    (X, Q), done = data, threading.Event()
    monkeypatch.setattr(shares, "BATCH", 4)
    labels = [np.arange(300) % 3, np.array([*"abcde"] * 60)]
    answers = [mgknn.KNeighborsClassifier().fit(X, y).predict(Q).tolist() for y in labels]
    publish(client, "knn", X, labels[0])
    knn, seen = mgknn.attach("knn", client=client), []

    def keep_asking():
        while not done.is_set():
            seen.append(answers.index(knn.predict(Q).tolist()))

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            for turn in 1, 0, 1:
                publish(client, "knn", X, labels[turn])
                wait_until(lambda t=turn: seen[-1:] == [t] or any(a.done() for a in askers))
        finally:
            done.set()
    assert [asker.result() for asker in askers] == [None, None]
    assert set(seen) == {0, 1}


def test_bad_requests(client, data):
    with pytest.raises(ValueError, match=r"in this process.*client="):
        mgknn.Index.build(data[0]).publish("a")
    with pytest.raises(ValueError, match="no current Dask client"):
        mgknn.attach("a")
    with mgknn.Index.build(data[0], client=client) as index:
        for name, error in (3, TypeError), (" ", ValueError), ("a\nb", ValueError):
            with pytest.raises(error, match="name must be"):
                index.publish(name)
        index.publish("products")
    with pytest.raises(ValueError, match="closed"):
        index.publish("a")
    with pytest.raises(ValueError, match=r"as 'product'\. There are: 'products'"):
        mgknn.attach("product", client=client)


def test_the_notebook_table(client, data):
    with mgknn.NearestNeighbors(client=client, device="cpu").fit(data[0]) as nn:
        status, html = nn.index_.status(), nn.index_._repr_html_()
        for address in client.nthreads():
            assert f"<td>{address}</td><td>CPU</td><td>up</td><td>2</td><td>150</td><td>2<" in html
        assert html in nn._repr_mimebundle_()["text/html"]
    assert "&lt;mgknn.Index: 300 x 8, euclidean, closed&gt;" in nn.index_._repr_html_()
    status["workers"] = {"<script>": {"device": "<img>", "state": "up", "cached_bytes": 0}}
    assert "<td>&lt;script&gt;</td><td>&lt;img&gt;</td>" in display.table(status)


def test_metrics(client, data, device):
    (X, Q), name = data, 'a"b\\'
    publish(client, name, X, device=device)
    nn, page = mgknn.attach(name, client=client), client.cluster.scheduler.http_server.port

    def now():
        nn.index_.status()
        return scrape(page)

    before, began = now(), time.monotonic()
    nn.kneighbors(Q)
    took, after = time.monotonic() - began, now()
    grown = {key: after.total(key) - before.total(key) for key in after}
    assert grown["mgknn_queries_total"] == 20
    assert grown["mgknn_batch_seconds_count"] == 1
    assert 0 < grown["mgknn_batch_seconds_sum"] < took
    assert grown["mgknn_screen_answers_total"] == 20 * len(nn.index_.status()["shards"])
    assert after.total("mgknn_index_available", index=name) == 1
    assert after.total("mgknn_copies_missing", index=name) == 0
    if device == "gpu":
        wait_until(lambda: "mgknn_gpu_memory_used_bytes" in now())
        used, total = (now().total(f"mgknn_gpu_memory_{m}_bytes") for m in ("used", "total"))
        assert 0 < used < total


def test_overflows_are_counted(client):
    page, rng = client.cluster.scheduler.http_server.port, np.random.default_rng(0)
    # Two tight clusters. Float32 cannot tell apart the rows of one that is far from the centre.
    X = rng.normal(size=(16_000, 32)) * 1e-4 + rng.choice([-1.0, 1.0], (16_000, 1))

    def overflows():
        slow = sum(w["answered"].get("float64", 0) for w in index.status()["workers"].values())
        return np.array([scrape(page).total("mgknn_screen_overflows_total"), slow])

    with mgknn.Index.build(X, client=client, device="cpu") as index:
        index.search(X[:1])
        before = overflows()
        index.search(X[:8])
        counted, answered_by_float64 = overflows() - before
        assert counted == answered_by_float64 > 0


def test_a_broken_connection_does_not_end_the_wait_for_a_name(client, monkeypatch):
    publish(client, "late", [[0], [1]], device="cpu")
    call, replies = handle.RemoteShards.call_catalog, [None, "It is being loaded."]

    def troubled(self, op, *arguments, **options):
        if op != "hold" or not replies:
            return call(self, op, *arguments, **options)
        if reply := replies.pop():
            return reply
        raise mgknn.ClusterError("The scheduler crashed.")

    monkeypatch.setattr(handle.RemoteShards, "call_catalog", troubled)
    assert mgknn.attach("late", client=client).kneighbors([[1]], 1)[1].item() == 1
    assert not replies


@pytest.mark.parametrize("name", [name for name in mgknn.__all__ if estimator_class(name)])
def test_every_estimator_answers_alike_when_loaded_or_attached(client, data, name, tmp_path):
    (X, Q), y, kind = data, np.arange(300) % 3, estimator_class(name)
    unusual = {"p": 3, "radius": 9.0, "novelty": True, "add_indicator": True}
    model = kind(**{n: unusual[n] for n in unusual.keys() & kind().get_params()}).fit(X, y)
    model.save(tmp_path)
    with mgknn.load(tmp_path, client=client) as loaded:
        loaded.publish(name)
        methods = "kneighbors", "radius_neighbors", "predict", "predict_proba", "transform"
        for method in filter(partial(hasattr, kind), methods):
            expected = getattr(model, method)(Q)
            for other in loaded, mgknn.attach(name, client=client):
                assert contents_of(getattr(other, method)(Q)) == contents_of(expected)


def contents_of(result):
    if hasattr(result, "toarray"):
        return result.toarray().tolist()
    return [contents_of(part) for part in result] if np.iterable(result) else result
