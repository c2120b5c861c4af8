"""A folder's log: whatever fails or races, it loads whole, with every commit that returned."""

import base64
import errno
import itertools
import json
import os
import pickle
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import mgknn
from mgknn import arrow
from mgknn.inputs.dataset import Description
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.storage import commits, contents, draft, manifest
from mgknn.storage.contents import Header
from mgknn.storage.epochs import Ousted
from mgknn.storage.folder import Folder
from mgknn.storage.log import FolderLog
from mgknn.storage.shardfiles import Blob, Vanished
from mgknn.storage.versions import Deletions, Segment, new_name
from tests.service.reading import at_hand
from tests.service.replay import Replay
from tests.service.s3 import Failure
from tests.service.test_format import FIXTURE, checksum

SCHEMA = pa.schema({"id": pa.int64(), "tag": pa.large_string()})
EMPTY = Header(Metric("euclidean"), Description((0,), 2, np.dtype("f4"), None))
URL = "s3://bucket/index"


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path / "index"))


@pytest.fixture
def short_lists(monkeypatch):
    monkeypatch.setattr(commits, "MOST_SHARDS_INLINE", 0)
    monkeypatch.setattr(commits, "MOST_POSITIONS_INLINE", 1)


def block(positions, **columns):
    """A row, its id and its position all tell each other."""
    at = np.array(positions, np.int64)
    return Block(np.column_stack([at, -at]).astype("f4"), table=pa.table({"id": at, **columns}))


def following(version, **changes):
    serial, number = version.serial + 1, version.number + 1
    return replace(version, serial=serial, number=number, stamp=new_name(), **changes)


def appended(log, version, count=1, to=None):
    start, stop = version.n_positions, version.n_positions + count
    shards = (to or log.draft()).write([block(range(start, stop))], start, Monitor())
    segments = (*version.segments, Segment(new_name(), start, stop, count, 9, tuple(shards)))
    return following(version, segments=segments, n_positions=stop, schema=SCHEMA)


def without(version, *positions):
    run = Deletions(new_name(), np.array(positions, np.int64))
    return following(version, deleted=(*version.deleted, run))


def merged(log, version):
    live = ids_in(log.folder)
    shards = (to := log.draft()).write([block(live, position=live)], 0, Monitor())
    segment = Segment(new_name(), 0, version.n_positions, len(live), 9, tuple(shards))
    return replace(following(version, segments=(segment,), deleted=()), number=version.number), to


def committed(log, version):
    assert log.commit(version) == version.stamp
    return version


def grown(log, version, count=1):
    version = committed(log, appended(log, version, count, to := log.draft()))
    log.release(to)
    return version


def whole(saved):
    return saved.read(0, saved.header.described.n_rows, Monitor())


def ids_in(folder):
    if not len(found := whole(manifest.read(folder))):
        return []
    ids = found.table["id"].to_pylist()
    assert found.rows[:, 0].tolist() == ids
    return ids


def save(folder, rows):
    known = replace(EMPTY.described, sizes=(len(rows),), schema=rows.table.schema)
    draft.save(folder, replace(EMPTY, described=known), lambda to: to.write([rows], 0, Monitor()))


def kinds(folder):
    """The endings of its files' names, but for the epochs."""
    names = (path.rpartition("/")[2] for path in folder.tree() if not path.startswith("epochs/"))
    return sorted(name.partition(".")[2] if name != "manifest.json" else name for name in names)


