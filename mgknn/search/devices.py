"""Which device a process searches on."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mgknn.arrays import Array

CHOICES = ("auto", "gpu", "cpu")
# CUDA's error codes. After a sticky one, every call in the process fails.
NO_MEMORY = 2
_STICKY = (214, 700, 702, 710, 714, 715, 716, 717, 718, 719)
_INSTALL = "Install mgknn with its cuda12 or cuda13 extra, to match the driver."
#: The GPUs that this process has searched on, by number.
_names: dict[int, str] = {}


@dataclass(frozen=True)
class Device:
    kind: str
    name: str = "CPU"
    #: Why a GPU that is present goes unused.
    warning: str | None = None

    def put(self, array: Array) -> Array:
        """`array` on this device, if it is a GPU with room for it."""
        try:
            return sys.modules["cupy"].asarray(array) if self.kind == "gpu" else array
        except MemoryError:
            return array


def check_choice(choice: object) -> None:
    if not isinstance(choice, str) or choice not in CHOICES:
        raise ValueError(f"device must be 'auto', 'gpu' or 'cpu', not {choice!r}.")


def select(choice: str) -> Device:
    """The device for ``device=choice`` in this process. ``"cpu"`` never touches CUDA."""
    return _instead_of_gpu(choice, gpu_problem) or Device("gpu", _gpu_name())


def select_for_workers(choice: str) -> Device:
    """As `select`, but this process takes no CUDA context, which could shut a worker out."""
    return _instead_of_gpu(choice, _gpu_problem_elsewhere) or Device("gpu", "GPU")


def _instead_of_gpu(choice: str, find_problem: Callable[[], str | None]) -> Device | None:
    check_choice(choice)
    if choice == "cpu":
        return Device("cpu")
    problem = find_problem() if gpu_count() else None
    if gpu_count() and problem is None:
        return None
    reason = f"a GPU is present but cannot be used ({problem}). {_INSTALL}"
    if choice == "gpu":
        raise ValueError(f"device='gpu', but {reason if problem else 'no GPU is visible.'}")
    return Device("cpu", warning=f"Searching on the CPU: {reason}" if problem else None)


@functools.cache
def gpu_count() -> int:
    """How many GPUs the driver shows this process. It needs no CuPy and creates no context."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


@functools.cache
def gpu_problem() -> str | None:
    """Why the kernels cannot run here, if they cannot."""
    try:
        from mgknn.search.gpu.launch import probe

        probe()
    except Exception as error:
        # A full or ruined GPU is a fault to recover from, not a reason to answer on the CPU.
        if isinstance(error, MemoryError) or getattr(error, "status", 0) in (*_STICKY, NO_MEMORY):
            raise
        return f"{type(error).__name__}: {error}"
    return None


def _gpu_problem_elsewhere() -> str | None:
    """If that process fails or lingers, the workers are left to find out."""
    code = "from mgknn.search.devices import gpu_problem; print('\\0', gpu_problem() or '')"
    command, paths = [sys.executable, "-c", code], {"PYTHONPATH": os.pathsep.join(sys.path)}
    with suppress(subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, env=os.environ | paths, timeout=60)
        return done.stdout.partition(b"\0")[2].decode(errors="replace").strip() or None
    return None


def _gpu_name() -> str:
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
            return str(error) if error.status in _STICKY else None
    return None
