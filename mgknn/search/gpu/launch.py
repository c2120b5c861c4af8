"""Loading and launching kernels on the current device and stream."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cupy as cp
import numpy as np

from mgknn.search.driver import NO_MEMORY
from mgknn.search.gpu.compiler import cubin_path
from mgknn.search.monitor import Monitor

#: Lanes that share one vector in the kernels that work in the frame.
TEAM = 8

_loaded: dict[tuple[object, ...], Kernel] = {}
_compiled: dict[tuple[object, ...], Future[object]] = {}
_compilers = ThreadPoolExecutor(6, "mgknn-compiler")
_c_int, _NULL = functools.lru_cache(maxsize=1024)(np.int32), np.uint64(0)


@dataclass(frozen=True)
class Kernel:
    function: Any
    shared: int

    def __call__(self, grid: int | tuple[int, int], threads: int, *arguments: object) -> None:
        """Launch. An ``int`` is passed as a C int, a ``float`` as a double, None as a pointer."""
        passed = [_c_int(a) if type(a) is int else _NULL if a is None else a for a in arguments]
        blocks = grid if isinstance(grid, tuple) else (grid,)
        self.function(blocks, (threads,), tuple(passed), shared_mem=self.shared)


@functools.cache
def _hardware(device: int) -> tuple[str, int]:
    gpu = cp.cuda.Device(device)
    arch = f"sm_{gpu.compute_capability}"
    return "sm_90a" if arch == "sm_90" else arch, gpu.attributes["MultiProcessorCount"]


def architecture() -> str:
    return _hardware(cp.cuda.runtime.getDevice())[0]


def multiprocessors() -> int:
    return _hardware(cp.cuda.runtime.getDevice())[1]


def compile_ahead(name: str, defines: Mapping[str, object]) -> None:
    """Have a kernel that is likely to be wanted compiled meanwhile, unless it is cached."""
    if (key := _key(name, defines)) not in _compiled and key not in _loaded:
        with suppress(RuntimeError):  # The interpreter is ending.
            _compiled[key] = _compilers.submit(cubin_path, name, architecture(), defines)


def _key(name: str, defines: Mapping[str, object]) -> tuple[object, ...]:
    return cp.cuda.runtime.getDevice(), name, *defines.items()


def kernel(
    name: str,
    defines: Mapping[str, object] | None = None,
    monitor: Monitor | None = None,
    shared: int = 0,
) -> Kernel:
    """The kernel of ``kernels/<name>.cu``, with `shared` bytes of dynamic shared memory."""
    defines = defines or {}
    if (loaded := _loaded.get(key := _key(name, defines))) is None:
        with (monitor or Monitor()).slow_step():
            if (ahead := _compiled.get(key)) and not ahead.cancel():
                wait([ahead])
            path = cubin_path(name, architecture(), defines)
            try:
                function = cp.RawModule(path=str(path)).get_function(name)
            except Exception as error:
                if getattr(error, "status", 0) == NO_MEMORY:
                    raise MemoryError(f"The GPU has no room for the kernel {name}.") from error
                raise
            if shared:
                function.max_dynamic_shared_size_bytes = shared
        loaded = _loaded[key] = Kernel(function, shared)
    return loaded


def probe() -> None:
    """Raise unless both our kernels and CuPy's own can be compiled and loaded here."""
    kernel("merge")
    cp.arange(2).sum().get()


class Queue:
    """Keeps the kernels queued on the stream down to about one step's worth."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self._queued = 0.0

    def add(self, steps: float) -> None:
        self._queued += steps
        if self._queued >= 1:
            self.drain()

    def drain(self) -> None:
        cp.cuda.get_current_stream().synchronize()
        self.drained()

    def drained(self) -> None:
        """For a caller who has just waited for the stream."""
        self._queued = 0.0
        self.monitor.step()