def test_versions_come_back_whole_and_flatten(folder, monkeypatch):
    monkeypatch.setattr(contents, "STEP_BYTES", 16 * 50)
    log = FolderLog.create(folder, EMPTY, "me")
    assert (ids_in(folder), manifest.read(folder).header.changing) == ([], True)
    first = grown(log, log.head, 400)
    second = committed(log, without(grown(log, first, 3), *range(20, 220)))
    receipts = {"token": (4, 400, 3)}
    last = committed(
        log, replace(without(second, 401), receipts=receipts, forgotten=2, written=9.5)
    )
    text = folder.read(max(path for path in folder.tree() if "/versions/" in path))
    assert len(text) < 2500, "Long lists are repeated."
    again = FolderLog.open(folder, "me", resuming=True)
    assert again.read(first.serial) == first
    assert replace(again.head, serial=last.serial, stamp=last.stamp) == last
    assert [run.positions.tolist() for run in again.head.deleted] == [[*range(20, 220)], [401]]
    assert whole(again.contents(last.segments[1], SCHEMA)).table == block([400, 401, 402]).table

    flat, live = manifest.read(folder), [*range(20), *range(220, 401), 402]
    header, known = flat.header, flat.header.described
    assert (header.version, header.written, header.n_deleted, known.n_positions) == (
        4,
        9.5,
        201,
        403,
    )
    assert whole(flat).table.to_pydict() == {"id": live, "tag": [None] * 202, "position": live}
    assert flat.read(19, 53, Monitor()).rows[:, 0].tolist() == live[19:53]
    assert pickle.loads(pickle.dumps(flat)).parts == manifest.read(folder).parts
    assert len(pickle.dumps(flat.excerpt(201, 202))) < 2000

    copy, blocks = Folder(f"{folder.url}2"), flat.excerpt(0, 202).blocks(Monitor())
    draft.save(copy, header, lambda to: to.write(blocks, 0, Monitor()))
    assert manifest.read(copy).header == replace(header, n_deleted=0)
    log = FolderLog.open(copy, "me")
    committed(log, without(log.head, 0, 300, 402))
    assert ids_in(copy) == [at for at in live if at not in (0, 300, 402)]
    assert whole(log.contents(*log.head.segments, SCHEMA)).table["position"].to_pylist() == live


def test_an_index_with_no_rows_left_saves_and_keeps_its_positions(folder):
    log = FolderLog.create(folder, EMPTY, "me")
    committed(log, without(grown(log, log.head, 2), 0, 1))
    draft.save(folder, manifest.read(folder).header, lambda to: [])
    assert whole(manifest.read(folder)).table.column_names == ["id", "tag", "position"]
    assert (kinds(folder), FolderLog.open(folder, "me").head.n_positions) == (["manifest.json"], 2)


def test_version_1_is_migrated_with_no_row_rewritten(folder):
    shutil.copytree(FIXTURE / "ids", folder.url)
    before, old = whole(manifest.read(folder)), {*folder.tree()}
    log = FolderLog.open(folder, "me")
    log.sweep([log.head])
    assert old < {*folder.tree()}
    assert kinds(folder) == ["ids.npy", "json", "manifest.json", "rows.npy"]
    assert (log.header.described.id_name, log.header.metric.name) == ("sku", "inner_product")
    assert manifest.read(folder).header == log.header
    assert whole(manifest.read(folder)).table == before.table
    assert before.table["id"].to_pylist() == [f"é{n}" for n in range(12)]
    log.sweep([committed(log, following(log.head, segments=()))])
    assert sorted(name[:4] for name in folder.names()) == ["epoc", "log-", "mani"]
    assert FolderLog.open(folder, "me").head.n_positions == 12


def test_narrow_ids_widen(folder):
    save(folder, replace(block([0, 1]), table=pa.table({"id": np.int8([0, 1])})))
    assert whole(manifest.read(folder)).table["id"].type == pa.int8()
    log = FolderLog.open(folder, "me")
    assert whole(log.contents(*log.head.segments, log.head.schema)).table == block([0, 1]).table


def test_what_cannot_be_written_to_is_left_as_it_is(folder, tmp_path):
    save(folder, block([5, 7, 5, 7, 1]))
    next(Path(folder.url).glob("*/*.rows.npy")).write_text("Only the ids are read.")
    mgknn.NearestNeighbors().fit([[0]]).save(tmp_path / "model")
    (tmp_path / "run/epochs/best").mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    for name, error, cause in [
        ("index", ValueError, "2 ids are on more than one row: 5, 7"),
        ("model", ValueError, "an estimator"),
        ("absent", FileNotFoundError, "No saved index"),
    ]:
        with pytest.raises(error, match=cause):
            FolderLog.open(Folder(str(tmp_path / name)), "me")
    for name, cause in ("index", "an index already"), ("run", "other files"), ("", "other files"):
        with pytest.raises(FileExistsError, match=cause):
            FolderLog.create(Folder(str(tmp_path / name)), EMPTY, "me")
    assert set(tmp_path.rglob("*")) == before


