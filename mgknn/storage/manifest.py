"""``manifest.json``, as docs/format.md specifies it."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mgknn.inputs.dataset import Description
from mgknn.inputs.matrices import stored_type
from mgknn.inputs.targets import Labels, Targets, Values
from mgknn.search import metrics
from mgknn.search.sparse_rows import MOST_COLUMNS
from mgknn.storage import commits, epochs, parts, records, values
from mgknn.storage.contents import Contents, Header, Model
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder
from mgknn.storage.records import UPGRADE, Unusable
from mgknn.storage.shardfiles import SavedShard, Vanished
from mgknn.storage.versions import Segment, Version

NAME = "manifest.json"
FORMAT = "mgknn-index"
#: Where one save puts its shards, or writers their log.
SUBFOLDER = re.compile("(shards|log)-[0-9a-f]{16}")
#: How often a reader starts again while the folder changes under it.
_ATTEMPTS = 100


@dataclass(frozen=True)
class Manifest:
    body: dict[str, Any]
    #: As it was saved, whatever has been written since.
    header: Header
    layouts: records.Layouts
    #: The saved rows; or None if it points to a log.
    saved: Version | None

    @property
    def log(self) -> str:
        """The subfolder that it points to, or will once the folder is opened for writing."""
        return f"log-{self.body['sha256'][:16]}" if self.saved else str(self.body["log"])

    def header_at(self, version: Version) -> Header:
        known, n_rows = self.header.described, version.n_rows
        sizes = known.sizes if n_rows == known.n_rows else (n_rows,)
        n_positions = version.n_positions if n_rows < version.n_positions else None
        size = sum(shard.files[0].size for s in version.segments for shard in s.shards)
        known = known.sized(size, n_rows + version.n_deleted)
        return replace(
            self.header,
            described=replace(known, sizes=sizes, schema=version.schema, n_positions=n_positions),
            version=version.number,
            written=version.written,
            n_deleted=version.n_deleted,
            changing=self.header.changing or version.number > 0,
        )

    def contents(self, folder: Folder, version: Version) -> Contents:
        return Contents(folder.url, self.header_at(version), parts.flattened(version))


def describe(header: Header) -> dict[str, Any]:
    """All but the shards. Raises `TypeError` for what the format cannot hold."""
    known, metric, model = header.described, header.metric, header.model
    metric.check_savable()
    # Defaults are left out, so that a field which a later release adds costs no new version.
    fields = [f.name for f in dataclasses.fields(metric) if getattr(metric, f.name) != f.default]
    rows = records.layout_entry((known.width,), known.dtype)
    rows |= {"sparse": True} if known.sparse else {}
    return {
        "format": FORMAT,
        "version": records.SPARSE_VERSION if known.sparse else records.VERSION,
        "metric": {name: values.encode(getattr(metric, name)) for name in fields},
        "columns": {"rows": rows, **_payload(known.targets)},
        "schema": records.schema_entry(known.schema),
        "id_column": known.id_name,
        "feature_names": header.feature_names,
        "partitions": [int(size) for size in known.sizes] if header.lazy else None,
        "estimator": model and {"class": model.kind, "parameters": model.parameters},
        "positions": int(known.n_positions or known.n_rows),
        "number": int(header.version),
        "written": header.written,
        "changing": header.changing,
        **({} if known.column is None else {"vector_column": known.column}),
    }


def _payload(targets: Targets | None) -> dict[str, Any]:
    if targets is None:
        return {}
    column = records.layout_entry(targets.shape, targets.dtype)
    if isinstance(targets, Labels):
        try:
            return {"labels": {**column, "classes": values.encode(list(targets.classes))}}
        except TypeError as error:
            raise TypeError(f"The labels cannot be saved: {error}. Use text or numbers.") from None
    return {"targets": column}


def render(description: dict[str, Any], shards: Sequence[SavedShard], nonce: str) -> bytes:
    """`nonce` keeps two saves with no rows from having one checksum, and so one log."""
    listed = records.shard_entries(shards, [*description["columns"]])
    return _text({**description, "nonce": nonce, "shards": listed})


def pointer(saved: Manifest) -> bytes:
    """What replaces a saved index's manifest. It names the subfolders that the log builds on."""
    paths = (file["path"] for shard in saved.body["shards"] for file in shard["files"].values())
    base = sorted({path.partition("/")[0] for path in paths})
    return _text({**describe(saved.header), "log": saved.log, "base": base})


def _text(body: dict[str, Any]) -> bytes:
    return json.dumps({**body, "sha256": records.checksum(body)}, indent=1).encode() + b"\n"


def is_index(folder: Folder) -> bool:
    """Even a damaged or unfinished one; but data folders have manifests of their own."""
    if folder.has(NAME):  # This much takes no right to list.
        text = folder.read(NAME)
        with suppress(ValueError, TypeError, LookupError):
            if json.loads(text)["format"] == FORMAT:
                return True
    if (names := folder.names()) == {epochs.EPOCHS}:  # All that a failed first build leaves.
        return epochs.are_ours(folder) and bool(epochs.latest_owner(folder))
    return any(map(SUBFOLDER.fullmatch, names))


def read(folder: Folder) -> Contents:
    """The newest version's rows, without the deleted. Their files are checked as they are read."""
    found, version = newest(folder)
    return found.contents(folder, version)


