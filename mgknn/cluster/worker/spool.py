"""Shard copies on the node's disk: ``<folder>/<index>/<shard>``."""

from __future__ import annotations

import mmap
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.cluster.protocol import messages
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import ShardKey, Spec
from mgknn.cluster.protocol.shard_file import extents, file_size
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor


def _intact(path: Path, size: int, monitor: Monitor) -> bool:
    if path.stat().st_size != size:
        return False
    data = np.memmap(path, np.uint8, "r")
    return _checksum(data[:-4], monitor) == data[-4:].tobytes()


def _checksum(data: Array, monitor: Monitor) -> bytes:
    checksum = 0
    for start in range(0, len(data), 2**24):
        checksum = zlib.crc32(data[start : start + 2**24].data, checksum)
        monitor.step()
    return checksum.to_bytes(4, "little")


class Spool:
    """A shard's file appears whole or not at all. Safe from any thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for leftover in folder.glob("*/*.part"):
            leftover.unlink()

    def inventory(self) -> tuple[frozenset[str], frozenset[ShardKey]]:
        """The indexes that have a folder, and the whole copies in them."""
        indexes: set[str] = set()
        held: set[ShardKey] = set()
        with suppress(FileNotFoundError):
            indexes = {entry.name for entry in os.scandir(self._folder) if entry.is_dir()}
        for index in indexes:
            with suppress(FileNotFoundError):
                held |= {(index, int(n)) for n in os.listdir(self._folder / index) if n.isdigit()}
        return frozenset(indexes), frozenset(held)

    def _path(self, key: ShardKey, transfer: str = "") -> Path:
        return self._folder / key[0] / (f"{key[1]}.{transfer}.part" if transfer else str(key[1]))

    def write(self, spec: Spec, shard: int, transfer: str, piece: Array, monitor: Monitor) -> None:
        """Append to a transfer. The piece that completes it makes it the shard's copy."""
        path, size = self._path((spec.id, shard), transfer), file_size(spec, shard)
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(to_host(piece).data)
            if path.stat().st_size >= size:
                if not _intact(path, size, monitor):
                    raise OSError(f"Shard {shard} arrived damaged: its checksum does not match.")
                path.replace(self._path((spec.id, shard)))
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def assemble(self, spec: Spec, shard: int, blocks: Iterable[Block], monitor: Monitor) -> None:
        """Make the shard's copy from its successive rows."""
        path = self._path((spec.id, shard), uuid.uuid4().hex)
        *offsets, end = (offset for offset, _ in extents(spec, shard))
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                for block in blocks:
                    for column, array in enumerate(block.arrays):
                        file.seek(offsets[column])
                        offsets[column] += file.write(np.ascontiguousarray(array).data)
                file.truncate(end)
            checksum = _checksum(np.memmap(path, np.uint8, "r"), monitor)
            with path.open("ab") as file:
                file.write(checksum)
            path.replace(self._path((spec.id, shard)))
        finally:
            path.unlink(missing_ok=True)

    def discard(self, key: ShardKey, transfer: str = "") -> None:
        self._path(key, transfer).unlink(missing_ok=True)

    def forget(self, index: str) -> None:
        shutil.rmtree(self._folder / index, ignore_errors=True)

    def _mapped(self, spec: Spec, shard: int, monitor: Monitor | None) -> Array:
        """Checked against its checksum if there is a `monitor`. A damaged copy is deleted."""
        key = spec.id, shard
        try:
            if monitor is None or _intact(self._path(key), file_size(spec, shard), monitor):
                return np.asarray(np.memmap(self._path(key), np.uint8, "r"))
        except FileNotFoundError:
            raise Fault(Kind.MOVED, shards=(shard,)) from None
        self.discard(key)
        raise Fault(Kind.MOVED, shards=(shard,), detail="Its copy was damaged, and is deleted.")

    def read(self, spec: Spec, shard: int, offset: int, monitor: Monitor) -> Array:
        """One piece of the file. The first piece vouches for the rest."""
        data = self._mapped(spec, shard, None if offset else monitor)
        return data[offset : offset + messages.MESSAGE_BYTES].copy()

    @staticmethod
    def page_out(block: Block) -> None:
        """For an open block that is not being read. Dask counts its pages as memory in use."""
        mapping = block.rows
        while isinstance(mapping, np.ndarray):
            mapping = mapping.base
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)

    def open(self, spec: Spec, shard: int, monitor: Monitor) -> Block:
        data = self._mapped(spec, shard, monitor)
        rows, *payload = (
            data[offset : offset + length].view(column.dtype).reshape(-1, *column.shape)
            for (offset, length), column in zip(extents(spec, shard), spec.columns, strict=False)
        )
        return Block(rows, dict(zip(spec.payload, payload, strict=True)))
