"""Which files of a folder hold its Parquet data. None is left out in silence."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from mgknn.storage.folder import locate, within

#: Formats whose folders keep the files of deleted and replaced rows, by a file that marks each.
_VERSIONED = {
    "Delta": r"_delta_log/",
    "Hudi": r"\.hoodie/",
    "Iceberg": r"metadata/[^/]*\.metadata\.json$",
}


def files_in(url: str) -> list[str]:
    """A file, or a folder's files at any depth, in the order that has part.2 before part.10."""
    files, root = locate(url)
    if not files.isdir(root):
        return [url]
    found = files.find(root) if "://" in url else _walk(root, root)
    inside = [path[len(root) :].lstrip("/") for path in found]
    for kind, marker in _VERSIONED.items():
        if any(re.match(marker, name) for name in inside):
            raise ValueError(
                f"{url} is a table in {kind} format, whose files may hold deleted rows too. "
                "Export it as plain Parquet first."
            )
    names = [name for name in inside if not _is_hidden(name)]
    # Some writers give their files no suffix.
    names = [name for name in names if name.lower().endswith((".parquet", ".parq", ".pq"))] or names
    if not names:
        raise ValueError(f"{url} has no Parquet files.")
    return [f"{url}/{name}" for name in sorted(names, key=lambda name: (_natural(name), name))]


def _walk(folder: str, root: str) -> Iterator[str]:
    """fsspec would pass over a folder that is unreadable or a link, and so lose its rows."""
    hidden = _is_hidden(folder[len(root) :])
    try:
        entries = list(os.scandir(folder))
    except OSError:
        if hidden or folder.endswith("/lost+found"):
            return
        raise
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, root)
        elif not entry.is_dir():
            yield entry.path
        elif not (hidden or _is_hidden(entry.name) or within(os.path.realpath(entry), root)):
            # Following it would number the rows otherwise than dask.dataframe does.
            raise ValueError(
                f"{entry.path} is a link to a folder, whose rows would be left out. Link its "
                "files one by one, or remove it."
            )


def _is_hidden(name: str) -> bool:
    """Such as _SUCCESS, _metadata and .crc files."""
    return any(part.startswith((".", "_")) for part in name.split("/"))


def _natural(name: str) -> list[Any]:
    return [int(s) if i % 2 else s for i, s in enumerate(re.split("([0-9]+)", name))]
