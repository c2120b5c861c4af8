<<<<<<< Updated upstream
"""Matrices in ``.npy``, ``.fvecs`` and ``.bvecs`` files, read a range of rows at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
=======
"""Arrays that lie in a file as in memory, after a header: NumPy's, safetensors, and the
benchmarks' ``.fvecs`` and ``.fbin`` with their kin. Any range of rows can be read alone."""

from __future__ import annotations

import json
import math
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
>>>>>>> Stashed changes
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
<<<<<<< Updated upstream
from mgknn.inputs.matrices import stored_type
from mgknn.search.block import Block
from mgknn.storage import contents
from mgknn.storage.folder import Folder
from mgknn.storage.shardfiles import read_npy_header
from mgknn.storage.table import Table, finite, reading

#: The type of the values in a file whose every row begins with its length.
VECTORS: dict[str, np.dtype[Any]] = {".fvecs": np.dtype("<f4"), ".bvecs": np.dtype("u1")}
_LENGTH = np.dtype("<i4")


@dataclass(frozen=True)
class _Range:
    url: str
    #: The whole matrix: where it begins in the file, and how it lies there.
    offset: int
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    by_columns: bool = False
    with_lengths: bool = False
    start: int = 0
    n_rows: int = 0

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        yield replace(self, start=self.start + start, n_rows=stop - start)._read()

    def _read(self) -> Block:
        with reading(self.url), Folder(self.url).open() as file:
            rows = self._by_columns(file) if self.by_columns else self._by_rows(file)
            return Block(finite(rows, stored_type(self.dtype, self.url), self.url, self.start))

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize + self.with_lengths * _LENGTH.itemsize

    def _by_rows(self, file: Any) -> Array:
        file.seek(self.offset + self.start * self.row_bytes)
        data = np.frombuffer(file.read(self.n_rows * self.row_bytes), np.uint8)
        data = data.reshape(self.n_rows, self.row_bytes)
=======
from mgknn.storage import contents
from mgknn.storage.folder import Folder
from mgknn.storage.readers.arrays import Arrays
from mgknn.storage.readers.table import joined, reading
from mgknn.storage.shardfiles import read_npy_header

_LENGTH = np.dtype("<i4")
_TENSOR_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class _Raw:
    url: str
    offset: int
    shape: tuple[int, ...]
    stored: np.dtype[Any]
    by_columns: bool = False
    #: Whether every row begins with its length.
    with_lengths: bool = False
    #: Whether the values are bfloat16, which is the upper half of a float32.
    upper_halves: bool = False
    #: The compressed member of a zip archive that `offset` is in.
    member: str | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32) if self.upper_halves else self.stored

    @property
    def chunk_rows(self) -> int | None:
        return None if self.member else 1

    @property
    def row_bytes(self) -> int:
        lengths = self.with_lengths * _LENGTH.itemsize
        return math.prod(self.shape[1:]) * self.stored.itemsize + lengths

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:1]) * self.row_bytes

    def slices(self, spans: Sequence[range]) -> Iterator[Array]:
        with ExitStack() as stack:
            file = stack.enter_context(Folder(self.url).open())
            if self.member:
                file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
                if self.by_columns:  # Each seek backwards would decompress from the start.
                    shutil.copyfileobj(
                        file,
                        file := stack.enter_context(tempfile.TemporaryFile()),
                        contents.STEP_BYTES // 4,
                    )
            for span in spans:
                rows = (self._by_columns if self.by_columns else self._by_rows)(file, span)
                yield (rows.astype(np.uint32) << 16).view(np.float32) if self.upper_halves else rows

    def _by_rows(self, file: Any, span: range) -> Array:
        file.seek(self.offset + span.start * self.row_bytes)
        data = np.frombuffer(file.read(len(span) * self.row_bytes), np.uint8)
        data = data.reshape(len(span), self.row_bytes)
>>>>>>> Stashed changes
        if self.with_lengths:
            lengths, data = data[:, :4].view(_LENGTH)[:, 0], data[:, 4:]
            for row in np.flatnonzero(lengths != self.shape[1])[:1]:
                raise Refusal(
<<<<<<< Updated upstream
                    f"Row {self.start + row} of {self.url} has {lengths[row]} values, but the "
                    f"first has {self.shape[1]}."
                )
        return data.view(self.dtype)

    def _by_columns(self, file: Any) -> Array:
        columns, size = np.empty((self.shape[1], self.n_rows), self.dtype), self.dtype.itemsize
        for number, column in enumerate(columns):
            file.seek(self.offset + (number * self.shape[0] + self.start) * size)
            column[:] = np.frombuffer(file.read(column.nbytes), self.dtype)
        return columns.T

    def table(self) -> Table:
        (n_rows, width), step = self.shape, max(1, contents.STEP_BYTES // self.row_bytes)
        starts = range(0, n_rows, step)
        parts = [replace(self, start=start, n_rows=min(step, n_rows - start)) for start in starts]
        return Table(self.url, width, stored_type(self.dtype, self.url), parts)


def open_npy(url: str) -> Table:
    with reading(url), Folder(url).open() as file:
        (shape, by_columns, dtype), offset = read_npy_header(file), file.tell()
        size = file.seek(0, os.SEEK_END)
    stored_type(dtype, url)
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"{url} must hold a matrix with one row a vector, but has shape {shape}.")
    whole = _Range(url, offset, (shape[0], shape[1]), dtype, by_columns)
    if size < (needed := offset + shape[0] * whole.row_bytes):
        raise ValueError(f"{url} is truncated: it has {size} bytes of {needed}.")
    return whole.table()


