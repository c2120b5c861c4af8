"""Data files, each written by its format's own library where it has one.

A writer takes a path, rows and their ids. Those of `WITH_IDS` put the ids in a column "id".
"""

import csv
import json
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import zarr


def _ids(ids):
    return pa.array(ids, pa.uint64() if isinstance(ids[0], int) and max(ids) >= 2**63 else None)


def _numpy_ids(ids):
    return np.array(ids, str if isinstance(ids[0], str) else _ids(ids).type.to_pandas_dtype())


def _table(X, ids, kind=pa.list_):
    return pa.table(
        {"v": pa.array(X.tolist(), kind(pa.from_numpy_dtype(X.dtype))), "id": _ids(ids)}
    )


def _arrow(new, path, X, ids, **options):
    table = _table(X, ids)
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 3)


def _appended_npy(path, X, ids):
    with open(path, "wb") as file:
        for block in X[:1], X[:0], np.asfortranarray(X[1:]):
            np.save(file, block)


def _vecs(path, X, ids):
    lengths = np.full((len(X), 1), X.shape[1], "<i4").view(np.uint8)
    np.hstack([lengths, X.view(np.uint8)]).tofile(path)


def _bin(path, X, ids):
    Path(path).write_bytes(np.array(X.shape, "<u4").tobytes() + X.tobytes())


def _hdf5(path, X, ids):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/v", data=X, chunks=(min(3, len(X)), 1), compression="gzip")
        file["id"] = ids if isinstance(ids[0], str) else _numpy_ids(ids)


def _zarr(version, path, X, ids):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    config = {"write_empty_chunks": True}
    shards = (16, X.shape[1]) if version == 3 else None
    group.create_array("v", data=X, chunks=(8, X.shape[1]), shards=shards, config=config)
    ids = np.array(ids, "T") if isinstance(ids[0], str) else _numpy_ids(ids)
    group.create_array("id", data=ids)


def _csv_of_lists(path, X, ids):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("id", "v"), *zip(ids, X.tolist(), strict=True)])


def _csv(separator, path, X, ids):
    frame = pd.DataFrame(X.tolist()).add_prefix("x").assign(id=pd.Series(ids, dtype=object))
    frame.to_csv(path, sep=separator, lineterminator="\r\n")


def _json_lines(path, X, ids):
    lines = (json.dumps({"v": row, "id": key}) for row, key in zip(X.tolist(), ids, strict=True))
    Path(path).write_text("\n".join(lines))


def _words(header, path, X, ids):
    lines = [f"{len(X)} {X.shape[1]}\n"] * header
    lines += [f"w{i} {' '.join(map(repr, row))} \n" for i, row in enumerate(X.tolist())]
    Path(path).write_text("".join(lines))


WITH_IDS = {
    "x.parquet": lambda path, X, ids: pq.write_table(_table(X, ids, pa.list_view), path, 3),
    "x.feather": partial(_arrow, pa.ipc.new_file, compression="lz4"),
    "x.arrows": partial(_arrow, pa.ipc.new_stream),
    "polars.arrow": lambda path, X, ids: pl.from_arrow(_table(X, ids)).write_ipc(path),
    "x.npz": lambda path, X, ids: np.savez(path, id=_numpy_ids(ids), v=X),
    "packed.npz": lambda path, X, ids: np.savez_compressed(path, id=_numpy_ids(ids), v=X),
    "fortran.npz": lambda path, X, ids: np.savez_compressed(
        path, id=_numpy_ids(ids), v=np.asfortranarray(X[:, None])
    ),
    "x.h5": _hdf5,
    "2.zarr": partial(_zarr, 2),
    "3.zarr": partial(_zarr, 3),
    "x.csv": partial(_csv, ","),
    "x.tsv": partial(_csv, "\t"),
    "lists.csv": _csv_of_lists,
    "x.jsonl": _json_lines,
}
WRITERS = {
    **WITH_IDS,
    "x.npy": lambda path, X, ids: np.save(path, X),
    "appended.npy": _appended_npy,
    "x.safetensors": lambda path, X, ids: safetensors.numpy.save_file({"a": X[0], "v": X}, path),
    **dict.fromkeys(["x.fvecs", "x.ivecs", "x.bvecs"], _vecs),
    **dict.fromkeys(["x.fbin", "x.f16bin", "x.ibin", "x.u8bin", "x.i8bin"], _bin),
    "glove.txt": partial(_words, False),
    "x.vec": partial(_words, True),
}
#: For the formats that have only one type.
TYPES = {
    **{"x.fvecs": "f4", "x.ivecs": "i4", "x.bvecs": "u1"},
    **{"x.fbin": "f4", "x.f16bin": "f2", "x.ibin": "i4", "x.u8bin": "u1", "x.i8bin": "i1"},
}
