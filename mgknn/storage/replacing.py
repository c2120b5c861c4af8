"""Replacing ``manifest.json`` with no lock, and deleting the subfolders that it no longer names.

An epoch's holder writes its manifest in a subfolder of its own, checks its epoch, then moves the
manifest. The next holder first deletes such pending manifests, which leaves the earlier one either
finished or unable to finish.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mgknn.errors import Refusal
from mgknn.storage import epochs, manifest
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder


def look(folder: Folder) -> tuple[set[str], set[str]]:
    """Our subfolders, and the other names but the epochs. Raises `FileExistsError` for a file."""
    names = {name for name in folder.names() if name[:1] != "." and name != "lost+found"}
    if not names and folder.has():
        raise FileExistsError(f"{folder.url} is a file, but a saved index is a folder.")
    subfolders = set(filter(manifest.SUBFOLDER.fullmatch, names))
    if epochs.EPOCHS in names and (subfolders or epochs.are_ours(folder)):
        names.remove(epochs.EPOCHS)
    return subfolders, names - subfolders


def earlier_subfolders(folder: Folder, check: Callable[[], None]) -> set[str]:
    """For an epoch's new holder, whose `check` then shows that none is a later epoch's."""
    found = set(filter(manifest.SUBFOLDER.fullmatch, folder.listing()))
    if found:
        check()
    return found


def new_subfolder() -> str:
    return f"shards-{uuid.uuid4().hex[:16]}"


@contextmanager
def explaining(check: Callable[[], None]) -> Iterator[None]:
    """Files that vanish under a writer are most likely a later one's doing."""
    try:
        yield
    except Missing:
        check()
        raise


def replace_manifest(
    folder: Folder, subfolder: str, check: Callable[[], None], render: Callable[[], bytes]
) -> None:
    """`render` may fill `subfolder`, which goes if the manifest is known not to have moved."""
    pending, in_doubt = f"{subfolder}/{manifest.NAME}", False
    try:
        folder.make(subfolder)
        with explaining(check):
            folder.write(pending, render())
            check()
            in_doubt = True
            folder.move(pending, manifest.NAME)
    except BaseException as error:
        if not in_doubt:
            with suppress(OSError):
                _remove_subfolder(folder, subfolder)
        # A store may carry out a request after the client has given up on it.
        elif folder.is_local or isinstance(error, Refusal):
            sweep(folder, {subfolder})
        raise


def stop(folder: Folder, subfolder: str) -> bool:
    """Keep its holder from finishing. Returns whether a store may still be copying its manifest."""
    if is_pending := folder.has(pending := f"{subfolder}/{manifest.NAME}"):
        folder.remove(pending)
    return is_pending and not folder.is_local


def sweep(folder: Folder, subfolders: set[str], spare_committing: bool = False) -> list[OSError]:
    """Stop their holders, and delete those that the manifest is known not to name. Returns what
    failed. `spare_committing` keeps the rows of a manifest whose copy may be under way."""
    failures = []
    for name in sorted(subfolders):
        if folder.leads_outside(name):
            continue
        try:
            if not (stop(folder, name) and spare_committing) and not _is_needed(folder, name):
                _remove_subfolder(folder, name)
        except TimeoutError as error:  # Each of the others would take as long.
            return [error]
        except OSError as error:
            failures.append(error)
    return failures


def _is_needed(folder: Folder, subfolder: str) -> bool:
    """A log goes by the digits of a checksum, so a manifest names it even before it points to it.
    A damaged manifest could yet be mended, and may mean any subfolder."""
    try:
        return subfolder.partition("-")[2] in str(json.loads(folder.read(manifest.NAME)))
    except Missing:
        return False
    except ValueError:
        return True


def _remove_subfolder(folder: Folder, name: str) -> None:
    """A writer that saw its epoch may add files meanwhile, but only those of a few blocks."""
    for _ in range(8 * folder.is_local):
        with suppress(OSError):
            return folder.remove_folder(name)
    folder.remove_folder(name)
