"""Paths and URLs, through fsspec."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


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


def locate(url: str) -> tuple[Any, str]:
    """The file system of an `absolute` path, and the path within it."""
    if "://" not in url:
        return LocalFileSystem(), url
    try:
        files, inner = url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ValueError(f"{url} cannot be opened: {error}") from None
    return files, inner


@dataclass(frozen=True)
class Folder:
    """Its methods take names relative to it. Remote listings are never taken from a cache."""

    url: str

    def _at(self, name: str) -> tuple[Any, str]:
        files, root = locate(self.url)
        files.invalidate_cache()
        return files, f"{root}/{name}" if name else root

    def show(self, name: str) -> str:
        return f"{self.url}/{name}"

    def has(self, name: str) -> bool:
        files, path = self._at(name)
        return bool(files.isfile(path))

    def names(self, name: str = "") -> set[str]:
        files, path = self._at(name)
        with suppress(FileNotFoundError):
            inside = {each.rstrip("/") for each in files.ls(path, detail=False)} - {path}
            return {each.rpartition("/")[2] for each in inside}
        return set()

    def size(self, name: str) -> int:
        files, path = self._at(name)
        return int(files.size(path))

    def leads_outside(self, name: str) -> bool:
        """Whether a symbolic link does."""
        root = os.path.join(os.path.realpath(self.url), "")
        return "://" not in self.url and not os.path.realpath(self.show(name)).startswith(root)

    def read(self, name: str) -> bytes:
        files, path = self._at(name)
        return bytes(files.cat_file(path))

    def make(self, name: str) -> None:
        files, path = self._at(name)
        files.makedirs(path, exist_ok=True)

    def create(self, name: str) -> Any:
        files, path = self._at(name)
        return files.open(path, "wb")

    def write(self, name: str, data: bytes) -> None:
        """On a local disk the file would outlast a power cut from here on."""
        try:
            with self.create(name) as file:
                file.write(data)
            self._sync(name)
        except OSError as error:
            cause = error.strerror or str(error)
            raise OSError(error.errno, f"Could not write {self.show(name)}: {cause}") from None

    def move(self, name: str, to: str) -> None:
        """Replaces `to` in one step."""
        files, path = self._at(name)
        (os.replace if "://" not in self.url else files.mv)(path, self._at(to)[1])
        self._sync(to)

    def _sync(self, name: str) -> None:
        if "://" not in self.url and os.name == "posix":
            for path in self.show(name), os.path.dirname(self.show(name)):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self, name: str) -> None:
        files, path = self._at(name)
        with suppress(FileNotFoundError):
            files.rm(path, recursive=True)