def newest(folder: Folder) -> tuple[Manifest, Version]:
    """Starts again if a writer or a save deletes what it was about to read."""
    failed = None
    for _ in range(_ATTEMPTS):
        if (found := parse(folder, text := fetch(folder))).saved:
            return found, found.saved
        serial = highest(folder, found.log)
        try:
            version, _ = commits.read(folder, found.log, serial, found.layouts)
        except (Missing, Vanished) as error:
            if failed == (text, serial):  # Nothing has replaced it.
                if isinstance(error, Vanished):
                    raise
                raise ValueError(
                    f"{folder.show(found.log)} has no version that can be read. Reading an index "
                    "that was opened for writing takes the right to list its folder."
                ) from None
            failed = text, serial
        else:
            # A log that a save is deleting may have lost its newest versions first.
            if fetch(folder) == text:
                return found, version
    raise Vanished(f"{folder.url} changes faster than it can be read. Try again.")


def highest(folder: Folder, log: str) -> int:
    return max(commits.serials(folder.listing(f"{log}/{commits.VERSIONS}")), default=0)


def fetch(folder: Folder) -> bytes:
    with suppress(Missing, NotADirectoryError, IsADirectoryError):
        return folder.read(NAME)
    raise FileNotFoundError(f"No saved index is at {folder.url}: {folder.show(NAME)} is missing.")


def parse(folder: Folder, text: bytes) -> Manifest:
    with records.parsing(folder.show(NAME)):
        return _manifest(folder, records.verified(text, FORMAT, records.SPARSE_VERSION))


def _manifest(folder: Folder, body: dict[str, Any]) -> Manifest:
    columns = {"rows": body["columns"]["rows"], **body["columns"]}
    ids = columns.pop("ids", None) if body["version"] == 1 else None
    layouts = records.Layouts({name: records.layout(column) for name, column in columns.items()})
    layouts.gaps = _metric(body["metric"]).takes_gaps
    layouts.sparse = columns["rows"].get("sparse") is True
    is_pointer = body["version"] > 1 and "log" in body
    if is_pointer and not SUBFOLDER.fullmatch(body["log"]):
        raise Unusable(f"points outside its folder, to {body['log']!r}.")
    shards = () if is_pointer else records.shards(folder, body["shards"], layouts, ids)
    n_rows = sum(shard.n_rows for shard in shards)
    if body["version"] == 1:
        schema = ids and records.id_schema(ids)
        added = {"positions": n_rows, "number": 0, "written": None, "changing": False}
        body = {**body, **added, "id_column": ids and ids["name"]}
    else:
        schema = records.schema(body["schema"])
    header = _header(body, columns, schema, n_rows)
    known, n_positions = header.described, records.count(body["positions"])
    has_rows = is_pointer or (n_rows == known.n_rows and (n_rows or header.changing))
    dtype = stored_type(known.dtype, "rows", header.metric.keeps_integers)
    if not (has_rows and known.width and dtype == known.dtype):
        raise Unusable("describes no rows that an index could have.")
    if known.sparse and (known.width > MOST_COLUMNS or header.metric.name not in metrics.SPARSE):
        raise Unusable(f"has sparse rows of a width or a metric that this mgknn lacks. {UPGRADE}")
    if is_pointer:
        return Manifest({**body, "base": [*map(str, body["base"])]}, header, layouts, None)
    size = sum(records.count(blob.size) for shard in shards for blob in shard.blobs)
    name = body["sha256"][:32]
    segments = (Segment(name, 0, n_positions, n_rows, size, shards),) if shards else ()
    saved = Version(header.version, 0, name, n_positions, schema, segments, (), header.written)
    for segment in segments:
        parts.spans(segment)
    return Manifest(body, header, layouts, saved)


def _header(body: dict[str, Any], columns: dict[str, Any], schema: Any, n_rows: int) -> Header:
    (width,), dtype = records.layout(columns["rows"])
    sizes, names, model = body["partitions"], body["feature_names"], body["estimator"]
    known = Description(
        tuple(sizes or [n_rows]),
        width,
        dtype,
        _targets(columns),
        body.get("vector_column"),
        schema,
        body["id_column"],
        stored=0 if columns["rows"].get("sparse") is True else None,
    )
    return Header(
        _metric(body["metric"]),
        known,
        bool(sizes),
        names and tuple(names),
        model and Model(model["class"], dict(model["parameters"])),
        records.count(body["number"]),
        records.moment(body["written"]),
        changing=bool(body["changing"]),
    )


def _metric(fields: dict[str, Any]) -> metrics.Metric:
    known = {field.name for field in dataclasses.fields(metrics.Metric)} - {"function"}
    if fields["name"] not in metrics.SAVED or fields.keys() - known:
        raise Unusable(f"has a metric that this mgknn lacks, {fields}. {UPGRADE}")
    return metrics.Metric(**{name: values.decode(value) for name, value in fields.items()})


def _targets(columns: dict[str, Any]) -> Targets | None:
    match [(name, column) for name, column in columns.items() if name != "rows"]:
        case []:
            return None
        case [("labels", column)]:
            return Labels(values.decode(column["classes"]))
        case [("targets", column)]:
            return Values(*records.layout(column))
    raise Unusable(f"has columns that this mgknn lacks, {list(columns)}. {UPGRADE}")
