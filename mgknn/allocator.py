"""Tuning glibc's allocator, which otherwise faults each large buffer in anew."""

from __future__ import annotations

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed(n_bytes: int) -> None:
    """Up to so many stay with each heap, for buffers of up to 32 MiB."""
    # musl has neither the function nor the problem.
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "mallopt"):
        library.mallopt(_TRIM_THRESHOLD, n_bytes)
        library.mallopt(_MMAP_THRESHOLD, 2**25)
