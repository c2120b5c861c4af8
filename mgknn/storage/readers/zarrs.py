"""Zarr arrays and groups, of either version. Importing this takes the zarr extra."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder
from mgknn.storage.readers.arrays import Arrays
from mgknn.storage.readers.table import reading


class _FolderStore(Store):
    """Zarr's own stores have no timeout, and take more than "not found" for an absent chunk."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, url: str) -> None:
        super().__init__(read_only=True)
        self._folder = Folder(url)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FolderStore) and self._folder == other._folder

    def _read(self, key: str, wanted: Any) -> bytes:
        if wanted is None:
            return self._folder.read(key)
        whole = range(self._folder.size(key))
        if hasattr(wanted, "suffix"):
            return self._folder.read(key, whole[-wanted.suffix :])
        span = (
            whole[wanted.offset :]
            if hasattr(wanted, "offset")
            else whole[wanted.start : wanted.end]
        )
        return self._folder.read(key, span) if span else b""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, key, byte_range))
        except (Missing, NotADirectoryError):
            return None

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, span) for key, span in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._folder.has(key)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in sorted(self._folder.names(prefix.strip("/"))):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for name in self._folder.tree(prefix := prefix.strip("/")):
            yield f"{prefix}/{name}".lstrip("/")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Any) -> None:
        raise PermissionError("The store is only read.")

    async def delete(self, key: str) -> None:
        raise PermissionError("The store is only read.")


@dataclass(frozen=True)
class _Array:
    url: str
    path: str
    version: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int

    def slices(self, spans: Sequence[range]) -> Iterator[Array]:
        array = zarr.open_array(
            _FolderStore(self.url), path=self.path, mode="r", zarr_format=self.version
        )
        if array.shape != self.shape:
            raise Refusal(f"{self.url} has changed since it was opened.")
        for span in spans:
            yield array[span.start : span.stop]


def _arrays_in(node: Any) -> Iterator[Any]:
    if isinstance(node, zarr.Array):
        yield node
    else:
        for _, member in node.members():
            yield from _arrays_in(member)


def open_zarr(url: str) -> Arrays:
    arrays = {}
    with reading(url):
        stored = set(Folder(url).tree())
        for array in _arrays_in(zarr.open(_FolderStore(url), mode="r")):
            if not array.shape:
                continue
            version, path = array.metadata.zarr_format, array.path
            arrays[path] = _Array(url, path, version, array.shape, array.dtype, array.chunks[0])
            grid = -(np.array(array.shape) // -np.array(array.shards or array.chunks))
            keys = (f"{path}/{array.metadata.encode_chunk_key(at)}" for at in np.ndindex(*grid))
            # Zarr stores no chunk that has only the fill value, so a lost one looks the same.
            if array.ndim > 1 and (lost := sum(key.lstrip("/") not in stored for key in keys)):
                warnings.warn(
                    f"{url}/{path} lacks {lost} of its {grid.prod()} chunks, which are read as "
                    f"{array.fill_value}. Unless they held just that, it is incomplete.",
                    stacklevel=1,
                )
    return Arrays(url, arrays)
