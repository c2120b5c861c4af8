"""Which files of a folder or a glob hold its data. None is left out in silence."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from mgknn.storage.folder import Folder, within
from mgknn.storage.readers import formats, lakes

_WILDCARD = re.compile(r"[*?[]")
#: A folder that has one of these is a Zarr array or group.
_ZARR = "zarr.json", ".zarray", ".zgroup"


def files_in(url: str) -> dict[str, str | None]:
    """Each file's format, in the order that has part.2 before part.10.

    A path that exists is never a pattern.
    """
    if is_folder := Folder(url).has_folder():
        matches = [url]
    elif Folder(url).has():
        return {url: formats.format_of(url)}
    elif not (matches := _glob(url)):
        cause = (
            "matches no file" if _WILDCARD.search(url) else "does not exist, or is not a plain file"
        )
        raise FileNotFoundError(f"{url} {cause}.")
    folders = {each for each in matches if is_folder or Folder(each).has_folder()}
    files, stores, markers = set(matches) - folders, set[str](), list[str]()
    for parent in {file.rpartition("/")[0] for file in files}:
        markers += lakes.markers_around(parent, itself=True)
    for folder in folders:
        names = _names_in(folder)
        markers += lakes.markers_around(folder, itself=False)
        markers += [f"{folder}/{name}" for name in names if _is_marker(name)]
        for name in names:
            if store := _store_of(name, names):
                stores.add(f"{folder}/{store}".removesuffix("/."))
            elif not _is_hidden(name):
                files.add(f"{folder}/{name}")
    lakes.check_unversioned(url, markers)
    files = lakes.committed(files, markers, url if is_folder else None)
    kinds = {file: formats.format_of(file) for file in files} | dict.fromkeys(stores, formats.ZARR)
    return {file: kinds[file] for file in sorted(_data(url, kinds), key=lambda f: (_natural(f), f))}


def _data(url: str, kinds: dict[str, str | None]) -> set[str]:
    """The files of the one format that the data is in."""
    if not kinds:
        raise ValueError(f"{url} has no data files.")
    found = {kind for kind in kinds.values() if kind}
    found = {formats.PARQUET} & found or found - {*formats.NOTES} or found
    if len(found) > 1:
        raise ValueError(
            f"{url} has files of several formats: {', '.join(sorted(found))}. Choose one with a "
            f"pattern in quotes, such as '*{min(found)}'."
        )
    data = {file for file, kind in kinds.items() if kind in found} or set(kinds)
    others = sorted(kinds.keys() - data)
    for file in filter(formats.is_parquet, others):
        raise ValueError(
            f"{file} is a Parquet file too, but is not named as the others are. End its name in "
            ".parquet to include it, or begin it with _ to leave it out."
        )
    if formats.PARQUET in found:  # All that could be part of it has just been looked at.
        others = [file for file in others if kinds[file] not in (None, *formats.NOTES)]
    if others := [file for file in others if not re.search("/(README|LICENSE)[^/]*$", file)]:
        warnings.warn(
            f"Only the {min(found)} files of {url} are read. That leaves out {len(others)}, such "
            f"as {others[0]}.",
            stacklevel=1,
        )
    return data


def _glob(url: str) -> list[str]:
    """A folder that a link leads to again is taken once."""
    parts = url.split("/")
    if not (wild := [i for i, part in enumerate(parts) if _WILDCARD.search(part)]):
        return []
    matches = sorted(_matches("/".join(parts[: wild[0]]), parts[wild[0] :]), reverse=True)
    return [*{_identity(match): match for match in matches}.values()]


def _identity(url: str) -> str:
    if "://" in url or os.path.isdir(url):
        return url if "://" in url else os.path.realpath(url)
    return os.path.join(os.path.realpath(os.path.dirname(url)), os.path.basename(url))


def _matches(folder: str, parts: Sequence[str]) -> Iterator[str]:
    """fsspec's ``glob`` would take a folder that it cannot list for an empty one."""
    if not parts:
        yield folder
        return
    pattern, *rest = parts
    if pattern == "**":
        yield from _matches(folder, rest or ["*"])
        pattern, rest = "*", [*parts] if rest else []
    names = Folder(folder or "/").names()
    for name in {pattern} & names or names:
        shown = not _is_hidden(name) or pattern.startswith(name[0])
        if name == pattern or (shown and fnmatchcase(name, pattern)):
            yield from _matches(f"{folder}/{name}", rest)


def _names_in(url: str) -> set[str]:
    """Of a folder's files, at any depth."""
    if (folder := Folder(url)).is_local:
        return {path[len(url) :].lstrip("/") for path in _walk(url, url)}
    return set(folder.tree())


def _is_marker(name: str) -> bool:
    folders = name.split("/")[:-1]
    return any(
        f in lakes.MARKERS and not _is_hidden("/".join(folders[:i])) for i, f in enumerate(folders)
    )


def _store_of(name: str, names: set[str]) -> str | None:
    """The outermost Zarr store that a file is in."""
    parts = name.split("/")
    for depth in range(len(parts)):
        if any("/".join([*parts[:depth], marker]) in names for marker in _ZARR):
            store = "/".join(parts[:depth])
            return None if _is_hidden(store) else store or "."
    return None


def _walk(folder: str, root: str) -> Iterator[str]:
    """fsspec would pass over a folder that is unreadable or a link, and so lose its rows."""
    hidden = _is_hidden(folder[len(root) :])
    try:
        entries = list(os.scandir(folder))
    except OSError:
        name = os.path.basename(folder)
        if (hidden and name not in lakes.MARKERS) or name == "lost+found":
            return
        raise
    if hidden and not entries:  # A log with nothing in it still marks its table.
        yield f"{folder}/"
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
    """Such as _SUCCESS, _metadata and .crc files; but _day=1 is a partition."""
    return any(re.match(r"\.|_[^=]*$", part) for part in name.split("/"))


def _natural(name: str) -> list[Any]:
    return [int(s) if i % 2 else s for i, s in enumerate(re.split("([0-9]+)", name))]
