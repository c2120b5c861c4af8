"""Shard copies on the node's disk: ``<folder>/<index>/<shard>``."""

from __future__ import annotations

import glob
import logging
import mmap
import os
import shutil
import socket
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from mgknn import arrow
from mgknn.arrays import Array, to_host
from mgknn.cluster.protocol import shard_file
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Room, ShardKey
from mgknn.cluster.protocol.shard_file import CHECKSUM_BYTES
from mgknn.cluster.protocol.spec import Spec
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor

logger = logging.getLogger("mgknn")

#: The phase of a fault that is the scratch folder's, whatever was being written there.
WRITING = "spool"


def _checksum(path: Path, size: int, monitor: Monitor) -> bytes:
    """Read, not mapped, since Dask would count the mapped pages as memory in use."""
    checksum, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(size, 2**22)))
    with path.open("rb", buffering=0) as file:
        while size and (count := file.readinto(buffer[:size])):
            checksum.update(buffer[:count])
            size -= count
            monitor.step()
    return checksum.digest()


def _intact(path: Path, spec: Spec, shard: int, monitor: Monitor) -> bool:
    with path.open("rb") as file:
        if (size := shard_file.file_size(spec, shard, file)) != path.stat().st_size:
            return False
    stored = np.fromfile(path, np.uint8, offset=size - CHECKSUM_BYTES).tobytes()
    return _checksum(path, size - CHECKSUM_BYTES, monitor) == stored