def test_a_sweep_deletes_what_nothing_needs_and_lists_once(folder, short_lists, monkeypatch):
    earlier = FolderLog.create(folder, EMPTY, "me")
    appended(earlier, earlier.head)  # Never committed.
    log = FolderLog.open(folder, "me")
    kept = committed(log, without(grown(log, log.head, 4), 1, 2))
    new, to = merged(log, kept)
    appended(log, kept, to=(unused := log.draft()))
    log.sweep([kept])
    segment, listed = ["rows.npy", "table.arrow"], ["list.deleted.npy", "list.shards.json"]
    assert kinds(folder) == sorted(
        ["manifest.json", "json", *[n[5:] for n in listed], *segment * 3]
    )
    committed(log, new)
    log.release(to), log.release(unused)
    log.sweep([kept])
    assert (log.read(kept.serial), kinds(folder).count("rows.npy")) == (kept, 2)
    with monkeypatch.context() as patch:
        patch.delattr(Folder, "listing"), patch.delattr(Folder, "tree")
        log.sweep([grown(log, new)])
    assert kinds(folder) == sorted(["manifest.json", "json", *[*segment, "shards.json"] * 2])
    assert ids_in(folder) == [0, 3, 4]
    with pytest.raises(Vanished, match="is missing"):
        log.read(kept.serial)


def test_a_sweep_logs_its_failures_and_tries_again(folder, monkeypatch, caplog):
    log = FolderLog.create(folder, EMPTY, "me")
    with monkeypatch.context() as patch, caplog.at_level("WARNING", "mgknn"):
        patch.setattr(Folder, "remove", lambda *_: os.rmdir(folder.url))
        log.sweep([log.head]), log.sweep([log.head])
    assert caplog.text.count("left unused files") == 1
    log.sweep([log.head])
    assert kinds(folder) == ["json", "manifest.json"]


def test_a_commit_in_doubt_keeps_its_files_and_may_land_first(folder, short_lists, monkeypatch):
    log, late = FolderLog.create(folder, EMPTY, "me"), []
    first = without(appended(log, log.head, 3, to := log.draft()), 0, 1)
    first = replace(first, serial=log.head.serial + 1)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write_new", lambda *a: late.append(a) or os.rmdir(folder.url))
        with pytest.raises(OSError, match="not empty"):
            log.commit(first)
    log.release(to)
    log.sweep([log.head])
    Folder.write_new(*late[0])
    second = appended(log, log.head, 1, to := log.draft())
    assert log.commit(second) == log.commit(first) == first.stamp
    log.release(to)
    log.sweep([first])
    assert (ids_in(folder), kinds(folder).count("rows.npy")) == ([2], 1)


def test_an_ousted_writer_is_told_even_once_its_serial_is_free_again(folder):
    old = FolderLog.create(folder, EMPTY, "old")
    stale = appended(old, mine := grown(old, old.head))
    new = FolderLog.open(folder, "new")
    new.sweep([grown(new, grown(new, new.head, 2))])
    for call in lambda: old.commit(stale), lambda: appended(old, mine):
        with pytest.raises(
            Ousted, match=r"Another writer, save or build has taken .*writable=True"
        ):
            call()
    before = folder.tree()
    with pytest.raises(Ousted):
        FolderLog.open(folder, "old", resuming=True)
    old.sweep([stale])
    assert (folder.tree(), ids_in(folder)) == (before, [0, 1, 2, 3])


