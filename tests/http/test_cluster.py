"""Servers that share a folder through a cluster, and the indexes that are published there."""

import datetime
import shutil
import uuid

import dask.config
import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse import csr_array

import mgknn
from tests.http.serving import in_thread
from tests.service.test_deployment import free_ports
from tests.support import plain_cluster, wait_until


@pytest.fixture
def client(shared_cluster):
    yield (client := shared_cluster(2))
    for name in mgknn.published(client=client):
        mgknn.unpublish(name, client=client)


def test_two_servers_share_collections(client, tmp_path):
    address = client.scheduler.address
    with in_thread(tmp_path, address) as one, in_thread(tmp_path, address) as other:
        assert other.names() == []
        assert one.create("a").put([1, 2], [[1, 0], [2, 0]], [{"n": 1}, {"n": 2}]).result
        assert other.at("a").nearest([0, 0]) == [1, 2]
        assert other.at("a").post("payload", points=[1], payload={"tags": ["new"]}).result
        assert one.at("a").passing({"key": "tags", "match": {"value": "new"}}) == [1]
        assert (
            other.at("a").post("delete", filter={"must": {"key": "n", "range": {"gt": 1}}}).result
        )
        assert one.at("a").nearest([2, 0]) == [1]

        assert one.alias("now", "a").result
        assert other.at("now").nearest([0, 0]) == [1]
        assert one("DELETE /collections/a").result
        assert other.at("now").post("count").error(404)
        assert one.create("a", 3).put([7], [[0, 0, 0]]).result
        assert other.at("a").nearest([0, 0, 0]) == [7]
        assert (other.names(), len(mgknn.published(client=client))) == (["a"], 1)
        assert len([*(tmp_path / "collections").iterdir()]) == 1


def test_a_copy_of_the_folder_is_served_apart_and_an_ousted_one_again(client, tmp_path):
    address, data, copy = client.scheduler.address, tmp_path / "data", tmp_path / "copy"
    with in_thread(data, address) as one:
        points = one.create("a")
        shutil.copytree(data, copy)
        with in_thread(copy, address) as other:
            assert other.at("a").put([1], [[0, 0]]).result
            assert points.put([2], [[0, 0]]).result
            assert (other.at("a").nearest([0, 0]), points.nearest([0, 0])) == ([1], [2])
        mgknn.load(next((data / "collections").iterdir()), writable=True, device="cpu").close()
        assert points.put([3], [[0, 0]]).error(503)
        wait_until(lambda: points.put([4], [[0, 0]]).status == 200)
        assert points.nearest([0, 0]) == [2, 4]


def test_a_published_index_is_a_collection_that_cannot_be_changed(client, tmp_path):
    X, day, uuids = (
        np.arange(3.0)[:, None],
        datetime.date,
        [str(uuid.UUID(int=n)) for n in range(3)],
    )
    attributes = {
        "n": pa.array([1, None, 100], pa.int8()),
        "tags": [["a"], [], ["a", "b"]],
        "day": [day(2024, 1, n) for n in (1, 2, 3)],
        "large": pa.array([2**63 + 5, None, 1], pa.uint64()),
        "none": pa.nulls(3),
        "word": ["2024-01-01", None, None],
        "new": [True, False, None],
        "price": np.array([0.5, 1.5, 2.5], np.float32),
    }
    mgknn.Index.build(X, ids=[5, 6, 7], attributes=attributes).save(saved := tmp_path / "saved")
    files = {*saved.rglob("*")}
    mgknn.load(saved, client=client).publish("numbered")
    for name, options in {
        "positions": {"metric": "inner_product"},
        "uuids": {"ids": uuids},
        "words": {"ids": ["a", "b", "c"]},
        "negative": {"ids": [1, -1, 0]},
        "chebyshev": {"metric": "chebyshev"},
    }.items():
        mgknn.Index.build(X, client=client, **options).publish(name)

    with in_thread(tmp_path / "service", client.scheduler.address) as site:
        assert site.names() == ["numbered", "positions", "uuids"]
        assert site.at("words").post("count").error(404)
        assert site.at("positions").nearest([1]) == [2, 1, 0]
        assert site.at("uuids").nearest(uuids[0].replace("-", "")) == uuids[1:]
        points = site.at("numbered")
        shown = {"tags": [], "day": "2024-01-02", "new": False, "price": 1.5}
        assert points.all(offset=6)[0]["payload"] == shown
        for condition, ids in [
            ({"key": "n", "range": {"gt": 1.5, "lt": 1e9}}, [7]),
            ({"key": "n", "match": {"except": [1, 1000]}}, [7]),
            ({"key": "n", "match": {"value": "1"}}, []),
            ({"key": "tags", "match": {"except": ["a"]}}, [7]),
            ({"key": "day", "range": {"gt": "2024-01-01T00:00:01Z"}}, [6, 7]),
            ({"key": "large", "range": {"gt": 2}}, [5]),
            ({"key": "none", "match": {"value": "a"}}, []),
            ({"key": "new", "match": {"value": False}}, [6]),
            ({"key": "price", "range": {"lt": 1.5}}, [5]),
            ({"should": [{"is_empty": {"key": "tags"}}, {"is_empty": {"key": "new"}}]}, [6, 7]),
            ({"has_id": [5, 2**64 - 1, uuids[0]]}, [5]),
        ]:
            assert points.passing(condition) == ids, condition
        since = {"key": "word", "range": {"gt": "2023-01-01"}}
        assert "on the texts" in points.post("count", filter={"must": since}).error()

        assert "published index" in site("DELETE /collections/numbered").error()
        assert "published index" in points.post("delete", points=[5]).error()
        assert site("PUT /collections/words", {"vectors": {"size": 1, "distance": "Dot"}}).error(
            409
        )
        assert site.alias("best", "numbered").result
        mgknn.Index.build([[0, 0]], client=client).publish("numbered")
        assert site.at("best").nearest([0, 0]) == [0]
        mgknn.unpublish("numbered", client=client)
        assert site.at("best").post("count").error(404)
    assert {*saved.rglob("*")} == files


def test_sparse_rows_are_searched_but_not_returned(client, tmp_path):
    mgknn.Index.build(csr_array([[0, 4.0], [1, 0], [0, 0]]), client=client).publish("sparse")
    with in_thread(tmp_path, client.scheduler.address) as site:
        assert site.at("sparse").nearest([0, 3]) == [0, 2, 1]
        assert "sparse rows" in site.at("sparse").post("scroll", with_vector=True).error()


def test_collections_come_back_after_the_scheduler_restarts(tmp_path):
    (port,) = free_ports(1)
    impatient = {"mgknn.stall-timeout": "2s", "mgknn.recovery-timeout": "20s"}
    with dask.config.set(impatient), in_thread(tmp_path, f"tcp://127.0.0.1:{port}") as site:
        assert site("GET /readyz").status == 503
        with plain_cluster(1, "tcp", scheduler_port=port):
            assert (points := site.create("c")).put([1], [[0, 0]], [{"n": 1}]).result
            assert site.alias("alias", "c").result
        assert site(f"POST {points.path}/query?timeout=0.5", {"query": [0, 0]}).status in (503, 504)
        with plain_cluster(1, "tcp", scheduler_port=port) as client:
            # With no request to prompt it.
            wait_until(lambda: mgknn.published(client=client) and site("GET /readyz").status == 200)
            assert site.at("alias").nearest([0, 0]) == [1]
            assert points.put([2], [[1, 0]]).result
