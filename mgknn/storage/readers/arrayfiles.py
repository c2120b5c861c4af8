"""Arrays that lie in a file as in memory, after a header: NumPy's, safetensors, and the
benchmarks' ``.fvecs`` and ``.fbin`` with their kin. Any range of rows can be read alone."""

from __future__ import annotations

import json
import math
import os
import shutil
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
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
        if self.with_lengths:
            lengths, data = data[:, :4].view(_LENGTH)[:, 0], data[:, 4:]
            for row in np.flatnonzero(lengths != self.shape[1])[:1]:
                raise Refusal(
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
            if (next_bytes := file.read(len(magic := np.lib.format.MAGIC_PREFIX))) != magic:
                # An array may have been cut short, or rows appended with no header.
                if magic.startswith(next_bytes) or size - end >= blocks[-1].row_bytes:
                    _check_size(url, size, end)
                warnings.warn(f"The last {size - end} bytes of {url} are no array.", stacklevel=1)
                break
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
    if width < 1 or rest:
        raise ValueError(
            f"{url} is empty, truncated or of another format: its size does not fit rows of "
            f"{width} values, as its first claims to have."
        )
    return Arrays(url, {"": _Raw(url, 0, (n_rows, width), np.dtype(dtype), with_lengths=True)})


def open_bin(dtype: str, url: str) -> Arrays:
    """The file begins with its numbers of rows and of columns."""
    with reading(url), Folder(url).open() as file:
        array = _Raw(url, 8, struct.unpack("<II", file.read(8)), np.dtype(dtype))
        _check_size(url, file.seek(0, os.SEEK_END), array.end)
    return Arrays(url, {"": array})