@pytest.mark.parametrize("how", ["save", "deletion", "late copy"])
def test_a_writer_whose_folder_was_replaced_is_told(folder, how):
    save(folder, block([0]))
    log, other = FolderLog.open(folder, "me"), Folder(f"{folder.url}2")
    version = appended(log, log.head)
    if how == "late copy":
        save(other, block([9]))
        shutil.copytree(other.url, folder.url, dirs_exist_ok=True)
    else:
        if how == "deletion":  # The epochs begin again, and reach the writer's.
            shutil.rmtree(folder.url)
            save(folder, block([8]))
        save(folder, block([9]))
        assert kinds(folder) == ["manifest.json", "rows.npy", "table.arrow"]
    with pytest.raises(Ousted):
        log.commit(version)
    assert ids_in(folder) == [9]


@contextmanager
def interrupted(step, interruption, after=False):
    """At that request to a `Folder`. Yields a list that is empty if there were not so many."""
    count, reached, usual = itertools.count(), [], Folder._request

    @contextmanager
    def request(folder, action, name):
        if is_due := next(count) == step:
            reached.append((action, name))
        if is_due and not after:
            interruption()
        with usual(folder, action, name) as found:
            yield found
        if is_due and after:
            interruption()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "_request", request)
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield reached


def fail():
    raise OSError(errno.EIO, "Injected")


class Life:
    """Each of a writer's steps: how to set the scene, the step, and the ids before and after."""

    def __init__(self, folder):
        self.folder = folder

    def create(self):
        return lambda: FolderLog.create(self.folder, EMPTY, "me"), None, []

    def first_open(self):
        save(self.folder, block([0]))
        return lambda: FolderLog.open(self.folder, "me"), [0], [0]

    def open(self):
        grown(log := FolderLog.create(self.folder, EMPTY, "me"), log.head)
        return lambda: FolderLog.open(self.folder, "me", resuming=True), [0], [0]

    def commit(self):
        log = FolderLog.create(self.folder, EMPTY, "me")
        return lambda: grown(log, log.head), [], [0]

    def found(self):
        with suppress(FileNotFoundError):
            return ids_in(self.folder)

    def check_goes_on(self):
        if (before := self.found()) is None:
            log = FolderLog.create(self.folder, EMPTY, "next")
        else:
            log = FolderLog.open(self.folder, "next")
        log.sweep([grown(log, log.head)])
        assert self.found() == [*range(len(before or ()) + 1)]
        assert kinds(self.folder).count("rows.npy") == len(self.found())


STEPS = ["create", "first_open", "open", "commit"]


@pytest.mark.parametrize("step", STEPS)
def test_each_request_to_a_disk_fails_in_turn(tmp_path, short_lists, step):
    outcomes = set()
    for number, after in ((n, after) for n in itertools.count() for after in (False, True)):
        life, returned = Life(Folder(str(tmp_path / f"{number}{after}"))), False
        with interrupted(None, None):
            act, old, new = getattr(life, step)()
        with interrupted(number, fail, after) as reached, suppress(OSError):
            returned = bool(act())
        found = life.found()
        assert found == new or (found == old and not returned), reached
        outcomes.add((returned, found == new))
        if after:  # That leaves every state that there is.
            with interrupted(None, None):
                life.check_goes_on()
        if not reached:
            break
    assert outcomes == {(False, old == new), (False, True), (True, True)}


@pytest.mark.parametrize("step", STEPS)
def test_each_request_to_a_store_fails_in_turn(s3, step):
    act, old, new = getattr(Life(Folder(URL)), step)()
    replay = Replay(s3, act)
    for each in replay.requests:
        # To lose the reply to a request that changes nothing is to fail it.
        for after in (False, True)[: 1 + (each.method not in ("GET", "HEAD"))]:
            with replay.failing(each.number, Failure(503, after)):
                try:
                    returned = bool(act())
                except OSError as error:
                    assert URL in str(error)  # noqa: PT017
                    returned = False
            found = (copy := Life(at_hand(s3))).found()
            assert found == new or (found == old and not returned), (each, after)
            if after:
                copy.check_goes_on()
    assert ids_in(Folder(URL)) == new


