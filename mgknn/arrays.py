"""Moving between NumPy and CuPy without importing CuPy where it is not in use."""

from __future__ import annotations

import functools
import math
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

#: A NumPy or a CuPy array.
Array: TypeAlias = Any
#: So few values come to the host sooner than two kernels are launched.
FEW_VALUES = 2**13


def on_gpu(array: object) -> bool:
    return _is_cupys(type(array))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_cupys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "cupy"


def namespace(array: Array) -> Any:
    """The module, ``numpy`` or ``cupy``, whose functions work on `array`."""
    return sys.modules["cupy"] if on_gpu(array) else np


def to_host(array: Array) -> Array:
    if not on_gpu(array):
        return array
    with array.device:  # Else CuPy would copy on another GPU's stream.
        return array.get()


def beside(array: Array) -> AbstractContextManager[Any]:
    """Makes the GPU that holds `array` the current one, which is where CuPy computes."""
    return array.device if on_gpu(array) else nullcontext()


def to_gpu(array: Array) -> Array:
    """To the current GPU. From another it goes by the host, which puts their streams in order."""
    cupy = sys.modules["cupy"]
    if on_gpu(array) and array.data.device_id == cupy.cuda.runtime.getDevice():
        return array
    return cupy.asarray(to_host(array))


def like(array: Array, model: Array) -> Array:
    """`array`, moved to where `model` is."""
    if not on_gpu(model):
        return to_host(array)
    if on_gpu(array) and array.data.device_id == model.data.device_id:
        return array
    with model.device:
        return to_gpu(array)


def all_finite(array: Array) -> bool:
    if on_gpu(array) and array.size > FEW_VALUES:
        # CuPy ships these two compiled, and a NaN wins both. Its `all` takes seconds to compile.
        return math.isfinite(array.min()) and math.isfinite(array.max())
    return bool(np.isfinite(to_host(array)).all())
