"""A saved shard: one checksummed ``.npy`` file for each column."""

from __future__ import annotations

import hashlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.inputs.dataset import TARGET
from mgknn.inputs.matrices import check_finite
from mgknn.search.block import Block
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder


def read_npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the values lie by columns, and their type. Leaves `file` at the first."""
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    return read(file)


@dataclass(frozen=True)
class File:
    #: Relative to the index's folder.
    path: str
    size: int
    sha256: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def write(cls, folder: Folder, path: str, array: Array) -> File:
        """As ``np.save`` would, but straight from the memory of `array`, which is on the host."""
        stored, buffer = np.ascontiguousarray(array, array.dtype.newbyteorder("<")), io.BytesIO()
        fields = np.lib.format.header_data_from_array_1_0(stored)
        np.lib.format.write_array_header_1_0(buffer, fields)
        header, values = buffer.getvalue(), stored.reshape(-1).view(np.uint8).data
        checksum = hashlib.sha256(header)
        checksum.update(values)
        folder.write(path, header, values)
        return cls(path, len(header) + len(values), checksum.hexdigest(), array.shape, array.dtype)

    def read(self, folder: Folder) -> Array:
        """The array may be read-only."""
        try:
            return self._read(folder)
        except Missing:
            cause = (
                "it is missing. Was the index saved again since it was opened? On a cluster, "
                "every worker must see the folder under this path."
            )
        except (OSError, ValueError, EOFError) as error:
            cause = str(error)
        raise Refusal(f"{folder.show(self.path)} cannot be used: {cause}")

    def _read(self, folder: Folder) -> Array:
        if folder.leads_outside(self.path):
            raise ValueError("it is a link to a file outside the index's folder.")
        if (size := folder.size(self.path)) != self.size:
            raise ValueError(f"it is truncated or altered, with {size} bytes of {self.size}.")
        data = folder.read(self.path, range(size))
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise ValueError("it has been altered, as its checksum does not match.")
        shape, by_columns, dtype = read_npy_header(file := io.BytesIO(data))  # Shares its memory.
        if (shape, dtype.name) != (self.shape, self.dtype.name):
            raise ValueError(f"it holds {shape} {dtype}, against the manifest's word.")
        array = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        array = array.reshape(shape, order="F" if by_columns else "C")
        check_finite(array, "array")
        return np.require(array, self.dtype, ["C", "A"])


@dataclass(frozen=True)
class SavedShard:
    folder: Folder
    #: The rows, then the payload column if there is one.
    files: tuple[File, ...]

    @property
    def n_rows(self) -> int:
        return self.files[0].shape[0]

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        rows, *payload = (file.read(self.folder) for file in self.files)
        yield Block(rows, dict(zip([TARGET], payload, strict=False)))[start:stop]