def test_a_put_that_is_sent_twice_succeeds_but_a_store_must_refuse_the_second(s3, monkeypatch):
    folder, usual = Folder(URL), Folder.write_new
    monkeypatch.setattr(Folder, "write_new", lambda *a, **k: usual(*a, **k) and usual(*a, **k))
    grown(log := FolderLog.create(folder, EMPTY, "me"), log.head)
    assert (ids_in(folder), len(folder.names("epochs"))) == ([0], 1)
    monkeypatch.setattr(Folder, "write_new", lambda *a, **k: usual(*a, **k) or True)
    with pytest.raises(OSError, match="does not honour conditional puts"):
        FolderLog.open(folder, "me")


def test_a_disk_without_hard_links_takes_saves_but_no_writer(folder, monkeypatch):
    def link(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    save(folder, block([0]))
    with pytest.raises(OSError, match="takes hard links"):
        FolderLog.open(folder, "me")
    assert ids_in(folder) == [0]


@pytest.mark.parametrize("rival", ["writer", "save"])
@pytest.mark.parametrize("step", ["first_open", "open", "commit", "sweep", "read"])
def test_a_rival_cuts_in_before_each_request(tmp_path, short_lists, step, rival):
    for number in itertools.count():
        folder, theirs = Folder(str(tmp_path / str(number))), []

        def cut_in(folder=folder, theirs=theirs):
            if rival == "save":
                save(folder, block([0, 1, 2]))
            else:
                log = FolderLog.open(folder, "rival")
                new, to = merged(log, grown(log, log.head, 2))
                committed(log, new), log.release(to), log.sweep([new])
            theirs += ids_in(folder)

        with interrupted(None, None):
            if step in STEPS:
                act = getattr(Life(folder), step)()[0]
            else:
                log = FolderLog.create(folder, EMPTY, "me")
                last = committed(log, without(grown(log, log.head, 3), 0, 1))
                sweep, read = lambda: log.sweep([last]), lambda: manifest.read(folder)  # noqa: B023
                act = sweep if step == "sweep" else read
        result = None
        with interrupted(number, cut_in) as reached, suppress(Ousted):
            result = act()
        if not reached:
            break
        assert ids_in(folder) == theirs, reached
        if step == "read":
            assert result.header.described.n_rows in (1, len(theirs))
        elif step == "commit" and result and rival == "writer":
            assert theirs == [0, 1, 2]
        elif isinstance(result, FolderLog):  # It came second, or is told that it did not.
            with interrupted(None, None), suppress(Ousted):
                grown(result, result.head)
                theirs.append(len(theirs))
            assert ids_in(folder) == theirs, reached
    assert number > 3


def test_writers_race_while_a_reader_loads(folder):
    FolderLog.create(folder, EMPTY, "first")
    returned, done = [], threading.Event()

    def write(owner):
        for _ in range(12):
            with suppress(Ousted):
                version = (log := FolderLog.open(folder, owner)).head
                for _ in range(3):
                    returned.append((version := grown(log, version)).segments[-1])
                    log.sweep([version])

    def read():
        while not done.wait(0.01):
            least = len(returned)
            assert len(found := ids_in(folder)) >= least
            assert found == [*range(len(found))]

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(read)
        try:
            [*pool.map(write, "ab")]
        finally:
            done.set()
        reader.result()
    assert set() < {*returned} <= {*FolderLog.open(folder, "last").head.segments}


def test_the_newest_rows_are_read_first(folder, monkeypatch):
    version = (log := FolderLog.create(folder, EMPTY, "me")).head
    for _ in range(6):
        version = grown(log, version)
    saved, paths = (
        manifest.read(folder),
        [each.shards[0].files[0].path for each in version.segments],
    )
    folder.remove(paths[0]), folder.remove(paths[-1])
    with pytest.raises(Vanished, match=f"{paths[-1]} cannot be used: it is missing"):
        whole(saved)


@pytest.fixture
def tampered(folder):
    """Changes the newest manifest, and keeps its checksum right."""
    log = FolderLog.create(folder, EMPTY, "me")
    new, _ = merged(log, committed(log, without(grown(log, log.head, 4), 1)))
    committed(log, without(committed(log, new), 2))
    path = max(Path(folder.url).glob("*/versions/*"))
    text = path.read_text()

    def tamper(edit):
        edit(body := json.loads(text))
        path.write_text(json.dumps({**body, "sha256": checksum(body)}))
        return re.escape(str(path))

    return tamper


def test_a_wrong_version_is_named(folder, tampered):
    def schema(**fields):
        text = base64.b64encode(pa.schema(fields).serialize()).decode()
        return lambda body: body.update(schema=text)

    def shard(body):
        return body["segments"][0]["shards"][0]

    for edit, cause in [
        (lambda body: body.update(version=3), "Upgrade"),
        (lambda body: body.update(serial=0), "out of order"),
        (lambda body: body.update(positions=2), "out of order"),
        (lambda body: body.update(positions=2**64), "is no count"),
        (lambda body: body.update(written="now"), "damaged"),
        (lambda body: body.update(schema="AAAAAAAA"), "damaged"),
        (schema(id=pa.float64()), "ids cannot be double"),
        (schema(position=pa.int64()), "no index has"),
        (lambda body: body["segments"].extend(body["segments"]), "out of order"),
        (lambda body: body["deleted"].extend(body["deleted"]), "rows that it does not have"),
        (lambda body: body["deleted"][0].update(positions=[7]), "rows that it does not have"),
        (lambda body: body["deleted"][0].update(positions=[3, 2]), "do not ascend"),
        (lambda body: shard(body).pop("position"), "do not match its positions"),
        (lambda body: shard(body)["files"]["table"].update(path="../x"), "outside its folder"),
    ]:
        path = tampered(edit)
        for call in manifest.read, lambda folder: FolderLog.open(folder, "next"):
            with pytest.raises(ValueError, match=f"{path} .*{cause}"):
                call(folder)
    assert len(folder.names("epochs")) == 1
    shutil.rmtree(next(Path(folder.url).glob("*/versions")))
    with pytest.raises(ValueError, match="has no version that can be read"):
        manifest.read(folder)


def test_a_wrong_table_is_named(folder, tampered):
    def table(**changes):
        columns = {"id": [0, 2, 3], "position": [0, 2, 3], **changes}
        return arrow.to_bytes(pa.table({k: v for k, v in columns.items() if v})).to_pybytes()

    offsets = (np.int64(each).tobytes() for each in ([0, 5, 10, 15], [0, 2**40, 10, 15]))
    for data, cause in [
        (b"Not Arrow", ""),
        (table()[:-20], ""),
        (table(tag=pa.array(["abcde"] * 3, pa.large_string())).replace(*offsets), "(?i:offset)"),
        (table(id=[0], position=[0]), "other rows"),
        (table(id=[0, None, 3]), "lacks the id"),
        (table(id=None), "lacks the id"),
        (table(id=[0.5, 2, 3]), "holds double"),
        (table(tag=[1, 2, 3]), "tag"),
        (table(odd=[1, 2, 3]), "a column 'odd'"),
        (table(position=None), "lacks the rows' positions"),
        (table(position=[0, 3, 2]), "other positions"),
        (table(position=[0, 2, 4]), "other positions"),
        (table(position=[0, None, 3]), "other positions"),
        (table(position=[0, 1, 3]), "lacks a row"),
    ]:
        blob = Blob.store(folder, "odd.arrow", data)
        entry = {"path": blob.path, "bytes": blob.size, "sha256": blob.sha256}
        tampered(lambda body, e=entry: body["segments"][0]["shards"][0]["files"].update(table=e))
        with pytest.raises(ValueError, match=rf"odd\.arrow cannot be used: .*{cause}"):
            ids_in(folder)


@pytest.mark.parametrize("path", ["manifest.json", "epochs/000000000001", "mine.txt"])
def test_a_sweep_deletes_no_other_file_that_a_manifest_names(folder, tampered, path):
    folder.write("mine.txt")
    tampered(lambda body: body["segments"][0]["shards"][0]["files"]["table"].update(path=path))
    log = FolderLog.open(folder, "next")
    log.sweep([committed(log, following(log.head, segments=(), deleted=()))])
    assert folder.has(path)
    assert kinds(folder) == ["json", "manifest.json", "txt"]
