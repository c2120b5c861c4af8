"""A saved shard: one checksummed ``.npy`` file for each column."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.errors import Refusal
from mgknn.inputs.dataset import TARGET
from mgknn.inputs.matrices import check_finite
from mgknn.search.block import Block
from mgknn.storage.folder import Folder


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
        buffer = io.BytesIO()
        np.save(buffer, np.ascontiguousarray(to_host(array), array.dtype.newbyteorder("<")))
        folder.write(path, data := buffer.getvalue())
        return cls(path, len(data), hashlib.sha256(data).hexdigest(), array.shape, array.dtype)

    def read(self, folder: Folder) -> Array:
        try:
            return self._read(folder)
        except (OSError, ValueError, EOFError) as error:
            raise Refusal(f"{folder.show(self.path)} cannot be used: {error}") from None

    def _read(self, folder: Folder) -> Array:
        if folder.leads_outside(self.path):
            raise ValueError("it is a link to a file outside the index's folder.")
        if not folder.has(self.path):
            raise ValueError(
                "it is missing. Was the index saved again since it was opened? On a cluster, "
                "every worker must see the folder under this path."
            )
        if (size := folder.size(self.path)) != self.size:
            raise ValueError(f"it is truncated or altered, with {size} bytes of {self.size}.")
        data = folder.read(self.path)
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise ValueError("it has been altered, as its checksum does not match.")
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        if (array.shape, array.dtype.name) != (self.shape, self.dtype.name):
            raise ValueError(f"it holds {array.shape} {array.dtype}, against the manifest's word.")
        check_finite(array, "array")
        return np.ascontiguousarray(array, self.dtype)


@dataclass(frozen=True)
class SavedShard:
    folder: Folder
    #: The rows, then the payload column if there is one.
    files: tuple[File, ...]

    @property
    def n_rows(self) -> int:
        return self.files[0].shape[0]

    def blocks(self) -> Iterator[Block]:
        rows, *payload = (file.read(self.folder) for file in self.files)
        yield Block(rows, dict(zip([TARGET], payload, strict=False)))
