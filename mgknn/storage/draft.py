"""Rows being written, by a save or for a new segment. They count once a manifest names them."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from mgknn.arrays import to_host
from mgknn.errors import Refusal
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.storage import manifest, replacing
from mgknn.storage.contents import Contents, Header, regrouped
from mgknn.storage.epochs import Epoch
from mgknn.storage.folder import Folder
from mgknn.storage.overlap import overlapped
from mgknn.storage.shardfiles import SavedShard

logger = logging.getLogger("mgknn")


@dataclass(frozen=True)
class Draft:
    """It may go on for as long as its epoch is the folder's latest."""

    epoch: Epoch
    subfolder: str
    columns: tuple[str, ...]
    #: What its files' names begin with, in a log. A save has the subfolder to itself.
    prefix: str = ""

    @property
    def folder(self) -> Folder:
        return self.epoch.folder

    def write(self, blocks: Iterable[Block], start: int, monitor: Monitor) -> list[SavedShard]:
        """Write successive rows, from any process. No two calls write to one file, so a worker
        that froze and was given up on can do no harm when it wakes."""
        attempt = uuid.uuid4().hex[:8]

        def each_job(at: int) -> Iterator[Callable[[], SavedShard]]:
            for block in regrouped(blocks):
                # A GPU's current stream belongs to this thread.
                yield partial(self._write_shard, block.map(to_host), f"{at:012}-{attempt}")
                at += len(block)

        if len(first := [*islice(jobs := each_job(start), 2)]) == 1:
            monitor.step()
            with monitor.slow_step():  # The folder may be far away.
                return [first[0]()]
        # Popped, so that their rows are freed once they are written.
        return list(overlapped(chain((first.pop(0) for _ in range(len(first))), jobs), monitor))

    def _write_shard(self, block: Block, name: str) -> SavedShard:
        self.check()
        with replacing.explaining(self.check):
            stem = f"{self.subfolder}/{self.prefix}{name}"
            return SavedShard.write(self.folder, stem, self.columns, block)

    def check(self) -> None:
        if self.prefix:
            self.epoch.check()
        elif not self.epoch.is_latest():
            raise Refusal(
                f"The save to {self.folder.url} cannot go on: either a later save to it has begun, "
                "or a writer has opened it, or the client and the workers do not share that folder."
            )


def save(folder: Folder, header: Header, fill: Callable[[Draft], Sequence[SavedShard]]) -> Contents:
    """`fill` writes every row. Whatever goes wrong, the earlier version or this one is whole."""
    description = manifest.describe(header)
    subfolders, others = replacing.look(folder)
    if others and not subfolders and not manifest.is_index(folder):
        raise FileExistsError(
            f"{folder.url} holds other files, such as {min(others)}. Save to a new or empty "
            "folder, or over a saved index."
        )
    epoch = Epoch.take(folder, "save")
    draft = Draft(epoch, replacing.new_subfolder(), tuple(description["columns"]))
    earlier = replacing.earlier_subfolders(folder, draft.check)
    replacing.sweep(folder, earlier, spare_committing=True)
    shards: Sequence[SavedShard] = ()
    saved: manifest.Manifest

    def render() -> bytes:
        nonlocal shards, saved
        text = manifest.render(description, shards := fill(draft), uuid.uuid4().hex)
        saved = manifest.parse(folder, text)  # What cannot be read must not replace anything.
        return text

    replacing.replace_manifest(folder, draft.subfolder, draft.check, render)
    if failures := _tidy(draft, shards) + replacing.sweep(folder, earlier):
        logger.warning("mgknn: saved, but left unused files for the next save. %s", failures[0])
    assert saved.saved
    return saved.contents(folder, saved.saved)


def _tidy(draft: Draft, shards: Sequence[SavedShard]) -> list[OSError]:
    """Delete the files of attempts that were given up on. Returns what failed."""
    used = {blob.path for shard in shards for blob in shard.blobs}
    try:
        for name in draft.folder.tree(draft.subfolder):
            if (path := f"{draft.subfolder}/{name}") not in used:
                draft.folder.remove(path)
    except OSError as error:
        return [error]
    return []
