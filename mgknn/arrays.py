"""Moving between NumPy and CuPy without importing CuPy where it is not in use."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

#: A NumPy or a CuPy array.
Array: TypeAlias = Any


def on_gpu(array: object) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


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
    elsewhere = on_gpu(array) and array.device.id != cupy.cuda.runtime.getDevice()
    return cupy.asarray(to_host(array) if elsewhere else array)


def like(array: Array, model: Array) -> Array:
    """`array`, moved to where `model` is."""
    with beside(model):
        return to_gpu(array) if on_gpu(model) else to_host(array)


def all_finite(array: Array) -> bool:
    # A few values come to the host sooner than two kernels are launched.
    array = to_host(array) if array.size <= 2**13 else array
    return bool(namespace(array).isfinite(array).all())
