"""What writes promise: whole or not at all, seen by every handle, and kept in the folder."""

import asyncio
import gc
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mgknn
from mgknn.filters.tree import OneOf
from mgknn.live import upkeep
from mgknn.storage.folder import Folder
from mgknn.storage.log import FolderLog
from tests.live import traffic
from tests.oracle import assert_identical
from tests.service.scraping import scrape
from tests.support import another_client, catalog_of, indexes_on_workers, wait_until

X = np.arange(12, dtype=np.float32).reshape(6, 2)
COLUMNS = {"ids": [*"abcdef"], "attributes": {"price": [5, 4, 3, 2, 1, 0]}}


@pytest.fixture
def shop(where_it_runs):
    with where_it_runs.index(X, **COLUMNS) as index:
        yield index


def contents(index):
    return index.get([*"abcdefxyz"]).to_pylist()


def test_a_bad_batch_changes_nothing(shop):
    before, two = contents(shop), X[:2] + 0.5
    for arguments, cause in [
        ((np.ones((2, 3)), [*"ax"]), "3 features, but the index has 2"),
        (([[1, 2], [np.nan, 0]], [*"ax"]), "contains NaN"),
        (([[1, 2], [1e300, 0]], [*"ax"]), "float32"),
        ((two, [*"xx"]), "'x'"),
        ((two, [1, 2]), "ids have the type"),
        ((two,), "need ids too"),
        ((two, [*"axy"]), "2 rows, but ids has 3"),
        ((two, [*"ax"], {"price": [1]}), "attributes has 1"),
        ((two, [*"ax"], {"new": [1, 2], "price": ["low", "high"]}), "'price'"),
        ((two, [*"ax"], {"vector": [1, 2]}), "reserved"),
    ]:
        for rows in arguments[0], da.from_array(np.array(arguments[0]), (1, -1)):
            with pytest.raises(ValueError, match=cause):
                shop.upsert(rows, *arguments[1:])
    for call, cause in [
        (shop.delete, "Say which rows"),
        (lambda: shop.delete(where=[]), "Say which rows"),
        (lambda: shop.delete([1]), "text|integer"),
        (lambda: shop.delete(where=[("cost", "<", 3)]), "'cost'"),
        (lambda: shop.search(two, where=[("price", "~", 3)]), "'~'"),
        (lambda: shop.count([("price", "<", "low")]), "'price'"),
        (lambda: shop.count(np.ones(5, bool)), "5"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    frame = dd.from_pandas(pd.DataFrame(X), 2)
    assert shop.upsert(X[:0], []).tolist() == shop.upsert(frame[frame[0] < 0]).tolist() == []
    assert (contents(shop), shop.version) == (before, 0)


def test_rows_take_the_type_of_the_index_and_are_its_own(where_it_runs):
    with mgknn.Index.create(2, dtype="uint8", **where_it_runs.options) as index:
        assert index.search(X[:1], 2, return_ids=True)[2].tolist() == [[None, None]]
        with pytest.raises(ValueError, match="256"):
            index.upsert([[1, 256]])
        rows, ids, prices = np.ones((1, 2), np.uint8), np.array([7]), np.array([1.5])
        index.upsert(rows, ids, {"price": prices})
        rows[:], ids[:], prices[:] = 0, 0, 0
        assert index.get([7]).to_pylist() == [
            {"id": 7, "position": 0, "vector": [1, 1], "price": 1.5}
        ]
    with where_it_runs.index(
        X, ids=(ids := np.arange(6)), attributes=pa.table({"n": ids})
    ) as index:
        ids[:] = 0
        assert index.get([5])["n"].to_pylist() == [5]
    with where_it_runs.index(X) as index:
        with pytest.raises(ValueError, match="not that many rows"):
            index.search(X, 7)
        with pytest.raises(ValueError, match="only be appended"):
            index.upsert(X[:1], [0])
        index.upsert([[0.1, 0.2]])
        assert index.get([6])["vector"].to_pylist() == [np.float32([0.1, 0.2]).tolist()]
        assert index.search(X[:1], 8)[1][0, -2:].tolist() == [5, -1]


def test_dask_frames_are_written_and_a_lazy_self_join_has_each_position(where_it_runs):
    frame = pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "sku": [*"abcdef"], "price": range(6)})
    old, new = dd.from_pandas(frame, 2), dd.from_pandas(frame[3:].assign(y=-1.0), 3)
    columns = {"ids": old.sku, "attributes": old[["price"]]}
    with where_it_runs.index(old[["x", "y"]], **columns) as index:
        assert index.upsert(new[["x", "y"]], new.sku, new[["price"]]).tolist() == [6, 7, 8]
        (ids,) = where_it_runs.get(
            index.search(None, 1, where=[("price", ">", 1)], return_ids=True)[2]
        )
    assert ids.ravel().tolist() == [*"ccd", None, None, None, *"ede"]


