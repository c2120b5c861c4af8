"""The ``mgknn`` command, on files as users have them."""

import errno
import json
import os
import socket
import tracemalloc
import uuid
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgknn
from mgknn.cli import examination, main
from mgknn.cluster.protocol import checkup
from mgknn.search import devices, driver
from mgknn.storage import contents
from tests.oracle import assert_exact, assert_identical
from tests.support import chunked

NAMES = [*"abcdefgh"]


def vectors(path, X):
    lengths = np.full((len(X), 1), X.shape[1], "<i4").view(np.uint8)
    np.hstack([lengths, X.view(np.uint8)]).tofile(path)


def table(path, row_group_size=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size)


def big_endian_by_columns(path, X):
    np.save(path, np.asfortranarray(X, ">f8"))


def dask_folder(path, X):
    """Its files' order is not the alphabet's, and it has pandas' row labels for a column."""
    frame = pd.DataFrame(X, columns=NAMES, index=np.arange(len(X)) * 3)
    Path(path).mkdir()
    for part, rows in enumerate(np.array_split(range(len(X)), 12)):
        frame.iloc[rows].rename_axis("__null_dask_index__").to_parquet(
            f"{path}/part.{part}.parquet", index=True
        )


def spark_folder(path, X):
    for part, rows in enumerate([X[:0], X[:7], X[7:]]):
        lists = pa.array(list(rows), pa.large_list(pa.float32()))
        table(f"{path}/day={part}/part-0.snappy.parquet", 40, title=["x"] * len(rows), v=lists)
    for litter in "_SUCCESS", "day=1/.part-0.snappy.parquet.crc", "README.md", "manifest.json":
        Path(path, litter).write_text("litter")
    Path(path, "latest").symlink_to("day=2")


def mixed_columns(path, X):
    kinds = [pa.int16(), pa.float64(), pa.decimal128(20, 2), *[pa.float32()] * 5]
    table(path, **{n: pa.array(c).cast(t) for n, c, t in zip(NAMES, X.T, kinds, strict=True)})


FORMATS = {
    "x.npy": np.save,
    "fortran.npy": big_endian_by_columns,
    "x.fvecs": vectors,
    "x.bvecs": lambda path, X: vectors(path, X.astype(np.uint8)),
    "dask": dask_folder,
    "spark": spark_folder,
    "mixed.parquet": mixed_columns,
    "fixed.pq": lambda path, X: table(path, v=pa.FixedSizeListArray.from_arrays(X.ravel(), 8)),
    "tensor.parquet": lambda path, X: table(path, v=pa.FixedShapeTensorArray.from_numpy_ndarray(X)),
}


