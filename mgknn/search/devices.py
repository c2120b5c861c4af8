"""Which device a process searches on."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mgknn import settings
from mgknn.arrays import Array
from mgknn.search import driver, pools
from mgknn.search.driver import NO_MEMORY, STICKY
from mgknn.search.sparse_rows import is_sparse

_MULTIPROCESSORS_OF_H100 = 132
CHOICES = ("auto", "gpu", "cpu")
#: What to do about a driver that fails, and about one that is not found or shows no GPU.
MEND_DRIVER = "Check nvidia-smi, mend the driver, and restart this process."
FIND_GPU = "Check nvidia-smi, CUDA_VISIBLE_DEVICES, and that libcuda.so.1 is on the library path."


@dataclass(frozen=True)
class Device:
    kind: str
    name: str = "CPU"
    #: Why a GPU that is present goes unused.
    warning: str | None = None
    #: Roughly, beside an H100 or one core. It decides only how work is shared out.
    speed: float = 1.0

    def put(self, array: Array) -> Array:
        """`array` on this device, if it is a GPU with room for it. Sparse rows stay on the host."""
        if is_sparse(array):
            return array
        try:
            return sys.modules["cupy"].asarray(array) if self.kind == "gpu" else array
        except MemoryError:
            return array


def check_choice(choice: object) -> None:
    if not isinstance(choice, str) or choice not in CHOICES:
        raise ValueError(f"device must be 'auto', 'gpu' or 'cpu', not {choice!r}.")


def select(choice: str) -> Device:
    """The device for ``device=choice`` in this process. ``"cpu"`` never touches CUDA."""
    if cpu := _instead_of_gpu(choice, gpu_problem):
        return cpu
    pools.start_counting(sys.modules["cupy"])
    return Device(
        "gpu", driver.gpu_name(), speed=driver.multiprocessors() / _MULTIPROCESSORS_OF_H100
    )


def select_for_workers(choice: str) -> Device:
    """As `select`, but this process takes no CUDA context, which could shut a worker out."""
    return _instead_of_gpu(choice, _gpu_problem_elsewhere) or Device("gpu", "GPU")


def _instead_of_gpu(choice: str, find_problem: Callable[[], str | None]) -> Device | None:
    check_choice(choice)
    if choice == "cpu":
        return Device("cpu")
    required = choice == "gpu" or settings.flag("require-gpu")
    if driver.gpu_count():
        if (problem := find_problem()) is None:
            return None
        reason = f"a GPU is present but cannot be used ({problem}). {driver.install_advice('cuda')}"
    elif failure := driver.failure():
        reason = f"{failure}. {MEND_DRIVER}"
    elif required:
        reason = f"no GPU is visible. {FIND_GPU}"
    else:
        return Device("cpu")
    if required:
        demand = "device='gpu'" if choice == "gpu" else "The setting mgknn.require-gpu is on"
        raise ValueError(f"{demand}, but {reason}")
    return Device("cpu", warning=f"Searching on the CPU: {reason}")


@functools.cache
def gpu_problem() -> str | None:
    """Why the kernels cannot run here, if they cannot."""
    try:
        from mgknn.search.gpu.launch import probe

        probe()
    except Exception as error:
        # A full or ruined GPU is a fault to recover from, not a reason to answer on the CPU.
        if isinstance(error, MemoryError) or getattr(error, "status", 0) in (*STICKY, NO_MEMORY):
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
