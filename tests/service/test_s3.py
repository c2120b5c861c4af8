"""Saving, loading and building through s3fs, against a server that fails on cue."""

import io
import socket
import threading
from contextlib import nullcontext
from pathlib import Path

import dask.config
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgknn
from mgknn.cli import sources
from mgknn.search.monitor import Monitor
from mgknn.storage import contents, manifest
from mgknn.storage.folder import Folder
from tests.oracle import assert_exact, assert_identical
from tests.service.reading import at_hand, read
from tests.service.replay import Replay
from tests.service.s3 import Failure, environment, use, using
from tests.service.writers import WITH_IDS, WRITERS

URL = "s3://bucket/index"
OLD, NEW, OTHER = (np.arange(n * 4, dtype=np.float32).reshape(n, 4) + n for n in (5, 6, 7))


@pytest.fixture(scope="module")
def cluster(sealed, shared_cluster):
    client = shared_cluster(2)
    before = client.run(use, environment(sealed.port))
    yield client
    for worker, variables in before.items():
        client.run(use, variables, workers=[worker])


def build(rows, client=None):
    return mgknn.Index.build(rows, client=client, device="cpu")


def rows_at(url=URL):
    saved = manifest.read(Folder(url))
    return saved.read(0, saved.header.described.n_rows, Monitor()).rows.tolist()


def assert_tidy(s3):
    used = {f"index/{part.shard.files[0].path}" for part in manifest.read(at_hand(s3)).parts}
    assert {key for key in s3.objects() if "/epochs/" not in key} == {"index/manifest.json", *used}


def saved_rows(s3):
    return rows_at(at_hand(s3).url)


@pytest.mark.parametrize("on_cluster", [False, True], ids=["in-process", "cluster"])
def test_each_request_of_a_save_fails_in_turn(s3, request, on_cluster):
    (old := build(OLD)).save(URL)
    before, outcomes, leftovers = s3.objects(), set(), set()
    assert rows_at() == OLD.tolist()
    with build(NEW, request.getfixturevalue("cluster") if on_cluster else None) as index:
        replay, since = Replay(s3, lambda: index.save(URL)), None
        whole = replay.requests
        if on_cluster:  # Between these two the workers ask; the rest is as in process.
            *_, swept, pending = (
                r.number
                for r in whole[: next(r.number for r in whole if r.is_copy)]
                if r.path.endswith("manifest.json") and r.method != "HEAD"
            )
            whole = whole[(since := swept + 1) : pending]
        for each in whole:
            # To lose the reply to a request that changes nothing is to fail it.
            failures = [Failure((403, 503)[each.number % 2])]
            failures += [Failure(503, after=True)] * (each.method not in ("GET", "HEAD"))
            for failure in failures:
                with replay.failing(each.number, failure, since):
                    try:
                        index.save(URL)
                        returned = True
                    except OSError as error:
                        assert URL in str(error)  # noqa: PT017
                        returned = False
                is_new = (found := saved_rows(s3)) == NEW.tolist()
                assert is_new or (found == OLD.tolist() and not returned), (each, failure)
                outcomes.add((returned, is_new))
                # One further save for each kind of state that is left.
                left = (
                    is_new,
                    *sorted((k in before, k[-8:]) for k in s3.objects() if "/epochs/" not in k),
                )
                if left not in leftovers:
                    leftovers.add(left)
                    old.save(URL)
                    assert_tidy(s3)
    assert outcomes == {(False, False), *([] if on_cluster else [(False, True), (True, True)])}


@pytest.mark.parametrize("status", [403, 503])
def test_a_manifest_that_cannot_be_seen_is_not_absent(s3, status, caplog):
    build(OLD).save(URL)
    before = s3.objects()
    s3.watch(lambda r: Failure(status) if r.path.endswith("index/manifest.json") else None)
    with pytest.raises(OSError, match=f"Could not replace {URL}/manifest.json"):
        build(NEW).save(URL)
    assert s3.objects().items() >= before.items()
    s3.watch(lambda r: Failure(status) if r.method == "DELETE" else None)
    with caplog.at_level("WARNING", "mgknn"):
        build(NEW).save(URL)
    assert rows_at() == NEW.tolist()
    assert "left unused files" in caplog.text


