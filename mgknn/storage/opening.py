"""Taking a folder for writing: its next epoch, and a log that its manifest points to."""

from __future__ import annotations

import uuid
from dataclasses import replace
from typing import Any

from mgknn.arrow import ID
from mgknn.storage import manifest, parts, replacing
from mgknn.storage.contents import Header
from mgknn.storage.epochs import Epoch
from mgknn.storage.folder import Folder
from mgknn.storage.manifest import Manifest
from mgknn.storage.shardfiles import Vanished, worth_retrying
from mgknn.storage.versions import Version


def new(folder: Folder, header: Header, owner: str) -> tuple[Epoch, Manifest]:
    """The manifest is that of an empty index, and has not been written."""
    text = manifest.render(manifest.describe(replace(header, changing=True)), (), uuid.uuid4().hex)
    empty = manifest.parse(folder, text)
    _check_vacant(folder)
    epoch = _take(folder, owner, False)
    if folder.has(manifest.NAME):  # An earlier epoch's holder has just finished.
        _check_vacant(folder)
    return epoch, empty


def existing(folder: Folder, owner: str, resuming: bool) -> tuple[Epoch, Manifest]:
    checked = _writable(folder, None)
    epoch = _take(folder, owner, resuming)
    return epoch, _writable(folder, checked)


def _check_vacant(folder: Folder) -> None:
    ours, others = replacing.look(folder)
    if not others:
        # A `create` that died has committed nothing.
        for log in (name for name in sorted(ours) if manifest.highest(folder, name)):
            raise FileExistsError(
                f"{folder.url} has the writes of an index in {log}, but no {manifest.NAME}. Put "
                "that back, or delete the folder."
            )
        return
    if manifest.NAME in others and manifest.is_index(folder):
        raise FileExistsError(
            f"{folder.url} holds an index already. Load it with writable=True, or delete it."
        )
    raise FileExistsError(
        f"{folder.url} holds other files, such as {min(others)}. Choose a new or empty folder."
    )


def _take(folder: Folder, owner: str, resuming: bool) -> Epoch:
    """Once this returns, no earlier holder can begin to replace the manifest."""
    epoch = Epoch.take(folder, owner, resuming)
    epoch.check_exclusive()
    earlier = replacing.earlier_subfolders(folder, epoch.check)
    copying = {n for n in earlier if not folder.leads_outside(n) and replacing.stop(folder, n)}
    replacing.sweep(folder, earlier - copying)
    return epoch


def _writable(folder: Folder, checked: Manifest | None) -> Manifest:
    while True:
        found = manifest.parse(folder, text := manifest.fetch(folder))
        if found.header.model or found.header.described.targets:
            raise ValueError(
                f"{folder.url} holds an estimator, which takes no writes. Build an Index of its "
                "rows instead."
            )
        if checked and checked.body == found.body:
            return found
        if found.saved and manifest.highest(folder, found.log) and manifest.fetch(folder) == text:
            raise ValueError(
                f"{folder.show(found.log)} has writes that came after {manifest.NAME}, as when a "
                "backup is copied over a folder. Delete that subfolder to go on from the backup."
            )
        try:
            # A damaged log, like repeated ids, must not cost its present writer the folder.
            _check_unique(folder, found.saved) if found.saved else manifest.newest(folder)
        except Vanished:
            if manifest.fetch(folder) == text:
                raise
        else:
            return found


def _check_unique(folder: Folder, saved: Version) -> None:
    if saved.schema is None or ID not in saved.schema.names:
        return
    import pyarrow as pa
    import pyarrow.compute as pc

    with worth_retrying():
        chunks = [chunk for part in parts.flattened(saved) for chunk in part.ids().chunks]
    ids, counts = pc.value_counts(pa.chunked_array(chunks, saved.schema.field(ID).type)).flatten()
    if count := len(repeated := ids.filter(pc.greater(counts, 1))):
        which = ", ".join(map(repr, repeated.sort()[:3].to_pylist())) + ", ..." * (count > 3)
        raise ValueError(
            f"{folder.url} cannot be opened for writing, as {count} "
            f"id{' is' if count == 1 else 's are'} on more than one row: {which}. Build it again "
            "with unique ids."
        )


def first_version(saved: Version) -> Version:
    """Narrow ids become int64, since a write may bring any integer."""
    schema: Any = saved.schema
    if schema is not None and (at := schema.get_field_index(ID)) >= 0:
        import pyarrow as pa

        if pa.types.is_integer(kind := schema[at].type) and kind != pa.uint64():
            schema = schema.set(at, pa.field(ID, pa.int64()))
    return replace(saved, schema=schema)


def point_to_log(epoch: Epoch, saved: Manifest) -> Manifest:
    folder, subfolder, text = epoch.folder, replacing.new_subfolder(), manifest.pointer(saved)
    replacing.replace_manifest(folder, subfolder, epoch.check, lambda: text)
    folder.remove_empty(subfolder)
    return manifest.parse(folder, text)