def found_in(path):
    with np.load(path) as result:
        return result["distances"], result["positions"]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(cli, data, small_files, name):
    X, Q = (np.abs(rows * 40).round() for rows in (data[0], data[1][:12]))
    FORMATS[name](name, X)
    FORMATS[name](f"q{name}", Q)
    assert "300 rows of 8" in cli(f"build {name} index")
    for source in name, "index":
        with dask.config.set({"mgknn.shard-size": "3kB"}):
            cli(f"search {source} q{name} -k 100 -o found.npz")
        assert_exact(X, Q, 100, found_in("found.npz"))
    assert_identical(mgknn.load("index").search(Q, 100), found_in("found.npz"))


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(300, dtype=np.uint64) + 2**63,
        ["", *(f"é{'x' * (n % 9)}{n}" for n in range(299))],
        pa.array([f"c{n % 5}" for n in range(300)]).dictionary_encode(),
        pa.array([uuid.UUID(int=n).bytes for n in range(300)], pa.uuid()),
    ],
    ids=["integer", "text", "categorical", "uuid"],
)
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.filterwarnings("ignore:.*5 ids are on more than one row")
def test_the_users_ids_are_reported(cli, client, data, device, small_files, ids, remote):
    (X, Q), where = data, f"--scheduler {client.scheduler.address}" * remote
    table("x.parquet", 70, sku=ids, v=list(X))
    table("q.parquet", v=list(Q), sku=ids[:20])
    given = pq.read_table("x.parquet")["sku"].to_pylist()
    given = np.array([i if isinstance(i, int) else str(i) for i in given], object)
    cli(f"build x.parquet index --id-column sku --metric inner_product {where}")
    # Saving again, as after loading it from Python, keeps them.
    mgknn.load("index").save("index")
    where += f" --device {device} -k 3"
    cli(f"search index q.parquet -o out/found.parquet {where}")
    cli(f"search x.parquet q.parquet -o found.npz --id-column sku --metric inner_product {where}")
    distances, positions = found_in("found.npz")
    assert_exact(X, Q, 3, (distances, positions), "inner_product")
    with np.load("found.npz") as result:
        assert result["ids"].tolist() == given[positions].tolist()
        assert result["query_ids"].tolist() == given[:20].tolist()
    with mgknn.load("index", client=client if remote else None, device=device) as index:
        assert index.search(Q, 3, return_ids=True)[2].tolist() == given[positions].tolist()
        lazy = index.search(chunked(Q, [0, 20]), 3, return_ids=True)[2]
        computed = lazy.compute(scheduler=client if remote else "sync")
        assert (computed.dtype, computed.tolist()) == (lazy.dtype, given[positions].tolist())
        _, within, named = index.radius_search(Q, 8, return_ids=True)
        assert [each.tolist() for each in named] == [given[each].tolist() for each in within]
    assert pq.read_table("out/found.parquet").to_pydict() == {
        "query": np.arange(20).repeat(3).tolist(),
        "query_id": given[:20].repeat(3).tolist(),
        "rank": [0, 1, 2] * 20,
        "position": positions.ravel().tolist(),
        "id": given[positions].ravel().tolist(),
        "distance": distances.ravel().tolist(),
    }


def test_columns_are_matched_by_name(cli, data):
    X, Q = data
    pd.DataFrame(X, columns=NAMES).assign(note="x").to_parquet("x.parquet")
    pd.DataFrame(Q, columns=NAMES)[NAMES[::-1]].assign(key=7).to_parquet("q.parquet")
    assert "from 'c', 'a'" in cli("build x.parquet index --column c --column a -p 3")
    cli("search index q.parquet -o found.npz --id-column key")
    assert_exact(X[:, [2, 0]], Q[:, [2, 0]], 10, found_in("found.npz"), "minkowski", 3)
    with np.load("found.npz") as result:
        assert result["query_ids"].tolist() == [7] * 20
    assert "from 'c', 'a'" in cli("search index q.parquet -o again.npz --column a --column c")
    assert_identical(found_in("again.npz"), found_in("found.npz"))
    _, positions, ids = mgknn.load("index").search(Q[:, :2], return_ids=True)
    assert ids.tolist() == positions.tolist()


def test_compressed_names_unnoted_row_labels_and_a_link_in_the_path(cli):
    for name in "1.parquet", "2.parquet.gzip":
        table(f"deep/x/{name}", a=[1.0], __index_level_0__=[5])
    Path("deep/er").mkdir()
    Path("link").symlink_to("deep/er")
    assert "2 rows of 1 float64 from 'a' to" in cli("build link/../x index")


@pytest.mark.parametrize("spoil", [lambda text: text.decode().encode("utf-16"), lambda t: t[:50]])
def test_a_failed_save_keeps_the_rows_whatever_became_of_the_manifest(cli, spoil):
    np.save("nan.npy", [[np.nan]])
    mgknn.Index.build([[1.0]]).save("index")
    (manifest := Path("index/manifest.json")).write_bytes(spoil(manifest.read_bytes()))
    before = set(Path("index").rglob("*"))
    cli("build nan.npy index", code=2)
    assert set(Path("index").rglob("*")) == {*before, Path("index/epochs/000000000002")}


