"""The formats, and the suffix by which each is known."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from mgknn.storage.folder import Folder
from mgknn.storage.readers import arrayfiles, parquet
from mgknn.storage.readers.delimited import Delimited, Hints
from mgknn.storage.readers.hdf5 import open_hdf5
from mgknn.storage.readers.ipc import Arrow
from mgknn.storage.readers.jsonlines import JsonLines
from mgknn.storage.readers.table import DataFile, check_installed, reading
from mgknn.storage.readers.words import Words


def _open_zarr(url: str) -> DataFile:
    check_installed("zarr", "zarr", url)
    from mgknn.storage.readers.zarrs import open_zarr

    return open_zarr(url)


PARQUET, ZARR, _CSV = ".parquet", ".zarr", ".csv"
_VECS = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_BINS = {".fbin": "<f4", ".f16bin": "<f2", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1"}
#: By the suffix that stands for the format. CSV's reader takes hints too.
_READERS: dict[str, Callable[[str], DataFile]] = {
    PARQUET: parquet.Parquet,
    ".arrow": Arrow,
    ".npy": arrayfiles.open_npy,
    ".npz": arrayfiles.open_npz,
    ".safetensors": arrayfiles.open_safetensors,
    ".hdf5": open_hdf5,
    ZARR: _open_zarr,
    **{suffix: partial(arrayfiles.open_vecs, dtype) for suffix, dtype in _VECS.items()},
    **{suffix: partial(arrayfiles.open_bin, dtype) for suffix, dtype in _BINS.items()},
    **dict.fromkeys([".jsonl", ".json"], JsonLines),
    **dict.fromkeys([".vec", ".txt"], Words),
}
_ALIASES = {
    **dict.fromkeys([".parq", ".pq"], PARQUET),
    **dict.fromkeys([".feather", ".ipc", ".arrows"], ".arrow"),
    **dict.fromkeys([".h5", ".hdf"], ".hdf5"),
    **dict.fromkeys([".csv", ".tsv"], _CSV),
    ".ndjson": ".jsonl",
}
#: Beside data of another format, these are notes on it.
NOTES = ".json", ".txt"
_TEXT = _CSV, ".jsonl", ".vec", *NOTES
#: Parquet compresses inside the file, but is often named as though it did not.
_SUFFIX = re.compile(r"(\.(?:parquet|parq|pq))\.(?:gz|gzip|snappy|zstd?|br|brotli|lz4)$|(\.\w+)$")
#: How other files begin that are met where data was expected.
_IMPOSTORS = {
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data. Fetch that with git lfs pull.",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh[1-9]1AY|\xfd7zXZ": "compressed. Decompress it first.",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not the data. Download it again.",
}


def format_of(name: str) -> str | None:
    found = _SUFFIX.search(name.lower())
    suffix = (found[1] or found[2]) if found else ""
    return _ALIASES.get(suffix) or (suffix if suffix in _READERS else None)


def _beginning(url: str) -> bytes:
    with reading(url), Folder(url).open() as file:
        return bytes(file.read(32))


def is_parquet(url: str) -> bool:
    return Folder(url).has() and _beginning(url).startswith(parquet.MAGIC)


def _check_genuine(url: str, beginning: bytes) -> None:
    for pattern, what in _IMPOSTORS.items():
        if re.match(pattern, beginning):
            raise ValueError(f"{url} is {what}") from None


def open_file(url: str, kind: str | None, hints: Hints) -> DataFile:
    """Parquet may have any name: some of its writers give their files no suffix."""
    if kind is None or kind in _TEXT:
        _check_genuine(url, beginning := _beginning(url))
        if kind is None and not beginning.startswith(parquet.MAGIC):
            known = ", ".join(sorted({*_READERS, _CSV, ".tsv", ".feather", ".h5"}))
            raise ValueError(f"{url} is not Parquet, and its name ends in none of {known}.")
    try:
        return Delimited(url, hints) if kind == _CSV else _READERS[kind or PARQUET](url)
    except ValueError:
        if Folder(url).has():
            _check_genuine(url, beginning := _beginning(url))
            # Text can begin with the magic too, but not go on with a field of Thrift's.
            if kind not in (None, PARQUET) and beginning.startswith(parquet.MAGIC + b"\x15"):
                return parquet.Parquet(url)
        raise
