"""Saved indexes: the same answers anywhere, and a save that fails loses nothing."""

import datetime as dt
import errno
import os
import resource
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import fsspec
import numpy as np
import pandas as pd
import pytest

import mgknn
from mgknn.search.monitor import Monitor
from mgknn.storage import draft, manifest, values
from mgknn.storage.folder import Folder
from tests.oracle import assert_exact, assert_identical
from tests.support import Place, chunked


def files(folder):
    """But for the epochs, which are never deleted."""
    found = (path for path in Path(folder).rglob("*") if path.parent.name != "epochs")
    return sorted(path for path in found if path.is_file())


def test_a_model_loads_on_a_cluster_of_another_size(place, shared_cluster, data, tmp_path):
    (X, Q), y = data, np.arange(300) % 7 * 2**40
    with mgknn.KNeighborsClassifier(4, weights="distance", **place.options).fit(X, y) as knn:
        expected = *knn.kneighbors(Q), knn.predict(Q), knn.predict_proba(Q)
        knn.save(tmp_path)
    assert_exact(X, Q, 4, expected[:2])
    for client in None, shared_cluster(2), shared_cluster(3):
        with mgknn.load(tmp_path, client=client, device=place.device) as loaded:
            assert type(loaded) is mgknn.KNeighborsClassifier
            assert loaded.get_params() == knn.get_params() | {"client": client}
            found = *loaded.kneighbors(Q), loaded.predict(Q), loaded.predict_proba(Q)
            assert_identical(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_it_loads_on_the_other_kind_of_device(data, tmp_path, first, second):
    import cupy

    X, Q = data
    mgknn.Index.build(cupy.asarray(X), device=first).save(tmp_path)
    assert_exact(X, Q, 5, mgknn.load(tmp_path, device=second).search(Q, 5))


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [("cosine", "f2"), ("inner_product", "f8"), ("minkowski", "i1"), ("chebyshev", "?")],
)
def test_an_index_in_many_files(client, data, tmp_path, small_files, metric, dtype):
    X, Q = (data[0] * 9).round().astype(dtype), data[1]
    index = mgknn.Index.build(X, metric, p=3, device="cpu")
    index.save(tmp_path)
    assert len(files(tmp_path)) > 2
    for where in None, client:
        with mgknn.load(tmp_path, client=where, device="cpu") as loaded:
            assert type(loaded) is mgknn.Index
            assert_identical(loaded.search(Q, 300), index.search(Q, 300))


def test_names_targets_and_the_kind_of_input_are_kept(client, data, tmp_path):
    frame = pd.DataFrame(data[0], columns=[*"abcdefg", "<é>"])
    y = np.arange(600, dtype=np.float32).reshape(300, 2)
    model = mgknn.KNeighborsRegressor(np.int64(2), p=np.inf).fit(frame, y)
    model.save(tmp_path / "frame")
    loaded = mgknn.load(tmp_path / "frame")
    assert_identical([loaded.predict(frame)], [model.predict(frame)])
    assert loaded.get_params() == model.get_params()
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[frame.columns[::-1]])

    with mgknn.NearestNeighbors(client=client).fit(chunked(data[0], (100, 0, 200))) as lazy:
        lazy.save(tmp_path / "lazy")
        own = mgknn.load(tmp_path / "lazy").kneighbors()
        assert own[0].chunks[0] == (100, 0, 200)
        assert_identical(Place("auto").get(*own), Place("auto", client).get(*lazy.kneighbors()))


@pytest.mark.parametrize("names", [[*"abcdefgh"], np.arange(8) * 2], ids=["text", "numbers"])
@pytest.mark.parametrize("make", [mgknn.Index.build, lambda X: mgknn.NearestNeighbors().fit(X)])
def test_reordered_columns_are_still_refused(client, data, tmp_path, names, make):
    frame = pd.DataFrame(data[0], columns=names)
    (original := make(frame)).save(tmp_path)
    with mgknn.load(tmp_path, client=client) as loaded:
        loaded.publish("kept")
        for kept in loaded, mgknn.attach("kept", client=client):
            assert hasattr(kept, "feature_names_in_") == hasattr(original, "feature_names_in_")
            search = getattr(kept, "search", None) or kept.kneighbors
            assert search(frame[:1])[1][0, 0] == 0
            with pytest.raises(ValueError, match="same order"):
                search(frame[frame.columns[::-1]])


