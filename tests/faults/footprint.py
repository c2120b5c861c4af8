"""What a process holds, and Dask's own records that would hide a leak in it."""

import ctypes
import gc
import linecache
import sys

import psutil
from dask.utils import key_split


class _Mallinfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


def measure():
    """RSS includes what the allocators have freed and kept. The other figures are of live things:
    Python's allocations of any size, and the bytes of large objects, arrays and libraries."""
    forget_task_names()
    linecache.clearcache()  # The first traceback through a file keeps all its lines.
    gc.collect()
    process = psutil.Process()
    sizes = {"RSS MiB": process.memory_info().rss}
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):  # glibc 2.33 and later.
        mallinfo.restype = _Mallinfo
        heap = mallinfo()
        sizes["malloc MiB in use"] = heap.uordblks + heap.hblkhd
    counts = {"Python allocations": sys.getallocatedblocks(), "descriptors": process.num_fds()}
    return {name: round(size / 2**20, 1) for name, size in sizes.items()} | counts


def forget_task_names():
    """Dask caches the last 100,000."""
    key_split.cache_clear()


def turn_spans_off(dask_scheduler):
    """The scheduler and the workers keep each span's metrics for good, and Dask has no setting."""
    spans = dask_scheduler.extensions["spans"]
    spans.observe_tasks = lambda *_, **__: {}
    spans.heartbeat = lambda *_, **__: None
