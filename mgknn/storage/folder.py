"""Paths and URLs, through fsspec."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from mgknn.storage.filesystems import (
    Missing,
    RangeReader,
    at_once,
    bound,
    is_object_store,
    is_taken,
    locate,
    naming,
)

#: Some web servers answer a request for any span with the whole file. Past this, that is too slow.
_MOST_SENT_WHOLE = 2**24
#: How a disk says that it has no hard links.
_NO_LINKS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS


def absolute(path: object) -> str:
    """A path or URL in a form that means the same to a process with another working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not a {type(path).__name__}.")
    if not (text := os.fsdecode(path)):
        raise ValueError("path must not be empty.")
    if "://" not in text:
        # After a link, .. means the parent of its target.
        head, up, tail = os.path.expanduser(text).rpartition("/../")
        return os.path.abspath(f"{os.path.realpath(head + up).rstrip('/')}/{tail}" if up else tail)
    files, inner = locate(text)
    return inner if isinstance(files, LocalFileSystem) else text.rstrip("/")


def within(url: str, other: str) -> bool:
    """Whether one `absolute` path is the other or lies under it, as written or through links."""
    real = [each if "://" in each else os.path.realpath(each) for each in (url, other)]
    return any(f"{a}/".startswith(f"{b.rstrip('/')}/") for a, b in ((url, other), real))


