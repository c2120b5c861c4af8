"""A saved shard: a checksummed ``.npy`` file for each column, and an Arrow file for its table."""

from __future__ import annotations

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.inputs.dataset import TARGET
from mgknn.inputs.matrices import check_finite
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.search.sparse_rows import SparseRows, is_sparse
from mgknn.storage import ids
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder
from mgknn.storage.overlap import overlapped

#: From this size on, a file is hashed while it is written.
_WORTH_A_THREAD = 2**21


class Vanished(Refusal):
    """A file is missing. A writer or a save may have replaced it, so a newer version may load."""


class _Unreachable(Refusal):
    """The disk or the store failed, and the file may be sound."""


def read_npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the values lie by columns, and their type. Leaves `file` at the first."""
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    return read(file)


@contextmanager
def using(folder: Folder, path: str) -> Iterator[None]:
    """Whatever goes wrong inside names the file."""
    try:
        yield
    except Refusal:
        raise
    except Missing:
        raise Vanished(
            f"{folder.show(path)} cannot be used: it is missing. Was the index saved again since "
            "it was opened? On a cluster, every worker must see the folder under this path."
        ) from None
    except (OSError, ValueError, EOFError, TypeError, LookupError, NotImplementedError) as error:
        kind = _Unreachable if getattr(error, "errno", None) else Refusal
        raise kind(f"{folder.show(path)} cannot be used: {error}") from None


@contextmanager
def worth_retrying() -> Iterator[None]:
    """Inside, a file that a disk or a store fails to give is an `OSError`, as a manifest is."""
    try:
        yield
    except _Unreachable as error:
        raise OSError(str(error)) from None


@dataclass(frozen=True)
class Blob:
    """A file of any content."""

    #: Relative to the index's folder.
    path: str
    size: int
    sha256: str

    @staticmethod
    def of(path: str, *pieces: Any) -> Blob:
        checksum = hashlib.sha256()
        for piece in pieces:
            checksum.update(piece)
        return Blob(path, sum(map(len, pieces)), checksum.hexdigest())

    @staticmethod
    def store(folder: Folder, path: str, *pieces: Any) -> Blob:
        jobs: list[Any] = [partial(Blob.of, path, *pieces), partial(folder.write, path, *pieces)]
        is_large = sum(map(len, pieces)) >= _WORTH_A_THREAD
        blob, _ = overlapped(jobs, Monitor()) if is_large else [job() for job in jobs]
        return cast(Blob, blob)

    def fetch(self, folder: Folder) -> bytes:
        if folder.leads_outside(self.path):
            raise ValueError("it is a link to a file outside the index's folder.")
        if (size := folder.size(self.path)) != self.size:
            raise ValueError(f"it is truncated or altered, with {size} bytes of {self.size}.")
        data = folder.read(self.path, range(size))
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise ValueError("it has been altered, as its checksum does not match.")
        return data


def npy_pieces(array: Array) -> tuple[bytes, memoryview]:
    """What ``np.save`` would write, but straight from the memory of `array`, on the host."""
    stored, buffer = np.ascontiguousarray(array, array.dtype.newbyteorder("<")), io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, np.lib.format.header_data_from_array_1_0(stored))
    return buffer.getvalue(), stored.reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class File(Blob):
    """An array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Whether it may hold NaN.
    gaps: bool = field(default=False, compare=False)

    @staticmethod
    def write(folder: Folder, stem: str, array: Array) -> File:
        cls, path, parts = File, f"{stem}.npy", [array]
        if is_sparse(array):
            cls, path, parts = SparseFile, f"{stem}.csr", array.arrays
        blob = Blob.store(folder, path, *(piece for part in parts for piece in npy_pieces(part)))
        # The array was checked on its way in, and the checksum vouches for it from here on.
        return cls(path, blob.size, blob.sha256, array.shape, array.dtype, gaps=True)

    def read(self, folder: Folder) -> Array:
        """The array may be read-only."""
        with using(folder, self.path):
            data = self.fetch(folder)
            array = self._parsed(data, io.BytesIO(data))  # Shares memory.
            check_finite(array, "array", gaps=self.gaps)
            return array

    def _parsed(self, data: bytes, file: io.BytesIO) -> Array:
        return _next_array(data, file, self.shape, self.dtype)


class SparseFile(File):
    """Sparse rows: their offsets, columns and values, each as ``np.save`` would write it."""

    def _parsed(self, data: bytes, file: io.BytesIO) -> Array:
        offsets = _next_array(data, file, (self.shape[0] + 1,), np.dtype(np.int64))
        kinds = np.dtype(np.int32), self.dtype
        columns, values = (_next_array(data, file, (int(offsets[-1]),), kind) for kind in kinds)
        rows = SparseRows(offsets, columns, values, self.shape[1])
        if not (rows.is_sound() and values.all()):
            raise ValueError("it holds no valid sparse rows.")
        return rows


def _next_array(data: bytes, file: io.BytesIO, shape: tuple[int, ...], kind: Any) -> Array:
    found, by_columns, dtype = read_npy_header(file)
    if (found, dtype.name) != (shape, kind.name):
        raise ValueError(f"it holds {found} {dtype}, against the manifest's word.")
    array = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    file.seek(array.nbytes, io.SEEK_CUR)
    return np.require(array.reshape(shape, order="F" if by_columns else "C"), kind, ["C", "A"])


@dataclass(frozen=True)
class SavedShard:
    folder: Folder
    #: The rows, then the payload column if there is one.
    files: tuple[File, ...]
    #: An Arrow IPC file or, if it is a `File`, the ids of version 1.
    table: Blob | None = None
    #: The first row's position, if the table holds positions.
    position: int | None = None

    @classmethod
    def write(cls, folder: Folder, stem: str, columns: tuple[str, ...], block: Block) -> SavedShard:
        pairs = zip(columns, block.arrays, strict=True)
        files = tuple(File.write(folder, f"{stem}.{name}", array) for name, array in pairs)
        blob = position = None
        if (table := block.table) is not None and table.num_columns:
            data = memoryview(arrow.to_bytes(table.combine_chunks()))
            blob = Blob.store(folder, f"{stem}.table.arrow", data)
            if arrow.POSITION in table.column_names:
                position = table[arrow.POSITION][0].as_py()
        folder.flush(stem.rpartition("/")[0])
        return cls(folder, files, blob, position)

    @property
    def n_rows(self) -> int:
        return self.files[0].shape[0]

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return (*self.files, self.table) if self.table else self.files

    def read_table(self) -> arrow.Table | None:
        if self.table is None:
            return None
        import pyarrow as pa

        with using(self.folder, self.table.path):
            if isinstance(self.table, File):
                return pa.table({arrow.ID: ids.decoded(self.table.read(self.folder))})
            table = arrow.from_bytes(self.table.fetch(self.folder))
            # Arrow trusts a file's offsets, and would read wherever they lead.
            table.validate(full=True)
            if len(table) != self.n_rows or len({*table.column_names}) != table.num_columns:
                raise ValueError("it has other rows or columns than the manifest says.")
            return table

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        rows, *payload = (file.read(self.folder) for file in self.files)
        yield Block(rows, dict(zip([TARGET], payload, strict=False)), self.read_table())[start:stop]
