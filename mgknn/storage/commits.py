"""A log's ``versions/<serial>.json``, as docs/format.md specifies it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.storage import parts, records
from mgknn.storage.folder import Folder
from mgknn.storage.shardfiles import Blob, SparseFile, npy_pieces, using, worth_retrying
from mgknn.storage.versions import Deletions, Segment, Version

FORMAT = "mgknn-version"
#: A log's subfolders: of manifests, and of the files that those name.
VERSIONS, FILES = "versions", "files"
#: Longer lists get a file, so that a commit need not repeat them.
MOST_SHARDS_INLINE, MOST_POSITIONS_INLINE = 4, 128

_NAME = re.compile(r"[0-9]{12}\.json")


def path(log: str, serial: int) -> str:
    return f"{log}/{VERSIONS}/{serial:012}.json"


def serials(names: Iterable[str]) -> set[int]:
    return {int(name[:12]) for name in names if _NAME.fullmatch(name)}


@dataclass(frozen=True, eq=False)
class Entry:
    """A segment or a run of deletions, as manifests list it."""

    key: Hashable
    listed: dict[str, Any]
    #: Every file that it needs.
    paths: frozenset[str]


def items(version: Version) -> list[Segment | Deletions]:
    return [*version.segments, *version.deleted]


def key(item: Segment | Deletions) -> Hashable:
    if isinstance(item, Deletions):
        return item.name
    return item.name, *(shard.files[0].path for shard in item.shards[:1] + item.shards[-1:])


def _entry(item: Segment | Deletions, listed: dict[str, Any]) -> Entry:
    shards = item.shards if isinstance(item, Segment) else ()
    paths = {blob.path for shard in shards for blob in shard.blobs}
    paths |= {listed["file"]["path"]} if "file" in listed else set()
    return Entry(key(item), listed, frozenset(paths))


def new_entry(
    item: Segment | Deletions, layouts: records.Layouts, stem: Callable[[], str]
) -> tuple[Entry, dict[str, tuple[Any, ...]]]:
    """With the content of the file that must be written for it, if any, by its path."""
    listed: dict[str, Any] = {"name": item.name}
    files: dict[str, tuple[Any, ...]] = {}
    if isinstance(item, Deletions):
        listed["rows"] = len(item.positions)
        if len(item.positions) <= MOST_POSITIONS_INLINE:
            listed["positions"] = item.positions.tolist()
        else:
            files[f"{stem()}.deleted.npy"] = npy_pieces(item.positions.astype(np.int64, copy=False))
    else:
        # What could not be read back must never be committed.
        parts.spans(item)
        if any((s.files[0].shape[1:], s.files[0].dtype) != layouts["rows"] for s in item.shards):
            raise ValueError(f"Segment {item.name} has rows of another width or type.")
        if any(isinstance(s.files[0], SparseFile) != layouts.sparse for s in item.shards):
            raise ValueError(f"Segment {item.name} and its index are not both sparse.")
        sizes = {"start": item.start, "stop": item.stop, "rows": item.n_rows, "bytes": item.nbytes}
        listed |= {name: int(size) for name, size in sizes.items()}
        shards = records.shard_entries(item.shards, [*layouts])
        if len(shards) <= MOST_SHARDS_INLINE:
            listed["shards"] = shards
        else:
            files[f"{stem()}.shards.json"] = (records.canonical(shards),)
    for name, pieces in files.items():
        listed["file"] = records.blob_entry(Blob.of(name, *pieces))
    return _entry(item, listed), files


def render(version: Version, entries: list[Entry]) -> bytes:
    """`entries` are those of its `items`."""
    listed, n_segments = [entry.listed for entry in entries], len(version.segments)
    body = {
        "format": FORMAT,
        "version": records.VERSION,
        "number": int(version.number),
        "serial": int(version.serial),
        "stamp": version.stamp,
        "positions": int(version.n_positions),
        "schema": records.schema_entry(version.schema),
        "segments": listed[:n_segments],
        "deleted": listed[n_segments:],
        "written": version.written,
        "receipts": dict(version.receipts),
        "forgotten": int(version.forgotten),
    }
    return records.sealed(body)


def read(
    folder: Folder, log: str, serial: int, layouts: records.Layouts
) -> tuple[Version, list[Entry]]:
    """Raises `Missing` if the manifest is, and `Vanished` for a file that it names."""
    with worth_retrying(), records.parsing(folder.show(name := path(log, serial))):
        if folder.leads_outside(name):
            raise records.Unusable("is a link to a file outside the index's folder.")
        body = records.verified(folder.read(name), FORMAT)
        version = Version(
            records.count(body["number"]),
            records.count(body["serial"]),
            str(body["stamp"]),
            records.count(body["positions"]),
            records.schema(body["schema"]),
            tuple(_segment(folder, listed, layouts) for listed in body["segments"]),
            tuple(_deletions(folder, listed) for listed in body["deleted"]),
            records.moment(body["written"]),
            {token: (int(a), int(b), int(c)) for token, (a, b, c) in body["receipts"].items()},
            int(body["forgotten"]),
        )
        edges = [edge for each in version.segments for edge in (each.start, each.stop)]
        if version.serial != serial or sorted(edges := [*edges, version.n_positions]) != edges:
            raise ValueError("its serial or its positions are out of order")
        parts.flattened(version)
        return version, [*map(_entry, items(version), body["segments"] + body["deleted"])]


def _segment(folder: Folder, listed: dict[str, Any], layouts: records.Layouts) -> Segment:
    if "file" in listed:
        with using(folder, (blob := records.blob(listed["file"])).path):
            shards = json.loads(blob.fetch(folder))
    else:
        shards = listed["shards"]
    start, stop, n_rows, size = (
        records.count(listed[k]) for k in ("start", "stop", "rows", "bytes")
    )
    found = records.shards(folder, shards, layouts)
    return Segment(str(listed["name"]), start, stop, n_rows, size, found)


def _deletions(folder: Folder, listed: dict[str, Any]) -> Deletions:
    if "file" in listed:
        positions = records.file(listed["file"], listed["rows"], (), np.dtype(np.int64)).read(
            folder
        )
    else:
        positions = np.array([*map(records.count, listed["positions"])], np.int64)
    if not (len(positions) and (positions[1:] > positions[:-1]).all()):
        raise ValueError("its deleted positions do not ascend")
    return Deletions(str(listed["name"]), positions)