def test_a_copy_that_lands_late_finds_its_rows(s3):
    """After its save gave up, and after another began and failed."""
    build(OLD).save(URL)
    s3.watch(lambda r: Failure(503) if r.is_copy else None)
    with pytest.raises(OSError, match="Could not replace"):
        build(NEW).save(URL)
    (late,) = (v for k, v in s3.objects().items() if "shards-" in k and k.endswith(".json"))
    s3.watch(lambda r: Failure(503) if r.method == "PUT" and "/shards-" in r.path else None)
    with pytest.raises(OSError, match="Could not write"):
        build(OTHER).save(URL)
    s3.put({"index/manifest.json": late})
    assert rows_at() == NEW.tolist()


@pytest.mark.parametrize("moment", ["000000000002", ".npy", "manifest.json", "copy"])
def test_the_loser_of_two_saves_is_told(s3, moment):
    build(OLD).save(URL)
    later, once = build(OTHER), threading.Lock()

    def overtake(r):
        due = r.method == "PUT" and (r.is_copy if moment == "copy" else r.path.endswith(moment))
        if due and once.acquire(blocking=False):
            later.save(URL)

    s3.watch(overtake)
    try:
        build(NEW).save(URL)
    except ValueError as error:
        assert "save to it has begun" in str(error)  # noqa: PT017
        assert rows_at() == OTHER.tolist()
    else:  # Its first write, the epoch, came after all of the other's.
        assert (moment, rows_at()) == ("000000000002", NEW.tolist())
    assert_tidy(s3)


def test_workers_that_lose_to_another_save_say_so(s3, cluster):
    later, once = build(OTHER), threading.Lock()

    def overtake(r):
        if r.method == "PUT" and r.path.endswith(".npy") and once.acquire(blocking=False):
            later.save(URL)

    with build(NEW, cluster) as index:
        s3.watch(overtake)
        with pytest.raises(ValueError, match="a later save to it has begun"):
            index.save(URL)
    assert rows_at() == OTHER.tolist()


@pytest.mark.parametrize(("epoch", "wins"), [(2, True), (3, False)])
def test_of_two_saves_that_begin_together_one_goes_on(s3, epoch, wins):
    build(OLD).save(URL)
    pending = f"index/shards-{'0' * 16}/manifest.json"
    rival = {f"index/epochs/{epoch:012}": b"{}", pending: b"{}"}
    s3.watch(lambda r: s3.put(rival) if r.method == "PUT" and r.path.endswith("002") else None)
    with nullcontext() if wins else pytest.raises(ValueError, match="a later save"):
        build(NEW).save(URL)
    assert (pending in s3.objects(), rows_at()) == (not wins, (NEW if wins else OLD).tolist())


def test_a_load_without_rights_names_the_cause(s3, cluster, cli):
    build(OLD).save(URL)
    np.save("q.npy", OLD)
    for status, cause in (403, "Permission denied"), (503, "Service ?Unavailable"):
        s3.watch(lambda r, status=status: Failure(status))
        with pytest.raises(OSError, match=f"(?i){URL}/manifest.json: {cause}"):
            mgknn.load(URL)
    s3.watch(lambda r: Failure(403))
    for line in f"search {URL} q.npy -o r.npz", f"build {URL}.npy x", f"build q.npy {URL}":
        assert "Permission denied" in cli(line, code=2)
    s3.watch(lambda r: Failure(403) if r.path.endswith(".npy") else None)
    for where in None, cluster:
        with pytest.raises(ValueError, match=r"rows\.npy: Permission denied"):
            mgknn.load(URL, client=where)
    # Rights to index/* alone.
    s3.watch(lambda r: Failure(403) if r.path == "/bucket/index" else None)
    cli(f"search {URL} q.npy -k 1 -o r.npz")


