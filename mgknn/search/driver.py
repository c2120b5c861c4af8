"""What the CUDA driver says of this process, and the GPU memory that it holds."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

# CUDA's error codes. After a sticky one, every call in the process fails.
NO_MEMORY = 2

STICKY = (214, 700, 702, 710, 714, 715, 716, 717, 718, 719)

#: The GPUs that this process has searched on, by number.
_names: dict[int, str] = {}


@functools.cache
def gpu_count() -> int:
    """How many GPUs the driver shows this process. It needs no CuPy and creates no context."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def gpu_name() -> str:
    runtime = sys.modules["cupy"].cuda.runtime
    if (number := runtime.getDevice()) not in _names:
        _names[number] = runtime.getDeviceProperties(number)["name"].decode()
    return _names[number]


def _cupy_in_use() -> Any:
    """CuPy, once this process has turned to the GPU."""
    return getattr(sys.modules.get("mgknn.search.gpu.launch"), "cp", None)


def release_memory() -> None:
    """Hand the memory that CuPy has cached back to the driver."""
    for number in list(_names):
        with (cupy := sys.modules["cupy"]).cuda.Device(number):
            cupy.get_default_memory_pool().free_all_blocks()


def context_fault() -> str | None:
    """The error that has ruined this process's CUDA context for good, if one has."""
    if (cupy := _cupy_in_use()) and gpu_count():
        try:
            cupy.cuda.runtime.memGetInfo()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            return str(error) if error.status in STICKY else None
    return None


def gpu_memory() -> tuple[int, int] | None:
    """Bytes that this process could still allocate on its GPU, and the GPU's total.

    None if it has not turned to a GPU, and then it is left that way.
    """
    if (cupy := _cupy_in_use()) is None:
        return None
    free, total = cupy.cuda.runtime.memGetInfo()
    return free + cupy.get_default_memory_pool().free_bytes(), total