def open_vectors(url: str, dtype: np.dtype[Any]) -> Table:
    with reading(url), Folder(url).open() as file:
        width = int.from_bytes(file.read(4), "little", signed=True)
        size = file.seek(0, os.SEEK_END)
    n_rows, rest = divmod(size, 4 + max(width, 0) * dtype.itemsize)
=======
                    f"Row {span[row]} of {self.url} has {lengths[row]} values, but the first has "
                    f"{self.shape[1]}."
                )
        return data.view(self.stored).reshape(len(span), *self.shape[1:])

    def _by_columns(self, file: Any, span: range) -> Array:
        columns = np.empty((*self.shape[:0:-1], len(span)), self.stored)
        for number, column in enumerate(columns.reshape(-1, len(span))):
            file.seek(self.offset + (number * self.shape[0] + span.start) * column.itemsize)
            column[:] = np.frombuffer(file.read(column.nbytes), self.stored)
        return columns.T


def _check_size(url: str, size: int, needed: int) -> None:
    if size < needed:
        raise Refusal(f"{url} is truncated: it has {size} bytes of {needed}.")
    if size > needed:
        raise Refusal(f"{url} has {size - needed} bytes more than its header accounts for.")


def _npy(url: str, file: Any) -> _Raw:
    shape, by_columns, dtype = read_npy_header(file)
    if min(shape, default=0) < 0:
        raise ValueError(f"its header gives the shape {shape}.")
    return _Raw(url, file.tell(), shape, dtype, by_columns)


def open_npy(url: str) -> Arrays:
    """With every array that ``np.save`` has added to it."""
    with reading(url), Folder(url).open() as file:
        blocks, size = [_npy(url, file)], file.seek(0, os.SEEK_END)
        while not blocks[-1].dtype.hasobject and (end := blocks[-1].end) != size:
            file.seek(end)
            if file.read(len(magic := np.lib.format.MAGIC_PREFIX)) != magic:
                _check_size(url, size, end)
            file.seek(end)
            blocks.append(_npy(url, file))
    return Arrays(url, *({"": block} for block in blocks))


def open_npz(url: str) -> Arrays:
    arrays = {}
    with reading(url), Folder(url).open() as file, zipfile.ZipFile(file) as archive:
        if min((info.header_offset for info in archive.infolist()), default=0):
            raise joined(url)
        for info in archive.infolist():
            if not info.filename.endswith(".npy"):
                continue
            with archive.open(info) as member:
                array = _npy(url, member)
            if not array.dtype.hasobject:
                _check_size(f"{info.filename} in {url}", info.file_size, array.end)
            if info.compress_type == zipfile.ZIP_STORED:
                # Past the member's own header, which ends with the lengths of what follows it.
                file.seek(info.header_offset + 26)
                start = sum(struct.unpack("<HH", file.read(4))) + file.tell()
                array = replace(array, offset=start + array.offset)
            else:
                array = replace(array, member=info.filename)
            arrays[info.filename.removesuffix(".npy")] = array
    if {"data", "format", "shape"} <= arrays.keys():
        raise ValueError(f"{url} holds a SciPy sparse matrix, which the command does not read.")
    return Arrays(url, arrays)


def open_safetensors(url: str) -> Arrays:
    """The format's library opens only local files, and gives NumPy no bfloat16."""
    arrays, others = {}, {}
    with reading(url), Folder(url).open() as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if length > 10**8:  # The format's limit.
            raise ValueError("it does not begin as a safetensors file does.")
        tensors, end = dict(json.loads(file.read(length))), 8 + length
        tensors.pop("__metadata__", None)
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = (8 + length + offset for offset in tensor["data_offsets"])
            if (code := tensor["dtype"]) in _TENSOR_TYPES:
                shape, dtype = tuple(tensor["shape"]), np.dtype(_TENSOR_TYPES[code])
                arrays[name] = _Raw(url, start, shape, dtype, upper_halves=code == "BF16")
            else:
                others[name] = code
            if start != end or (name in arrays and arrays[name].end != stop):
                raise ValueError(f"the offsets of {name!r} do not fit its shape and its place.")
            end = stop
        _check_size(url, file.seek(0, os.SEEK_END), end)
    return Arrays(url, arrays, others=others)


def open_vecs(dtype: str, url: str) -> Arrays:
    """Every row begins with its length."""
    with reading(url), Folder(url).open() as file:
        width = int.from_bytes(file.read(4), "little", signed=True)
        size = file.seek(0, os.SEEK_END)
    n_rows, rest = divmod(size, 4 + max(width, 0) * np.dtype(dtype).itemsize)
>>>>>>> Stashed changes
    if width < 1 or rest:
        raise ValueError(
            f"{url} is empty, truncated or of another format: its size does not fit rows of "
            f"{width} values, as its first claims to have."
        )
<<<<<<< Updated upstream
    return _Range(url, 0, (n_rows, width), dtype, with_lengths=True).table()
=======
    return Arrays(url, {"": _Raw(url, 0, (n_rows, width), np.dtype(dtype), with_lengths=True)})


def open_bin(dtype: str, url: str) -> Arrays:
    """The file begins with its numbers of rows and of columns."""
    with reading(url), Folder(url).open() as file:
        array = _Raw(url, 8, struct.unpack("<II", file.read(8)), np.dtype(dtype))
        _check_size(url, file.seek(0, os.SEEK_END), array.end)
    return Arrays(url, {"": array})
>>>>>>> Stashed changes
