"""The format on disk: what is refused, and what every release must go on opening."""

import datetime as dt
import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import mgknn
from tests.oracle import assert_identical
from tests.support import indexes_on_workers, wait_until

#: Written by version 0.1.0. Never write it again.
FIXTURE = Path(__file__).with_name("version-1")
#: One index twice: with a log, and as it was then saved. Never write these again either.
SECOND = FIXTURE.with_name("version-2")


def checksum(body):
    """As docs/format.md gives it."""
    rest = {key: value for key, value in body.items() if key != "sha256"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURE / "classifier", tmp_path / "index"))


def test_version_1_opens(place):
    with mgknn.load(FIXTURE / "classifier", **place.options) as knn:
        assert (knn.n_neighbors, knn.weights, knn.effective_metric_) == (3, "distance", "manhattan")
        assert knn.feature_names_in_.tolist() == ["x", "y"]
        with pytest.warns(UserWarning, match="feature names"):
            found = *knn.kneighbors([[7.25, 0]]), knn.predict([[0, 0], [7.25, 0], [99, 0]])
    expected = [[0.25, 0.75, 1.25]], [[7, 8, 6]], ["low", "mid", "high"]
    assert_identical(found, map(np.array, expected))
    with mgknn.load(FIXTURE / "regressor", **place.options) as knn:
        assert knn.predict([[7.25, 0]]).tolist() == [[75, -7.5]]


def test_version_1_ids_open(cli):
    np.save("q.npy", [[7.25, 0]])
    cli(f"search {FIXTURE / 'ids'} q.npy -k 2 -o found.npz")
    with np.load("found.npz") as found:
        assert found["ids"].tolist() == [["é11", "é10"]]
        assert found["distances"].tolist() == [[79.75, 72.5]]


@pytest.mark.parametrize("name", ["log", "saved"])
def test_version_2_opens(place, tmp_path, name):
    with mgknn.load(SECOND / name, **place.options) as index:
        assert (index.version, index.count(), index.count([("tags", "==", "odd")])) == (2, 23, 11)
        found = [each.tolist() for each in index.search([[7.25, 1]], 3, return_ids=True)]
        assert found == [[[1.25, 2.75, 3.25]], [[24, 9, 5]], [["é7", "é9", "é5"]]]
        assert index.get(["é6", "é7", "é9"]).drop_columns("vector").to_pydict() == {
            "id": ["é7", "é9"],
            "position": [24, 9],
            "price": [None, 13.5],
            "tags": [None, ["odd"]],
            "day": [dt.date(2026, 1, 2), None],
        }
    copy = shutil.copytree(SECOND / name, tmp_path / name)
    with mgknn.load(copy, writable=True, **place.options) as index:
        assert index.upsert([[0, 0]], ["é9"]).tolist() == [26]
    assert mgknn.load(copy).count() == 23


def test_the_files_can_be_read_without_mgknn(data, tmp_path, small_files):
    mgknn.Index.build(data[0], ids=(ids := [f"é{n}" for n in range(300)])).save(tmp_path)
    body = json.loads((tmp_path / "manifest.json").read_text())
    listed = [shard["files"]["rows"] for shard in body["shards"]]
    assert body["sha256"] == checksum(body)
    for file in listed:
        assert hashlib.sha256((tmp_path / file["path"]).read_bytes()).hexdigest() == file["sha256"]
    rows = np.concatenate([np.load(tmp_path / file["path"], allow_pickle=False) for file in listed])
    assert_identical([rows], [data[0]])
    paths = (tmp_path / shard["files"]["table"]["path"] for shard in body["shards"])
    tables = [pa.ipc.open_file(path.read_bytes()).read_all() for path in paths]
    assert pa.concat_tables(tables).to_pydict() == {"id": ids}


def _link_outside(path):
    path.symlink_to(path.rename(path.parents[2] / "elsewhere"))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\1"), "checksum"),
        (Path.unlink, "missing"),
        (_link_outside, "outside"),
    ],
)
@pytest.mark.parametrize("column", ["rows", "labels"])
def test_a_damaged_file_is_named(client, folder, column, harm, cause):
    before = indexes_on_workers(client)
    harm(path := max(folder.glob(f"*/*.{column}.npy")))
    for where in None, client:
        with pytest.raises(ValueError, match=f"{re.escape(str(path))} .*{cause}"):
            mgknn.load(folder, client=where)
    wait_until(lambda: indexes_on_workers(client) <= before)


def _point_to(path):
    return lambda body: body["shards"][1]["files"]["rows"].update(path=path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda body: body.update(version=4), "version 4, newer .* Upgrade"),
        (lambda body: body.update(format="other"), "not the manifest"),
        (_point_to("../elsewhere.npy"), "outside its folder"),
        (_point_to("a/../../elsewhere.npy"), "outside its folder"),
        (_point_to("/elsewhere.npy"), "outside its folder"),
        (_point_to("memory://elsewhere.npy"), "outside its folder"),
        (lambda body: body["shards"].reverse(), "no shard that starts at row 0"),
        (lambda body: body.update(shards=[]), "no rows"),
        (lambda body: body.pop("columns"), "damaged"),
        (lambda body: body["metric"].update(name="future"), "metric .* Upgrade"),
        (lambda body: body["estimator"].update({"class": "local_cluster"}), "a local_cluster"),
        (lambda body: body["estimator"]["parameters"].update(future=1), "future.* Upgrade"),
    ],
)
def test_a_wrong_manifest_is_named(folder, edit, cause):
    body = json.loads((path := folder / "manifest.json").read_text())
    edit(body)
    path.write_text(json.dumps({**body, "sha256": checksum(body)}))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))} .*{cause}"):
        mgknn.load(folder)


def test_a_damaged_manifest_is_named_but_a_reformatted_one_is_fine(folder):
    text = (path := folder / "manifest.json").read_text()
    path.write_text("\ufeff" + text.replace("\n", "\r\n  "), "utf-8")
    assert mgknn.load(folder).n_samples_fit_ == 12
    for damaged, cause in (text[:-9], "truncated"), (text.replace("mid", "mud"), "altered"):
        path.write_text(damaged)
        with pytest.raises(ValueError, match=f"{re.escape(str(path))} .*{cause}"):
            mgknn.load(folder)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{re.escape(str(path))} is missing"):
        mgknn.load(folder)
