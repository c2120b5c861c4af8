"""``manifest.json``, as docs/format.md specifies it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mgknn.inputs.dataset import Description
from mgknn.inputs.matrices import stored_type
from mgknn.inputs.targets import Labels, Targets, Values
from mgknn.search import metrics
from mgknn.storage import values
from mgknn.storage.contents import Contents, Header, Model
from mgknn.storage.folder import Folder
from mgknn.storage.ids import Ids
from mgknn.storage.shardfiles import File, SavedShard

NAME = "manifest.json"
FORMAT = "mgknn-index"
VERSION = 1
#: Where one save puts its shards.
SUBFOLDER = re.compile("shards-[0-9a-f]{16}")

_INSIDE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_UPGRADE = "Upgrade mgknn to open it."


class _Unusable(Exception):
    """Completes a sentence whose subject is the manifest."""


def describe(header: Header) -> dict[str, Any]:
    """All but the shards. Raises `TypeError` for what the format cannot hold."""
    known, metric, model = header.described, header.metric, header.model
    # Defaults are left out, so that a field which a later release adds costs no new version.
    fields = [f.name for f in dataclasses.fields(metric) if getattr(metric, f.name) != f.default]
    return {
        "format": FORMAT,
        "version": VERSION,
        "metric": {name: values.encode(getattr(metric, name)) for name in fields},
        "columns": {"rows": _column((known.width,), known.dtype), **_payload(known.targets)},
        "feature_names": header.feature_names,
        "partitions": [int(size) for size in known.sizes] if header.lazy else None,
        "estimator": model and {"class": model.kind, "parameters": model.parameters},
        **({} if known.column is None else {"vector_column": known.column}),
    }


def _column(shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, Any]:
    return {"dtype": dtype.name, "shape": [int(length) for length in shape]}


def _payload(targets: Targets | None) -> dict[str, Any]:
    if targets is None:
        return {}
    column = _column(targets.shape, targets.dtype)
    if isinstance(targets, Labels):
        try:
            return {"labels": {**column, "classes": values.encode(list(targets.classes))}}
        except TypeError as error:
            raise TypeError(f"The labels cannot be saved: {error}. Use text or numbers.") from None
    if isinstance(targets, Ids):
        return {"ids": {**column, "name": targets.name}}
    return {"targets": column}


def render(description: dict[str, Any], shards: Sequence[SavedShard]) -> bytes:
    listed, start = [], 0
    for shard in shards:
        files = {
            column: {"path": file.path, "bytes": file.size, "sha256": file.sha256}
            for column, file in zip(description["columns"], shard.files, strict=True)
        }
        listed.append({"start": start, "stop": (start := start + shard.n_rows), "files": files})
    body = {**description, "shards": listed}
    return json.dumps({**body, "sha256": _checksum(body)}, indent=1).encode() + b"\n"


def _checksum(body: dict[str, Any]) -> str:
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def is_index(folder: Folder) -> bool:
    """Even a damaged or unfinished one; but data folders have manifests of their own."""
    if folder.has(NAME):  # This much takes no right to list.
        text = folder.read(NAME)
        with suppress(ValueError, TypeError, LookupError):
            if json.loads(text)["format"] == FORMAT:
                return True
    return any(map(SUBFOLDER.fullmatch, folder.names()))


def read(folder: Folder) -> Contents:
    """The shards' files are checked when they are read."""
    if not folder.has(NAME):
        raise FileNotFoundError(
            f"No saved index is at {folder.url}: {folder.show(NAME)} is missing."
        )
    try:
        return _contents(folder, _verified(json.loads(folder.read(NAME))))
    except _Unusable as error:
        problem = str(error)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        problem = f"is truncated or damaged ({type(error).__name__}: {error})."
    raise ValueError(f"{folder.show(NAME)} {problem}")


def _verified(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise _Unusable("is not the manifest of a saved mgknn index.")
    if body["version"] > VERSION:
        raise _Unusable(
            f"is of format version {body['version']}, newer than this mgknn's {VERSION}. {_UPGRADE}"
        )
    for shard in body["shards"]:
        for file in shard["files"].values():
            if not _INSIDE.fullmatch(file["path"]):
                raise _Unusable(f"points outside its folder, to {file['path']!r}.")
    if body.pop("sha256") != _checksum(body):
        raise _Unusable("has been altered, as its checksum does not match.")
    return body


def _contents(folder: Folder, body: dict[str, Any]) -> Contents:
    columns = {"rows": body["columns"]["rows"], **body["columns"]}
    layouts = {name: (tuple(c["shape"]), np.dtype(c["dtype"])) for name, c in columns.items()}
    shards, n_rows = [], 0
    for shard in body["shards"]:
        if not n_rows == shard["start"] < shard["stop"]:
            raise _Unusable(f"has no shard that starts at row {n_rows}.")
        files, count, n_rows = [], shard["stop"] - n_rows, shard["stop"]
        for name, (shape, dtype) in layouts.items():
            file = shard["files"][name]
            files.append(File(file["path"], file["bytes"], file["sha256"], (count, *shape), dtype))
        shards.append(SavedShard(folder, tuple(files)))
    (width,), dtype = layouts["rows"]
    sizes, names, model = body["partitions"], body["feature_names"], body["estimator"]
    column = body.get("vector_column")
    known = Description(tuple(sizes or [n_rows]), width, dtype, _targets(columns), column)
    if not (0 < n_rows == known.n_rows and width > 0 and stored_type(dtype, "rows") == dtype):
        raise _Unusable("describes no rows that an index could have.")
    model = model and Model(model["class"], dict(model["parameters"]))
    header = Header(_metric(body["metric"]), known, bool(sizes), names and tuple(names), model)
    return Contents(folder.url, header, tuple(shards))


def _metric(fields: dict[str, Any]) -> metrics.Metric:
    known = {field.name for field in dataclasses.fields(metrics.Metric)}
    if fields["name"] not in metrics.NAMES or fields.keys() - known:
        raise _Unusable(f"has a metric that this mgknn lacks, {fields}. {_UPGRADE}")
    return metrics.Metric(**{name: values.decode(value) for name, value in fields.items()})


def _targets(columns: dict[str, Any]) -> Targets | None:
    match [(name, column) for name, column in columns.items() if name != "rows"]:
        case []:
            return None
        case [("labels", column)]:
            return Labels(values.decode(column["classes"]))
        case [("targets", column)]:
            return Values(tuple(column["shape"]), np.dtype(column["dtype"]))
        case [("ids", column)]:
            return Ids(tuple(column["shape"]), np.dtype(column["dtype"]), column["name"])
    raise _Unusable(f"has columns that this mgknn lacks, {list(columns)}. {_UPGRADE}")