def objects(*items):
    return np.fromiter(items, object)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["a", "\udc80 é"]),
        np.array(["a", "b"], np.dtypes.StringDType()),
        np.array([b"\0a", b"\xff"]),
        np.array([False, True]),
        np.array([0, 2**64 - 1], np.uint64),
        np.array([-1, 3], ">i2"),
        np.array([1, 2], np.float16),
        np.array(["2024-01-01", "2025-01-01T00:00:00.000000001"], "M8[ns]"),
        np.array([1, 2], "m8[D]"),
        objects("a", "b"),
        objects(1, 10**30),
        objects((1, "a"), (1, "b")),
        objects(dt.date(2024, 1, 1), dt.date(2025, 1, 1)),
        objects(*pd.to_datetime(["2024-01-01", "2025-01-01"], utc=True)),
        objects(Decimal("1.10"), Decimal(2)),
        objects(UUID(int=1), UUID(int=2)),
    ],
    ids=lambda labels: f"{labels.dtype}-{type(labels[0]).__name__}",
)
def test_labels_of_any_type(labels, tmp_path):
    mgknn.KNeighborsClassifier(1).fit([[0], [1]], labels).save(tmp_path)
    predicted = mgknn.load(tmp_path).predict([[1], [0]])
    assert predicted.dtype.name == labels.dtype.name
    assert [(type(a), a) for a in predicted] == [(type(a), a) for a in labels[::-1]]


def test_parameters_of_any_type():
    given = {"w": np.eye(2), 1: [dt.time(1), dt.timedelta(1, 2, 3), dt.datetime(2024, 1, 1)]}
    np.testing.assert_equal(values.decode(values.encode(given)), given)


def test_what_would_need_a_pickle_is_refused_before_anything_is_written(data, tmp_path):
    class Mine(mgknn.NearestNeighbors):
        pass

    intervals = objects(pd.Interval(0, 1), pd.Interval(1, 2))
    for model, cause in [
        (mgknn.KNeighborsRegressor(weights=np.sqrt).fit(data[0], range(300)), "parameter weights"),
        (mgknn.KNeighborsClassifier().fit([[0], [1]], intervals), "labels .* Interval"),
        (Mine().fit(data[0]), "Mine cannot be saved"),
    ]:
        with pytest.raises(TypeError, match=cause):
            model.save(tmp_path / "index")
    with pytest.raises(ValueError, match="not fitted"):
        mgknn.NearestNeighbors().save(tmp_path / "index")
    assert not (tmp_path / "index").exists()


def test_other_files_are_never_overwritten(data, tmp_path):
    index, mine = mgknn.Index.build(data[0]), tmp_path / "manifest.json"
    for text in '{"name": "mgknn-index"}', '["mgknn-index"]', "{}":
        mine.write_text(text)
        with pytest.raises(FileExistsError, match=r"other files, such as manifest\.json"):
            index.save(tmp_path)
    with pytest.raises(FileExistsError, match="is a file"):
        index.save(mine)
    assert [path.read_text() for path in files(tmp_path)] == ["{}"]


def test_odd_relative_and_remote_paths(client, data, tmp_path, monkeypatch):
    (X, Q), url = data, f"memory://{tmp_path.name}/index"
    monkeypatch.chdir(tmp_path)
    with mgknn.Index.build(X, client=client) as index:
        expected = index.search(Q)
        for path in "a b/[x]*::é", f"file://{tmp_path}/by-url/":
            index.save(path)
            index.save(path)
            with mgknn.load(path, client=client) as loaded:
                assert_identical(loaded.search(Q), expected)
        # Each process has a memory file system of its own, like a disk that is not shared.
        with pytest.raises(ValueError, match="do not share that folder"):
            index.save(url)
    for rows in X[:30], X:
        mgknn.Index.build(rows).save(url)
    assert_identical(mgknn.load(url).search(Q), expected)
    assert len(fsspec.filesystem("memory").find(url)) == 2 + 3  # And an epoch for each save.
    with pytest.raises(ValueError, match="every worker must see the folder"):
        mgknn.load(url, client=client)