def test_only_some_indexes_take_writes(where_it_runs, tmp_path):
    options = where_it_runs.options
    mgknn.Index.build(X, **COLUMNS).save(tmp_path / "index")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with (
        mgknn.load(tmp_path / "index", **options) as loaded,
        mgknn.NearestNeighbors(**options).fit(X) as model,
    ):
        for index, cause in (loaded, "writable=True"), (model.index_, "estimator"):
            for handle in index, pickle.loads(pickle.dumps(index)):
                for call in handle.compact, lambda: handle.upsert(X), lambda: handle.delete([0]):  # noqa: B023
                    with pytest.raises(ValueError, match=cause):
                        call()
        assert model.index_.search(X[:1], 1, where=X[:, 0] > 4)[1].tolist() == [[3]]
        assert {path: path.read_bytes() for path in before} == before
        model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="estimator"):
        mgknn.load(tmp_path / "model", writable=True, **options)
    with pytest.raises(FileExistsError):
        mgknn.Index.create(2, path=tmp_path / "index", **options)


def test_writers_and_readers_at_once(where_it_runs, tmp_path):
    traffic.build(device="cpu").save(tmp_path)
    with (
        mgknn.load(tmp_path, writable=True, **where_it_runs.options) as index,
        traffic.Traffic([index] * 3, [index], compacting=index, pause=0.002) as busy,
    ):
        while min(busy.done) < 12 and not busy.failures:
            least = [*busy.done]
            with mgknn.load(tmp_path, device="cpu") as copy:
                traffic.check(traffic.ask(copy), least, [*busy.begun])


def test_small_searches_that_meet_each_get_their_own_ids(where_it_runs, small_segments):
    rows, ids = np.arange(400.0)[:, None], np.arange(400).astype(str).astype(object)
    with where_it_runs.index(rows[:300], ids=ids[:300]) as index, ThreadPoolExecutor(8) as pool:
        for new in slice(300, 398), slice(398, 400):
            index.upsert(rows[new], ids[new])

        def search(start):
            return index.search(rows[start::130] + 0.25, 3, return_ids=True)[1:]

        for start, (positions, found) in enumerate(pool.map(search, range(32))):
            assert positions[:, 0].tolist() == [*range(start, 400, 130)]
            assert found.tolist() == ids[positions].tolist()


def test_writes_that_wait_together_are_one_commit(tmp_path, monkeypatch):
    entered, go, usual = threading.Event(), threading.Event(), Folder.write_new
    with mgknn.Index.create(2, path=tmp_path) as index, ThreadPoolExecutor(6) as pool:

        def slow(*arguments):
            entered.set()
            go.wait(60)
            return usual(*arguments)

        monkeypatch.setattr(Folder, "write_new", slow)
        writes = [pool.submit(index.upsert, X[:1], ["a"])]
        entered.wait(60)
        with pytest.raises(mgknn.DeadlineError):
            index._with(timeout=0.01).upsert(X[:1], ["late"])
        writes += [pool.submit(index.upsert, X[:1], [key]) for key in ("b", "c", 4, "d")]
        wait_until(lambda: len(index._shards._live[1]._queue) == 5)
        assert index.count() == 0
        go.set()
        assert [bool(write.exception()) for write in writes] == [False] * 3 + [True, False]
        assert (index.version, index.count()) == (2, 4)


