"""Where the indexes run: in this process, or on a cluster. Every method may block."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass

import mgknn
from mgknn.http.collections.catalog import Record
from mgknn.index import Index, publishing
from mgknn.storage.folder import Folder


@dataclass(frozen=True)
class Here:
    folder: Folder
    device: str

    def open(self, record: Record) -> Index:
        index: Index = mgknn.load(self.folder.show(record.place), writable=True, device=self.device)
        return index

    def withdraw(self, record: Record) -> None:
        """Nothing is left of an index here once it is closed."""

    def published(self) -> list[str]:
        return []


@dataclass(frozen=True)
class OnCluster:
    folder: Folder
    device: str
    scheduler: str
    timeout: float

    def open(self, record: Record) -> Index:
        name, path = published_name(record, self.folder), self.folder.show(record.place)
        publishing.serve_folder(
            name, path, client=self.scheduler, device=self.device, timeout=self.timeout
        )
        index: Index = self.attach(name)
        return index

    def attach(self, name: str) -> Index:
        """It may also be an estimator."""
        index: Index = mgknn.attach(name, client=self.scheduler, timeout=self.timeout)
        return index

    def withdraw(self, record: Record) -> None:
        with suppress(ValueError):  # Another process was first.
            mgknn.unpublish(published_name(record, self.folder), client=self.scheduler)

    def published(self) -> list[str]:
        return mgknn.published(client=self.scheduler)


def published_name(target: Record | str, folder: Folder) -> str:
    """A collection's has colons, so that no server takes it for a collection by that name.

    It differs for a copy of the folder, which may be served on the same cluster.
    """
    if isinstance(target, str):
        return target
    digest = hashlib.sha256(folder.show(target.place).encode(errors="replace")).hexdigest()
    return f"http:{target.name}:{digest[:32]}"
