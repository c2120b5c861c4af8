"""What the format's JSON files share: checksums, and the entries for files, shards and schemas."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.errors import Refusal
from mgknn.storage import ids
from mgknn.storage.folder import Folder
from mgknn.storage.shardfiles import Blob, File, SavedShard, SparseFile

#: What is written; and the newest that is read, which only a manifest of sparse rows has.
VERSION, SPARSE_VERSION = 2, 3
UPGRADE = "Upgrade mgknn to open it."
#: By column, the shape and the type of one row.


class Layouts(dict[str, tuple[tuple[int, ...], np.dtype[Any]]]):
    """The shape and type of one row of each column."""

    #: Whether the rows may hold NaN.
    gaps = False
    sparse = False


_INSIDE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


class Unusable(Exception):
    """Completes a sentence whose subject is a manifest."""


@contextmanager
def parsing(url: str) -> Iterator[None]:
    """What is wrong with its content becomes a `ValueError` that names it."""
    try:
        yield
    except Refusal:  # It names another file.
        raise
    except Unusable as error:
        raise ValueError(f"{url} {error}") from None
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{url} is truncated or damaged ({cause}).") from None


def canonical(body: Any) -> bytes:
    return json.dumps(body, sort_keys=True, separators=(",", ":")).encode()


def checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(canonical(body)).hexdigest()


def sealed(body: dict[str, Any]) -> bytes:
    """With its checksum, and encoded only once."""
    text = canonical(body)
    return b'{"sha256":"%b",%b\n' % (hashlib.sha256(text).hexdigest().encode(), text[1:])


def verified(text: bytes, kind: str, newest: int = VERSION) -> dict[str, Any]:
    body = json.loads(text)
    if not isinstance(body, dict) or body.get("format") != kind:
        raise Unusable("is not the manifest of a saved mgknn index.")
    if body["version"] > newest:
        raise Unusable(
            f"is of format version {body['version']}, newer than this mgknn's {newest}. {UPGRADE}"
        )
    if body["sha256"] != checksum({key: body[key] for key in body.keys() - {"sha256"}}):
        raise Unusable("has been altered, as its checksum does not match.")
    return body


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is no count")
    return value


def moment(value: Any) -> float | None:
    if value is not None and not 0 <= value < 2**37:
        raise ValueError(f"{value!r} is no time")
    return None if value is None else float(value)


def layout_entry(shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, Any]:
    return {"dtype": dtype.name, "shape": [int(length) for length in shape]}


def layout(entry: dict[str, Any]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return tuple(map(count, entry["shape"])), np.dtype(entry["dtype"])


def blob_entry(blob: Blob) -> dict[str, Any]:
    return {"path": blob.path, "bytes": blob.size, "sha256": blob.sha256}


def blob(entry: dict[str, Any]) -> Blob:
    if not _INSIDE.fullmatch(entry["path"]):
        raise Unusable(f"points outside its folder, to {entry['path']!r}.")
    return Blob(entry["path"], entry["bytes"], entry["sha256"])


def file(entry: dict[str, Any], n_rows: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> File:
    found = blob(entry)
    return File(found.path, found.size, found.sha256, (n_rows, *shape), dtype)


def shard_entries(shards: Sequence[SavedShard], columns: Sequence[str]) -> list[dict[str, Any]]:
    entries, start = [], 0
    for shard in shards:
        files = dict(zip(columns, map(blob_entry, shard.files), strict=True))
        if isinstance(table := shard.table, File):
            files["ids"] = blob_entry(table) | layout_entry(table.shape[1:], table.dtype)
        elif table:
            files["table"] = blob_entry(table)
        entry = {"start": start, "stop": (start := start + shard.n_rows), "files": files}
        entries.append(entry | ({} if shard.position is None else {"position": shard.position}))
    return entries


def shards(
    folder: Folder, entries: list[Any], layouts: Layouts, id_layout: Any = None
) -> tuple[SavedShard, ...]:
    """`id_layout` is the entry of version 1's column of ids."""
    found, at = [], 0
    for entry in entries:
        if not at == entry["start"] < count(entry["stop"]):
            raise Unusable(f"has no shard that starts at row {at}.")
        listed, n_rows, at = entry["files"], entry["stop"] - at, entry["stop"]
        files = tuple(file(listed[name], n_rows, *each) for name, each in layouts.items())
        rows = replace(files[0], gaps=layouts.gaps)
        files = SparseFile(**vars(rows)) if layouts.sparse else rows, *files[1:]
        table = blob(listed["table"]) if "table" in listed else None
        if id_layout or "ids" in listed:
            table = file(listed["ids"], n_rows, *_id_layout(id_layout or listed["ids"]))
        position = count(entry["position"]) if "position" in entry else None
        found.append(SavedShard(folder, files, table, position))
    return tuple(found)


def _id_layout(entry: dict[str, Any]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    shape, dtype = layout(entry)
    if not (len(shape) == 1 and dtype == np.uint8 if shape else dtype.kind in "iu"):
        raise ValueError(f"ids cannot be {shape} {dtype}")
    return shape, dtype


def id_schema(entry: dict[str, Any]) -> Any:
    """From version 1's column of ids."""
    import pyarrow as pa

    return pa.schema({arrow.ID: ids.decoded_type(*_id_layout(entry))})


def schema_entry(schema: Any) -> str | None:
    return None if schema is None else base64.b64encode(schema.serialize()).decode()


def schema(entry: str | None) -> Any:
    if entry is None:
        return None
    import pyarrow as pa

    try:
        found = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(entry, validate=True)))
    except (OSError, EOFError, pa.ArrowException) as error:
        raise ValueError(error) from None
    if len({*found.names} - {arrow.POSITION, arrow.VECTOR}) != len(found):
        raise ValueError(f"no index has the columns {found.names}")
    kind = found.field(arrow.ID).type if arrow.ID in found.names else pa.int64()
    if not (pa.types.is_integer(kind) or kind == pa.large_string()):
        raise ValueError(f"ids cannot be {kind}")
    return found