def test_a_mistyped_bucket_is_named_and_not_created(s3, cli):
    np.save("x.npy", OLD)
    for url in "s3://bucker", "s3://bucker/index":
        for call in build(OLD).save, mgknn.load:
            with pytest.raises(FileNotFoundError, match="bucket does not exist"):
                call(url)
    for line in "build s3://bucker/x.npy i", "search x.npy x.npy -k 1 -o s3://bucker/r.npz":
        assert "bucket does not exist" in cli(line, code=2)
    assert "names a bucket" in cli("search x.npy x.npy -k 1 -o s3://r.npz", code=2)
    assert list(s3.backend.buckets) == ["bucket"]
    with pytest.raises(FileNotFoundError, match="No saved index"):
        mgknn.load(URL)


def test_patterns_in_a_url_are_text(s3, cluster, cli):
    build(OLD).save("s3://bucket/a1")
    s3.put({"a1/r1.npz": b"mine"})
    siblings = s3.objects()
    np.save("q.npy", NEW)
    with build(NEW, cluster) as index:
        for name in "a[1]", "a*", "a?":
            build(OTHER).save(url := f"s3://bucket/{name}")
            index.save(url)
            cli(f"search {url} q.npy -k 1 -o s3://bucket/a1/r{name[1:]}.npz")
            with np.load(io.BytesIO(s3.objects()[f"a1/r{name[1:]}.npz"])) as result:
                assert result["positions"].ravel().tolist() == [*range(6)]
            assert len({key.split("/")[1] for key in s3.objects() if key[:2] == name[:2]}) == 3
    with mgknn.load(url, client=cluster) as loaded:
        assert_exact(NEW, OLD, 3, loaded.search(OLD, 3))
    assert s3.objects().items() >= siblings.items()


def parquet(rows, lists=True, **options):
    columns = {"v": list(rows)} if lists else {f"c{i}": each for i, each in enumerate(rows.T)}
    pq.write_table(pa.table(columns), file := io.BytesIO(), use_dictionary=False, **options)
    return file.getvalue()


def npy(rows):
    np.save(file := io.BytesIO(), rows)
    return file.getvalue()


def vectors(rows):
    lengths = np.full((len(rows), 1), rows.shape[1], "<i4")
    return np.hstack([lengths.view(np.uint8), rows.view(np.uint8)]).tobytes()


def test_data_files_are_read_as_from_a_disk_and_about_once(s3, cluster, cli, monkeypatch):
    X = np.random.default_rng(0).normal(size=(4000, 8)).astype(np.float32)
    small = (X * 20 + 128).astype(np.uint8)
    monkeypatch.setattr(contents, "STEP_BYTES", 2**16)
    parts = {"x/p.10": parquet(X[2000:]), "x/p.2": parquet(X[:2000]), "x/_SUCCESS": b"", "x/": b""}
    halves = ("x/p.10", X[2000:]), ("x/p.2", X[:2000])
    remote = f"--scheduler {cluster.scheduler.address}"
    for name, objects, rows, wheres in [
        ("x.npy", npy(X), X, ["", remote]),
        ("x.npy", npy(np.asfortranarray(X)), X, [""]),
        ("x.fvecs", vectors(X), X, ["", remote]),
        ("x.bvecs", vectors(small), small, [""]),
        ("x[1].parquet", parquet(X), X, [""]),
        ("x.parquet", parquet(X, row_group_size=500), X, ["", remote]),
        ("x.parquet", parquet(X, lists=False), X, [""]),
        ("x", parts, X, [""]),
        ("x", {key: parquet(half, row_group_size=500) for key, half in halves}, X, [remote]),
    ]:
        objects = objects if isinstance(objects, dict) else {name: objects}
        for where in wheres:
            s3.reset(objects)
            cli(f"build s3://bucket/{name} index {where}")
            assert rows_at(str(Path("index").resolve())) == rows.tolist()
            assert 0.95 < s3.bytes_sent / sum(map(len, objects.values())) < 1.2, (name, where)


