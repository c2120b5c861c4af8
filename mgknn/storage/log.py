"""The log of a folder that is open for writing: immutable files, and a manifest for each commit."""

from __future__ import annotations

import logging
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mgknn.storage import commits, manifest, opening, parts, replacing
from mgknn.storage.commits import FILES, VERSIONS, Entry
from mgknn.storage.contents import Contents, Header
from mgknn.storage.draft import Draft
from mgknn.storage.epochs import Epoch, Ousted, ousted
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder
from mgknn.storage.ledger import Ledger, draft_prefix
from mgknn.storage.manifest import Manifest
from mgknn.storage.shardfiles import Vanished, using
from mgknn.storage.versions import Segment, Version, new_name

logger = logging.getLogger("mgknn")

#: A long sweep looks at its epoch again after this many files.
_BETWEEN_CHECKS = 64


class FolderLog:
    """For the one writer of an index. One thread commits, while another may sweep."""

    folder: Folder
    #: The newest version when the folder was opened, and its header.
    head: Version
    header: Header

    @classmethod
    def create(cls, folder: Folder, header: Header, owner: str) -> FolderLog:
        """An empty index. Raises `FileExistsError` if the folder holds one, or other files."""
        return cls(*opening.new(folder, header, owner))

    @classmethod
    def open(cls, folder: Folder, owner: str, *, resuming: bool = False) -> FolderLog:
        """Oust whoever has the folder; but if `resuming`, only an earlier writer of `owner`'s."""
        return cls(*opening.existing(folder, owner, resuming))

    def __init__(self, epoch: Epoch, found: Manifest) -> None:
        self.folder, self._epoch, self._manifest, self._log = epoch.folder, epoch, found, found.log
        self._ledger, self._lock, self._sweeping = Ledger(), threading.Lock(), threading.Lock()
        self._is_ousted = self._has_listed = False
        self._complaint = ""
        if any(self.folder.leads_outside(f"{self._log}/{each}") for each in (VERSIONS, FILES)):
            raise ValueError(f"{self.folder.show(self._log)} has a link that leaves the folder.")
        with replacing.explaining(epoch.check):
            for subfolder in VERSIONS, FILES:
                self.folder.make(f"{self._log}/{subfolder}")
            if found.saved:
                self._create(opening.first_version(found.saved))
                self._manifest = opening.point_to_log(epoch, found)
        self.head = self._fence()
        self.header = self._manifest.header_at(self.head)

    def _fence(self) -> Version:
        """Commit a version that changes nothing. No earlier writer can commit after that."""
        failed, taken = None, 0
        while True:
            try:
                # A listing can be out of date.
                last = self.read(serial := max(taken, manifest.highest(self.folder, self._log)))
            except Vanished:  # The last writer may be sweeping still.
                self._check()
                if failed == (failed := serial):
                    raise
                continue
            # After the reading, so that `last` is no later writer's.
            self._check()
            version = replace(last, serial=last.serial + 1, stamp=new_name())
            if self.commit(version) == version.stamp:
                return version
            taken = version.serial

    def _check(self) -> None:
        """The manifest too, as a store may finish an earlier save's copy of its own at any time."""
        if not self._is_ousted:
            with suppress(Missing):
                named = self._log.encode()
                if self._epoch.is_latest() and named in self.folder.read(manifest.NAME):
                    return
        self._is_ousted = True
        raise ousted(self.folder)

    def _prefix(self) -> str:
        return f"{self._epoch.number}-{uuid.uuid4().hex[:12]}-"

    def draft(self) -> Draft:
        """For a new segment's files, which no sweep deletes until it is released."""
        draft = Draft(self._epoch, f"{self._log}/{FILES}", ("rows",), self._prefix())
        with self._lock:
            self._ledger.drafts[draft.prefix] = False
        return draft

    def release(self, draft: Draft) -> None:
        with self._lock:
            self._ledger.release(draft.prefix)

    def commit(self, version: Version) -> str:
        """Returns the stamp of the version that holds its serial: its own, or that of an earlier
        attempt whose reply was lost. After an `OSError` it may have landed, or may yet."""
        if self._is_ousted:
            raise ousted(self.folder)
        with replacing.explaining(self._check):
            stamp, entries = version.stamp, self._create(version)
            if entries is None:
                try:
                    holder, entries = self._read(version.serial)
                except Vanished as error:
                    self._check()
                    raise OSError(str(error)) from None
                stamp = holder.stamp
        # Only this tells an ousted writer whose serial has been swept away.
        self._check()
        with self._lock:
            self._ledger.committed(version.serial, entries)
        return stamp

    def _create(self, version: Version) -> list[Entry] | None:
        """None if its serial is taken."""
        entries: list[Entry] = []
        files: dict[str, tuple[Any, ...]] = {}
        with self._lock:
            for item in commits.items(version):
                if not (entry := self._ledger.stored.get(commits.key(item))):
                    entry, content = commits.new_entry(item, self._manifest.layouts, self._stem)
                    self._ledger.add(entry)
                    files |= content
                entries.append(entry)
            self._ledger.attempts.append((version.serial, entries))
        for path, pieces in files.items():
            self.folder.write(path, *pieces)
        if files:
            self.folder.flush(f"{self._log}/{FILES}")
        name, text = commits.path(self._log, version.serial), commits.render(version, entries)
        scratch = f"{self._log}/{VERSIONS}/{self._prefix()}pending"
        return entries if self.folder.write_new(name, text, scratch) else None

    def _stem(self) -> str:
        return f"{self._log}/{FILES}/{self._prefix()}list"

    def _read(self, serial: int) -> tuple[Version, list[Entry]]:
        return commits.read(self.folder, self._log, serial, self._manifest.layouts)

    def read(self, serial: int) -> Version:
        """Raises `Vanished` if it has been swept."""
        try:
            version, entries = self._read(serial)
        except Missing:
            with using(self.folder, commits.path(self._log, serial)):
                raise
        with self._lock:
            self._ledger.found(serial, entries)
        return version

    def contents(self, segment: Segment, schema: Any) -> Contents:
        """Its rows as they are stored, the deleted ones too."""
        n_positions = segment.stop if parts.has_gaps(segment) else None
        known = replace(
            self.header.described, sizes=(segment.n_rows,), schema=schema, n_positions=n_positions
        )
        header = replace(self.header, described=known, lazy=False)
        return Contents(self.folder.url, header, parts.as_stored(segment, schema))

    def sweep(self, kept: Iterable[Version]) -> None:
        """Delete what none of `kept`, no later version and no draft needs. Failures are logged."""
        versions = {version.serial: version for version in kept}
        # What the versions before the head need is not known here.
        if self._is_ousted or max(versions, default=-1) < self.head.serial:
            return
        try:
            with self._sweeping:
                self._look()
                self._delete(*self._garbage(versions))
            self._complaint = ""
        except Ousted:
            pass
        except (OSError, ValueError) as error:
            if self._complaint != (complaint := str(error)):
                logger.warning(
                    "mgknn: left unused files in %s for later. %s", self.folder.url, error
                )
            self._complaint = complaint

    def _look(self) -> None:
        """List the files that no commit has told of."""
        folder, log, ledger = self.folder, self._log, self._ledger
        with self._lock:
            abandoned = set(ledger.abandoned)
        if self._has_listed and not abandoned:
            return
        paths = [f"{log}/{FILES}/{name}" for name in folder.listing(f"{log}/{FILES}")]
        found, serials = {path for path in paths if draft_prefix(path) in abandoned}, set[int]()
        if not self._has_listed:
            serials = commits.serials(names := folder.listing(f"{log}/{VERSIONS}"))
            paths += [f"{log}/{VERSIONS}/{name}" for name in names if name.endswith("pending")]
            found |= {p for p in paths if not draft_prefix(p).startswith(f"{self._epoch.number}-")}
            for base in filter(manifest.SUBFOLDER.fullmatch, self._manifest.body["base"]):
                found |= {f"{base}/{name}" for name in folder.tree(base) if base != log}
        with self._lock:
            ledger.files |= found
            ledger.serials |= serials
            ledger.abandoned -= abandoned
        self._has_listed = True

    def _garbage(self, kept: dict[int, Version]) -> tuple[list[int], list[str]]:
        unknown: list[Segment] = []
        for serial, version in kept.items():
            if serial not in self._ledger.listed:
                unknown += version.segments
                if serial < self.head.serial and serial in self._ledger.serials:
                    with suppress(Vanished):
                        self.read(serial)
        also = [blob.path for each in unknown for shard in each.shards for blob in shard.blobs]
        with self._lock:
            return self._ledger.garbage({*kept}, also)

    def _delete(self, serials: list[int], files: list[str]) -> None:
        """These were chosen before the first check, so no later epoch made or needs them."""
        work = {commits.path(self._log, serial): serial for serial in serials} | dict.fromkeys(
            files
        )
        failure = None
        for number, (path, serial) in enumerate(work.items()):
            if not number % _BETWEEN_CHECKS:
                self._check()
            try:
                if serial is not None or self._is_data(path):
                    self.folder.remove(path)
            except TimeoutError:  # Each of the others would take as long.
                raise
            except OSError as error:
                failure = failure or error
                continue
            with self._lock:
                self._ledger.files.discard(path)
                self._ledger.serials -= {serial}
        for base in {path.partition("/")[0] for path in files if self._is_data(path)} - {self._log}:
            self.folder.remove_empty(base)
        if failure:
            raise failure

    def _is_data(self, path: str) -> bool:
        """A manifest can name any file in the folder, but only ours are deleted."""
        subfolder, _, name = path.rpartition("/")
        if path.startswith(f"{self._log}/"):
            return subfolder == f"{self._log}/{FILES}" or name.endswith("pending")
        is_base = subfolder in self._manifest.body["base"] and manifest.SUBFOLDER.fullmatch(
            subfolder
        )
        return bool(is_base) and not self.folder.leads_outside(subfolder)
