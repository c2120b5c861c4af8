"""Every format gives back its rows and ids, and a cut or overlong file is never misread."""

import sys
import tracemalloc
import warnings
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import mgknn
from mgknn.cli import sources
from mgknn.storage import contents
from tests.oracle import assert_exact
from tests.service.reading import read
from tests.service.writers import TYPES, WITH_IDS, WRITERS

pytestmark = pytest.mark.usefixtures("cli")

X = np.arange(1, 28).reshape(9, 3) * 4 + 0.5
KEYS = [f"k{n}" for n in range(9)]
TEXT = ".csv", ".tsv", ".jsonl", ".txt", ".vec"
IDS = [
    st.integers(-(2**63), 2**63 - 1) | st.integers(2**53, 2**53 + 9),
    st.integers(2**64 - 9, 2**64 - 1) | st.integers(0, 9),
    st.text("aé€ ,;\"'\t\n=", max_size=5).map("k{}".format)
    | st.sampled_from(["007", "1e3", "NA", "null", "2020-01-01", "0x10", "true", "+1", " x "]),
]


@pytest.fixture
def tiny_steps(monkeypatch):
    monkeypatch.setattr(contents, "STEP_BYTES", 100)


def write(name, path=None):
    rows = X.astype(TYPES.get(name, "f4"))
    WRITERS[name](path or name, rows, KEYS)
    return rows.tolist()


def id_column(name):
    return "id" if name in WITH_IDS else None


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=6, derandomize=True)
@given(data=st.data())
def test_rows_and_ids_come_back(name, tiny_steps, data):
    dtype = np.dtype(TYPES.get(name) or data.draw(st.sampled_from(["f8", "f4", "i4", "u1"])))
    ids = data.draw(st.lists(data.draw(st.sampled_from(IDS)), min_size=2, max_size=12, unique=True))
    finite = {"allow_nan": False, "allow_infinity": False} if dtype.kind == "f" else None
    rows = data.draw(arrays(dtype, (len(ids), data.draw(st.integers(1, 4))), elements=finite))
    WRITERS[name](name, rows, ids)
    start = data.draw(st.integers(0, len(ids) - 1))
    for span in (0, len(ids)), (start, data.draw(st.integers(start + 1, len(ids)))):
        found, found_ids = read(name, id_column(name), span=span)
        assert found == rows[slice(*span)].tolist()
        assert name not in WITH_IDS or found_ids == ids[slice(*span)]


def outcome(name, data):
    """The rows, or None after an error that names the file."""
    Path(name).write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            return read(name, id_column(name))[0]
    except ValueError as error:
        assert name in str(error)  # noqa: PT017
        return None


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith(".zarr")])
def test_a_cut_or_overlong_file(name, tiny_steps):
    rows, rng = write(name), np.random.default_rng(0)
    whole = Path(name).read_bytes()
    for size in {0, len(whole) - 8, *rng.integers(len(whole), size=6)}:
        if found := outcome(name, whole[:size]):
            # With no count, a cut between rows cannot be seen; nor in text, one in the last value.
            assert name.endswith((*TEXT, "vecs")) or size < 200
            assert found[:-1] == rows[: len(found) - 1]
            assert name.endswith(TEXT) or found == rows[: len(found)]
    if name != "x.h5":  # It has a warning, in the next test.
        for extra in b"\0", b"7 ,7", rng.bytes(40):
            harmless = ".npz" in name or (".npy" in name and len(extra) < 40)  # Less than a row.
            assert outcome(name, whole + extra) in (None, rows if harmless else None)
        assert outcome(name, whole * 2) in (None, rows * 2)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("userblock_size", [0, 1024])
def test_bytes_after_the_end_of_an_hdf5_file_are_named(libver, userblock_size):
    with h5py.File("x.h5", "w", libver=libver, userblock_size=userblock_size) as file:
        file["x"] = X
    assert read("x.h5")[0] == X.tolist()
    whole = Path("x.h5").read_bytes()
    for extra in b"\0\0", whole:
        Path("x.h5").write_bytes(whole + extra)
        with pytest.warns(UserWarning, match=f"{len(extra):,} bytes after its end"):
            assert read("x.h5")[0] == X.tolist()


