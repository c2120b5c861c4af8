"""Tuning glibc's allocator, which otherwise faults each large buffer in anew."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
#: The trim threshold that we set. Any other cannot be read, and so could not be put back.
_kept: int | None = None


def keep_freed(n_bytes: int) -> None:
    """Up to so many stay with each heap, for buffers of up to 32 MiB."""
    global _kept
    _kept = n_bytes
    _call("mallopt", _TRIM_THRESHOLD, n_bytes)
    _call("mallopt", _MMAP_THRESHOLD, 2**25)


@contextmanager
def giving_back() -> Iterator[None]:
    """Suspend `keep_freed`, and return to the system what any thread frees meanwhile.

    The end of a thread's heap shrinks only as it is freed, and holes only by ``malloc_trim``.
    """
    if _kept is not None:
        _call("mallopt", _TRIM_THRESHOLD, 0)
    try:
        yield
    finally:
        if _kept is not None:
            _call("mallopt", _TRIM_THRESHOLD, _kept)
        _call("malloc_trim", ctypes.c_size_t(0))


def _call(name: str, *arguments: object) -> None:
    # musl has neither the functions nor the problem.
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