def test_every_format_is_read_from_a_store_and_a_failure_is_no_absence(s3, cli):
    for name in "x.feather", "x.arrows", "packed.npz", "x.safetensors", "x.h5", "x.csv", "3.zarr":
        WRITERS[name](name, OLD, [*"abcde"])
        files = [path for path in (Path(name), *Path(name).rglob("*")) if path.is_file()]
        s3.reset({f"d/{path}": path.read_bytes() for path in files})
        url = f"s3://bucket/d/{name.replace('x.', '*.')}"
        assert read(url, "id" if name in WITH_IDS else None)[0] == OLD.tolist()
    s3.watch(lambda r: Failure(403) if "/v/c/" in r.path else None)
    assert "Permission denied" in cli(f"build {url} index", code=2)


def test_any_range_of_rows_can_be_read_alone(s3, monkeypatch):
    X = np.arange(400, dtype=np.float32).reshape(100, 4)
    monkeypatch.setattr(contents, "STEP_BYTES", 4 * 25 * 16)
    s3.put({"x.parquet": parquet(X, row_group_size=10), "y.parquet": parquet(X), "x.npy": npy(X)})
    for name in s3.objects():
        whole = sources.data(f"s3://bucket/{name}", (), None).contents(sources.EUCLIDEAN)
        for start, stop in (0, 1), (10, 20), (19, 61), (30, 100), (99, 100):
            assert_identical([whole.read(start, stop, Monitor()).rows], [X[start:stop]])


def test_a_search_reads_once_and_writes_its_result(s3, cli, data, monkeypatch):
    X, Q = data[0], np.tile(data[1], (20, 1))
    monkeypatch.setattr(contents, "STEP_BYTES", 2**16)  # Four batches from one part.
    build(X).save(URL)
    s3.put({"q.npy": npy(Q)})
    before = s3.objects()
    s3.watch()
    cli(f"search {URL} s3://bucket/q.npy -o s3://bucket/out/r.parquet --device cpu")
    assert s3.bytes_sent < 1.1 * sum(map(len, before.values()))
    after = s3.objects()
    assert after.keys() - before.keys() == {"out/r.parquet"}
    result = pq.read_table(pa.BufferReader(after["out/r.parquet"]))
    found = [result[name].to_numpy().reshape(-1, 10) for name in ("distance", "position")]
    assert_identical(found, build(X).search(Q))
    s3.watch(lambda r: Failure(503) if r.is_copy else None)
    cli(f"search {URL} s3://bucket/q.npy -k 1 -o s3://bucket/out/r.parquet", code=2)
    assert s3.objects() == after


def test_a_build_never_skips_a_file_in_silence(s3, cli):
    objects = {"t/day=1/1.parquet": parquet(OLD), "t/day=1/2": parquet(NEW), "t/day=1/empty": b""}
    s3.reset(objects)
    assert "2 is a Parquet file too" in cli(line := "build s3://bucket/t/day=1 index", code=2)
    for each in s3.requests:
        s3.watch(lambda r, n=each.number: Failure(503) if r.number == n else None)
        assert "unavailable" in cli(line, code=2).lower()


def test_no_credentials_no_server_and_no_answer(s3, cli):
    np.save("x.npy", OLD)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        for variables, limit, cause in [
            (environment(s3.port, keys=False), "60s", "Unable to locate credentials"),
            (environment(closed.getsockname()[1]), "60s", "Could not connect"),
            (environment(silent.getsockname()[1]), "200ms", "did not answer in time"),
        ]:
            with using(variables), dask.config.set({"mgknn.recovery-timeout": limit}):
                with pytest.raises(OSError, match=f"{URL}.*{cause}"):
                    mgknn.load(URL)
                for line in f"search {URL} x.npy -o r.npz", f"build x.npy {URL}":
                    assert cause in cli(line, code=2)
