"""Matrices in ``.npy``, ``.fvecs`` and ``.bvecs`` files, read a range of rows at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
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
        if self.with_lengths:
            lengths, data = data[:, :4].view(_LENGTH)[:, 0], data[:, 4:]
            for row in np.flatnonzero(lengths != self.shape[1])[:1]:
                raise Refusal(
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
    if width < 1 or rest:
        raise ValueError(
            f"{url} is empty, truncated or of another format: its size does not fit rows of "
            f"{width} values, as its first claims to have."
        )
    return _Range(url, 0, (n_rows, width), dtype, with_lengths=True).table()