def test_lost_chunks_and_unwritten_rows_are_not_zeros_in_silence():
    zarr.create_array("x.zarr", data=X, chunks=(3, 3))
    (chunk := Path("x.zarr/c/1/0")).write_bytes(chunk.read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"x\.zarr cannot be read"):
        read("x.zarr")
    chunk.unlink()
    with pytest.warns(UserWarning, match="lacks 1 of its 3 chunks"):
        assert read("x.zarr")[0][3] == [0, 0, 0]
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("v", X.shape, "f4", chunks=(3, 3))[:3] = X[:3]
    with pytest.warns(UserWarning, match="never written"):
        assert read("x.h5")[0][:3] == X[:3].tolist()


def test_every_format_on_a_cluster(cli, client):
    for name in "x.feather", "packed.npz", "x.h5", "3.zarr", "x.csv", "x.jsonl":
        rows = np.array(write(name))
        cli(f"build {name} index --id-column id --scheduler {client.scheduler.address}")
        distances, _, ids = mgknn.load("index", device="cpu").search(rows, 1, return_ids=True)
        assert (distances.any(), ids.ravel().tolist()) == (False, KEYS)


def test_ann_benchmarks_rows_are_train_and_queries_test(cli, data):
    with h5py.File("sift.hdf5", "w") as file:
        file["train"], file["test"] = data
        file["neighbors"], file["distances"] = np.zeros((20, 8), int), np.zeros((20, 8))
    assert "300 rows of 8 float32 from 'train'" in cli("build sift.hdf5 index")
    for source in "sift.hdf5", "index":
        cli(f"search {source} sift.hdf5 -k 3 -o found.npz --device cpu")
        with np.load("found.npz") as found:
            assert_exact(*data, 3, (found["distances"], found["positions"]))


def test_bfloat16_tensors_are_widened():
    rows = X.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"v": rows, "id": np.arange(9) + 2**53}, "x.safetensors")
    assert read("x.safetensors", "id") == (rows.astype(float).tolist(), [*range(2**53, 2**53 + 9)])


def test_wrapped_embeddings_do_not_lose_to_token_ids():
    tokens, wrapped = [[101, 7, 102]] * 9, X[:, None]
    np.savez("x.npz", tokens=tokens, v=wrapped)
    pq.write_table(pa.table({"tokens": tokens, "v": wrapped.tolist()}), "x.parquet")
    pd.DataFrame({"tokens": tokens, "v": wrapped.tolist()}).to_json(
        "x.jsonl", orient="records", lines=True
    )
    pq.write_table(pa.table({"tokens": tokens, "v": [{"values": x} for x in X]}), "ml.parquet")
    for name in "x.npz", "x.parquet", "x.jsonl", "ml.parquet":
        with pytest.raises(ValueError, match=r"lists in 'tokens', 'v'\. Choose one with --column"):
            read(name)
        assert name == "ml.parquet" or read(name, columns=["v"])[0] == X.tolist()
    np.savez("x.npz", box=X, v=wrapped)
    with pytest.warns(UserWarning, match="--column, unless 'box' is right"):
        read("x.npz")


def test_the_column_is_remembered(cli):
    pq.write_table(pa.table({"u": list(-X), "v": list(X)}), "x.parquet")
    cli("build x.parquet index --column v")
    mgknn.load("index", device="cpu").save("index")
    assert "from 'v'" in cli("search index x.parquet -k 1 -o found.npz --device cpu")
    with np.load("found.npz") as found:
        assert not found["distances"].any()
    assert "from 'u'" in cli("search index x.parquet -k 1 -o found.npz --column u --device cpu")


def test_ids_that_no_one_integer_type_was_given_for():
    for parts, expected in [
        ([pa.array([7]), pa.array([2**63 + 1], pa.uint64())], [7, 2**63 + 1]),
        ([pa.array([-7]), pa.array([2**63 + 1], pa.uint64())], ["-7", str(2**63 + 1)]),
        ([pa.array([n], pa.decimal128(38, 0)) for n in (7, 2**70)], ["7", str(2**70)]),
    ]:
        for number, ids in enumerate(parts):
            pq.write_table(pa.table({"id": ids, "v": [[1.0]]}), f"{number}.parquet")
        assert read("*.parquet", "id")[1] == expected


