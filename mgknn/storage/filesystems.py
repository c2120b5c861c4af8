"""Requests to fsspec's file systems: bounded in time, and with errors that name their cause."""

from __future__ import annotations

import errno
import inspect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fsspec.asyn import AsyncFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from mgknn.settings import Limits

#: A request has ``recovery-timeout``, and as long again for each so many bytes that it moves.
_BYTES_PER_TIMEOUT = 2**24


class Missing(FileNotFoundError):
    """The file system answered, and has no such file. No other error means absence."""


def locate(url: str) -> tuple[Any, str]:
    """The file system of an absolute path or URL, with no cached listing, and the path in it."""
    if "://" not in url:
        return LocalFileSystem(), url
    try:
        files, inner = url_to_fs(url)
        if is_object_store(files):  # Shared by threads, one of which could refill the cache.
            files, inner = url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise ValueError(f"{url} cannot be opened: {error}") from None
    files.invalidate_cache()
    return files, inner


def is_object_store(files: Any) -> bool:
    """Such a store has keys and no folders, and its requests can be given a timeout."""
    return isinstance(files, AsyncFileSystem)


def bound(files: Any, n_bytes: int = 0) -> dict[str, Any]:
    """Keywords for a request. The retries of s3fs and botocore alone multiply to half an hour."""
    if not is_object_store(files):
        return {}
    return {"timeout": Limits.current().recovery * (1 + n_bytes / _BYTES_PER_TIMEOUT)}


def at_once(files: Any) -> dict[str, Any]:
    """Keywords to read a small file by one request. s3fs would first ask for its size."""
    options = inspect.signature(files._cat_file).parameters if is_object_store(files) else ()
    return {"max_concurrency": 1} if "max_concurrency" in options else {}


def is_taken(error: OSError) -> bool:
    """Whether an exclusive creation found its file there. Not every store names the condition."""
    reply = getattr(error.__cause__, "response", None)
    code = reply["Error"].get("Code") if isinstance(reply, dict) else None
    return isinstance(error, FileExistsError) or code == "PreconditionFailed"


def _revealed(error: BaseException) -> BaseException:
    """Asked about a file over HTTP, fsspec says "not found" whatever went wrong."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    from_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    if not (cause and from_http):
        return error
    status = getattr(cause, "status", None)
    return error if status == 404 else PermissionError(cause) if status in (401, 403) else cause


@contextmanager
def naming(action: str, url: str) -> Iterator[None]:
    """Whatever a file system raises inside becomes an `OSError` that says what failed and why."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as raised:  # Those of botocore, for one, share no base with OSError.
        # A variable for it would make a cycle, and keep the callers' rows until a collection.
        raise _named(action, url, raised) from None


def _named(action: str, url: str, raised: Exception) -> OSError:
    error = _revealed(raised)
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    kind, code = OSError, getattr(error, "errno", None) or errno.EIO
    if isinstance(error, FileNotFoundError):
        # s3fs has one error for a missing key and a missing bucket.
        reply = getattr(error.__cause__, "response", None)
        code = errno.ENOENT
        if not (isinstance(reply, dict) and reply["Error"].get("Code") == "NoSuchBucket"):
            kind, cause = Missing, "No such file or folder"
    elif isinstance(error, PermissionError) and "://" in url:
        code = errno.EACCES
        cause = f"Permission denied ({cause}). Check the credentials and their rights."
    elif isinstance(error, TimeoutError) and "://" in url:
        code = errno.ETIMEDOUT
        cause = "The store did not answer in time. Check it, or raise mgknn.recovery-timeout."
    return kind(code, f"Could not {action} {url}: {cause}")


class RangeReader(io.RawIOBase):
    """A file that fetches just the bytes asked for. fsspec's read ahead, and have no timeout."""

    def __init__(self, fetch: Callable[[range], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        span = range(self._at, self._size if size < 0 else min(self._at + size, self._size))
        data = self._fetch(span) if span else b""
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(view := memoryview(buffer).cast("B")))
        view[: len(data)] = data
        return len(data)
