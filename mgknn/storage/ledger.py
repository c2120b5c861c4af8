"""What a writer knows of its log's files, so that it can tell which to delete without looking."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from mgknn.storage.commits import Entry


def draft_prefix(path: str) -> str:
    """A log's files begin with their epoch and their draft, each with a hyphen after it."""
    return "-".join([*path.rpartition("/")[2].split("-")[:2], ""])


@dataclass
class Ledger:
    """It touches no file, and its owner keeps it under a lock."""

    #: The latest serial that is known to be committed.
    newest: int = -1
    #: The files that are to go once nothing needs them.
    files: set[str] = field(default_factory=set)
    #: The same for manifests.
    serials: set[int] = field(default_factory=set)
    #: What the manifests list that were written or read here.
    listed: dict[int, list[Entry]] = field(default_factory=dict)
    #: The entries whose files are all written, by their keys.
    stored: dict[Hashable, Entry] = field(default_factory=dict)
    #: The serials and entries of commits that are under way, or that failed and may yet land.
    attempts: list[tuple[int, list[Entry]]] = field(default_factory=list)
    #: By prefix, the drafts in use, and whether a commit has named a file of theirs.
    drafts: dict[str, bool] = field(default_factory=dict)
    #: The prefixes of released drafts whose files only a listing can tell.
    abandoned: set[str] = field(default_factory=set)

    def add(self, entry: Entry) -> None:
        self.files |= entry.paths
        for prefix in self.drafts.keys() & map(draft_prefix, entry.paths):
            self.drafts[prefix] = True

    def found(self, serial: int, entries: list[Entry]) -> None:
        """This manifest exists."""
        self.listed[serial] = entries
        self.serials.add(serial)
        for entry in entries:
            if self.stored.get(entry.key) is not entry:
                self.files |= entry.paths
                self.stored[entry.key] = entry

    def committed(self, serial: int, entries: list[Entry]) -> None:
        self.found(serial, entries)
        self.newest = max(self.newest, serial)
        self.attempts = [attempt for attempt in self.attempts if attempt[0] > serial]

    def release(self, prefix: str) -> None:
        if not self.drafts.pop(prefix, True):
            self.abandoned.add(prefix)

    def garbage(self, kept: set[int], also: Iterable[str]) -> tuple[list[int], list[str]]:
        """The manifests and the files that no kept, later or doubtful version needs."""
        least = min(max(kept), self.newest)
        serials = {serial for serial in self.serials - kept if serial < least}
        self.listed = {
            serial: each for serial, each in self.listed.items() if serial not in serials
        }
        live = set[Entry]().union(*self.listed.values(), *(each for _, each in self.attempts))
        self.stored = {key: entry for key, entry in self.stored.items() if entry in live}
        unused = self.files.difference(also, *(entry.paths for entry in live))
        return sorted(serials), sorted(p for p in unused if draft_prefix(p) not in self.drafts)