def test_a_failed_build_is_not_taken_for_data(cli):
    np.save("nan.npy", [[np.nan]])
    np.save("q.npy", [[1.0]])
    cli("build nan.npy index", code=2)
    assert "No saved index is at" in cli("search index q.npy -k 1 -o found.npz", code=2)


def test_decimal_ids_are_integers_and_numbered_columns_match(cli):
    frame = pd.DataFrame([[0.0, 9.0], [9.0, 0.0]])
    mgknn.Index.build(frame).save("index")
    table("q.parquet", key=pa.array([-7], pa.decimal128(38, 0)), **{"1": [9.0], "0": [0.0]})
    cli("search index q.parquet -k 1 -o found.npz --id-column key")
    with np.load("found.npz") as result:
        assert (result["query_ids"].tolist(), result["positions"].tolist()) == ([-7], [[0]])


def test_an_unreadable_subfolder_is_not_passed_over(cli, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    for folder in "open", "_locked":
        table(f"x/{folder}/1.parquet", a=[1.0])
    cli("build x index")
    table("x/locked/1.parquet", a=[1.0])
    assert "x/locked" in cli("build x index", code=2)


def test_memory_does_not_grow_with_the_data(cli, monkeypatch):
    X = np.random.default_rng(0).normal(size=(100_000, 64)).astype(np.float32)
    np.save("x.npy", X)
    np.save("q.npy", X[-2:])
    monkeypatch.setattr(contents, "STEP_BYTES", 2**19)
    cli("search q.npy q.npy -k 1 -o found.npz --device cpu")  # Imports are not to count.
    tracemalloc.start()
    try:
        with dask.config.set({"mgknn.shard-size": 2**19}):
            cli("build x.npy index")
            cli("search index q.npy -k 1 -o found.npz --device cpu")
            assert found_in("found.npz")[1].ravel().tolist() == [99_998, 99_999]
            cli("search q.npy x.npy -k 1 -o found.npz --device cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 3


@pytest.fixture
def bad_files(cli, data):
    X = data[0]
    np.save("x.npy", X)
    np.save("narrow.npy", X[:, :3])
    np.save("flat.npy", X[0])
    np.save("none.npy", X[:0])
    np.save("objects.npy", X.astype(object))
    np.save("huge.npy", X.astype(float) * 1e300)
    np.save("nan.npy", np.where(np.arange(300)[:, None] == 299, np.nan, X))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    vectors("x.fvecs", X)
    Path("cut.fvecs").write_bytes(Path("x.fvecs").read_bytes()[:-1])
    Path("ragged.fvecs").write_bytes(Path("x.fvecs").read_bytes() + bytes(36))
    Path("x.xlsx").write_text("1,2\n")
    Path("empty").mkdir()
    table("text.parquet", a=[1.0], note=["x"])
    table("two.parquet", u=[[1.0]], v=[[1.0]])
    table("ragged.parquet", v=[[1.0, 2.0], [1.0, 2.0], [3.0]])
    table("gap.parquet", v=pa.array([[1, 2], [3, None]], pa.list_(pa.int8())))
    table("null.parquet", v=[[1.0], None], key=[None, 1], price=[1.5, 2.5])
    table("hole.parquet", v=[[1, 2], [3, None]])
    table("differ/1.parquet", a=[1.0])
    for folder in "delta", "linked", "dangling", "hive/day=1":
        table(f"{folder}/1.parquet", a=[1.0])
    table("delta/_delta_log/0.checkpoint.parquet", add=["1.parquet"])
    for name in "lake/t/day=1/1.parquet", "lake/t/_delta_log/0.json", "odd/1.parquet", "odd/2.bak":
        table(name, a=[1.0])
    Path("links").mkdir()
    Path("links/1.parquet").symlink_to("../hive/day=1/1.parquet")
    Path("header.npy").write_bytes(Path("x.npy").read_bytes().replace(b"}", b" ", 1))
    Path("linked/more").symlink_to("../hive")
    Path("dangling/2.parquet").symlink_to("absent")
    table("ml.parquet", v=[{"type": 1, "indices": [0], "values": [1.0]}])
    pd.DataFrame({"a": [1.0, 2.0]}).rename_axis("key").to_parquet("range.parquet")
    table("differ/2.parquet", a=[1.0], b=[1.0])
    Path("cut.parquet").write_bytes(Path("two.parquet").read_bytes()[:-1])
    cli("build x.npy index")
    cli("search index x.npy -o found.npz")


def test_errors_are_one_line_and_change_nothing(cli, bad_files, client):
    def everything():
        """But for the epochs, of which a build takes one before it reads the rows."""
        paths = (path for path in Path().rglob("*") if path.parent != Path("index/epochs"))
        return {path: path.read_bytes() for path in paths if path.is_file()}

    before, remote = everything(), f"--scheduler {client.scheduler.address}"
    for line, cause in {
        "build absent.npy index": "absent.npy does not exist",
        "build flat.npy index": "flat.npy must hold a matrix",
        "build none.npy index": "none.npy has no rows",
        "build objects.npy index": "objects.npy must be numeric",
        "build cut.npy index": "cut.npy is truncated",
        "build nan.npy index": "Row 299 of",
        f"build nan.npy index {remote}": "nan.npy has nan in column 0",
        "build cut.fvecs index": "cut.fvecs is empty, truncated",
        "build ragged.fvecs index": "ragged.fvecs has 0 values, but the first has 8",
        "build x.xlsx index": "is not Parquet, and its name ends in none of .arrow",
        "build empty index": "has no data files",
        "build cut.parquet index": "cut.parquet cannot be read",
        "build text.parquet index": "Column 'note' of",
        "build text.parquet index --id-column id": "no column named 'id'. Its columns are 'a'",
        "build two.parquet index": "lists in 'u', 'v'. Choose one",
        "build ragged.parquet index": "ragged.parquet has 1 values in 'v'",
        "build null.parquet index": "has no value in column 'v'",
        "build null.parquet index --column price --id-column key": "no value in column 'key'",
        "build null.parquet index --id-column price": "holds double, but ids must",
        "build hole.parquet index": "hole.parquet has nan in column 1",
        "build gap.parquet index": "gap.parquet has nan in column 1",
        "build gap.parquet index --metric nan_euclidean": "gap.parquet has nan in column 1",
        "build differ index": "differ in 'b'",
        "build delta index": "in Delta format",
        "build lake index": "in Delta format",
        "build lake/t/day=1 index": "in Delta format",
        "build odd index": "2.bak is a Parquet file too",
        "build header.npy index": "header.npy cannot be read",
        "search links links -o hive/day=1/1.parquet": "would overwrite",
        "build linked index": "more is a link to a folder",
        "build dangling index": "2.parquet is missing",
        "build hive index --id-column day": "A partition key",
        "build ml.parquet index": "vector_to_array",
        "build range.parquet index --id-column key": "index=True",
        "build x.npy index --metric haversine": "only valid in 2 dimensions",
        "build x.npy index --id-column id": "holds one matrix and no columns",
        "build x.npy index --metric nope": "metric 'nope'",
        "build x.npy index --metric cosine -p 3": "-p goes with",
        "build x.npy differ": "holds other files",
        "build index other": "is a saved index",
        "build x.npy": "Missing argument 'INDEX'",
        "search index narrow.npy -o found.npz": "have 3 values each, but",
        "search index nan.npy -o found.npz": "Row 299 of",
        f"search nan.npy x.npy -o found.npz {remote}": "Row 299 of",
        "search huge.npy huge.npy -o found.npz --metric inner_product": "overflow float64",
        "search index x.npy -o found.npz -k 301": "only 300 rows",
        "search index x.npy -o found.npz -k 0": "'-k'",
        "search index x.npy -o found.npz --metric cosine": "built with the euclidean metric",
        "search index x.npy -o found.txt": "must end in .parquet, .csv or .npz",
        "search hole.parquet hole.parquet -o hole.parquet": "would overwrite",
        "search hive hive -o linked/more/day=1/1.parquet": "would overwrite",
        f"serve empty --name a {remote}": "No saved index is at",
        "status --scheduler htp://127.0.0.1:1": "is not an address",
        "status --scheduler 127.0.0.1:port": "is not an address",
        "status": "--scheduler or DASK_SCHEDULER_ADDRESS",
    }.items():
        assert cause in cli(line, code=2), line
    assert everything() == before


def test_serve_and_status(cli, client, data):
    (X, Q), where = data, f"--scheduler {client.scheduler.address}"
    assert "Nothing is published" in cli(f"status {where}")
    mgknn.KNeighborsRegressor().fit(X, range(300)).save("index")
    np.save("q.npy", Q)
    cli(f"serve index --name 'a b' {where}")
    assert_exact(X, Q, 5, mgknn.attach("a b", client=client).kneighbors(Q))
    with dask.config.set({"scheduler-address": client.scheduler.address}):
        row = cli("status").splitlines()[-1].split()
    assert row[:9] == ["a", "b", "ok", "KNeighborsRegressor", "300", "8", "euclidean", "4", "0"]
    assert row[9:] == ["0", "0", "never", os.path.abspath("index")]
    cli(f"search --name 'a b' q.npy -o found.npz {where}")
    assert_exact(X, Q, 10, found_in("found.npz"))
    assert "estimator" in cli(f"upsert q.npy --name 'a b' {where}", code=2)
    overview = json.loads(cli(f"status 'a b' --json {where}"))
    assert overview["indexes"]["a b"]["workers"].keys() == client.nthreads().keys()
    assert "Unable to answer: 'other'" in cli(f"status 'a b' other {where}", code=1)


def test_a_cluster_out_of_reach(cli):
    with socket.socket() as unanswered, dask.config.set({"mgknn.stall-timeout": "200ms"}):
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        assert "No scheduler answered" in cli(f"status --scheduler tcp://{address}", code=3)
        assert "needs a client certificate" in cli(f"status --scheduler tls://{address}", code=3)


def test_doctor_finds_nothing_wrong(cli, client, device):
    report = cli(f"doctor --scheduler {client.scheduler.address}")
    for address in client.nthreads():
        assert f"Worker {address}" in report
    for subject in "GPU", "UCX", "NCCL", "exact on the", *["CuPy"] * (device == "gpu"):
        assert report.count(subject) >= 3
    assert "exact across 2 workers" in report


def test_doctor_gives_the_fix(cli, monkeypatch):
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(devices, "gpu_problem", lambda: "No module named 'cupy'")
    monkeypatch.setitem(checkup._TRANSPORTS, "NCCL", ("mgknn_absent.core", "nccl"))
    monkeypatch.setitem(checkup._TRANSPORTS, "UCX", ("mgknn.absent", "ucx"))
    with dask.config.set({"mgknn.exchange": "nccl"}):
        report = cli("doctor", code=1)
    for extra in "cuda12 or cuda13", "nccl12 or nccl13", "ucx12 or ucx13":
        assert any("Fix: " in line and extra in line for line in report.splitlines())
    assert "Found 3 problems" in report

    ours = {"python": "3.12.1", "dask": "2026.7.1", "numpy": "2.1.0"}
    assert examination.compare({**ours, "python": "3.12.9", "numpy": "2.4.0"}, ours).fix is None
    odd = examination.compare({**ours, "python": "3.11.1", "dask": "2026.7.0"}, ours)
    assert "python 3.12.1, dask 2026.7.1" in odd.fix
    assert checkup.try_search(lambda *_: (np.zeros((16, 5)), "here")).fact == "WRONG here"


@pytest.mark.parametrize("command", main.commands)
def test_help_has_an_example(cli, command):
    assert f"    mgknn {command}" in cli(f"{command} --help")
