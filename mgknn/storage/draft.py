"""A save under way. Its files go in a new subfolder, and count once the manifest is replaced."""

from __future__ import annotations

import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from mgknn.arrays import to_host
from mgknn.errors import Refusal
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.storage import manifest
from mgknn.storage.contents import Contents, Header, regrouped
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder
from mgknn.storage.overlap import overlapped
from mgknn.storage.shardfiles import File, SavedShard

logger = logging.getLogger("mgknn")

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
        attempt = uuid.uuid4().hex[:8]

        def jobs(at: int) -> Iterator[Callable[[], SavedShard]]:
            for block in regrouped(blocks):
                # A GPU's current stream belongs to this thread.
                yield partial(self._write_shard, block.map(to_host), f"{at:012}-{attempt}")
                at += len(block)

        return list(overlapped(jobs(start), monitor))

    def _write_shard(self, block: Block, stem: str) -> SavedShard:
        self._check_wanted()
        paths = [f"{self.subfolder}/{stem}.{column}.npy" for column in self.columns]
        with self._explaining():
            pairs = zip(paths, block.arrays, strict=True)
            return SavedShard(self.folder, tuple(File.write(self.folder, *pair) for pair in pairs))

    def _check_wanted(self) -> None:
        if not self.folder.has(f"{self.subfolder}/{_MARKER}"):
            raise Refusal(
                f"The save to {self.folder.url} cannot go on: either a later save to it has "
                "begun, or the client and the workers do not share that folder."
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Files that vanish under a draft are most likely another save's doing."""
        try:
            yield
        except Missing:
            self._check_wanted()
            raise


def save(folder: Folder, header: Header, fill: Callable[[Draft], Sequence[SavedShard]]) -> Contents:
    """`fill` writes every row. Whatever goes wrong, the earlier version or this one is whole."""
    description = manifest.describe(header)
    earlier = _earlier_subfolders(folder)
    _sweep(folder, earlier, spare_committing=True)
    draft = Draft(folder, f"shards-{uuid.uuid4().hex[:16]}", tuple(description["columns"]))
    pending, in_doubt = f"{draft.subfolder}/{manifest.NAME}", False
    try:
        folder.make(draft.subfolder)
        with draft._explaining():
            folder.write(f"{draft.subfolder}/{_MARKER}")
            earlier |= _stop_rivals(draft, earlier)
            shards = fill(draft)
            folder.write(pending, manifest.render(description, shards))
            draft._check_wanted()
            in_doubt = True
            folder.move(pending, manifest.NAME)
    except BaseException as error:
        # A store may carry out a request after the client has given up on it.
        if folder.is_local or not in_doubt or isinstance(error, Refusal):
            _sweep(folder, {draft.subfolder})
        raise
    if failures := _tidy(draft, shards) + _sweep(folder, earlier):
        logger.warning("mgknn: saved, but left unused files for the next save. %s", failures[0])
    return Contents(folder.url, header, tuple(shards))


def _earlier_subfolders(folder: Folder) -> set[str]:
    names = {name for name in folder.names() if name[:1] != "." and name != "lost+found"}
    if not names and folder.has():
        raise FileExistsError(f"{folder.url} is a file, but a saved index is a folder.")
    subfolders = set(filter(manifest.SUBFOLDER.fullmatch, names))
    if names and not subfolders and not manifest.is_index(folder):
        raise FileExistsError(
            f"{folder.url} holds other files, such as {min(names)}. Save to a new or empty "
            "folder, or over a saved index."
        )
    return subfolders


def _stop_rivals(draft: Draft, earlier: set[str]) -> set[str]:
    """Of two saves that begin together, at least one now sees the other. The greater name wins."""
    folder = draft.folder
    rivals = set(filter(manifest.SUBFOLDER.fullmatch, folder.names())) - earlier - {draft.subfolder}
    if rivals:
        draft._check_wanted()
        if max(rivals) > draft.subfolder:
            raise Refusal(f"The save to {folder.url} cannot go on: another save to it has begun.")
        _sweep(folder, rivals, spare_committing=True)
    return rivals


def _tidy(draft: Draft, shards: Sequence[SavedShard]) -> list[OSError]:
    """Delete the marker, and the files of attempts that were given up on. Returns what failed."""
    used = {file.path for shard in shards for file in shard.files}
    try:
        for name in draft.folder.tree(draft.subfolder):
            if (path := f"{draft.subfolder}/{name}") not in used:
                draft.folder.remove(path)
    except OSError as error:
        return [error]
    return []


def _is_needed(folder: Folder, subfolder: str, unfinished: bool) -> bool:
    """A damaged manifest could yet be mended, and may mean any finished subfolder."""
    try:
        return subfolder in str(json.loads(folder.read(manifest.NAME)))
    except Missing:
        return False
    except ValueError:
        return not unfinished


def _sweep(folder: Folder, subfolders: set[str], spare_committing: bool = False) -> list[OSError]:
    """Delete those that the manifest is known not to mention. Returns what failed.

    A live draft writes its manifest, looks for its marker, then moves the manifest. Taking the two
    away in this order, before looking, leaves it either finished or unable to finish: no lock.
    A store's copy can still be under way then, so `spare_committing` keeps such a draft's rows.
    """
    failures = []
    for name in sorted(subfolders):
        if folder.leads_outside(name):
            continue
        marker, pending = f"{name}/{_MARKER}", f"{name}/{manifest.NAME}"
        try:
            unfinished = folder.has(marker)
            folder.remove(marker)
            spared = spare_committing and not folder.is_local and folder.has(pending)
            folder.remove(pending)
            if not spared and not _is_needed(folder, name, unfinished):
                _remove_subfolder(folder, name)
        except TimeoutError as error:  # Each of the others would take as long.
            return [error]
        except OSError as error:
            failures.append(error)
    return failures


def _remove_subfolder(folder: Folder, name: str) -> None:
    """A writer that saw the marker may add files meanwhile, but only those of a few blocks."""
    for _ in range(8 * folder.is_local):
        with suppress(OSError):
            return folder.remove_folder(name)
    folder.remove_folder(name)