def test_the_later_of_two_writers_has_the_folder(where_it_runs, tmp_path):
    with mgknn.Index.create(2, path=tmp_path, **where_it_runs.options) as first:
        first.upsert(X[:1], ["a"])
        with mgknn.load(tmp_path, writable=True, device="cpu") as second:
            for _ in range(2):
                with pytest.raises(ValueError, match="Another writer"):
                    first.upsert(X[:1], ["b"])
            second.upsert(X[:1], ["c"])
        assert first.count() == 1
        assert first.status()["state"] == ("degraded" if where_it_runs.client else "ok")
    assert [row["id"] for row in contents(mgknn.load(tmp_path))] == ["a", "c"]


def test_a_commit_that_fails_took_effect_whole_or_not_at_all(tmp_path, monkeypatch):
    usual = Folder.write_new

    def failing(lands, *arguments):
        if lands:
            usual(*arguments)
        raise OSError("lost")

    with mgknn.Index.create(2, path=tmp_path) as index:
        for lands, keys in (False, "abc"), (True, "def"):
            monkeypatch.setattr(Folder, "write_new", lambda *a, lands=lands: failing(lands, *a))
            for key in keys:
                with pytest.raises(OSError, match="lost"):
                    index.upsert(X[:1], [key])
            assert len(index._shards._live[1].needed) == 3
            monkeypatch.undo()
            index.upsert(X[:1], ["xy"[lands]])
        assert contents(index) == contents(mgknn.load(tmp_path))
        assert [row["id"] for row in contents(index)] == [*"dxy"]


def test_a_writer_that_its_own_forerunner_ousts_is_replaced(shared_cluster, tmp_path):
    with mgknn.Index.create(2, path=tmp_path, client=shared_cluster(2), device="cpu") as index:
        index.upsert(X[:1], ["a"])
        FolderLog.open(Folder(str(tmp_path)), index._shards.id, resuming=True)
        assert index.upsert(X[:1], ["b"]).tolist() == [1]


def test_the_first_write_returns_once_every_handle_knows(shared_cluster):
    client = shared_cluster(2)
    with mgknn.Index.build(X, client=client, device="cpu") as owner, ThreadPoolExecutor(1) as pool:
        owner.publish("first")
        first, second = (mgknn.attach("first", client=client) for _ in range(2))
        before = {*catalog_of(client).state.logs}
        assert owner.count() == 6
        writing = pool.submit(first.delete, [0])
        wait_until(lambda: {*catalog_of(client).state.logs} - before)
        second.delete([5])
        assert owner.get([5]).num_rows == 0
        assert writing.result() == 1
        mgknn.unpublish("first", client=client)


def test_a_save_to_its_own_folder_leaves_it_there(where_it_runs, tmp_path):
    with mgknn.Index.create(2, path=tmp_path / "own", **where_it_runs.options) as index:
        index.upsert(X[:1], ["a"])
        index.save(tmp_path / "own")
        index.upsert(X[:1], ["b"])
        shutil.rmtree(tmp_path / "own")
        index.save(tmp_path / "own")
    assert mgknn.load(tmp_path / "own").count() == 2