@dataclass(frozen=True)
class Folder:
    """The one way to files, on a disk or in a store.

    Its methods take names relative to it, and the empty name for the `absolute` path `url` itself,
    which may then be a file. A name is never a pattern. Only "not found" is taken for absence: any
    other failure is an `OSError`. That rules out fsspec's ``exists``, ``isfile`` and ``isdir``,
    which swallow errors, and its ``rm`` and ``copy``, which expand patterns.
    """

    url: str

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def show(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    @contextmanager
    def _request(self, action: str, name: str) -> Iterator[tuple[Any, str]]:
        files, root = locate(self.url)
        with naming(action, self.show(name)):
            yield files, f"{root}/{name}" if name else root

    def _info(self, name: str) -> dict[str, Any]:
        with self._request("reach", name) as (files, path):
            return dict(files.info(path, **bound(files)))

    def _type(self, name: str) -> str | None:
        try:
            return str(self._info(name)["type"])
        except (Missing, NotADirectoryError):
            return None

    def listing(self, name: str = "") -> set[str]:
        """As `names`, of a folder that is known or likely to be there."""
        with suppress(Missing), self._request("list", name) as (files, path):
            if self.is_local:  # fsspec would look at each file, and some may be gone by then.
                return set(os.listdir(path))
            inside = {each.rstrip("/") for each in files.ls(path, detail=False, **bound(files))}
            return {each.rpartition("/")[2] for each in inside - {path}}
        return set()

    def has(self, name: str = "") -> bool:
        """Whether it is a file."""
        return self._type(name) == "file"

    def has_folder(self, name: str = "") -> bool:
        try:
            return self._type(name) == "directory"
        except PermissionError:
            # Rights to the keys under a prefix do not cover the prefix as a key.
            if self.listing(name):
                return True
            raise

    def names(self, name: str = "") -> set[str]:
        """Of the files and folders directly in it."""
        # To list what is absent, s3fs would list its parent, which can be vast.
        return self.listing(name) if self.has_folder(name) else set()

    def tree(self, name: str = "") -> list[str]:
        """The files in a folder at any depth, relative to that folder."""
        with suppress(Missing), self._request("list", name) as (files, path):
            found = files.find(path, **(bound(files) or {"on_error": "raise"}))
            # A key that ends in a slash stands for a folder.
            keys = (key for key in found if key.startswith(f"{path}/") and key[-1] != "/")
            return [key[len(path) + 1 :] for key in keys]
        return []

    def size(self, name: str = "") -> int:
        if (info := self._info(name))["type"] != "file" or info["size"] is None:
            raise OSError(f"{self.show(name)} is not a plain file.")
        return int(info["size"])

    def leads_outside(self, name: str) -> bool:
        """Whether a symbolic link does."""
        root = os.path.join(os.path.realpath(self.url), "")
        return self.is_local and not os.path.realpath(self.show(name)).startswith(root)

    def read(self, name: str, span: range | None = None) -> bytes:
        """A small file, or a span of bytes that lies within a file."""
        with self._request("read", name) as (files, path):
            if self.is_local and not span:
                with open(path, "rb", buffering=0) as file:
                    return file.read()
            ends = {"start": span.start, "end": span.stop} if span else at_once(files)
            data = bytes(files.cat_file(path, **ends, **bound(files, len(span or ()))))
            if not span or len(data) <= len(span):
                return data
            if len(data) > _MOST_SENT_WHOLE:
                raise OSError("The server cannot send a part of a file. Download it first.")
            return data[span.start : span.stop]

    def open(self, name: str = "") -> Any:
        """For reading."""
        size = self.size(name)
        if not self.is_local:
            return RangeReader(partial(self.read, name), size)
        with naming("read", self.show(name)):
            return open(self.show(name), "rb")

    def make(self, name: str) -> None:
        """A folder, with its parents. Never a bucket."""
        with self._request("create", name) as (files, path):
            if self.is_local:
                _make(path)
            elif not is_object_store(files):
                files.makedirs(path, exist_ok=True)

    def write(self, name: str, *pieces: bytes | memoryview) -> None:
        """On a local disk the file would outlast a power cut once its folder is flushed."""
        with self._request("write", name) as (files, path):
            if self.is_local:
                _write(path, "wb", *pieces)
            else:
                data = b"".join(pieces)
                files.pipe_file(path, data, **bound(files, len(data)))

    def flush(self, name: str) -> None:
        """A folder's entries, to the disk."""
        if self.is_local:
            with naming("write", self.show(name)):
                _sync(self.show(name))

    def write_new(self, name: str, data: bytes, scratch: str, whole: bool = True) -> bool:
        """Of all who try, one creates it; False if it was there. A disk goes by way of `scratch`,
        so that it appears whole. If it need not be `whole`, one without hard links will do."""
        with self._request("write", name) as (files, path):
            try:
                if self.is_local:
                    _write_new(path, data, self.show(scratch), whole)
                else:
                    files.pipe_file(path, data, mode="create", **bound(files, len(data)))
            except OSError as error:
                if not is_taken(error):
                    raise
                return False
        return True

    @contextmanager
    def create(self, name: str) -> Iterator[Any]:
        """For a file of any size. One that cannot be written shows on entry."""
        self.write(name)
        with (
            open(self.show(name), "wb") if self.is_local else tempfile.NamedTemporaryFile() as file
        ):
            yield file
            if not self.is_local:
                file.flush()
                with self._request("write", name) as (files, path):
                    files.put_file(file.name, path, **bound(files, file.tell()))

    def move(self, name: str, to: str) -> None:
        """Replaces `to` in one step. A store copies, and may fail to delete `name`. If it raises
        anything but `Missing`, the copy may have been made, or may yet be."""
        size, source = self.size(name), locate(self.show(name))[1]
        with self._request("replace", to) as (files, path):
            if self.is_local:
                _sync(source)
                os.replace(source, path)
                return _sync(os.path.dirname(path))
            try:
                files.cp_file(source, path, **bound(files, size))
            except NotImplementedError:  # Such as SFTP, which renames.
                files.mv(source, path)
        with suppress(OSError):
            self.remove(name)

    def remove(self, name: str) -> None:
        """A file, if it is there."""
        with suppress(Missing), self._request("delete", name) as (files, path):
            files.rm_file(path, **bound(files))

    def remove_empty(self, name: str) -> None:
        """A folder, if it is there and holds nothing."""
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.show(name))

    def remove_folder(self, name: str) -> None:
        """With all that it holds, if it is there."""
        if not self.is_local:
            for each in self.tree(name):
                self.remove(f"{name}/{each}")
        with suppress(Missing), self._request("delete", name) as (files, path):
            if self.is_local:
                files.rm(path, recursive=True)  # The local one takes no patterns.
            elif not is_object_store(files):
                files.rmdir(path)


def _sync(path: str) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _make(path: str) -> None:
    if not os.path.isdir(path):
        if not os.path.lexists(parent := os.path.dirname(path)):
            _make(parent)
        os.makedirs(path, exist_ok=True)
        with suppress(PermissionError):  # A drop box cannot be read.
            _sync(parent)


def _write(path: str, mode: str, *pieces: bytes | memoryview) -> None:
    with open(path, mode) as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _write_new(path: str, data: bytes, scratch: str, whole: bool) -> None:
    try:
        _write(scratch, "wb", data)
        try:
            os.link(scratch, path)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            if whole:
                raise OSError("A commit takes hard links, which this disk lacks.") from None
            _write(path, "xb", data)
    finally:
        with suppress(OSError):
            os.unlink(scratch)
        # Even if it was there, since the attempt that made it may have ended before this.
        _sync(os.path.dirname(path))
