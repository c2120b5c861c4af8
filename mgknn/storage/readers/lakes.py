"""Folders in which a log says which files count: Delta, Hudi, Iceberg and Spark's streams."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import takewhile
from urllib.parse import unquote

from mgknn.storage.folder import Folder
from mgknn.storage.readers.table import reading

#: Formats whose folders keep the files of deleted and replaced rows: the subfolder that marks each,
#: and how the name of a file in it ends.
_VERSIONED = {
    "Delta": ("_delta_log", ""),
    "Hudi": (".hoodie", ""),
    "Iceberg": ("metadata", ".metadata.json"),
}
_STREAM = "_spark_metadata"
MARKERS = {**{folder: kind for kind, (folder, _) in _VERSIONED.items()}, _STREAM: "Spark"}


def markers_around(url: str, itself: bool) -> Iterator[str]:
    """The files that would mark a table, if the folder is one of its partitions, or is `itself`
    the table."""
    folders = [url] * itself
    while re.search("[^/]/(data|[^/]+=[^/]*)$", url):
        folders.append(url := url.rpartition("/")[0])
    for url in folders:
        for marker, kind in MARKERS.items():
            try:
                yield from (f"{url}/{marker}/{name}" for name in Folder(url).names(marker))
            except OSError as error:
                raise OSError(f"Cannot tell whether {url} is a {kind} table: {error}") from None


def check_unversioned(url: str, markers: Iterable[str]) -> None:
    for marker in markers:
        for kind, (folder, ending) in _VERSIONED.items():
            # What is above the data counts only where `markers_around` has looked.
            above, marked, _ = marker.rpartition(f"/{folder}/")
            if marked and marker.endswith(ending) and not url.startswith(f"{above}/{folder}/"):
                raise ValueError(
                    f"{url} holds files of a table in {kind} format, which may have deleted rows "
                    "too. Export it as plain Parquet first."
                )


def committed(files: set[str], markers: Iterable[str], whole: str | None) -> set[str]:
    """Without the files that a Spark stream wrote and never committed, whose rows it wrote again.

    Under the folder `whole`, every committed file must be there.
    """
    logs: dict[str, dict[int, str]] = {}
    for marker in markers:
        root, marked, name = marker.rpartition(f"/{_STREAM}/")
        if marked:
            batches = logs.setdefault(root, {})
            if found := re.fullmatch(r"([0-9]+)(\.compact)?", name):
                batches[int(found[1])] = marker
    for root, batches in logs.items():
        # A compacted log includes those before it.
        first = max((n for n, url in batches.items() if url.endswith(".compact")), default=0)
        paths = (path for n, log in batches.items() if n >= first for path in _listed(log))
        listed = {_under(root, path) for path in paths}
        for url in sorted(listed - files):
            if whole and url.startswith(f"{whole}/"):
                raise ValueError(f"{url} is missing, though {root}/{_STREAM} lists it.")
        if stray := {url for url in files - listed if url.startswith(f"{root}/")}:
            warnings.warn(
                f"{root}/{_STREAM} does not list {len(stray)} of the files, such as {min(stray)}. "
                "They are left out, as in Spark.",
                stacklevel=1,
            )
            files = files - stray
    return files


def _listed(log: str) -> list[str]:
    with reading(log):
        version, *entries = Folder(log).read("").splitlines()
        if version != b"v1":
            raise ValueError("it is not a log of Spark's version 1.")
        return [unquote(e["path"]) for e in map(json.loads, entries) if e["action"] == "add"]


def _under(root: str, path: str) -> str:
    """The stream's folder may have been moved, so only the partitions and the name count."""
    *folders, name = path.split("/")
    partitions = [*takewhile(lambda folder: "=" in folder, reversed(folders))][::-1]
    # The folder's own name may look like a partition's.
    own = root.split("/")
    shared = max(n for n in range(len(partitions) + 1) if partitions[:n] == own[len(own) - n :])
    return "/".join([root, *partitions[shared:], name])
