"""A save under way. Its files go in a new subfolder, and count once the manifest is replaced."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mgknn.errors import Refusal
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.storage import contents, manifest
from mgknn.storage.contents import Contents, Header
from mgknn.storage.folder import Folder
from mgknn.storage.shardfiles import File, SavedShard

#: A draft may go on for as long as its subfolder has this file.
_MARKER = "unfinished"


@dataclass(frozen=True)
class Draft:
    folder: Folder
    subfolder: str
    columns: tuple[str, ...]

    def write(self, blocks: Iterable[Block], start: int, monitor: Monitor) -> list[SavedShard]:
        """Write successive rows, from any process. No two calls write to one file, so a worker
        that froze and was given up on can do no harm when it wakes."""
        shards, attempt = [], uuid.uuid4().hex[:8]
        for block in _regrouped(blocks):
            monitor.step()
            with monitor.slow_step():  # The disk may be far away.
                self._check_wanted()
                paths = [f"{self.subfolder}/{start:012}-{attempt}.{c}.npy" for c in self.columns]
                pairs = zip(paths, block.arrays, strict=True)
                files = tuple(File.write(self.folder, path, array) for path, array in pairs)
            shards.append(SavedShard(self.folder, files))
            start += len(block)
        return shards

    def _check_wanted(self) -> None:
        if not self.folder.has(f"{self.subfolder}/{_MARKER}"):
            raise Refusal(
                f"The save to {self.folder.url} cannot go on: either a later save to it has "
                "begun, or the client and the workers do not share that folder."
            )


def _regrouped(blocks: Iterable[Block]) -> Iterator[Block]:
    """The same rows, in blocks of `STEP_BYTES`."""
    waiting: list[Block] = []
    count = 0
    for block in blocks:
        size = max(1, contents.STEP_BYTES // sum(array[:1].nbytes for array in block.arrays))
        while len(block):
            waiting.append(block[: size - count])
            block, count = block[size - count :], count + len(waiting[-1])
            if count == size:
                yield Block.concatenate(waiting)
                waiting, count = [], 0
    if waiting:
        yield Block.concatenate(waiting)


def save(folder: Folder, header: Header, fill: Callable[[Draft], Sequence[SavedShard]]) -> Contents:
    """`fill` writes every row. Whatever goes wrong, an earlier version stays whole."""
    description = manifest.describe(header)
    earlier = _earlier_subfolders(folder)
    _sweep(folder, earlier)
    draft = Draft(folder, f"shards-{uuid.uuid4().hex[:16]}", tuple(description["columns"]))
    marker, pending = (f"{draft.subfolder}/{name}" for name in (_MARKER, manifest.NAME))
    try:
        folder.make(draft.subfolder)
        folder.write(marker, b"")
        shards = fill(draft)
        try:
            folder.write(pending, manifest.render(description, shards))
        finally:
            draft._check_wanted()
        folder.move(pending, manifest.NAME)
    except BaseException:
        _sweep(folder, {draft.subfolder})
        raise
    with suppress(OSError):
        present = {f"{draft.subfolder}/{name}" for name in folder.names(draft.subfolder)}
        for path in present - {file.path for shard in shards for file in shard.files}:
            folder.remove(path)
    _sweep(folder, earlier)
    return Contents(folder.url, header, tuple(shards))


def _earlier_subfolders(folder: Folder) -> set[str]:
    if folder.has(""):
        raise FileExistsError(f"{folder.url} is a file, but a saved index is a folder.")
    names = {name for name in folder.names() if name[0] != "." and name != "lost+found"}
    if names and not manifest.is_index(folder):
        raise FileExistsError(
            f"{folder.url} holds other files, such as {min(names)}. Save to a new or empty "
            "folder, or over a saved index."
        )
    return set(filter(manifest.SUBFOLDER.fullmatch, names))


def _is_needed(folder: Folder, subfolder: str, unfinished: bool) -> bool:
    """A damaged manifest could yet be mended, and may mean any finished subfolder."""
    try:
        return folder.has(manifest.NAME) and subfolder in str(
            json.loads(folder.read(manifest.NAME))
        )
    except ValueError:
        return not unfinished


def _sweep(folder: Folder, subfolders: set[str]) -> None:
    """Delete those that the manifest does not mention. What resists is left for the next save.

    A live draft writes its manifest, looks for its marker, then moves the manifest. Taking the two
    away in this order, before looking, leaves it either finished or unable to finish: no lock.
    """
    for name in subfolders:
        with suppress(OSError):
            if not folder.leads_outside(name):
                unfinished = folder.has(f"{name}/{_MARKER}")
                folder.remove(f"{name}/{_MARKER}")
                folder.remove(f"{name}/{manifest.NAME}")
                if not _is_needed(folder, name, unfinished):
                    _remove_subfolder(folder, name)


def _remove_subfolder(folder: Folder, name: str) -> None:
    """A writer that saw the marker may add files meanwhile, but only those of one more block."""
    for _ in range(5):
        with suppress(OSError):
            return folder.remove(name)
