"""Which files of a folder hold its Parquet data. None is left out in silence."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from mgknn.storage.folder import Folder, within

#: Formats whose folders keep the files of deleted and replaced rows: the subfolder that marks each,
#: and how the name of a file in it ends.
_VERSIONED = {
    "Delta": ("_delta_log", ""),
    "Hudi": (".hoodie", ""),
    "Iceberg": ("metadata", ".metadata.json"),
}
_NAMED = re.compile(r"\.(parquet|parq|pq)(\.(gz|gzip|snappy|zstd?|br|brotli|lz4))?$", re.IGNORECASE)


def files_in(url: str) -> list[str]:
    """A file, or a folder's files at any depth, in the order that has part.2 before part.10."""
    if not (folder := Folder(url)).has_folder():
        return [url]
    if folder.is_local:
        inside = [path[len(url) :].lstrip("/") for path in _walk(url, url)]
    else:
        inside = folder.tree()
    _check_unversioned(url, [*inside, *_markers_above(url)])
    visible = {name for name in inside if not _is_hidden(name)}
    # Some writers give their files no suffix.
    names = set(filter(_NAMED.search, visible)) or visible
    if not names:
        raise ValueError(f"{url} has no Parquet files.")
    for name in sorted(visible - names):
        if is_parquet(f"{url}/{name}"):
            raise ValueError(
                f"{url}/{name} is a Parquet file too, but is not named as the others are. End its "
                "name in .parquet to include it, or begin it with _ to leave it out."
            )
    return [f"{url}/{name}" for name in sorted(names, key=lambda name: (_natural(name), name))]


def is_parquet(url: str) -> bool:
    if not Folder(url).has():
        return False
    with Folder(url).open() as file:
        return bool(file.read(4) == b"PAR1")


def _check_unversioned(url: str, names: list[str]) -> None:
    for kind, (folder, ending) in _VERSIONED.items():
        for name in names:
            above, marked, _ = f"/{name}".partition(f"/{folder}/")
            if marked and name.endswith(ending) and not _is_hidden(above):
                raise ValueError(
                    f"{url} holds files of a table in {kind} format, which may have deleted rows "
                    "too. Export it as plain Parquet first."
                )


def _markers_above(url: str) -> Iterator[str]:
    """The files that would mark a table, if `url` is one of its partitions."""
    while re.search("[^/]/(data|[^/]+=[^/]*)$", url):
        url = url.rpartition("/")[0]
        for kind, (folder, _) in _VERSIONED.items():
            try:
                yield from (f"{folder}/{name}" for name in Folder(url).names(folder))
            except OSError as error:
                raise OSError(f"Cannot tell whether {url} is a {kind} table: {error}") from None


def _walk(folder: str, root: str) -> Iterator[str]:
    """fsspec would pass over a folder that is unreadable or a link, and so lose its rows."""
    hidden = _is_hidden(folder[len(root) :])
    try:
        entries = list(os.scandir(folder))
    except OSError:
        name = os.path.basename(folder)
        marks_table = any(name == marker for marker, _ in _VERSIONED.values())
        if (hidden and not marks_table) or name == "lost+found":
            return
        raise
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, root)
        elif not entry.is_dir():
            yield entry.path
        elif not (hidden or _is_hidden(entry.name) or within(os.path.realpath(entry), root)):
            raise ValueError(
                f"{entry.path} is a link to a folder, whose rows would be left out. Link its "
                "files one by one, or remove it."
            )


def _is_hidden(name: str) -> bool:
    """Such as _SUCCESS, _metadata and .crc files."""
    return any(part.startswith((".", "_")) for part in name.split("/"))


def _natural(name: str) -> list[Any]:
    return [int(s) if i % 2 else s for i, s in enumerate(re.split("([0-9]+)", name))]