class Spool:
    """Owns the files, and the list of them. A shard's file appears whole or not at all.

    Safe from any thread. Only `held` and `changes` avoid the disk, and so suit the event loop.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock, self._making = folder, threading.Lock(), threading.Lock()
        for leftover in folder.glob("*/*.part"):
            leftover.unlink()
        self._held = {
            index.name: frozenset(int(n) for n in os.listdir(index) if n.isdigit())
            for index in folder.iterdir()
            if index.is_dir()
        }
        self._changed = set(self._held)
        #: The checksum so far of each transfer.
        self._arriving: dict[Path, xxhash.xxh3_64] = {}

    def held(self, index: str) -> frozenset[int] | None:
        """The whole copies of an index, or None if it has no folder."""
        return self._held.get(index)

    def changes(self, *, everything: bool) -> set[str]:
        """The indexes for which `held` has changed since the last call; or all there are."""
        with self._lock:
            changed, self._changed = self._changed, set()
            return changed | self._held.keys() if everything else changed

    def _note(self, index: str, gained: Iterable[int] = (), lost: Iterable[int] = ()) -> None:
        with self._lock:
            self._held[index] = self._held.get(index, frozenset()).union(gained).difference(lost)
            self._changed.add(index)

    def audit(self) -> None:
        """Notice copies that someone else has deleted, as a cleaner of old files might."""
        for index, shards in list(self._held.items()):
            folder = self._folder / index
            for shard in shards - {int(name) for name in glob.glob("*[0-9]", root_dir=folder)}:
                with self._lock:
                    # It may have been written again since; or the index may have gone.
                    if index in self._held and not self._path((index, shard)).exists():
                        self._held[index] -= {shard}
                        self._changed.add(index)

    def room(self) -> Room:
        disk, usage = self._folder.stat().st_dev, shutil.disk_usage(self._folder)
        # A disk is often most of the way full, and still has room for many copies.
        return Room(f"{socket.gethostname()}:{disk}", usage.free, min(usage.total, 2**36))

    def _path(self, key: ShardKey, transfer: str = "") -> Path:
        return self._folder / key[0] / (f"{key[1]}.{transfer}.part" if transfer else str(key[1]))

    @contextmanager
    def _writing(self, key: ShardKey, transfer: str) -> Iterator[Path]:
        """A transfer's file, which goes if anything fails."""
        path = self._path(key, transfer)
        try:
            with self._making:
                path.parent.mkdir(exist_ok=True)
                if key[0] not in self._held:
                    self._note(key[0])
            yield path
        except BaseException as error:
            self.discard(key, transfer)
            if not isinstance(error, OSError):
                raise
            raise Fault(
                Kind.RAISED,
                phase=WRITING,
                detail=f"Its scratch folder {self._folder} cannot be written to: {error}. Free "
                "some space there, or set Dask's temporary-directory to another.",
            ) from None

    def _keep(self, key: ShardKey, path: Path) -> None:
        self._arriving.pop(path, None)
        path.replace(self._path(key))
        self._note(key[0], gained=[key[1]])

    def write(self, spec: Spec, shard: int, transfer: str, piece: Array, monitor: Monitor) -> bool:
        """Append to a transfer. Returns whether that completed it, and made it the shard's copy."""
        with self._writing((spec.id, shard), transfer) as path:
            checksum, data = self._arriving.setdefault(path, xxhash.xxh3_64()), to_host(piece).data
            with path.open("a+b") as file:
                start = file.tell()
                file.write(data)
                size = shard_file.file_size(spec, shard, file) or 2**63
            checksum.update(data[: max(0, size - CHECKSUM_BYTES - start)])
            if start + len(data) < size:
                return False
            stored = np.fromfile(path, np.uint8, offset=size - CHECKSUM_BYTES).tobytes()
            if stored != checksum.digest():
                raise ValueError(f"Shard {shard} arrived damaged: its checksum does not match.")
            self._keep((spec.id, shard), path)
            return True

    def assemble(self, spec: Spec, shard: int, blocks: Iterable[Block], monitor: Monitor) -> None:
        """Make the shard's copy from its successive rows."""
        if spec.rows.sparse:  # Where its parts go is known only once all have been read.
            parts, transfer = list(blocks), uuid.uuid4().hex
            with monitor.slow_step():
                parts = [Block.concatenate(parts)]
            for piece in shard_file.pieces(parts[0]):
                self.write(spec, shard, transfer, piece, monitor)
                monitor.step()
            return
        *offsets, end = (offset for offset, _ in shard_file.extents(spec, shard))
        with self._writing((spec.id, shard), uuid.uuid4().hex) as path:
            with path.open("wb") as file:
                tables = []
                for block in blocks:
                    tables.append((block.table, len(block)))
                    for column, array in enumerate(block.arrays):
                        file.seek(offsets[column])
                        offsets[column] += file.write(np.ascontiguousarray(array).data)
                file.seek(end)
                with monitor.slow_step():
                    file.writelines(shard_file.table_pieces(arrow.concatenate(tables)))
                end = file.tell()
            checksum = _checksum(path, end, monitor)
            with path.open("ab") as file:
                file.write(checksum)
            self._keep((spec.id, shard), path)

    @contextmanager
    def folder_of(self, index: str) -> Iterator[Path]:
        """For writing other files of an index, whose names must not end in a digit."""
        with self._writing((index, 0), uuid.uuid4().hex) as path:
            yield path.parent

    def discard(self, key: ShardKey, transfer: str = "") -> None:
        self._arriving.pop(path := self._path(key, transfer), None)
        with _deleting(path):
            path.unlink()
        if not transfer and key[0] in self._held:
            self._note(key[0], lost=[key[1]])

    def forget(self, index: str) -> None:
        folder = self._folder / index
        shutil.rmtree(folder, ignore_errors=True)
        # A late write may have added to it, or may make it again. Then it is reported anew.
        with self._making:
            with _deleting(folder):
                shutil.rmtree(folder)
            with self._lock:
                self._held.pop(index, None)
                self._changed.add(index)
        for path in [path for path in list(self._arriving) if path.parent.name == index]:
            self._arriving.pop(path, None)

    @contextmanager
    def _reading(self, spec: Spec, shard: int, monitor: Monitor | None) -> Iterator[Path]:
        """Checked against its checksum if there is a `monitor`. A damaged copy is deleted."""
        path, detail = self._path(key := (spec.id, shard)), ""
        with suppress(FileNotFoundError):
            if monitor is None or _intact(path, spec, shard, monitor):
                yield path
                return
            detail = "Its copy was damaged, and is deleted."
        self.discard(key)
        raise Fault(Kind.MOVED, shards=(shard,), detail=detail)

    def read(self, spec: Spec, shard: int, offset: int, monitor: Monitor) -> Array:
        """One piece of the file. The first piece vouches for the rest. Past its end it is empty."""
        with self._reading(spec, shard, None if offset else monitor) as path:
            count = max(0, min(shard_file.piece_bytes(), path.stat().st_size - offset))
            return np.fromfile(path, np.uint8, count, offset=offset)

    @staticmethod
    def page_out(block: Block) -> None:
        """For an open block that is not being read. Dask counts its pages as memory in use."""
        mapping = block.rows
        while isinstance(mapping, np.ndarray):
            mapping = mapping.base
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)

    def open(self, spec: Spec, shard: int, monitor: Monitor) -> Block:
        with self._reading(spec, shard, monitor) as path:
            return shard_file.opened(spec, shard, np.asarray(np.memmap(path, np.uint8, "r")))


@contextmanager
def _deleting(path: Path) -> Iterator[None]:
    """What cannot be deleted is given up, since trying again would not help."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        logger.warning("mgknn: cannot delete %s: %s", path, error)
