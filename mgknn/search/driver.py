"""What the CUDA driver says of this process, and the GPU memory that it holds."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from mgknn.search import pools

#: CUDA's error codes.
NO_MEMORY, _NO_DEVICE = 2, 100
#: After one of these, every call in the process fails.
STICKY = (214, 700, 702, 710, 714, 715, 716, 717, 718, 719)

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

#: The properties of the GPUs that this process has searched on, by number.
_properties: dict[int, dict[str, Any]] = {}


@functools.cache
def _start() -> tuple[int, str | None]:
    """The number of GPUs, or why the driver will not say. It creates no context."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        absent = isinstance(error, FileNotFoundError) or "no such file" in str(error).lower()
        return 0, None if absent else f"the CUDA driver cannot be loaded ({error})"
    count, name = ctypes.c_int(), ctypes.c_char_p()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status in (0, _NO_DEVICE):
        return count.value, None
    library.cuGetErrorName(status, ctypes.byref(name))
    cause = (name.value or b"unknown").decode()
    return 0, f"the CUDA driver fails to start with error {status} ({cause})"


def gpu_count() -> int:
    """How many GPUs the driver shows this process; none after a `failure`. It needs no CuPy."""
    return _start()[0]


def failure() -> str | None:
    """What is wrong with the driver. To have none, or no GPU, is no failure."""
    return _start()[1]


def install_advice(extra: str) -> str:
    """For the extras whose names begin so. A driver for CUDA 13 still runs GPUs that it dropped."""
    return (
        f"Install mgknn with its {extra}12 or {extra}13 extra: 13 needs a driver for CUDA 13, and "
        "a GPU newer than Volta."
    )


def _property(name: str) -> Any:
    runtime = sys.modules["cupy"].cuda.runtime
    if (number := runtime.getDevice()) not in _properties:
        _properties[number] = runtime.getDeviceProperties(number)
    return _properties[number][name]


def gpu_name() -> str:
    return str(_property("name").decode())


def multiprocessors() -> int:
    return int(_property("multiProcessorCount"))


def gpu_identity() -> str:
    """It is the same in every process that shares the GPU."""
    return repr(_property("uuid"))


def _cupy_in_use() -> Any:
    """CuPy, once this process has turned to the GPU."""
    return getattr(sys.modules.get("mgknn.search.gpu.launch"), "cp", None)


def release_memory() -> None:
    """Hand the memory that CuPy has cached back to the driver. An RMM pool never shrinks."""
    for number in list(_properties):
        with (cupy := sys.modules["cupy"]).cuda.Device(number):
            for pool in pools.of_cupy(cupy):
                pool.free_all_blocks()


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

    That counts what is idle in its pool, and keeps to the pool's limit.
    None if it has not turned to a GPU, and then it is left that way.
    """
    if (cupy := _cupy_in_use()) is None:
        return None
    free, total = cupy.cuda.runtime.memGetInfo()
    return min(pools.room(cupy, free), total), total


def gpu_usage() -> tuple[int, int] | None:
    """Bytes that all processes have taken on this one's GPU, and its total. None as above."""
    if (cupy := _cupy_in_use()) is None:
        return None
    free, total = cupy.cuda.runtime.memGetInfo()
    return total - free, total
