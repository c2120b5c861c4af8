"""Tuning glibc's allocator, which otherwise faults each large buffer in anew."""

from __future__ import annotations

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed(n_bytes: int) -> None:
    """Up to so many stay with each heap, for buffers of up to 32 MiB."""
    _call("mallopt", _TRIM_THRESHOLD, n_bytes)
    _call("mallopt", _MMAP_THRESHOLD, 2**25)


def give_back() -> None:
    """Return freed pages to the system, but for those at the end of a thread's heap."""
    _call("malloc_trim", ctypes.c_size_t(0))


def _call(name: str, *arguments: object) -> None:
    # musl has neither the functions nor the problem.
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