def test_brief_writers_leave_few_segments_and_a_broken_folder_is_not_written_over(tmp_path):
    mgknn.Index.build(X).save(folder := tmp_path / "index")
    shutil.copytree(folder, tmp_path / "backup")
    for _ in range(3):
        with mgknn.load(folder, writable=True) as index:
            assert len(index.status()["shards"]) == 1
            index.upsert(X[:1])
    (folder / "manifest.json").unlink()
    with pytest.raises(FileExistsError, match="has the writes of an index"):
        mgknn.Index.create(2, path=folder)
    shutil.copytree(tmp_path / "backup", folder, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="backup is copied over"):
        mgknn.load(folder, writable=True)
    assert mgknn.load(folder).count() == len(X)


def test_segments_are_merged_and_old_files_go(tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "REST", 0.02)
    with (
        dask.config.set({"mgknn.stall-timeout": 0.05}),
        mgknn.Index.create(2, path=tmp_path) as index,
    ):
        for key in range(40):
            index.upsert(X[key % 6 :][:1], [key % 25])
        wait_until(lambda: len(index.status()["shards"]) == 1)
        index.compact()
        wait_until(lambda: len([*tmp_path.glob("*/*/*")]) == 3)
        assert_identical(mgknn.load(tmp_path).search(X, 30), index.search(X, 30))


def doubled(table):
    return {"price": [2 * price for price in table["price"].to_pylist()]}


def test_attributes_change_in_one_write(shop):
    assert shop._update(OneOf("id", pa.array([*"abz"], pa.large_string())), doubled) == 2
    assert shop._select(None, ["id", "price", "other"], 3).to_pydict() == {
        "id": [*"abc"],
        "price": [10, 8, 3],
        "other": [None] * 3,
    }
    assert (shop.get(["b"])["vector"].to_pylist(), shop.version) == ([[2, 3]], 1)


def test_a_search_has_a_timeout_and_can_be_awaited(shop):
    async def both():
        return await asyncio.gather(
            *(shop.asearch(X, k, where=[("price", ">", 0)]) for k in (1, 6))
        )

    assert_identical(asyncio.run(both())[1], shop.search(X, 6, where=[("price", ">", 0)]))
    for call in shop.search, shop.radius_search:
        with pytest.raises(mgknn.DeadlineError):
            call(X, 1, timeout=1e-9)


def _write_in_task(index):
    index.upsert([[50, 50]], ["z"])
    return index.count()


def test_every_handle_sees_each_write(shared_cluster, device):
    client, options = shared_cluster(2), {"device": device, **COLUMNS}
    before = indexes_on_workers(client)
    with another_client(client) as other:
        for writer in range(3):
            index = mgknn.Index.build(X, client=client, **options)
            index.publish("shop")
            handles = [
                index,
                mgknn.attach("shop", client=other),
                mgknn.attach("shop", client=client),
            ]
            old = [handle.search(da.from_array(X[:1]), 1)[1] for handle in handles[::2]]
            assert [handle.search(X[:1], 1)[1].item() for handle in handles] == [0] * 3
            if writer < 2:
                assert handles[writer].delete(["a"]) == 1
            else:
                assert (
                    client.submit(_write_in_task, client.scatter(index, hash=False)).result() == 7
                )
                assert [handle.count() for handle in handles] == [7] * 3
                index.delete(["a"])
            assert [handle.search(X[:1], 1)[1].item() for handle in handles] == [1] * 3
            assert len({handle.version for handle in handles}) == 1
            handles[2].compact()
            assert [each.item() for each in dask.compute(*old, scheduler=client)] == [0, 0]
            index.close()
            assert handles[1].get(["b"])["position"].to_pylist() == [1]

        counted = client.cluster.scheduler.http_server.port
        with pytest.raises(mgknn.DeadlineError):
            handles[1].search(X, 1, timeout=1e-4)
        series = [f"mgknn_index_{name}_total" for name in ("queries", "writes", "timeouts")]
        wait_until(lambda: all(scrape(counted).total(name, index="shop") for name in series))
        mgknn.unpublish("shop", client=client)
    del old, handles, index
    gc.collect()
    wait_until(lambda: not catalog_of(client).state.logs and indexes_on_workers(client) <= before)