DYING_SAVE = """
import os, signal, sys, numpy, mgknn
from mgknn.storage.folder import Folder
index, write, move = mgknn.Index.build(numpy.eye(8)), Folder.write, Folder.move
for step in range(4):  # At the epoch, the rows, the manifest and its move.
    if os.fork() == 0:
        count = iter(range(9))
        def then(function):
            return lambda *a: os.kill(os.getpid(), 9) if next(count) == step else function(*a)
        Folder.write, Folder.move = then(write), then(move)
        Folder.write_new = lambda *a, new=then(Folder.write_new), **k: new(*a)
        index.save(sys.argv[1])
        os._exit(0)
    assert os.wait()[1] == signal.SIGKILL
    assert mgknn.load(sys.argv[1]).status()["rows"] == 300
"""


def test_a_crash_in_mid_save_leaves_the_earlier_version(data, tmp_path):
    (X, Q), env = data, {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    mgknn.Index.build(X).save(tmp_path)
    subprocess.run([sys.executable, "-c", DYING_SAVE, tmp_path], check=True, timeout=120, env=env)
    assert len(files(tmp_path)) > 2
    assert_exact(X, Q, 10, mgknn.load(tmp_path).search(Q))
    mgknn.Index.build(X[:10]).save(tmp_path)
    assert len(files(tmp_path)) == 2


def _limit_files_to(size):
    """The kernel then refuses larger ones, as a full disk would."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def test_a_full_disk_leaves_the_earlier_version(client, data, tmp_path):
    X, Q = data
    mgknn.Index.build(X).save(tmp_path)
    before, large = files(tmp_path), np.tile(X, (40, 100))
    for where, run in (None, lambda function, size: function(size)), (client, client.run):
        with mgknn.Index.build(large, client=where, device="cpu") as index:
            try:
                run(_limit_files_to, 2**23)
                with pytest.raises(OSError, match=f"Could not write {tmp_path}") as caught:
                    index.save(tmp_path)
            finally:
                run(_limit_files_to, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
        assert caught.value.errno == errno.EFBIG
        assert files(tmp_path) == before
    assert_exact(X, Q, 10, mgknn.load(tmp_path).search(Q))


def test_of_two_saves_at_once_the_later_wins(data, tmp_path):
    (X, Q), folder = data, Folder(str(tmp_path))
    mgknn.Index.build(X[:50]).save(tmp_path)
    earlier = manifest.read(folder)

    def overtaken(to):
        shards = to.write(earlier.excerpt(0, 50).blocks(Monitor()), 0, Monitor())
        mgknn.Index.build(X).save(tmp_path)
        return shards

    with pytest.raises(ValueError, match="a later save"):
        draft.save(folder, earlier.header, overtaken)
    assert_exact(X, Q, 10, mgknn.load(tmp_path).search(Q))
    assert len(files(tmp_path)) == 2


@pytest.mark.parametrize(
    ("method", "ending"), [("write", ".npy"), ("write", ".json"), ("move", "")]
)
def test_a_save_whose_files_vanish_under_it_says_why(data, tmp_path, monkeypatch, method, ending):
    (X, Q), usual = data, getattr(Folder, method)

    def overtaken(folder, name, *rest):
        if name.endswith(ending):
            monkeypatch.undo()
            mgknn.Index.build(X).save(tmp_path)
        usual(folder, name, *rest)

    monkeypatch.setattr(Folder, method, overtaken)
    with pytest.raises(ValueError, match="a later save"):
        mgknn.Index.build(X[:50]).save(tmp_path)
    assert_exact(X, Q, 10, mgknn.load(tmp_path).search(Q))
    assert len(files(tmp_path)) == 2