@pytest.mark.parametrize("step", [2**26, 400], ids=["in memory", "on disk"])
def test_repeated_ids_are_named(step, monkeypatch):
    monkeypatch.setattr(contents, "STEP_BYTES", step)
    for number, ids in enumerate([range(40), [3, 40, 41], [41, 41, 50]]):
        np.savez(f"{number}.npz", id=ids, v=np.ones((len(ids), 1)))
    with pytest.warns(UserWarning, match="2 ids are on more than one row: '3', '41'. All"):
        assert len(read("*.npz", "id")[0]) == 46


def test_a_file_that_changes_is_noticed():
    for name in "x.npy", "x.feather", "x.h5", "x.csv":
        write(name)
        (part,) = sources.data(name, (), id_column(name)).parts
        WRITERS[name](name, X[:4].astype("f4"), KEYS[:4])
        with pytest.raises(ValueError, match=name):
            list(part.blocks(0, 9))


def test_memory_does_not_grow_with_the_file(cli, monkeypatch):
    rows = np.random.default_rng(0).integers(2, size=(2000, 256)).astype(float)
    np.savez_compressed("x.npz", np.asfortranarray(rows))
    Path("x.csv").write_text("\n".join(map(str, rows.tolist())))
    monkeypatch.setattr(contents, "STEP_BYTES", 2**17)
    for name in "x.npz", "x.csv":
        table = sources.data(name, (), None)
        tracemalloc.start()
        try:
            count = sum(len(b) for part in table.parts for b in part.blocks(0, part.n_rows))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (count, peak < rows.nbytes / 4) == (2000, True), name


def test_refusals_name_the_cause(cli, monkeypatch):
    with open("two.npy", "wb") as file:
        np.save(file, X)
        np.save(file, np.arange(9))
    np.savez("two.npz", a=X, b=X, short=[1], objects=np.array(KEYS, object))
    np.savez("flat.npz", a=X[0])
    np.savez("deep.npz", a=X.reshape(3, 3, 3))
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_array(X))
    pl.DataFrame({"v": [[1.0]], "id": pl.Series([1], dtype=pl.Int128)}).write_parquet("i.parquet")
    safetensors.numpy.save_file({"v": X, "w": X.astype("c8")}, "x.safetensors")
    with h5py.File("virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(X.shape, "f8")
        layout[:] = h5py.VirtualSource("absent.h5", "v", X.shape)
        file.create_virtual_dataset("v", layout)
    for name in "lfs.parquet", "lfs.npy", "lfs.csv", "lfs.h5":
        Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    pd.DataFrame(X).to_csv("x.csv.gz")
    Path("page.fvecs").write_text("<!DOCTYPE html><title>Not found</title>")
    for line, cause in {
        "two.npy": "several arrays, and one of shape (9,)",
        "two.npz": "lists in 'a', 'b'. Choose one",
        "two.npz --column a --id-column short": "9 rows in 'a', but 1 in 'short'",
        "two.npz --column a --id-column objects": "holds pickled objects",
        "flat.npz": "no matrix of numbers. It has 'a'",
        "deep.npz": "has 3 lists in 'a', but a row must be one vector",
        "sparse.npz": "sparse matrix",
        "i.parquet": "Int128, cast it",
        "x.safetensors --column w": "holds C64",
        "virtual.h5 --column v": "references to other files",
        **{f"lfs.{suffix}": "a Git LFS pointer" for suffix in ("parquet", "npy", "csv", "h5")},
        "x.csv.gz": "is compressed",
        "page.fvecs": "is a web page",
    }.items():
        assert cause in cli(f"build {line} index", code=2), line
    write("3.zarr")
    for name, module, extra in ("virtual.h5", "h5py", "hdf5"), ("3.zarr", "zarr", "zarr"):
        monkeypatch.setitem(sys.modules, module, None)
        assert f"its {extra} extra" in cli(f"build {name} index", code=2)
